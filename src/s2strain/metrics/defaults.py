"""The metrics that suit the data, where a config names none."""

from collections.abc import Sequence
from typing import NamedTuple

from .named import NAMES
from .scorers import ROUGE_KEYS, UnicodeWords, target_language

_COMPARED_ROWS = 256
_BLEU_ORDER = 4


class DefaultMetrics(NamedTuple):
    """The first of ``names`` decides. ``reason`` is empty for the usual ones."""

    names: list[str]
    reason: str = ""


def default_metrics(
    sources: Sequence[str], targets: Sequence[str], is_speech: bool, translates: bool = False
) -> DefaultMetrics:
    """From a sample of rows. ``sources`` may be empty."""
    if is_speech:
        if target_language(None, [[text] for text in targets]) in ("zh", "ja", "unspaced"):
            return DefaultMetrics(["cer", "wer"], "the transcripts have no spaces between their words")
        return DefaultMetrics(["wer", "cer"])
    words = UnicodeWords(None).tokenize
    if targets and all(len(words(text)) < _BLEU_ORDER for text in targets):
        return DefaultMetrics(["chrf", "bleu"], f"BLEU is 0 for targets of under {_BLEU_ORDER} words")
    step = max(len(targets) // _COMPARED_ROWS, 1)
    source = " ".join(sources[::step])
    target = " ".join(targets[::step])
    # By either measure alone, a translation into another script may seem short.
    is_summary = 2 * len(target) < len(source) and 2 * len(words(target)) < len(words(source))
    if is_summary and not translates:
        return DefaultMetrics(["rouge", "bleu", "chrf"], "the targets are much shorter than their sources")
    return DefaultMetrics(["bleu", "chrf"])


def with_deciding(metrics: Sequence[str], deciding: str | None) -> list[str]:
    """With the metric behind a key such as ``eval_news_rougeL``."""
    key = next((key for key in (*NAMES, *ROUGE_KEYS) if f"_{deciding}".endswith(f"_{key}")), "")
    name = "rouge" if key in ROUGE_KEYS else key
    is_own = any(f"_{deciding}".endswith(f"_{own.rpartition(':')[2]}") for own in metrics)
    is_missing = name and not is_own and name not in map(str.lower, metrics)
    return [*metrics, name] if is_missing else list(metrics)
