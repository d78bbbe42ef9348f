"""Stretches of rows in which a source's length fits a neighbour's target better than its own."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_SHIFTS = (1, -1, 2, -2, 3, -3)
_ROWS_AT_ONCE = 2**18
# Of the usual length. It keeps "Yes." and "Jawohl!" from seeming odd.
SMOOTHING = 0.15
# In the logarithm of a length: twice the spread of translations.
_CLOSE = 0.3
_CLEARLY_BETTER = 0.1
_PENALTY = 3
# Rows that are in line speak for a shift no more often than against it. That bounds the odds of gaining a point.
_LOG_ODDS_OF_POINT = 0.6
_FALSE_ALARMS = 0.001


class Stretch(NamedTuple):
    start: int
    rows: int
    shift: int
    """From a source's row to its target's."""

    def is_mostly_in(self, other: "Stretch") -> bool:
        shared = min(self.start + self.rows, other.start + other.rows) - max(self.start, other.start)
        return 2 * shared > self.rows

    def describe(self, where: str) -> str:
        short, long = ("sources", "targets") if self.shift > 0 else ("targets", "sources")
        return (
            f"Sources and targets seem out of line from about {where}, for some {self.rows:,} rows or more. "
            f"There or a little before, the {short} lack {abs(self.shift)} line(s) or the {long} have too many."
        )


def shifted_stretches(source_sizes: np.ndarray, target_sizes: np.ndarray) -> Iterator[Stretch]:
    """In order. Where one side is longer, its last rows are left out."""
    count = min(len(source_sizes), len(target_sizes))
    if not count:
        return
    needed = math.log(count * len(_SHIFTS) / _FALSE_ALARMS) / _LOG_ODDS_OF_POINT
    for start in range(0, count, _ROWS_AT_ONCE):
        part = slice(start, min(start + _ROWS_AT_ONCE, count))
        sources = _relative(source_sizes[part])
        targets = _relative(target_sizes[part])
        found = []
        for shift in _SHIFTS:
            places = _first_run(_points(sources, targets, shift), needed)
            if places is not None:
                found.append(Stretch(start + places.start, len(places), shift))
        for stretch in sorted(found):
            # Where kinds of rows take turns, several shifts fit.
            if not any(stretch.is_mostly_in(other) for other in found if other is not stretch):
                yield stretch


def _relative(sizes: np.ndarray) -> np.ndarray:
    """Each side is set against its own mean, which a shift does not change."""
    logs = np.log(sizes + SMOOTHING * sizes.mean() + 1)
    return logs - logs.mean()


def _points(sources: np.ndarray, targets: np.ndarray, shift: int) -> np.ndarray:
    """How much each row speaks for the shift."""
    own = np.abs(targets - sources)
    shifted = np.abs(np.roll(targets, -shift) - sources)
    is_for = (shifted < _CLOSE) & (shifted < own - _CLEARLY_BETTER)
    is_against = (shifted >= _CLOSE) | (own < shifted - _CLEARLY_BETTER)
    return is_for - _PENALTY * is_against


def _first_run(points: np.ndarray, needed: float) -> range | None:
    """The first rows that gather ``needed`` points, up to where they have most."""
    totals = np.append(0, np.cumsum(points))
    gathered = totals - np.minimum.accumulate(totals)
    reached = int(np.argmax(gathered >= needed))
    if gathered[reached] < needed:
        return None
    spent = np.append(np.flatnonzero(gathered == 0), len(gathered))
    after = int(np.searchsorted(spent, reached))
    start = int(spent[after - 1])
    return range(start, start + int(np.argmax(gathered[start : spent[after]])))
