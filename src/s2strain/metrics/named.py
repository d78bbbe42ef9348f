"""From what a user names as a metric to the function that scores."""

from collections.abc import Callable
from functools import partial

from ..config.checks import did_you_mean
from ..errors import InputError
from . import external, scorers
from .external import EvaluateModule
from .scorers import MetricFunction, Scorer

Metric = str | EvaluateModule | Callable[..., object]
NAMES = ("bleu", "chrf", "chrf++", "ter", "rouge", "wer", "cer", "exact_match")


def is_built_in(name: str) -> bool:
    """Any other name runs somebody's code."""
    return name.lower() in NAMES


def scorer_for(metric: Metric, use_stemmer: bool, bleu_tokenizer: str | None) -> Scorer:
    if isinstance(metric, str):
        return _named(metric, use_stemmer, bleu_tokenizer)
    if isinstance(metric, EvaluateModule):
        return external.from_evaluate(metric)
    if callable(metric):
        return external.from_function(metric)
    raise InputError(f"A metric is a name, a function or a metric of evaluate, but one is {metric!r}.")


def _named(name: str, use_stemmer: bool, bleu_tokenizer: str | None) -> Scorer:
    if is_built_in(name):
        function = _built_in(name.lower(), use_stemmer, bleu_tokenizer)
        return Scorer(name.lower(), lambda texts: function(texts.predictions, texts.references, texts.language))
    if external.names_a_function(name):
        return external.from_function(external.imported(name))
    unknown = f"Unknown metric {name!r}. Choose from {', '.join(NAMES)}, a metric of evaluate, or module:function."
    # So that a slip is not looked for on the Hub.
    near = "" if external.is_local(name) else did_you_mean(name.lower(), NAMES, likeness=0.75)
    if near:
        raise InputError(unknown + near)
    return external.from_evaluate(external.loaded(name, unknown))


def _built_in(name: str, use_stemmer: bool, bleu_tokenizer: str | None) -> MetricFunction:
    if name in ("wer", "cer"):
        return scorers.error_rate(name)
    functions: dict[str, MetricFunction] = {
        "bleu": partial(scorers.bleu, tokenizer=bleu_tokenizer),
        "chrf": scorers.chrf,
        "chrf++": partial(scorers.chrf, word_order=2),
        "ter": scorers.ter,
        "rouge": partial(scorers.rouge, use_stemmer=use_stemmer),
        "exact_match": scorers.exact_match,
    }
    return functions[name]
