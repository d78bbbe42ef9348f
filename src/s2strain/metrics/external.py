"""Other people's metrics: those of ``evaluate``, and plain functions. They keep their own scales."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module, invalidate_caches
from numbers import Real
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from ..errors import InputError, MissingLibraryError, checking_input
from .bootstrap import RowStatistics
from .outputs import EMPTY, LENGTH
from .scorers import MetricResult, ScoredTexts, Scorer

_FUNCTION = re.compile(r"([\w.]+):([\w.]+)")
# The keys that stand for a metric as a whole.
_OWN_KEYS = ("score", "scores", "mean_score")
TRAINERS_KEYS = (
    *("loss", "perplexity", "gen_len", "gen_limit_ratio", EMPTY, LENGTH, "rows", "seen_rows", "unscored_rows"),
    *("runtime", "samples_per_second", "steps_per_second", "scoring"),
)


@runtime_checkable
class EvaluateModule(Protocol):
    """What ``evaluate.load`` returns."""

    @property
    def name(self) -> str: ...

    def compute(self, **texts: object) -> object: ...


def names_a_function(name: str) -> bool:
    return _FUNCTION.fullmatch(name) is not None


def is_local(name: str) -> bool:
    return Path(name).exists()


def imported(name: str) -> Callable[..., object]:
    """As ``python -m`` would find it, so also in the current folder."""
    module, _, path = name.partition(":")
    folder = os.getcwd()
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        found: object = import_module(module.removesuffix(".py"))
    except ImportError as error:
        raise InputError(f"metrics: cannot import {module} for {name}. {error}.") from error
    finally:
        sys.path.remove(folder)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"metrics: {module} has no function {path!r}.")
    return found


def loaded(name: str, unknown: str) -> EvaluateModule:
    try:
        import evaluate
    except ImportError as error:
        raise MissingLibraryError(f"{unknown} For those of evaluate: pip install evaluate") from error
    try:
        with checking_input():
            # Ranks and other jobs would otherwise wait for each other's files.
            return evaluate.load(name, keep_in_memory=True)
    except OSError as error:
        raise InputError(f"{unknown} evaluate finds none of that name, here or on the Hub.") from error


def from_evaluate(module: EvaluateModule) -> Scorer:
    described = getattr(module, "features", None) or {}
    features = described if isinstance(described, list) else [described]
    takes_lists = any(hasattr(option.get("references"), "feature") for option in features)
    needs_sources = any("sources" in option for option in features)

    def score(texts: ScoredTexts) -> MetricResult:
        if not takes_lists and any(len(row) > 1 for row in texts.references):
            raise InputError(f"{module.name} takes one reference a row, but some rows have several.")
        given: dict[str, object] = {
            "predictions": list(texts.predictions),
            "references": [list(row) if takes_lists else row[0] for row in texts.references],
        }
        if needs_sources:
            given["sources"] = texts.sources
        # It has no default.
        if module.name in ("bertscore", "bert_score"):
            given["lang"] = texts.language or "en"
        with checking_input():
            result = module.compute(**given)
        signature = f"{module.name} signature: from evaluate, with its default settings"
        return _read(module.name, result, len(texts.predictions), signature)

    return Scorer(module.name, score, needs_sources, is_built_in=False)


def from_function(function: Callable[..., object]) -> Scorer:
    inner = getattr(function, "func", function)
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    parameters = inspect.signature(function)
    needs_sources = "sources" in parameters.parameters
    may_lack_sources = needs_sources and parameters.parameters["sources"].default is None
    by_name = {"predictions", "references"} <= parameters.parameters.keys()

    def call(called: Callable[..., object], predictions: object, references: object, sources: object) -> object:
        others = {"sources": sources} if needs_sources else {}
        if by_name:
            return called(predictions=predictions, references=references, **others)
        return called(predictions, references, **others)

    try:
        call(parameters.bind, None, None, None)
    except TypeError as error:
        raise InputError(
            f"The metric {name} must take predictions and references, and may take sources: {error}."
        ) from None

    def score(texts: ScoredTexts) -> MetricResult:
        has_several = any(len(row) > 1 for row in texts.references)
        references = [list(row) if has_several else row[0] for row in texts.references]
        result = call(function, list(texts.predictions), references, texts.sources and list(texts.sources))
        return _read(name, result, len(references), f"{name} signature: a function of the user's")

    return Scorer(name, score, needs_sources, is_built_in=False, may_lack_sources=may_lack_sources)


def keeping_to_its_keys(scorer: Scorer, owners: dict[str, str]) -> Scorer:
    """A key that is another's gets the metric's name before it. ``owners`` is shared by all the metrics."""

    def renamed(values: dict[str, float]) -> dict[str, float]:
        is_own = {key: owners.setdefault(key, scorer.name) == scorer.name for key in values}
        return {key if is_own[key] else f"{scorer.name}_{key}": value for key, value in values.items()}

    def score(texts: ScoredTexts) -> MetricResult:
        values, signature, rows = scorer.function(texts)
        if rows is None:
            return MetricResult(renamed(values), signature)
        return MetricResult(
            renamed(values), signature, RowStatistics(rows.rows, lambda sums: renamed(rows.scores_of(sums)))
        )

    return scorer._replace(function=score)


def _numbers(value: object) -> np.ndarray | None:
    """A number, or a sequence of them."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    items = plain if isinstance(plain, list | tuple) else [plain]
    are_numbers = all(isinstance(item, Real | np.bool_) or getattr(item, "ndim", None) == 0 for item in items)
    if not (items and are_numbers):
        return None
    return np.array(items, float).reshape(-1 if items is plain else ())


def _read(name: str, result: object, rows: int, signature: str) -> MetricResult:
    named = result if isinstance(result, Mapping) else {"score": result}
    found = {str(key): _numbers(value) for key, value in named.items()}
    numbers = {key: value for key, value in found.items() if value is not None}
    whole = {name if key in _OWN_KEYS else key: float(value) for key, value in numbers.items() if not value.ndim}
    listed = {key: value for key, value in numbers.items() if value.shape == (rows,)}
    by_row = _by_row(name, whole, listed)
    values = whole | {key: float(value.mean()) for key, value in by_row.items()}
    if not values:
        raise InputError(
            f"The metric {name} gave no number, and no list with one for each of the {rows:,} rows, but "
            f"{repr(result)[:100]}."
        )
    # So that the metric's own name can choose the best step.
    main = next((key for key in (name, f"{name}_f1", "f1") if key in values), next(iter(values)))
    values = {name: values[main], **values}
    if main in by_row:
        by_row = {name: by_row[main], **by_row}
    return MetricResult(values, signature, RowStatistics.of_means(by_row) if by_row else None)


def _by_row(name: str, whole: dict[str, float], listed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Beside a score of the whole, a list may be as long as the rows by chance, as BLEU's four precisions may."""
    if not whole:
        return {name if key in _OWN_KEYS else f"{name}_{key}": value for key, value in listed.items()}
    return {
        key: value
        for key, score in whole.items()
        for value in listed.values()
        if np.isclose(value.mean(), score, rtol=1e-5, atol=0)
    }
