"""Rows that leak, repeat, copy their source or have an odd length, judged against what is usual in their corpus."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from statistics import median

import numpy as np

from ..config.data import FLAWS
from .example import Example, Examples
from .fingerprints import are_among, plain
from .shifts import SMOOTHING
from .sources import RowSource
from .survey import Survey
from .tokenised import usable_examples

_COMPARED_ROWS = 256
_COMPARED_CHARACTERS = 1000
# Translations share about 0.3 of their trigrams, close languages 0.5, and corrections 0.8.
_LIKE_AN_EDIT = 0.65
_LEAST_ROWS = 30
_SAMPLED_ROWS = 100_000
# In the logarithm of the ratio. Translations have about 0.15, and summaries and answers 0.5 or more.
_WIDEST_SPREAD = 0.35
_DEVIATIONS = 4
_LEAST_FACTOR = 1.8
_ROWS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Flaws:
    """For each usable row of a corpus, one bit for each of ``FLAWS``."""

    bits: np.ndarray

    @classmethod
    def find(cls, survey: Survey, sources: np.ndarray, elsewhere: np.ndarray) -> "Flaws":
        """``sources`` are its rows' fingerprints, and ``elsewhere`` the sorted ones that would be a leak."""
        rows = survey.rows
        bits = _bit("duplicate") * _repeated(rows).view(np.uint8)
        if not _edits_its_sources(survey):
            bits |= _bit("copy") * rows["copies"].astype(np.uint8)
        lengths = _UsualLengths.of(rows)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            bits[part] |= _bit("leaked") * are_among(sources[part], elsewhere).view(np.uint8)
            if lengths is not None:
                bits[part] |= _bit("ratio") * lengths.are_odd(rows[part]).view(np.uint8)
        return cls(bits)

    def having(self, kinds: Collection[str]) -> np.ndarray:
        return self.bits & sum(map(_bit, {*kinds})) != 0

    def counts(self) -> dict[str, int]:
        return {"rows": len(self.bits), **{kind: int(self.having([kind]).sum()) for kind in FLAWS}}

    def examples(
        self, source: RowSource, kinds: Collection[str], keep_all: bool = False
    ) -> Iterator[tuple[Example, list[str]]]:
        """The rows that have any of ``kinds``, each with all of its own."""
        usable = usable_examples(source, keep_all, Counter())
        wanted = sum(map(_bit, {*kinds}))
        for bits, example in zip(self.bits.data, usable, strict=False):
            if bits & wanted:
                yield example, [kind for kind in FLAWS if bits & _bit(kind)]

    def without(self, source: RowSource, kinds: Collection[str], has_limit: bool) -> RowSource:
        """With ``has_limit`` only the first rows were looked at, so no others may take the dropped ones' place."""
        dropped = self.having(kinds)
        if not dropped.any():
            return source

        def read() -> Examples:
            row = 0
            for example in source.read():
                if has_limit and row == len(dropped):
                    return
                is_usable = example is not None and example.is_usable
                if not (is_usable and dropped[row]):
                    yield example
                row += is_usable

        return source._replace(
            read=read, identity=(source.identity, blake2b(np.packbits(dropped).tobytes()).hexdigest())
        )


def _bit(kind: str) -> int:
    return 1 << FLAWS.index(kind)


def _repeated(rows: np.ndarray) -> np.ndarray:
    """All but the first of the rows that have the same source and target."""
    pairs = rows["source"] ^ rows["target"]
    ordered = np.sort(pairs)
    shared = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    del ordered
    starts = range(0, len(pairs), _ROWS_AT_ONCE)
    repeated = np.concatenate(
        [np.zeros(0, bool), *(are_among(pairs[at : at + _ROWS_AT_ONCE], shared) for at in starts)]
    )
    places = np.flatnonzero(repeated)
    repeated[places[np.unique(pairs[places], return_index=True)[1]]] = False
    return repeated


def _trigrams(text: str) -> set[str]:
    own = f"  {plain(text[:_COMPARED_CHARACTERS])} "
    return {own[start : start + 3] for start in range(len(own) - 2)}


def _edits_its_sources(survey: Survey) -> bool:
    """As a corpus of corrections does, in which a right sentence stays as it is."""
    pairs = [pair for pair in zip(survey.sources, survey.targets, strict=True) if plain(pair[0]) != plain(pair[1])]
    trigrams: Sequence[tuple[set[str], set[str]]] = [
        (_trigrams(source), _trigrams(target)) for source, target in pairs[:: len(pairs) // _COMPARED_ROWS + 1]
    ]
    shares = [2 * len(source & target) / (len(source) + len(target)) for source, target in trigrams]
    return not shares or median(shares) > _LIKE_AN_EDIT


@dataclass(frozen=True)
class _UsualLengths:
    added: tuple[float, float]
    centre: float = 0.0
    bound: float = 0.0

    @classmethod
    def of(cls, rows: np.ndarray) -> "_UsualLengths | None":
        """``None`` where a target's length does not follow its source's."""
        sample = _sampled_pairs(rows)
        if len(sample) < _LEAST_ROWS:
            return None
        sources = sample["source_size"].astype(float)
        targets = sample["target_size"].astype(float)
        added = SMOOTHING * float(np.median(sources)), SMOOTHING * float(np.median(targets))
        ratios = cls(added).ratios(sample)
        spread = _spread(ratios)
        # Labels and short answers have about one length, whatever their source's.
        if spread > _WIDEST_SPREAD or _spread(np.log(targets + added[1])) < spread:
            return None
        return cls(added, float(np.median(ratios)), max(_DEVIATIONS * spread, np.log(_LEAST_FACTOR)))

    def ratios(self, rows: np.ndarray) -> np.ndarray:
        return np.log((rows["target_size"] + self.added[1]) / (rows["source_size"] + self.added[0]))

    def are_odd(self, rows: np.ndarray) -> np.ndarray:
        return (np.abs(self.ratios(rows) - self.centre) > self.bound) & ~rows["copies"] & (rows["target_size"] > 0)


def _sampled_pairs(rows: np.ndarray) -> np.ndarray:
    sample = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    return sample[~sample["copies"] & (sample["source_size"] > 0) & (sample["target_size"] > 0)]


def has_unrelated_lengths(rows: np.ndarray) -> bool:
    """Then no ratio is odd, however badly the rows are paired."""
    return len(_sampled_pairs(rows)) >= _LEAST_ROWS and _UsualLengths.of(rows) is None


def _spread(values: np.ndarray) -> float:
    """A standard deviation that outliers do not move."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values))))


def length_ratio(rows: np.ndarray) -> float | None:
    """Of a target to its source, where one follows the other."""
    lengths = _UsualLengths.of(rows)
    return None if lengths is None else round(float(np.exp(lengths.centre)), 3)
