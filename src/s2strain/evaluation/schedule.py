"""Which rows this rank evaluates, in which batches."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from ..backends import Backend
from ..batching.collate import BatchStats, Collate, TokenCounter, take_rows
from ..batching.lengths import Lengths
from ..batching.stream import windows
from ..generation.languages import Languages, rows_by_language
from ..models import Language
from ..types import Collator, IndexedRows, Inputs, Loader, Options, Row, Rows

_NO_ROWS = np.zeros(0, dtype=np.int64)
_STREAM_WINDOW = 1024


@dataclass(frozen=True)
class EvalSet:
    """What is behind a loader that the trainer built. ``raw`` has all columns, and ``dataset`` the model's."""

    raw: Rows
    dataset: Rows
    collate: Collator

    @property
    def streamed(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def indexed(self) -> IndexedRows:
        """``raw``, unless it is streamed."""
        return cast(IndexedRows, self.raw)

    @property
    def stream(self) -> Iterable[Row]:
        return cast(Iterable[Row], self.raw)


class EvalBatch(NamedTuple):
    inputs: Inputs
    stats: BatchStats
    rows: np.ndarray
    """Places in the output of the batch's leading rows. Empty for a filler."""
    languages: list[Language] | None = None


@dataclass(frozen=True)
class EvalSharder:
    """
    Args:
        rows_in_batch: Given the lengths of the rows that are left, from long to short, how many to take.
        in_order: Keep batches as a plain loader would make them.
        in_step: Every rank must run the same number of batches.
    """

    rank: int
    ranks: int
    batch_size: int
    rows_in_batch: Callable[[Lengths], int]
    in_order: bool
    in_step: bool

    def batches(self, count: int, lengths: Lengths | None, languages: list[Language] | None) -> list[np.ndarray]:
        wanted = range(self.ranks) if self.in_step else [self.rank]
        shares = {rank: self._share(count, lengths, languages, rank) for rank in wanted}
        own = shares[self.rank]
        return own + [_NO_ROWS] * (max(map(len, shares.values())) - len(own))

    def _share(
        self, count: int, lengths: Lengths | None, languages: list[Language] | None, rank: int
    ) -> list[np.ndarray]:
        if self.in_order or lengths is None:
            starts = range(rank * self.batch_size, count, self.ranks * self.batch_size)
            return [np.arange(start, min(start + self.batch_size, count)) for start in starts]
        batches, dealt = [], 0
        for rows in rows_by_language(languages).values() if languages else [np.arange(count)]:
            rows = rows[np.lexsort((-lengths.target[rows], -lengths.source[rows]))]
            # Dealt back and forth, so that every rank gets about the same cost.
            turn = (dealt + np.arange(len(rows))) % (2 * self.ranks)
            dealt += len(rows)
            rows = rows[np.minimum(turn, 2 * self.ranks - 1 - turn) == rank]
            left, start = lengths[rows], 0
            while start < len(rows):
                stop = start + self.rows_in_batch(left[start:])
                batches.append(rows[start:stop])
                start = stop
        return batches


@dataclass
class Schedule:
    """Has a length if it is known; progress callbacks take it for the loader."""

    collated: Iterator[EvalBatch]
    batches: int | None = None
    dataset: Rows | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[EvalBatch]:
        return self.collated

    def __len__(self) -> int:
        if self.batches is None:
            raise TypeError("The number of batches is not known.")
        return self.batches


def _eval_batch(
    batch: Inputs, rows: np.ndarray, counter: TokenCounter, languages: list[Language] | None, offset: int = 0
) -> EvalBatch:
    own = None if languages is None else [languages[row] for row in (rows.tolist() or [0])]
    return EvalBatch(*counter.open(batch), rows + offset, own)


def indexed_schedule(
    data: EvalSet,
    chosen: np.ndarray,
    lengths: Lengths | None,
    sharder: EvalSharder,
    collate: Collate,
    languages: Languages | None,
    loader_options: Options,
) -> Schedule:
    """``chosen`` are the rows to evaluate, and ``lengths`` theirs."""
    spoken = None if languages is None else [languages.of_row(data.indexed[row]) for row in chosen.tolist()]
    batches = sharder.batches(len(chosen), lengths, spoken)
    rows = [chosen[batch].tolist() or [int(chosen[0])] for batch in batches]
    loader = DataLoader(cast(Dataset[Row], data.dataset), batch_sampler=rows, collate_fn=collate, **loader_options)
    collated = (_eval_batch(batch, rows, collate.counter, spoken) for batch, rows in zip(loader, batches, strict=True))
    return Schedule(collated, len(batches), data.dataset)


def streamed_schedule(
    data: EvalSet,
    limit: int | None,
    measure: Callable[[list[Row]], Lengths],
    sharder: EvalSharder,
    collate: Collate,
    languages: Languages | None,
) -> Schedule:
    """Every rank reads the stream, and takes its share of one window of rows at a time."""

    def collated() -> Iterator[EvalBatch]:
        size = max(_STREAM_WINDOW // (sharder.batch_size * sharder.ranks), 1) * sharder.batch_size * sharder.ranks
        for number, window in enumerate(windows(islice(data.stream, limit), size)):
            spoken = None if languages is None else [languages.of_row(row) for row in window]
            for rows in sharder.batches(len(window), None if sharder.in_order else measure(window), spoken):
                batch = collate([window[row] for row in rows] or window[:1])
                yield _eval_batch(batch, rows, collate.counter, spoken, number * size)

    return Schedule(collated(), None, data.dataset)


def foreign_schedule(loader: Loader, counter: TokenCounter, backend: Backend, in_step: bool) -> Schedule:
    """A loader that the user built, batch for batch, without the rows that were repeated to even out the ranks."""
    rank, ranks = backend.rank, backend.world_size
    dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
    prepared = isinstance(getattr(loader, "dataloader", loader), DataLoaderShard | DataLoaderDispatcher)
    interleaved = isinstance(sampler, DistributedSampler)
    # A loader that gives all ranks the same batches has to be shared out here.
    whole = ranks > 1 and not prepared and not interleaved and _same_on_all_ranks(loader, backend)

    def collated() -> Iterator[EvalBatch]:
        seen = 0
        for number, batch in enumerate(loader):
            inputs, stats = counter.open(batch)
            size, own = stats.rows, np.arange(stats.rows)
            if interleaved:
                rows = (seen + own) * ranks + rank
                rows = rows[rows < len(cast(Sized, dataset))]
            elif whole:
                rows = seen + own if number % ranks == rank else _NO_ROWS
            else:
                rows = ((number * ranks + rank) << 24) + own
                inner: DataLoaderShard = getattr(loader, "dataloader", loader)
                if prepared and ranks > 1 and inner.end_of_dataloader and inner.remainder > 0 and _is_even(inner):
                    rows = rows[rank * size + own < inner.remainder]
            seen += size
            if 0 < len(rows) < size:
                inputs = take_rows(inputs, slice(len(rows)), size)
                stats = counter.count(inputs)
            if len(rows) or in_step:
                yield EvalBatch(inputs, stats, rows)

    try:
        return Schedule(collated(), len(cast(Sized, loader)), dataset)
    except TypeError:
        return Schedule(collated(), None, dataset)


def _is_even(loader: DataLoaderShard) -> bool:
    return getattr(loader.batch_sampler, "even_batches", True)


def _same_on_all_ranks(loader: Loader, backend: Backend) -> bool:
    with torch.random.fork_rng(devices=[]):
        first: Inputs = next(iter(loader), {})
    tensors = [value for value in first.values() if isinstance(value, torch.Tensor)]
    views = backend.gather([(tuple(value.shape), float(value.double().nan_to_num().sum())) for value in tensors])
    return all(view == views[0] for view in views)
