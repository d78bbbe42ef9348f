"""A ``compute_metrics`` that decodes the predictions and scores them against references."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from ..errors import InputError
from ..logs import LogOnce
from ..types import Nested
from . import bootstrap, paired, scorers
from .comparison import Comparison, RowChange
from .direction import lower_is_better
from .normalizer import Normalizer
from .references import GivenReferences, Reference, ReferenceChooser, References, check_count, texts_of

if TYPE_CHECKING:
    from transformers import EvalPrediction, PreTrainedTokenizerBase

    from ..evaluation.texts import EvalTexts

Metric = str | scorers.EvaluateModule
NAMES = ("bleu", "chrf", "rouge", "wer", "cer")
DEFAULT_METRICS = ["bleu", "chrf"]
_DECODED_AT_ONCE = 256
ROWS_BEING_SCORED: ContextVar["EvalTexts | None"] = ContextVar("rows being scored", default=None)
"""Set while s2strain's trainer calls ``compute_metrics``, which may hand ``TextMetrics`` a prediction of its own."""


def decode(tokenizer: "PreTrainedTokenizerBase", ids: Sequence[np.ndarray] | np.ndarray) -> list[str]:
    """Text from rows of ids, with any -100 left out."""
    texts: list[str] = []
    for start in range(0, len(ids), _DECODED_AT_ONCE):
        rows = [row[row >= 0].tolist() for row in map(np.asarray, ids[start : start + _DECODED_AT_ONCE])]
        texts += (text.strip() for text in tokenizer.batch_decode(rows, skip_special_tokens=True))
    return texts


