"""Where sources and targets are out of line: a source's length fits a neighbour's target better than its own."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from .example import Example
from .fingerprints import plain
from .sources import RowSource
from .tokenised import usable_examples

_SHIFTS = (1, -1, 2, -2, 3, -3)
_ROWS_AT_ONCE = 2**18
_COMPARED_ROWS = 32
# Of the usual length, as for odd ratios.
_SMOOTHING = 0.15
# In the logarithm of a length. Nine translations in ten are this close to what their source suggests.
_CLOSE = 0.3
_CLEARLY_BETTER = 0.1
_PENALTY = 3
# Rows that are in line speak for a shift no more often than against it. That bounds the odds of gaining a point.
_LOG_ODDS_OF_POINT = 0.6
_FALSE_ALARMS = 0.001


class _Stretch(NamedTuple):
    start: int
    rows: int
    shift: int
    """From a source's row to its target's."""

    def is_mostly_in(self, other: "_Stretch") -> bool:
        shared = min(self.start + self.rows, other.start + other.rows) - max(self.start, other.start)
        return 2 * shared > self.rows


class Slip(NamedTuple):
    where: str
    rows: int
    shift: int

    def __str__(self) -> str:
        distance = f"{abs(self.shift)} row(s) {'later' if self.shift > 0 else 'earlier'}"
        return (
            f"Sources and targets seem out of line from about {self.where}. "
            f"For some {self.rows:,} rows, each source's length fits the target {distance}."
        )


def find_slip(source: RowSource, rows: np.ndarray, keep_all: bool) -> Slip | None:
    """``rows`` are its fingerprints. The source is read again only if their lengths show a slip."""
    stretch = next(_stretches(rows), None)
    if stretch is None:
        return None
    usable = usable_examples(source, keep_all, Counter())
    examples = list(islice(usable, stretch.start, stretch.start + _COMPARED_ROWS))
    if _follow_on(examples, stretch.shift):
        return None
    return Slip(examples[0].where or f"row {stretch.start + 1:,}", stretch.rows, stretch.shift)


def _stretches(rows: np.ndarray) -> Iterator[_Stretch]:
    if not len(rows):
        return
    needed = math.log(len(rows) * len(_SHIFTS) / _FALSE_ALARMS) / _LOG_ODDS_OF_POINT
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        sources = _relative(part["source_size"])
        targets = _relative(part["target_size"])
        found = []
        for shift in _SHIFTS:
            places = _first_run(_points(sources, targets, shift), needed)
            if places is not None:
                found.append(_Stretch(start + places.start, len(places), shift))
        for stretch in sorted(found):
            # Where kinds of rows take turns, several shifts fit.
            if not any(stretch.is_mostly_in(other) for other in found if other is not stretch):
                yield stretch


def _relative(sizes: np.ndarray) -> np.ndarray:
    """Each side is set against its own mean, which a shift does not change."""
    logs = np.log(sizes + _SMOOTHING * sizes.mean() + 1)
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


def _follow_on(examples: Sequence[Example], shift: int) -> bool:
    """In a dialogue, one row's answer is another's question, so its length fits for a good reason."""
    places = [place for place in range(len(examples)) if 0 <= place + shift < len(examples)]
    targets = [plain((example.references or [""])[0]) for example in examples]
    quoted = sum(targets[place + shift] in plain(examples[place].source) for place in places)
    return 2 * quoted > len(places)
