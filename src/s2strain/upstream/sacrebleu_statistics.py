"""sacrebleu counts matches row by row, and shows only their sum."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from .hooks import Feature, require_hooks

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric, Score


def row_statistics(
    metric: "Metric", predictions: Sequence[str], references: Sequence[Sequence[str]]
) -> list[list[int]]:
    require_hooks(Feature.SACREBLEU)
    # It takes one stream for each reference, with None where a row has fewer.
    return metric._extract_corpus_statistics(predictions, [list(stream) for stream in zip_longest(*references)])


def score_of(metric: "Metric", totals: list[int]) -> "Score":
    return metric._compute_score_from_stats(totals)
