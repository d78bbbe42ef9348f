"""What is kept of each row to find leaks, duplicates, copies and odd lengths: 17 bytes."""

import unicodedata
import zlib
from array import array
from hashlib import blake2b
from pathlib import Path

import numpy as np

from ..config.data import PromptSettings
from .example import Example
from .messages import text_of_answer

ROW = np.dtype([("source", "<u8"), ("target", "<u4"), ("source_size", "<u2"), ("target_size", "<u2"), ("copies", "?")])
_LARGEST_SIZE = 2**16 - 1
# What cannot be seen, and the dot that Turkish gives or takes with the case of an i.
_ALIKE = str.maketrans("\u0131", "i", "\u0307\u00ad\u200b\u200e\u200f\u2060\ufeff")


def plain(text: str) -> str:
    """Texts that differ only in case, spacing or how accents are stored are the same."""
    if text.isascii():
        return "".join(text.lower().split())
    return "".join(unicodedata.normalize("NFC", text).casefold().translate(_ALIKE).split())


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")


def _asked(example: Example) -> str:
    if example.turns is None:
        return plain(example.source)
    return "\0".join(plain(text_of_answer(turn)) for turn in example.turns)


def source_fingerprint(example: Example) -> int:
    clip = example.clip
    if clip is None:
        return _hash(_asked(example).encode(errors="replace"))
    # Two folders may each have a clip of one name.
    sound = clip.data or bytes(Path(clip.path or "").resolve())
    return _hash(sound + repr((clip.start or 0, clip.end, clip.task)).encode())


class FingerprintWriter:
    def __init__(self) -> None:
        self._sources = array("Q")
        self._targets = array("I")
        self._sizes = array("H")
        self._copies = bytearray()

    def add(self, example: Example) -> None:
        target = plain(example.references[0]) if example.references else ""
        if example.clip is None:
            source = _asked(example)
            self._sources.append(_hash(source.encode(errors="replace")))
        else:
            source = ""
            self._sources.append(source_fingerprint(example))
        self._targets.append(zlib.crc32(target.encode(errors="replace")))
        self._sizes.append(min(len(source), _LARGEST_SIZE))
        self._sizes.append(min(len(target), _LARGEST_SIZE))
        # A number or a sign is its own translation.
        self._copies.append(source == target and any(map(str.isalpha, source)))

    def rows(self) -> np.ndarray:
        rows = np.empty(len(self._sources), ROW)
        sizes = np.asarray(self._sizes)
        for name, values in zip(
            ROW.names or (), (self._sources, self._targets, sizes[::2], sizes[1::2], self._copies), strict=True
        ):
            rows[name] = np.asarray(values)
        return rows


def as_asked(sources: np.ndarray, prompt: PromptSettings) -> np.ndarray:
    """One source with another prefix, or for another language, is another row."""
    task = repr((plain(prompt.prefix), prompt.target_lang, prompt.task == "translate"))
    return sources ^ np.uint64(_hash(task.encode(errors="replace")))


def are_among(fingerprints: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Unlike ``np.isin``, with no copy of ``ordered``."""
    if not len(ordered):
        return np.zeros(len(fingerprints), bool)
    return ordered[np.searchsorted(ordered, fingerprints).clip(max=len(ordered) - 1)] == fingerprints
