"""Which rows this rank evaluates, in which batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DistributedSampler, IterableDataset

from ..backends import Backend
from ..batching.collate import Batch, BatchStats, Collate, TokenCounter, take_rows
from ..batching.lengths import Lengths, is_arrow, is_stored
from ..batching.stream import windows
from ..generation.languages import Languages, rows_by_language
from ..models import Language
from ..types import Collator, IndexedRows, Inputs, Loader, Row, Rows, TextRecord

NO_ROWS = np.zeros(0, dtype=np.int64)
_STREAM_WINDOW = 1024


@dataclass(frozen=True)
class EvalSet:
    """What is behind a loader that the trainer built. ``raw`` has all columns, and ``dataset`` the model's."""

    raw: Rows
    dataset: Rows
    collate: Collator
    user_collator: Collator

    @property
    def is_built_on_demand(self) -> bool:
        return not (self.streamed or is_stored(self.raw) or isinstance(self.raw, list | tuple))

    @property
    def has_stored_labels(self) -> bool:
        return not (self.streamed or self.is_built_on_demand) and "labels" in self.indexed[0]

    @property
    def table_columns(self) -> list[str]:
        return self.raw.column_names if is_arrow(self.raw) else []

    @property
    def model_rows(self) -> IndexedRows:
        return cast(IndexedRows, self.dataset)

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
    texts: list[TextRecord] | None = None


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
        return own + [NO_ROWS] * (max(map(len, shares.values())) - len(own))

    def _share(
        self, count: int, lengths: Lengths | None, languages: list[Language] | None, rank: int
    ) -> list[np.ndarray]:
        if self.in_order or lengths is None:
            starts = range(rank * self.batch_size, count, self.ranks * self.batch_size)
            return [np.arange(start, min(start + self.batch_size, count)) for start in starts]
        batches = []
        dealt = 0
        by_language = list(rows_by_language(languages or []).values())
        for rows in by_language or [np.arange(count)]:
            rows = rows[np.lexsort((-lengths.target[rows], -lengths.source[rows]))]
            # Dealt back and forth, so that every rank gets about the same cost.
            turn = (dealt + np.arange(len(rows))) % (2 * self.ranks)
            dealt += len(rows)
            rows = rows[np.minimum(turn, 2 * self.ranks - 1 - turn) == rank]
            left = lengths[rows]
            start = 0
            while start < len(rows):
                stop = start + self.rows_in_batch(left[start:])
                batches.append(rows[start:stop])
                start = stop
        return batches


class Schedule(NamedTuple):
    batches: Iterator[EvalBatch]
    size: int | None
    """The number of batches, if it is known."""


@dataclass(eq=False)
class CountedLoader:
    """For callbacks: the evaluation's loader, but with the number of batches that will really be run."""

    _loader: Loader
    _size: int

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Inputs]:
        return iter(self._loader)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_loader"), name)


def languages_of(rows: Iterable[Row], languages: Languages | None) -> list[Language] | None:
    if languages is None:
        return None
    return [languages.of_row(row) for row in rows]


def _eval_batch(batch: Inputs, rows: np.ndarray, counter: TokenCounter, languages: list[Language] | None) -> EvalBatch:
    if isinstance(batch, Batch) and batch.order is not None:
        rows = rows[batch.order]
    own = None if languages is None else [languages[row] for row in (rows.tolist() or [0])]
    return EvalBatch(*counter.open(batch), rows, own)


def _texts_of(row: Row) -> TextRecord:
    def is_text(value: object) -> bool:
        if isinstance(value, list | tuple) and value:
            value = value[0]
        return isinstance(value, str | None)

    if not isinstance(row, Mapping):
        return {}
    return {name: value for name, value in row.items() if is_text(value)}


def collated_window(
    rows: list[Row], places: np.ndarray, groups: list[np.ndarray], collate: Collate, languages: list[Language] | None
) -> Iterator[EvalBatch]:
    """Batches of rows that are in memory. Their texts travel with them, taken before a collator can pop them."""
    for group in groups:
        own = [rows[row] for row in group.tolist()]
        texts = {place: _texts_of(row) for place, row in zip(group.tolist(), own, strict=True)}
        batch = _eval_batch(collate(own or rows[:1]), group, collate.counter, languages)
        yield batch._replace(rows=places[batch.rows], texts=[texts[place] for place in batch.rows.tolist()])


