"""``validation_size``: a part of the training rows, chosen by a hash of the source."""

import hashlib
import heapq
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache

from ..errors import InputError
from .example import Example, Examples

_HASHES = 2**64


def _hash(example: Example) -> int:
    """Sources that differ only in case, spacing or how accents are stored are the same."""
    texts = [turn["content"] for turn in example.turns] if example.turns else [example.source]
    plain = unicodedata.normalize("NFC", " ".join(" ".join(texts).casefold().split()))
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).digest(), "big")


def _bound_for(count: int, examples: Examples) -> int:
    """Below it lie the hashes of that many rows, and of any more that have the last one's source."""
    rows: Counter[int] = Counter()
    negated: list[int] = []
    for own in (_hash(example) for example in examples if example and example.is_usable):
        if own not in rows:
            heapq.heappush(negated, -own)
        rows[own] += 1
        if len(negated) > count:
            del rows[-heapq.heappop(negated)]
    for own in sorted(rows):
        count -= rows[own]
        if count <= 0:
            return own + 1
    return _HASHES


def one_side(read: Callable[[], Examples], size: float, is_validation: bool, name: str) -> Callable[[], Examples]:
    """``size`` is a number of rows, or below 1 a share."""

    @cache
    def bound() -> int:
        return int(size * _HASHES) if size < 1 else _bound_for(int(size), read())

    def read_side() -> Examples:
        sides: Counter[bool] = Counter()
        for example in read():
            # What cannot be used is counted once, with the training rows.
            is_held_out = example is not None and example.is_usable and _hash(example) < bound()
            sides[is_held_out] += example is not None and example.is_usable
            if is_held_out == is_validation:
                yield example
        if sides.total() and not sides[is_validation]:
            purpose, cure = ("validation", "Raise") if is_validation else ("training", "Lower")
            raise InputError(
                f"validation_size {size:g} leaves none of the {sides.total():,} rows of {name} for {purpose}. "
                f"{cure} it."
            )

    return read_side
