"""The mean of each score over several validation sets."""

from collections.abc import Mapping
from numbers import Real
from statistics import fmean

from ..types import LogLine

MEAN = "mean"
# The mean of the ends of intervals is no interval of the mean.
_WITHOUT_MEAN = ("_low", "_high", "rows", "_per_second", "_preparation_time", "_delta")


def names_a_mean(metric: str | None) -> bool:
    return (metric or "").removeprefix("eval_").startswith(f"{MEAN}_")


def mean_scores(by_set: Mapping[str, LogLine], prefix: str) -> LogLine:
    """Each set counts alike, whatever its size. Only scores that all of them have get a mean."""
    starts = {f"{prefix}_{name}_": metrics for name, metrics in by_set.items()}
    scores = [
        {key.removeprefix(start): value for key, value in metrics.items() if key.startswith(start)}
        for start, metrics in starts.items()
    ]
    return {
        f"{prefix}_{MEAN}_{key}": fmean(own[key] for own in scores)
        for key in scores[0]
        if not key.endswith(_WITHOUT_MEAN) and all(isinstance(own.get(key), Real) for own in scores)
    }
