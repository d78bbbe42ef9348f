"""Which rows of an evaluation were trained on, for a script whose rows are stored token ids.

A row's fingerprint is a polynomial hash of its source's characters, without case and spaces. Each token has the
hash of its own, so no row is decoded, and it does not matter where the text was cut into tokens.
"""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..batching.lengths import is_stored, sampled_checksum
from ..batching.mixture import is_mixture
from ..data.fingerprints import are_among
from ..types import IGNORED, IndexedRows, Rows

if TYPE_CHECKING:
    import pyarrow as pa

_BASE = 0x9E3779B97F4A7C15
_MODULUS = 2**64
_ROWS_AT_ONCE = 1024
# Above all characters. A token that is no text by itself stands for its number.
_OPAQUE = 0x110000


class _Column(NamedTuple):
    """The cells of some rows, end to end."""

    values: np.ndarray
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


class _Spellings:
    """For each token met so far, the hash of its characters and their number."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, pad: int | None) -> None:
        self._tokenizer = tokenizer
        self._pad = pad
        self._hashes = np.zeros(0, np.uint64)
        self._sizes = np.zeros(0, np.int64)

    def of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        missing = max(int(ids.max(initial=0)) + 1 - len(self._sizes), 0)
        self._hashes = np.pad(self._hashes, (0, missing))
        self._sizes = np.pad(self._sizes, (0, missing), constant_values=-1)
        for token in np.unique(ids[self._sizes[ids] < 0]).tolist():
            codes = self._codes(token)
            self._hashes[token] = sum(code * pow(_BASE, at, _MODULUS) for at, code in enumerate(codes)) % _MODULUS
            self._sizes[token] = len(codes)
        return self._hashes[ids], self._sizes[ids]

    def _codes(self, token: int) -> list[int]:
        if token == self._pad:
            return []
        if self._tokenizer is None or token >= self._known:
            return [_OPAQUE + token]
        text = str(self._tokenizer.decode([token]))
        if "\ufffd" in text:
            return [_OPAQUE + token]
        plain = unicodedata.normalize("NFD", text.removeprefix("##").casefold())
        return [ord(character) for character in plain if not character.isspace()]

    @cached_property
    def _known(self) -> int:
        return len(self._tokenizer or ())


class SeenTokens:
    """Remembers the fingerprints of the training rows, at eight bytes for each."""

    def __init__(self) -> None:
        self._about: object = None
        self._trained: np.ndarray | None = None
        self._spellings = _Spellings(None, None)

    def among(
        self, train: object, rows: Rows, tokenizer: PreTrainedTokenizerBase | None, pad: int | None, decoder_only: bool
    ) -> np.ndarray | None:
        """For each of ``rows``, whether ``train`` has its source. ``None`` unless both are stored ids."""
        given = list(train.values()) if is_mixture(train) else [train]
        if not all(map(_holds_ids, [rows, *given])):
            return None
        corpora = cast(list[IndexedRows], given)
        about = [(id(own), len(own), sampled_checksum(own)) for own in corpora]
        if self._trained is None or about != self._about:
            self._spellings = _Spellings(tokenizer, pad)
            self._trained = np.concatenate([self._fingerprints(own, decoder_only) for own in corpora])
            self._trained.sort()
            self._about = about
        return are_among(self._fingerprints(rows, decoder_only), self._trained)

    def _fingerprints(self, rows: Rows, decoder_only: bool) -> np.ndarray:
        found = []
        for ids, labels in _columns(rows, decoder_only):
            hashes, sizes = self._spellings.of(ids.values.clip(min=0))
            if labels is not None and np.array_equal(labels.lengths, ids.lengths):
                in_prompt = _before_last_answer(labels)
                hashes = hashes * in_prompt
            before = np.append(0, np.cumsum(sizes))
            places = before[:-1] - np.repeat(before[ids.starts], ids.lengths)
            powers = np.full(int(places.max(initial=0)) + 1, _BASE, np.uint64).cumprod()
            sums = np.append(np.uint64(0), np.cumsum(hashes * powers[places]))
            found.append(sums[ids.starts + ids.lengths] - sums[ids.starts])
        return np.concatenate(found)


def _before_last_answer(labels: _Column) -> np.ndarray:
    """A row that is labelled from its start has no prompt, and counts whole."""
    places = np.arange(len(labels.values))
    is_labelled = labels.values != IGNORED
    begins = is_labelled & ~np.append(False, is_labelled[:-1])
    last_begins = np.append(0, np.maximum.accumulate(np.where(begins, places, 0)))
    ends = labels.starts + labels.lengths
    last = last_begins[ends]
    return places < np.repeat(np.where(last > labels.starts, last, ends), labels.lengths)


def _holds_ids(rows: object) -> bool:
    if not (is_stored(rows) or isinstance(rows, list | tuple)) or not len(rows):
        return False
    first = rows[0]
    ids = np.asarray(first.get("input_ids") if isinstance(first, Mapping) else None)
    return ids.ndim == 1 and ids.dtype.kind in "iu"


def _columns(rows: Rows, decoder_only: bool) -> Iterator[tuple[_Column, _Column | None]]:
    """The ids of some rows at a time, with their labels if those lie over them."""
    if is_stored(rows):
        names = ["input_ids", *(["labels"] if decoder_only and "labels" in rows.column_names else [])]
        for table in rows.with_format("arrow", columns=names).iter(_ROWS_AT_ONCE):
            ids, *labels = (_of_arrow(table[name].combine_chunks()) for name in names)
            yield ids, next(iter(labels), None)
        return
    assert isinstance(rows, list | tuple)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        yield _of_lists(part, "input_ids"), _of_lists(part, "labels") if decoder_only else None


def _of_arrow(cells: "pa.Array") -> _Column:
    if not hasattr(cells, "value_lengths"):
        return _Column(np.zeros(0, np.int64), np.zeros(len(cells), np.int64))
    lengths = cells.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return _Column(cells.flatten().to_numpy(zero_copy_only=False).astype(np.int64), lengths)


def _of_lists(rows: Sequence[Mapping[str, object]], name: str) -> _Column:
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in (row.get(name) for row in rows)]
    lists = [cell if isinstance(cell, list | tuple) else () for cell in cells]
    return _Column(np.fromiter(chain.from_iterable(lists), np.int64), np.fromiter(map(len, lists), np.int64))
