"""How long each row's source and target are, found as cheaply as the data set allows."""

import sys
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeGuard, cast

import numpy as np
from tqdm.auto import tqdm

from ..errors import InputError, WrongTypeError, checking_input
from ..logs import get_logger
from ..types import Collator, IndexedRows, Row
from ..upstream.hooks import Feature, missing_hook
from ..upstream.internals import arrow_row_numbers

if TYPE_CHECKING:
    from datasets import Dataset

    from ..backends import Backend

_SAMPLED_ROWS = 32
GivenLengths = Sequence[float] | Sequence[Sequence[float]] | np.ndarray
"""One length, or one (source, target) pair, for each row."""


@dataclass(frozen=True)
class Lengths:
    source: np.ndarray
    target: np.ndarray

    @classmethod
    def of(cls, values: GivenLengths) -> "Lengths":
        """From one length, or one (source, target) pair, for each row."""
        with checking_input():
            array = np.asarray(values)
        if array.ndim == 1:
            array = np.stack([array, np.zeros_like(array)], axis=1)
        if array.shape[1:] != (2,) or array.dtype.kind not in "iuf" or not (array >= 0).all():
            raise InputError("Lengths must be one number, or one (source, target) pair, for each row; none negative.")
        if array.dtype.kind == "f":
            array = np.ceil(array)
        return cls(array[:, 0].astype(np.int32), array[:, 1].astype(np.int32))

    @classmethod
    def joined(cls, parts: Sequence["Lengths"]) -> "Lengths":
        return cls(np.concatenate([part.source for part in parts]), np.concatenate([part.target for part in parts]))

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice | np.ndarray) -> "Lengths":
        return Lengths(self.source[rows], self.target[rows])

    @property
    def total(self) -> int:
        return int(self.source.sum(dtype=np.int64) + self.target.sum(dtype=np.int64))

    @property
    def longest_output(self) -> int:
        """The longest target, or source if there are no targets."""
        return int(self.target.max()) or int(self.source.max())

    def checksum(self, earlier: int = 0) -> int:
        return zlib.crc32(self.target.astype("<i4").tobytes(), zlib.crc32(self.source.astype("<i4").tobytes(), earlier))

    def as_padded_by(self, collator: Collator) -> "Lengths":
        """The widths that one of transformers' collators would give each row on its own."""
        fixed = 0
        if getattr(collator, "padding", None) == "max_length":
            fixed = getattr(collator, "max_length", None) or 0
        multiple = getattr(collator, "pad_to_multiple_of", None) or 1
        if not fixed and multiple == 1:
            return self

        def padded(lengths: np.ndarray) -> np.ndarray:
            if not lengths.any():
                return lengths
            return -(-np.maximum(lengths, fixed) // multiple) * multiple

        return Lengths(padded(self.source), padded(self.target))

    def check_budget(self, max_tokens: int, first_row: int = 0) -> None:
        total = self.source + self.target
        over = int((total > max_tokens).sum())
        if over:
            row = int(total.argmax())
            raise InputError(
                f"Row {first_row + row} has {total[row]} tokens ({self.source[row]} source, {self.target[row]} "
                f"target), more than max_tokens_per_batch={max_tokens}; rows too large: {over}. "
                f"Truncate or drop them, or raise the budget to at least {total[row]}."
            )


def is_arrow(dataset: object) -> TypeGuard["Dataset"]:
    """Whether this is a ``datasets.Dataset``. If so, the user has imported that library already."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_stored(dataset: object) -> TypeGuard["Dataset"]:
    """Whether an Arrow table holds the rows just as the data set hands them out."""
    return is_arrow(dataset) and dataset.format["type"] != "custom"


def sampled_checksum(dataset: object, checksum: int = 0) -> int | None:
    """Of the tokens of a few rows, if they can be read without being built."""
    if not (is_stored(dataset) or isinstance(dataset, list | tuple)):
        return None
    for number in np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS, dtype=int).tolist():
        row = dataset[number]
        if not isinstance(row, Mapping):
            continue
        for name in ("input_ids", "labels"):
            ids = np.asarray(row.get(name))
            if ids.dtype.kind in "iu":
                checksum = zlib.crc32(ids.astype("<i8").tobytes(), checksum)
    return checksum


@dataclass(frozen=True)
class LengthReader:
    """Measures rows.

    Args:
        length_column: A column that holds each row's source length, or a (source, target) pair.
        exact: Prefer the tokens themselves to ``length_column``, as a token budget must.
        decoder_only: The labels lie over ``input_ids``, so they add no width.
        collate: Turns rows that hold no token ids yet into a batch.
    """

    length_column: str | None = None
    exact: bool = False
    decoder_only: bool = False
    collate: Collator | None = None

    def _source_column(self, columns: Container[str | None]) -> str | None:
        choices = [self.length_column, "input_ids", "input_values"]
        if self.exact:
            choices = ["input_ids", self.length_column]
        return next((name for name in choices if name in columns), None)

    def measure(self, dataset: IndexedRows, backend: "Backend | None" = None) -> Lengths:
        """Every rank of ``backend`` must call this, as they share the rows that have to be built."""
        if is_arrow(dataset) and reads_arrow_directly():
            lengths = self._from_table(dataset)
            if lengths is not None:
                return lengths[shown_rows(dataset)]
        if backend is None or isinstance(dataset, list | tuple):
            return self.measure_rows(dataset[row] for row in range(len(dataset)))
        share: Iterable[int] = range(backend.rank, len(dataset), backend.world_size)
        # disable=None draws only on a terminal.
        share = tqdm(share, "Measuring rows", delay=1, leave=False, disable=None if backend.rank == 0 else True)
        pairs = np.zeros((len(dataset), 2), np.int32)
        for rank, part in enumerate(backend.gather(self.measure_rows(dataset[row] for row in share))):
            pairs[rank :: backend.world_size] = np.stack([part.source, part.target], axis=1)
        return Lengths.of(pairs)

    def measure_rows(self, rows: Iterable[Row]) -> Lengths:
        return Lengths.of(np.fromiter(map(self._measure_row, rows), dtype=np.dtype((np.float32, 2))))

    def _measure_row(self, row: Row) -> tuple[float, float]:
        if isinstance(row, Mapping):
            column = self._source_column(row)
            source: float = _size(row.get(column or ""))
            if column is not None and column == self.length_column:
                given = np.ravel(row[column])
                if len(given) == 2:
                    return given[0], given[1]
                source = given[0]
            labels = row.get("labels")
            if (column is not None or labels is not None) and not isinstance(labels, str):
                return source, self._target_size(labels)
        if self.collate is None:
            raise InputError(
                "Cannot tell a row's length: it has neither 'input_ids' nor 'labels'. Tokenise the data set, or "
                "pass the lengths instead."
            )
        batch = self.collate([row])
        if not isinstance(batch, Mapping):
            return 0, 0
        collated = {name: batch[name][0] for name in ("input_ids", "labels") if name in batch}
        return _size(collated.get("input_ids")), self._target_size(collated.get("labels"))

    def _target_size(self, labels: object) -> int:
        return 0 if self.decoder_only else _size(labels)

    def _from_table(self, dataset: "Dataset") -> Lengths | None:
        """Of all the table's rows, whichever of them the data set shows."""
        import pyarrow as pa

        column = self._source_column(dataset.column_names)
        source: np.ndarray | None
        if column is not None and column == self.length_column:
            given = dataset.data.column(column)
            if pa.types.is_nested(given.type):
                return Lengths.of(given.combine_chunks().flatten().to_numpy().reshape(-1, 2))
            source = Lengths.of(given.to_numpy()).source
        elif is_stored(dataset):
            source = list_lengths(dataset, column)
        else:
            return None
        target = None if self.decoder_only else list_lengths(dataset, "labels")
        if source is None and target is None:
            return None
        zeros = np.zeros(dataset.data.num_rows, np.int32)
        return Lengths(*(zeros if side is None else side for side in (source, target)))


def _size(value: object) -> int:
    try:
        return len(cast(Sized, value))
    except TypeError:
        return int(value is not None)


@cache
def reads_arrow_directly() -> bool:
    missing = missing_hook(Feature.ARROW_LENGTHS)
    if missing is not None:
        get_logger().info(f"Rows are measured one by one: {missing}.")
    return missing is None


def shown_rows(dataset: "Dataset") -> np.ndarray | slice:
    """Which rows of its table a data set shows. Only if ``reads_arrow_directly``."""
    rows = arrow_row_numbers(dataset)
    return slice(None) if rows is None else rows


def list_lengths(dataset: "Dataset", column: str | None) -> np.ndarray | None:
    """The sizes of a column of lists, from Arrow's offsets alone; ``None`` for any other column."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if column not in dataset.column_names:
        return None
    values = dataset.data.column(column)
    if not isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return None
    return pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int32)


def as_lengths(data: Lengths | GivenLengths | IndexedRows) -> Lengths:
    """From lengths as a user gives them, or from a tokenised data set."""
    if isinstance(data, Lengths):
        return data
    if not hasattr(data, "__len__"):
        raise WrongTypeError(
            "A sampler needs a data set with a length. The trainer sorts streams within a buffer instead."
        )
    if len(data) and (is_arrow(data) or isinstance(data[0], Mapping)):
        return LengthReader().measure(cast(IndexedRows, data))
    return Lengths.of(cast(GivenLengths, data))
