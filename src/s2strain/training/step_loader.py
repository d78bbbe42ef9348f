"""One run's way through its training data: takes each step's batches, and knows where it is."""

from collections.abc import Iterator, Sized
from itertools import islice

import numpy as np
from torch import Tensor

from ..arguments import Seq2SeqTrainingArguments
from ..backends import Backend
from ..batching.batcher import BatchLimits
from ..batching.collate import Batch, TokenCounter
from ..batching.lengths import sampled_checksum
from ..batching.mixture import Mix, is_mixture
from ..batching.mixture_sampler import MixtureSampler
from ..batching.sampler import DistributedSortishSampler
from ..batching.stream import SortishStream
from ..errors import InputError
from ..logs import warn
from ..packing.extents import KnownExtents
from ..state import DataPosition
from ..types import Inputs, Loader, Rows
from .step import MicroBatch, OptimizerStep, StepTotals, real_stats

Order = DistributedSortishSampler | SortishStream | None


def find_order(loader: Loader) -> Order:
    """One of our samplers in a loader that the user built, whose fillers then get their zero weight too."""
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, DistributedSortishSampler) else None


def describe_batches(
    dataset: Rows | None, order: Order, args: Seq2SeqTrainingArguments, limits: BatchLimits
) -> dict[str, object]:
    """Everything that decides which rows a step trains on, under names that users know."""
    sized = order.lengths if isinstance(order, MixtureSampler) else dataset
    rows = len(sized) if isinstance(sized, Sized) else None
    settings: dict[str, object] = {
        "sampler": "sortish" if _sorts(order) else args.train_sampling_strategy,
        "rows": rows,
        "data checksum": None if rows is None else _checksum(dataset, order),
        "batch size": None if limits.max_tokens else limits.rows,
        "max_tokens_per_batch": limits.max_tokens,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "number of ranks": args.world_size,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "dataloader_drop_last": args.dataloader_drop_last,
    }
    if rows is None:
        settings["dataloader_num_workers"] = max(args.dataloader_num_workers, 1)
    if isinstance(order, SortishStream):
        settings["sortish_buffer_size"] = args.sortish_buffer_size
    if isinstance(order, MixtureSampler):
        mix = order.mix
        settings["the mix"] = ", ".join(map("{} of {} rows from {}".format, mix.quotas, mix.sizes, mix.names))
    return settings


def _sorts(order: Order) -> bool:
    if isinstance(order, MixtureSampler):
        return order.sortish
    return order is not None


def _checksum(dataset: Rows | None, order: Order) -> int:
    checksum = 0
    if isinstance(order, DistributedSortishSampler):
        checksum = order.lengths.checksum()
    corpora = [dataset]
    if isinstance(order, MixtureSampler) and is_mixture(dataset):
        corpora = [dataset[name] for name in sorted(dataset)]
    for rows in corpora:
        sampled = sampled_checksum(rows, checksum)
        if sampled is not None:
            checksum = sampled
    return checksum