def indexed_schedule(
    data: EvalSet,
    chosen: np.ndarray,
    lengths: Lengths,
    sharder: EvalSharder,
    collate: Collate,
    languages: Languages | None,
    load: Callable[[list[list[int]]], Iterator[Inputs]],
) -> Schedule:
    """``chosen`` are the stored rows to evaluate, and ``lengths`` theirs."""
    spoken = languages_of((data.indexed[row] for row in chosen.tolist()), languages)
    groups = sharder.batches(len(chosen), lengths, spoken)
    loaded = load([chosen[group].tolist() or [int(chosen[0])] for group in groups])
    batches = (_eval_batch(batch, group, collate.counter, spoken) for batch, group in zip(loaded, groups, strict=True))
    return Schedule(batches, len(groups))


def streamed_schedule(
    data: EvalSet,
    limit: int | None,
    measure: Callable[[list[Row]], Lengths],
    sharder: EvalSharder,
    collate: Collate,
    languages: Languages | None,
) -> Schedule:
    """Every rank reads the stream, and takes its share of one window of rows at a time."""

    def batches() -> Iterator[EvalBatch]:
        per_round = sharder.batch_size * sharder.ranks
        size = max(_STREAM_WINDOW // per_round, 1) * per_round
        for number, window in enumerate(windows(islice(data.stream, limit), size)):
            spoken = languages_of(window, languages)
            lengths = None if sharder.in_order else measure(window)
            groups = sharder.batches(len(window), lengths, spoken)
            yield from collated_window(window, number * size + np.arange(len(window)), groups, collate, spoken)

    return Schedule(batches(), None)


def foreign_schedule(loader: Loader, counter: TokenCounter, backend: Backend, in_step: bool) -> Schedule:
    """A loader that the user built, batch for batch, without the rows that were repeated to even out the ranks."""
    rank = backend.rank
    ranks = backend.world_size
    # torch-xla's loader holds accelerate's.
    inner: DataLoaderShard = getattr(loader, "dataloader", loader)
    prepared = isinstance(inner, DataLoaderShard | DataLoaderDispatcher)
    interleaved = isinstance(getattr(loader, "sampler", None), DistributedSampler)
    # A loader that gives all ranks the same batches has to be shared out here.
    whole = ranks > 1 and not prepared and not interleaved and _same_on_all_ranks(loader, backend)

    def collated() -> Iterator[EvalBatch]:
        seen = 0
        for number, batch in enumerate(loader):
            inputs, stats = counter.open(batch)
            size = stats.rows
            own = np.arange(size)
            if interleaved:
                rows = (seen + own) * ranks + rank
                rows = rows[rows < len(cast(Sized, getattr(loader, "dataset", None)))]
            elif whole:
                rows = seen + own if number % ranks == rank else NO_ROWS
            else:
                rows = ((number * ranks + rank) << 24) + own
                if prepared and ranks > 1 and inner.end_of_dataloader and inner.remainder > 0 and _is_even(inner):
                    rows = rows[rank * size + own < inner.remainder]
            seen += size
            if 0 < len(rows) < size:
                inputs = take_rows(inputs, slice(len(rows)), size)
                stats = counter.count(inputs)
            if len(rows) or in_step:
                yield EvalBatch(inputs, stats, rows)

    try:
        return Schedule(collated(), len(cast(Sized, loader)))
    except TypeError:
        return Schedule(collated(), None)


def _is_even(loader: DataLoaderShard) -> bool:
    return getattr(loader.batch_sampler, "even_batches", True)


def _same_on_all_ranks(loader: Loader, backend: Backend) -> bool:
    with torch.random.fork_rng(devices=[]):
        first: Inputs = next(iter(loader), {})
    values = first.values() if isinstance(first, Mapping) else first
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    views = backend.gather([(tuple(value.shape), float(value.double().nan_to_num().sum())) for value in tensors])
    return all(view == views[0] for view in views)
