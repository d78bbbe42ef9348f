"""One system's scores, from which its intervals and the scores of some of its rows follow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from . import bootstrap
from .bootstrap import RowStatistics
from .scorers import MetricResult, ScoredTexts, Scorer

UNSEEN = "_unseen"


@dataclass
class Scored:
    """``kept`` are the numbers of the rows that have a reference, and ``texts`` are theirs."""

    scorers: list[Scorer]
    texts: ScoredTexts
    kept: list[int]
    results: dict[str, MetricResult]

    @cached_property
    def values(self) -> dict[str, float]:
        return {key: value for own in self.results.values() for key, value in own.values.items()}

    @property
    def statistics(self) -> list[RowStatistics]:
        return [own.statistics for own in self.results.values() if own.statistics is not None]

    def intervals(self) -> dict[str, float]:
        ends = {}
        for key, resamples in bootstrap.resampled(self.statistics).items():
            ends[f"{key}_low"], ends[f"{key}_high"] = bootstrap.interval(resamples)
        return ends

    def without(self, seen: np.ndarray | None) -> "Scored | None":
        """``None`` unless ``seen``, which is about all rows, marks some of the kept ones and not all."""
        others = np.zeros(0, bool) if seen is None else ~seen[self.kept]
        if others.all() or not others.any():
            return None
        texts = self.texts.of_rows(np.flatnonzero(others).tolist())
        results = {}
        for scorer in self.scorers:
            whole = self.results[scorer.name]
            if whole.statistics is None:
                results[scorer.name] = scorer.function(texts)
            else:
                part = whole.statistics.of_rows(others)
                results[scorer.name] = MetricResult(part.scores, whole.signature, part)
        return Scored(self.scorers, texts, np.array(self.kept)[others].tolist(), results)
