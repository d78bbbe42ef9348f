"""How ``prepare_data`` made a data set.

It is kept twice. The description survives ``map`` and ``select_columns``; a column survives a list, a stream and
Parquet. That column holds integers of one length, since a user's own loader may hand it to any collator.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..config.data import END
from ..config.keys import Values
from ..config.model import ModelUsage

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

COLUMN = "s2strain"
_MARK = "s2strain.prepare_data, format 1: "
_CELL_BYTES = 256
_ROWS_AT_ONCE = 4096
_STREAMED_ROWS = 1000
_STREAMED_SHARDS = 64


class Provenance(NamedTuple):
    """``kind`` names the kind of model, and ``keys`` are the config keys that it must be used with."""

    kind: str
    split: str
    keys: Values

    @property
    def usage(self) -> ModelUsage:
        return ModelUsage.of({"source_prefix": "", "truncation": END, **self.keys})

    def attach(self, dataset: "Dataset") -> "Dataset":
        import pyarrow as pa
        from datasets.fingerprint import generate_random_fingerprint

        text = json.dumps(self._asdict())
        cell = np.frombuffer(text.encode() + b" " * (-len(text) % _CELL_BYTES), "<i8").tolist()
        # All blocks share one buffer, so memory does not grow with the rows.
        block = pa.array([cell] * min(len(dataset), _ROWS_AT_ONCE))
        column = pa.chunked_array([block] * (len(dataset) // len(block) + 1))[: len(dataset)]
        marked = dataset.add_column(COLUMN, column, new_fingerprint=generate_random_fingerprint())
        marked.info.description = _MARK + text
        return marked


def provenance_of(dataset: object) -> Iterator[Provenance | None]:
    """One for each different part of the rows, and ``None`` for those that were made in another way."""
    seen = []
    for part in _parts(dataset):
        if part not in seen:
            seen.append(part)
            yield part


def _parts(dataset: object) -> Iterator[Provenance | None]:
    if isinstance(dataset, Mapping):
        for own in dataset.values():
            yield from _parts(own)
    elif isinstance(dataset, Subset):
        yield from _parts(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for own in dataset.datasets:
            yield from _parts(own)
    else:
        yield from _described(dataset) or _in_cells(_cells(dataset))


def _described(dataset: object) -> list[Provenance]:
    lines = str(getattr(getattr(dataset, "info", None), "description", "")).split("\n")
    return [Provenance(**json.loads(line.removeprefix(_MARK))) for line in lines if line.startswith(_MARK)]


def _cells(dataset: object) -> Iterable[object]:
    if isinstance(dataset, list | tuple) and dataset and _cell_of(dataset[0]) is not None:
        return map(_cell_of, dataset)
    if "datasets" not in sys.modules or COLUMN not in (getattr(dataset, "column_names", None) or ()):
        return [None]
    from datasets import Dataset, IterableDataset

    if isinstance(dataset, Dataset):
        batches = dataset.with_format("numpy", columns=[COLUMN]).iter(_ROWS_AT_ONCE)
        return (cell for batch in batches for cell in batch[COLUMN])
    return _streamed_cells(dataset) if isinstance(dataset, IterableDataset) else [None]


def _cell_of(row: object) -> object:
    return row.get(COLUMN) if isinstance(row, Mapping) else None


def _streamed_cells(stream: "IterableDataset") -> Iterator[object]:
    """Interleaved streams show in the first rows, and concatenated ones in the shards' first."""
    yield from map(_cell_of, islice(stream, _STREAMED_ROWS))
    count = min(stream.num_shards, _STREAMED_SHARDS)
    for index in range(1, count):
        yield from map(_cell_of, islice(stream.shard(count, index), 1))


def _in_cells(cells: Iterable[object]) -> Iterator[Provenance | None]:
    seen = set()
    for cell in cells:
        text = b"" if cell is None else np.asarray(cell, "<i8").tobytes()
        if text not in seen:
            seen.add(text)
            yield _parsed(text)


def _parsed(text: bytes) -> Provenance | None:
    try:
        return Provenance(**json.loads(text))
    except (ValueError, TypeError):
        return None
