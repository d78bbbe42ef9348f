"""Compare systems with the first, on the same rows."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from . import bootstrap, weak_spots
from .bootstrap import RowStatistics
from .comparison import Comparison, Estimate, RowChange, WeakRow
from .direction import lower_is_better
from .scored import UNSEEN, Scored


@dataclass
class Contest:
    """The texts are those that were given, for all rows. ``references`` has each row's first."""

    scored: Mapping[str, Scored]
    predictions: Mapping[str, Sequence[str]]
    references: Sequence[str]
    sources: Sequence[str] | None

    def __post_init__(self) -> None:
        self._baseline = next(iter(self.scored))
        self._first = self.scored[self._baseline]

    def result(
        self, main_key: str, falling: Container[str], shown_rows: int, seen: np.ndarray | None, sources_are_text: bool
    ) -> Comparison:
        """``falling`` are keys for which lower is better, although their names do not say so."""
        first = self._first
        keys = [key for metric in first.statistics for key in metric.scores]
        if keys and main_key not in keys:
            main_key = keys[0]
        sign = -1 if main_key in falling or lower_is_better(main_key) else 1
        signatures = {
            name: own.signature + (f"|{bootstrap.SIGNATURE}" if own.statistics else "")
            for name, own in first.results.items()
        }
        comparison = Comparison(self._scores(seen), {}, {}, main_key, signatures, len(first.kept))
        if seen is not None:
            comparison = replace(comparison, seen_rows=int(seen[first.kept].sum()))
        if not keys:
            return comparison
        if len(self.scored) == 1:
            measured = self.sources if self.sources and sources_are_text else self.references
            return replace(
                comparison,
                worst=self._worst(main_key, sign, shown_rows),
                by_length=weak_spots.by_length(first.statistics, [measured[row] for row in first.kept]),
                length_of="source" if measured is self.sources else "reference",
            )
        for name in list(self.scored)[1:]:
            comparison.gained[name], comparison.lost[name] = self._gained_and_lost(name, main_key, sign, shown_rows)
        return comparison

    def _scores(self, seen: np.ndarray | None) -> dict[str, dict[str, Estimate]]:
        scores = _estimates(self.scored)
        others = {name: own.without(seen) for name, own in self.scored.items()}
        for name, own in _estimates({name: own for name, own in others.items() if own}).items():
            scores[name] |= {key + UNSEEN: estimate for key, estimate in own.items()}
        return scores

    def _statistics(self, name: str, key: str) -> RowStatistics:
        return next(metric for metric in self.scored[name].statistics if key in metric.scores)

    def _source(self, row: int) -> str | None:
        return self.sources[row] if self.sources else None

    def _worst(self, key: str, sign: int, count: int) -> list[WeakRow]:
        found = []
        for place, effect in weak_spots.worst_rows(self._statistics(self._baseline, key), key, sign, count):
            row = self._first.kept[place]
            prediction = self.predictions[self._baseline][row]
            found.append(WeakRow(row + 1, effect, self._source(row), self.references[row], prediction))
        return found

    def _gained_and_lost(self, name: str, key: str, sign: int, count: int) -> tuple[list[RowChange], list[RowChange]]:
        effects = bootstrap.effects_of_rows(self._statistics(self._baseline, key), self._statistics(name, key), key)

        def describe(place: int) -> RowChange:
            row = self._first.kept[place]
            texts = self.references[row], self.predictions[self._baseline][row], self.predictions[name][row]
            return RowChange(row + 1, float(effects[place]), self._source(row), *texts)

        def most(gains: np.ndarray) -> list[RowChange]:
            places = np.argsort(-gains, kind="stable")[:count].tolist()
            return [describe(place) for place in places if gains[place] > 0]

        gains = sign * effects
        return most(gains), most(-gains)


def _estimates(systems: Mapping[str, Scored]) -> dict[str, dict[str, Estimate]]:
    resamples = {name: bootstrap.resampled(own.statistics) for name, own in systems.items()}
    baseline = next(iter(systems), "")

    def estimate(name: str, key: str) -> Estimate:
        score = systems[name].values[key]
        own = resamples[name].get(key) if math.isfinite(score) else None
        found = Estimate(score, None, None) if own is None else Estimate(score, *bootstrap.interval(own))
        if name == baseline or key not in systems[baseline].values:
            return found
        difference = score - systems[baseline].values[key]
        theirs = resamples[baseline].get(key)
        if own is None or theirs is None or not math.isfinite(difference):
            return replace(found, difference=difference)
        return replace(found, difference=difference, p_value=bootstrap.p_value(theirs, own, difference))

    return {name: {key: estimate(name, key) for key in own.values} for name, own in systems.items()}
