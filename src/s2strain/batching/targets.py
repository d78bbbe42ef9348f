"""The targets of training rows, as ``generate`` would have to write them."""

import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..models.output_rules import Target
from ..types import IGNORED, Row
from .lengths import is_stored

SAMPLED_ROWS = 500
_ROWS_AT_ONCE = 4096
_COLUMNS = ("input_ids", "labels")


def _parts(dataset: object) -> Iterator[object]:
    if isinstance(dataset, Mapping | ConcatDataset):
        for own in dataset.values() if isinstance(dataset, Mapping) else dataset.datasets:
            yield from _parts(own)
    elif isinstance(dataset, Subset):
        yield from _parts(dataset.dataset)
    else:
        yield dataset


def spread(count: int) -> list[int]:
    # Not at even steps, which could miss one language of a corpus that alternates. The global seed is left alone.
    return sorted(random.Random(0).sample(range(count), min(count, SAMPLED_ROWS)))


def stored_rows(dataset: object, sampled: bool) -> Iterator[Row]:
    """Those that can be read without being built."""
    for part in _parts(dataset):
        if isinstance(part, list | tuple):
            yield from (part[row] for row in spread(len(part))) if sampled else part
        elif is_stored(part) and "labels" in part.column_names:
            shown = part.with_format(None, columns=[name for name in _COLUMNS if name in part.column_names])
            for batch in [shown[spread(len(part))]] if sampled else shown.iter(_ROWS_AT_ONCE):
                yield from (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def prepared_rows(dataset: object, sampled: bool) -> Iterator[Row]:
    """As ``stored_rows``, and the first of a stream, since rows from ``prepare_data`` are cheap to read."""
    yield from stored_rows(dataset, sampled)
    for part in _parts(dataset):
        if isinstance(part, Iterable) and not hasattr(part, "__len__"):
            yield from islice(part, SAMPLED_ROWS)


def _ids(cell: object) -> list[int]:
    """Empty for anything but a row of ids. A collator of the user's may take labels that are text."""
    ids = cell.tolist() if hasattr(cell, "tolist") else cell
    return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else []


def targets_of(rows: Iterable[object], decoder_only: bool) -> Iterator[Target]:
    """A conversation has one for each answer."""
    for row in rows:
        if not isinstance(row, Mapping):
            continue
        inputs = _ids(row.get("input_ids"))
        start = 0
        for is_target, run in groupby(_ids(row.get("labels")), lambda token: token != IGNORED):
            ids = list(run)
            if is_target:
                yield Target(ids, prompt=inputs[:start]) if decoder_only else Target(ids, source=inputs)
            start += len(ids)


def _flat(dataset: object, column: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Of Arrow rows, a block at a time: all ids, and each row's count of them."""
    import pyarrow.compute as pc

    for part in _parts(dataset):
        if is_stored(part) and column in part.column_names:
            for batch in part.select_columns(column).with_format("arrow").iter(_ROWS_AT_ONCE):
                yield pc.list_flatten(batch[column]).to_numpy(), pc.list_value_length(batch[column]).to_numpy()


def used_tokens(dataset: object) -> set[int]:
    """In the inputs or the labels of Arrow rows."""
    used: set[int] = set()
    for column in _COLUMNS:
        for ids, _ in _flat(dataset, column):
            used.update(np.unique(ids).tolist())
    return used - {IGNORED}


def longest_target(dataset: object) -> int:
    """Of stored rows."""
    lists = [part for part in _parts(dataset) if isinstance(part, list | tuple)]
    longest = max((len(target.ids) for part in lists for target in targets_of(part, False)), default=0)
    for ids, counts in _flat(dataset, "labels"):
        apart = np.insert(ids, np.cumsum(counts), IGNORED)
        gaps = np.flatnonzero(apart == IGNORED)
        longest = max(longest, int(np.diff(gaps, prepend=-1).max()) - 1)
    return longest
