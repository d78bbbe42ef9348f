"""Compare systems with the first, on the same rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from . import bootstrap
from .bootstrap import RowStatistics
from .comparison import Estimate, RowChange
from .direction import lower_is_better


def estimates(systems: Mapping[str, list[RowStatistics]]) -> dict[str, dict[str, Estimate]]:
    found: dict[str, dict[str, Estimate]] = {}
    baseline: dict[str, tuple[float, np.ndarray]] = {}
    for name, metrics in systems.items():
        scores = {key: score for metric in metrics for key, score in metric.scores.items()}
        resamples = bootstrap.resampled(metrics)
        found[name] = {}
        for key, score in scores.items():
            estimate = Estimate(score, *bootstrap.interval(resamples[key]))
            if key in baseline:
                baseline_score, baseline_resamples = baseline[key]
                difference = score - baseline_score
                p_value = bootstrap.p_value(baseline_resamples, resamples[key], difference)
                estimate = replace(estimate, difference=difference, p_value=p_value)
            found[name][key] = estimate
        baseline = baseline or {key: (score, resamples[key]) for key, score in scores.items()}
    return found


def gained_and_lost(
    baseline: RowStatistics, system: RowStatistics, key: str, count: int, describe: Callable[[int, float], RowChange]
) -> tuple[list[RowChange], list[RowChange]]:
    effects = bootstrap.effects_of_rows(baseline, system, key)

    def most(gains: np.ndarray) -> list[RowChange]:
        rows = np.argsort(-gains, kind="stable")[:count].tolist()
        return [describe(row, float(effects[row])) for row in rows if gains[row] > 0]

    gains = -effects if lower_is_better(key) else effects
    return most(gains), most(-gains)