class TextMetrics:
    """Scores generated text: ``compute_metrics=TextMetrics("bleu", "chrf")``.

    Args:
        metrics: Any of "bleu", "chrf", "rouge", "wer" and "cer", or metrics from ``evaluate.load``.
        tokenizer: By default the trainer's.
        references: The raw references: the name of a column, a list with one entry for each row, or a dict of such
            lists by the set's name in ``eval_dataset`` or by ``metric_key_prefix``. An entry is a string or several. By
            default the column "references", "reference" or "target" if there is one, and else the decoded labels. A
            plain list is one set's: the trainer's ``eval_dataset`` if it fits that, or else the first that is scored.
        target_lang: Chooses the tokenisers of BLEU and ROUGE. A script without spaces is recognised without it.
        use_stemmer: Stem English words for ROUGE, as transformers' summarisation example does.
        normalize: Applied to predictions and references before scoring.
        confidence: Add each score's 95% bootstrap interval, as in ``bleu_low`` and ``bleu_high``.
    """

    def __init__(
        self,
        *metrics: Metric | Sequence[Metric],
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        references: GivenReferences | None = None,
        target_lang: str | None = None,
        use_stemmer: bool = False,
        normalize: Callable[[str], str] | None = None,
        confidence: bool = False,
    ) -> None:
        groups = (given if isinstance(given, list | tuple) else [given] for given in metrics)
        chosen = cast(list[Metric], [metric for group in groups for metric in group])
        if not chosen:
            raise InputError(f"Name at least one metric: {', '.join(NAMES)}.")
        functions = [_scorer(metric, use_stemmer) for metric in chosen]
        self.tokenizer, self.references = tokenizer, references
        self.target_lang, self.normalize, self.confidence = target_lang, normalize, confidence
        names = [metric.lower() if isinstance(metric, str) else metric.name for metric in chosen]
        self._scorers = dict(zip(names, functions, strict=True))
        self.keys = [key for name in names for key in (scorers.ROUGE_KEYS if name == "rouge" else [name])]
        self.main_key: str = "rougeL" if names[0] == "rouge" else names[0]
        self.greater_is_better = not lower_is_better(self.main_key)
        self._log_once = LogOnce()
        self._chooser = ReferenceChooser(self._log_once)

    def score(self, predictions: Sequence[str], references: Sequence[Reference]) -> dict[str, float]:
        """Score texts directly. A row has one reference or several.

        Rows with only blank references are left out, and counted as ``unscored_rows``.
        """
        return self.score_with_signatures(predictions, references)[0]

    def compare(
        self,
        systems: Mapping[str, Sequence[str]],
        references: Sequence[Reference],
        *,
        sources: Sequence[str] | None = None,
        shown_rows: int = 3,
    ) -> Comparison:
        """Each system's scores with their intervals, and a paired bootstrap test of each against the first.

        Args:
            systems: Each one's name with its predictions.
            sources: Shown with the ``shown_rows`` rows that gained most, and those that lost most.
        """
        if not isinstance(systems, Mapping) or not systems or any(isinstance(own, str) for own in systems.values()):
            raise InputError("Give the systems as a dict of lists of texts: {'base': [...], 'new': [...]}.")
        if shown_rows < 0:
            raise InputError(f"shown_rows must be 0 or more, but is {shown_rows}.")
        texts, references = {name: list(own) for name, own in systems.items()}, list(references)
        given = None if sources is None else list(sources)
        for name, own in (*texts.items(), *([] if given is None else [("sources", given)])):
            if len(own) != len(references):
                raise InputError(f"{name} has {len(own):,} rows, but the references have {len(references):,}.")
            if (row := next((row for row, text in enumerate(own, 1) if not isinstance(text, str)), 0)) > 0:
                raise InputError(f"{name}, row {row}: expected text, but found {own[row - 1]!r}.")
        scored = {name: self._score_rows(own, references) for name, own in texts.items()}
        (first, (scores, kept)), *others = scored.items()
        if not kept:
            raise InputError("No row has a reference, so there is nothing to score.")
        if lacking := [name for name, own in scores.items() if own.statistics is None]:
            raise InputError(f"{lacking[0]} gives no figures for each row to resample. Use {', '.join(NAMES)}.")
        statistics = {name: _statistics(own) for name, (own, _) in scored.items()}

        def describe(name: str, place: int, effect: float) -> RowChange:
            row = kept[place]
            reference = texts_of(references[row])[0]
            return RowChange(
                row + 1, effect, given[row] if given else None, reference, texts[first][row], texts[name][row]
            )

        gained, lost = {}, {}
        for name, _ in others:
            gained[name], lost[name] = paired.gained_and_lost(
                statistics[first][0], statistics[name][0], self.main_key, shown_rows, partial(describe, name)
            )
        signatures = {name: f"{own.signature}|{bootstrap.SIGNATURE}" for name, own in scores.items()}
        return Comparison(paired.estimates(statistics), gained, lost, self.main_key, signatures, len(kept))

    def _score_rows(
        self, predictions: Sequence[str], references: Sequence[Reference]
    ) -> tuple[dict[str, scorers.Scores], list[int]]:
        """Each metric's scores, and the rows that have a reference."""
        normalize = self.normalize or str
        every = [texts_of(list(map(normalize, texts_of(row)))) for row in references]
        kept = [number for number, row in enumerate(every) if row]
        texts = [normalize(text) for text, row in zip(predictions, every, strict=True) if row]
        rows = [every[number] for number in kept]
        language, found = scorers.target_language(self.target_lang, rows), {}
        how = self.normalize.name if isinstance(self.normalize, Normalizer) else "yes"
        for name, scorer in self._scorers.items() if rows else ():
            scores = scorer(texts, rows, language)
            found[name] = scores._replace(signature=scores.signature + (f"|normalize:{how}" if self.normalize else ""))
        if scorers.composed_differently("".join(texts), "".join(map("".join, rows))):
            self._log_once.warn(
                "The predictions and the references store accents differently (Unicode's NFC and NFD), so equal words "
                "do not match. Convert both to NFC."
            )
        if unscored := len(references) - len(rows):
            self._log_once.warn(f"{unscored} of {len(references)} rows have no reference, and are not scored.")
        return found, kept

    def score_with_signatures(
        self, predictions: Sequence[str], references: Sequence[Reference]
    ) -> tuple[dict[str, float], dict[str, str]]:
        if len(predictions) != len(references) or not len(predictions):
            raise InputError(f"There are {len(predictions)} predictions and {len(references)} references.")
        scores, kept = self._score_rows(predictions, references)
        values = {key: value for own in scores.values() for key, value in own.values.items()}
        signatures = {}
        for name, own in scores.items():
            resampled = self.confidence and own.statistics is not None
            signatures[name] = own.signature + (f"|{bootstrap.SIGNATURE}" if resampled else "")
            self._log_once.info(signatures[name])
            if self.confidence and not resampled:
                self._log_once.warn(f"{name} gives no figures for each row to resample, so it gets no interval.")
        for key, resamples in bootstrap.resampled(_statistics(scores) if self.confidence else []).items():
            values[f"{key}_low"], values[f"{key}_high"] = bootstrap.interval(resamples)
        if unscored := len(references) - len(kept):
            values["unscored_rows"] = unscored
        return values, signatures

    def __call__(self, prediction: "EvalPrediction") -> dict[str, float]:
        """Score what a trainer passes to ``compute_metrics``, or an ``EvalPrediction`` made from it, row for row."""
        given: EvalTexts | None = getattr(prediction, "texts", None)
        texts = given or ROWS_BEING_SCORED.get()
        tokenizer = self.tokenizer or (texts.tokenizer if texts else None)
        if tokenizer is None:
            raise InputError("TextMetrics needs a tokenizer: pass tokenizer=, or processing_class= to the trainer.")
        ids, label_ids = prediction.predictions, prediction.label_ids
        if texts is not None and texts.answers is not None and (given or ids is texts.result.predictions):
            ids = texts.answers
        ids, label_ids = _rows_of(ids), _rows_of(label_ids)
        if isinstance(ids, tuple) or np.asarray(ids[0]).dtype.kind != "i":
            raise InputError("TextMetrics got logits instead of generated ids: set predict_with_generate=True.")
        labels = None if label_ids is None else decode(tokenizer, label_ids)
        texts = texts if texts is not None and texts.sequences == len(ids) else None
        references = (
            self._of_unknown_rows(labels) if texts is None else self._chooser.choose(self.references, texts, labels)
        )
        if references is None:
            if labels is None:
                return {}
            self._log_once.info("Scoring against decoded labels. For publishable scores, give TextMetrics references.")
            references = References(labels, "the decoded labels")
        # With num_return_sequences, the first sequence of each row is scored.
        each, rest = divmod(len(ids), len(references.rows))
        values, signatures = self.score_with_signatures(
            decode(tokenizer, ids if rest else ids[::each]), references.rows
        )
        if texts is not None:
            texts.references = references.rows
            texts.scoring["references"] = references.origin
            texts.scoring.setdefault("signatures", {}).update(signatures)
        return values

    def _of_unknown_rows(self, labels: list[str] | None) -> References | None:
        if isinstance(self.references, str | Mapping):
            raise InputError(
                "References by column or by set need s2strain's trainer, and all the rows that it gave "
                "compute_metrics. Pass them as a list."
            )
        if self.references is not None and labels is not None:
            check_count(len(self.references), len(labels), "evaluated")
        return None if self.references is None else References(self.references, "the given list")


def _statistics(scores: Mapping[str, scorers.Scores]) -> list[bootstrap.RowStatistics]:
    return [own.statistics for own in scores.values() if own.statistics is not None]


def _rows_of(ids: Nested) -> Nested:
    """``eval_do_concat_batches=False`` gives a list of batches."""
    in_batches = isinstance(ids, list) and ids and np.ndim(ids[0]) > 1
    return [row for batch in ids for row in batch] if in_batches else ids


def _scorer(metric: Metric, use_stemmer: bool) -> scorers.Scorer:
    if not isinstance(metric, str) and hasattr(metric, "compute"):
        return scorers.from_evaluate(metric)
    name = metric.lower() if isinstance(metric, str) else None
    if name in ("wer", "cer"):
        return scorers.error_rate(name)
    known: dict[str | None, scorers.Scorer] = {
        "bleu": scorers.bleu,
        "chrf": scorers.chrf,
        "rouge": partial(scorers.rouge, use_stemmer=use_stemmer),
    }
    if name not in known:
        raise InputError(f"Unknown metric {metric!r}. Choose from {', '.join(NAMES)}, or pass evaluate.load(...).")
    return known[name]
