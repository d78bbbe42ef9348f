"""Intervals and paired tests by resampling rows, with sacreBLEU's seed, draws and test statistic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000
SEED = 12345
SIGNATURE = f"bs:{RESAMPLES}|seed:{SEED}"


class RowStatistics(NamedTuple):
    """A corpus score is a function of sums over its rows, so a resample needs no text to be scored again."""

    rows: np.ndarray
    scores_of: Callable[[np.ndarray], dict[str, float]]

    @classmethod
    def of_means(cls, by_row: Mapping[str, np.ndarray]) -> "RowStatistics":
        """For scores that are the mean of the rows' own."""
        columns = list(by_row.values())
        rows = np.column_stack([*columns, np.ones(len(columns[0]))])
        return cls(rows, lambda totals: dict(zip(by_row, (totals[:-1] / totals[-1]).tolist(), strict=True)))

    def of_rows(self, chosen: np.ndarray) -> "RowStatistics":
        return self._replace(rows=self.rows[chosen])

    @property
    def scores(self) -> dict[str, float]:
        return self.scores_of(self.rows.sum(0))


def _times_drawn(rows: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(SEED)
    return (np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(RESAMPLES))


def resampled(metrics: Sequence[RowStatistics]) -> dict[str, np.ndarray]:
    """Each key's score in each resample. The draws depend on the number of rows alone, so systems are paired."""
    if not metrics:
        return {}
    table = np.hstack([metric.rows for metric in metrics]).astype(float)
    totals = np.array([counts.astype(float) @ table for counts in _times_drawn(len(table))])
    ends = np.cumsum([metric.rows.shape[1] for metric in metrics])
    found: dict[str, np.ndarray] = {}
    for metric, own in zip(metrics, np.split(totals, ends[:-1], axis=1), strict=True):
        scores = list(map(metric.scores_of, own))
        found |= {key: np.array([each[key] for each in scores]) for key in scores[0]}
    return found


def interval(scores: np.ndarray) -> tuple[float, float]:
    """The middle 95%."""
    ordered = np.sort(scores)
    outside = len(scores) // 40
    return float(ordered[outside]), float(ordered[-outside - 1])


def p_value(baseline: np.ndarray, system: np.ndarray, difference: float) -> float:
    """Ties count, unlike in sacreBLEU, which so finds that a system differs from itself."""
    gaps = np.abs(system - baseline)
    return (int((gaps - gaps.mean() >= abs(difference)).sum()) + 1) / (len(gaps) + 1)


def effects_of_rows(baseline: RowStatistics, system: RowStatistics, key: str) -> np.ndarray:
    """How the baseline's corpus score would change if that one row were the system's."""
    totals = baseline.rows.sum(0)
    before = baseline.scores[key]
    changes = system.rows - baseline.rows
    effects = np.zeros(len(changes))
    for row in np.flatnonzero(changes.any(1)):
        effects[row] = baseline.scores_of(totals + changes[row])[key] - before
    return effects
