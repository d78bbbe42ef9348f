"""SentencePiece's table of replacements, which turns a line break into a space and "²" into "2"."""

from collections.abc import Iterable

import numpy as np

# It is a Darts-clone trie: its size, then units of 32 bits, then the replacements.
_HEADER = 4
_HAS_LEAF = 1 << 8
_LABEL = (1 << 31) | 0xFF


def sparing(charsmap: bytes, characters: Iterable[str]) -> bytes:
    """The table without its rules for these characters."""
    size = int.from_bytes(charsmap[:_HEADER], "little")
    if not size:
        return charsmap
    units = np.frombuffer(charsmap, "<u4", size // 4, _HEADER).copy()
    for character in characters:
        place = _find(units, character.encode())
        if place is not None:
            units[place] = int(units[place]) & ~_HAS_LEAF
    return charsmap[:_HEADER] + units.tobytes() + charsmap[_HEADER + size :]


def _find(units: np.ndarray, key: bytes) -> int | None:
    place = 0
    for byte in key:
        place ^= _offset(int(units[place])) ^ byte
        if place >= len(units) or int(units[place]) & _LABEL != byte:
            return None
    return place


def _offset(unit: int) -> int:
    return (unit >> 10) << ((unit & (1 << 9)) >> 6)
