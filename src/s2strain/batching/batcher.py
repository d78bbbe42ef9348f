"""Turns a run's options into samplers, collators and loaders."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedTokenizerBase

from ..backends import Backend
from ..errors import InputError
from ..logs import get_logger
from ..models import adapter_for
from ..types import Collator, IndexedRows, Inputs, Row, Rows
from ..upstream.internals import is_split_by_node
from .buckets import Buckets, choose_shapes
from .checks import check_same_columns
from .collate import Collate, TokenCounter
from .grouping import Capacity
from .lengths import GivenLengths, LengthReader, Lengths
from .loaders import row_loader, training_loader, worker_options
from .mixture import Concatenated, Mix
from .mixture_sampler import MixtureSampler
from .sampler import DistributedSortishSampler
from .stream import SortishStream

if TYPE_CHECKING:
    from ..arguments import Seq2SeqTrainingArguments


class BatchLimits(NamedTuple):
    rows: int
    """In this process's batch, over all its devices."""
    max_tokens: int | None
    """In one device's batch."""
    budget: int | None
    """The tokens in this process's batch, over all its devices."""


@dataclass
class Batcher:
    """
    Args:
        collator: The user's collator, asked how it pads.
        given_lengths: The training rows' lengths, if the user knows them.
    """

    args: "Seq2SeqTrainingArguments"
    backend: Backend
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase | None
    collator: Collator
    given_lengths: GivenLengths | Mapping[str, GivenLengths] | None = None

    def __post_init__(self) -> None:
        self.adapter = adapter_for(self.model)
        self.counter = TokenCounter(
            self.adapter.decoder_only, self.adapter.pad_token_id(self.tokenizer), self.adapter.loss_per_row
        )
        self.seed = self.args.seed if self.args.data_seed is None else self.args.data_seed

    def limits(self, batch_size: int, in_training: bool) -> BatchLimits:
        """``batch_size`` is upstream's, whose search for one that fits lowers the token budget in its place."""
        max_tokens = self.args.max_tokens_per_batch
        if max_tokens is not None and self.args.auto_find_batch_size and in_training:
            max_tokens = batch_size
        devices = self.backend.devices_per_process
        if max_tokens is None:
            return BatchLimits(batch_size * devices, None, None)
        max_tokens *= max(self.args.n_gpu, 1)
        return BatchLimits(batch_size * devices, max_tokens, max_tokens * devices)

    def length_reader(self, collate: Collator, exact: bool = True) -> LengthReader:
        return LengthReader(self.args.length_column_name, exact, self.counter.decoder_only, collate)

    def collate(self, collate: Collator, buckets: Buckets | None, max_tokens: int | None = None) -> Collate:
        packs_on_device = self.args.pack_batches and self.args.device.type != "cpu" and not self.backend.fixed_shapes
        return Collate(
            collate, self.counter, self.adapter.rotates_labels, max_tokens, buckets, finds_extents=packs_on_device
        )

    def buckets(self, lengths: Lengths | None, rows: int, max_tokens: int | None = None) -> Buckets | None:
        """``None`` unless the device compiles each shape."""
        if not self.backend.fixed_shapes:
            return None
        return Buckets(
            shapes=[] if lengths is None else choose_shapes(lengths, self.args.xla_buckets),
            rows=rows,
            max_tokens=max_tokens,
            row_multiple=self.backend.devices_per_process,
            pad_token_id=self.counter.pad_token_id or 0,
            decoder_only=self.counter.decoder_only,
            position_limit=self.adapter.position_limit,
            decoder_inputs=self.adapter.decoder_input_ids if self.adapter.rotates_labels else None,
        )

    def stock_collate(self, dataset: Rows, collate: Collator, batch_size: int) -> Collate:
        """For upstream's samplers, whose batches are as wide as the longest of some random rows."""
        if not self.backend.fixed_shapes or isinstance(dataset, IterableDataset):
            return self.collate(self.collator, self.buckets(None, batch_size))
        lengths = self._measure(dataset, collate, True, self.given_lengths)
        return self.collate(self.collator, self._unsorted_buckets(lengths, batch_size))

    def _unsorted_buckets(self, lengths: Lengths, batch_size: int) -> Buckets | None:
        groups = np.random.default_rng(0).permutation(len(lengths))
        starts = np.arange(0, len(lengths), batch_size)
        widest = Lengths(*(np.maximum.reduceat(side[groups], starts) for side in (lengths.source, lengths.target)))
        return self._announced(self.buckets(widest, batch_size), lengths)

    def sortish_loader(
        self, raw: Rows, dataset: Rows, collate: Collator, limits: BatchLimits
    ) -> tuple[DataLoader[Inputs], DistributedSortishSampler | SortishStream]:
        """``raw`` is ``dataset`` with all its columns."""
        batch_size, max_tokens, budget = limits
        exact = max_tokens is not None or self.backend.fixed_shapes
        if isinstance(dataset, IterableDataset):
            buckets = self.buckets(None, batch_size, max_tokens)
            stream = self._stream(dataset, self.length_reader(collate, exact), buckets, batch_size, budget)
            return training_loader(stream, self.collate(collate, buckets, budget), self.args, batch_size=None), stream
        lengths = self._measure(raw, collate, exact, self.given_lengths)
        buckets = self._announced(self.buckets(lengths, batch_size, max_tokens), lengths)
        sampler = DistributedSortishSampler(
            self._planned(lengths, buckets, max_tokens),
            None if budget else batch_size,
            max_tokens=budget,
            num_replicas=self.backend.world_size,
            rank=self.backend.rank,
            seed=self.seed,
            drop_last=self.args.dataloader_drop_last,
        )
        options = {"batch_sampler": sampler, **worker_options(self.args)}
        return training_loader(dataset, self.collate(collate, buckets, budget), self.args, **options), sampler

    def mixture_loader(
        self, raw: Mapping[str, Rows], corpora: Mapping[str, Rows], collate: Collator, limits: BatchLimits
    ) -> tuple[DataLoader[Inputs], MixtureSampler]:
        """``raw`` is ``corpora`` with all their columns."""
        check_same_columns(raw)
        # So that the order in which they are written down does not matter.
        raw = dict(sorted(raw.items()))
        dataset = Concatenated({name: corpora[name] for name in raw})
        args = self.args
        backend = self.backend
        batch_size, max_tokens, budget = limits
        sizes = {name: len(cast(IndexedRows, rows)) for name, rows in raw.items()}
        multiple = batch_size if args.dataloader_drop_last and not budget else 1
        weights = cast(dict[str, float] | None, args.dataset_weights)
        mix = Mix(sizes, weights, args.sampling_temperature, self.seed, multiple)
        lengths = Lengths.of(np.zeros(len(dataset), np.int32))
        buckets = None
        if args.sortish_sampler:
            lengths = self._measure_corpora(raw, collate, exact=max_tokens is not None or backend.fixed_shapes)
            buckets = self._announced(self.buckets(lengths, batch_size, max_tokens), lengths)
            lengths = self._planned(lengths, buckets, max_tokens)
        elif backend.fixed_shapes:
            buckets = self._unsorted_buckets(self._measure_corpora(raw, collate, exact=True), batch_size)
        capacity = Capacity(budget or batch_size, in_tokens=bool(budget))
        sampler = MixtureSampler(
            mix, lengths, capacity, args.sortish_sampler, backend.world_size, backend.rank, self.seed
        )
        counting = replace(self.collate(collate, buckets, budget), tracks_order=True, counts_each_row=True)
        return training_loader(dataset, counting, args, batch_sampler=sampler, **worker_options(args)), sampler

    def _measure_corpora(self, corpora: Mapping[str, Rows], collate: Collator, exact: bool) -> Lengths:
        given = self.given_lengths
        if given is not None and not isinstance(given, Mapping):
            raise InputError("For a mixture, train_lengths must be a dict with each corpus's lengths under its name.")
        return Lengths.joined(
            [self._measure(rows, collate, exact, (given or {}).get(name)) for name, rows in corpora.items()]
        )

    def _planned(self, lengths: Lengths, buckets: Buckets | None, max_tokens: int | None) -> Lengths:
        """The lengths that rows will have in a batch."""
        if buckets is None:
            return lengths
        padded = buckets.round_up(lengths)
        if max_tokens is None:
            return padded
        padded.check_budget(max_tokens)
        # Each device takes whole rows, so the tokens that no further row fits in are shared out among its rows.
        width = np.maximum(padded.source + padded.target, 1)
        rows = max_tokens // width * buckets.row_multiple
        needed = max_tokens * buckets.row_multiple // (rows + 1) + 1
        return Lengths(padded.source + np.maximum(needed - width, 0), padded.target)

    def _measure(self, dataset: Rows, collate: Collator, exact: bool, given: object) -> Lengths:
        dataset = cast(IndexedRows, dataset)
        if given is None:
            lengths = self.length_reader(collate, exact).measure(dataset, self.backend)
        else:
            lengths = Lengths.of(cast(GivenLengths, given))
        if len(lengths) != len(dataset):
            raise InputError(f"train_lengths has {len(lengths)} entries, but train_dataset has {len(dataset)} rows.")
        return lengths.as_padded_by(self.collator)

    def _stream(
        self, dataset: Rows, length_reader: LengthReader, buckets: Buckets | None, batch_size: int, budget: int | None
    ) -> SortishStream:
        def measure(rows: list[Row]) -> Lengths:
            lengths = length_reader.measure_rows(rows).as_padded_by(self.collator)
            return self._planned(lengths, buckets, buckets.max_tokens if buckets else None)

        rank = self.backend.rank
        ranks = self.backend.world_size
        if ranks > 1 and is_split_by_node(dataset):
            rank = 0
            ranks = 1
        return SortishStream(
            row_loader(dataset, self.args),
            measure,
            batch_size=batch_size,
            max_tokens=budget,
            buffer_size=self.args.sortish_buffer_size,
            rank=rank,
            ranks=ranks,
            seed=self.seed,
            drop_last=self.args.dataloader_drop_last,
        )

    @staticmethod
    def _announced(buckets: Buckets | None, lengths: Lengths) -> Buckets | None:
        if buckets is not None:
            get_logger().info(buckets.describe(lengths))
        return buckets