class StepLoader:
    def __init__(
        self,
        order: Order,
        settings: dict[str, object],
        counter: TokenCounter,
        backend: Backend,
        args: Seq2SeqTrainingArguments,
        sized: bool,
    ) -> None:
        self._order = order
        self._settings = settings
        self._counter = counter
        self._backend = backend
        self._args = args
        self.sized = sized
        self._epoch = 0
        self._batches = 0
        self._checksum = 0
        self._exhausted = False
        self._filler: MicroBatch | None = None

    @property
    def mix(self) -> Mix | None:
        return self._order.mix if isinstance(self._order, MixtureSampler) else None

    @property
    def position(self) -> DataPosition:
        epoch = self._epoch
        batches = self._batches
        if self._exhausted:
            epoch += 1
            batches = 0
        return {"settings": self._settings, "epoch": epoch, "batches": batches, "stream_checksum": self._checksum}

    def resume(self, saved: DataPosition | None, upstreams: tuple[int, int]) -> tuple[int, int]:
        """Where to go on, given where upstream would. Refuses to repeat or skip data silently."""
        epoch, batches = upstreams
        if self._args.ignore_data_skip:
            if saved is not None and not self.sized:
                epoch = saved["epoch"]
            return epoch, 0
        if saved is None:
            message = "This checkpoint was not written by s2strain, so tokens_seen and samples_seen start from 0."
            if batches and self._order is not None:
                message += (
                    " The rest of this epoch comes in sortish order, so some rows repeat and some wait for the next."
                )
            warn(message)
            return epoch, batches
        changes = [
            f"{name} was {saved['settings'].get(name)} and is {value}"
            for name, value in {"the mix": None, **self._settings}.items()
            if saved["settings"].get(name) != value
        ]
        if changes:
            raise InputError(
                f"Resuming would repeat or skip data, because {'; '.join(changes)}. Restore that, or set "
                "ignore_data_skip=True to go on regardless, from the start of an epoch."
            )
        if batches and self._settings["sampler"] == "group_by_length":
            warn("group_by_length cannot restore its order, so this epoch repeats some rows. sortish_sampler can.")
        if self.sized:
            return epoch, batches
        if isinstance(self._order, SortishStream) and saved["batches"] and self._is_shared(self._order):
            self._order.expect(saved["batches"], saved["stream_checksum"])
        return saved["epoch"], saved["batches"]

    def start_epoch(self, epoch: int, batches: int) -> None:
        self._epoch = epoch
        self._batches = batches
        self._exhausted = False
        if self._order is not None:
            self._order.set_epoch(epoch)

    def take(self, batches: Iterator[Inputs], wanted: int, stop_requested: bool) -> OptimizerStep | None:
        """The next step, or ``None`` at the end of the data."""
        if self._exhausted:
            return None
        taken = [self._open(batch) for batch in islice(batches, wanted)]
        totals = StepTotals.gather(taken, self._checksum, stop_requested, self._backend)
        if isinstance(self._order, SortishStream):
            taken = self._agree_on_stream(self._order, taken, wanted, totals.read())
        if not taken:
            if self._epoch == self._batches == 0:
                raise InputError("The training data gave no rows. Check its source and any filter applied to it.")
            self._exhausted = True
            return None
        return self._step(taken, totals)

    def _open(self, batch: Inputs) -> MicroBatch:
        inputs, stats = self._counter.open(batch)
        corpus_tokens = self._corpus_tokens(batch)
        filler = False
        weight = 1.0
        if isinstance(self._order, SortishStream):
            filler, weight, self._checksum = self._order.info(self._batches)
        elif self._order is not None:
            filler = self._order.is_filler(self._batches)
            weight = self._order.plan.step_weight[self._batches, self._order.rank]
        self._batches += 1
        if stats.loss_terms == 0 and isinstance(inputs.get("labels"), Tensor):
            # A mean over no tokens is NaN even at weight zero, so give it some.
            inputs["labels"] = inputs["labels"].clamp(min=0)
        self._backend.shard(inputs)
        extents = KnownExtents(batch.extents, inputs) if isinstance(batch, Batch) else None
        return MicroBatch(inputs, stats, filler, weight, corpus_tokens, extents)

    def _corpus_tokens(self, batch: Inputs) -> list[int]:
        order = self._order
        if not isinstance(order, MixtureSampler):
            return []
        rows = order.plan.rows(self._batches, order.rank)
        tokens = getattr(batch, "row_tokens", None) or []
        counts = np.zeros(len(order.mix.names), np.int64)
        if not order.is_filler(self._batches):
            # A collator that packs rows together leaves only the batch's sum to share out.
            each = tokens if len(tokens) == len(rows) else round(sum(tokens) / len(rows))
            np.add.at(counts, order.mix.corpus_of(rows), each)
        return counts.tolist()

    def _is_shared(self, stream: SortishStream) -> bool:
        return stream.ranks == self._backend.world_size

    def _agree_on_stream(
        self, stream: SortishStream, taken: list[MicroBatch], wanted: int, totals: StepTotals
    ) -> list[MicroBatch]:
        """All ranks take a whole step for as long as one of them has data."""
        if self._is_shared(stream) and totals.stream_checksum != self._checksum * stream.ranks:
            raise InputError(
                "The ranks read different rows from the training stream. Each must see the same stream (seed its "
                "shuffle), or its own share from datasets.distributed.split_dataset_by_node."
            )
        if totals.batches == 0:
            return []
        if taken:
            self._filler = MicroBatch(dict(taken[-1].inputs), taken[-1].stats, True, extents=taken[-1].extents)
        if self._filler is None:
            raise InputError("This rank's share of the training stream has no rows left: use fewer ranks.")
        if not self._is_shared(stream):
            self._batches += wanted - len(taken)
        return taken + [self._filler._replace(inputs=dict(self._filler.inputs)) for _ in range(wanted - len(taken))]

    def _step(self, taken: list[MicroBatch], totals: StepTotals) -> OptimizerStep:
        ranks = 1
        terms: int | Tensor = real_stats(taken).loss_terms
        if self._args.average_tokens_across_devices and self._backend.world_size > 1:
            ranks = self._backend.world_size
            terms = totals.global_loss_terms
        num_items = self._backend.scalar(max(terms, 1)) if isinstance(terms, int) else terms.clamp(min=1)
        step = OptimizerStep(taken, totals, terms, ranks, num_items)
        if _sorts(self._order) and self._args.weigh_steps_by_tokens:
            step.step_weight = totals.mean_step_weight
        return step
