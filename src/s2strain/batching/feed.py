"""One run's way through its training data: takes each step's batches, and knows where it is."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from ..backends import Backend
from ..logs import warn
from ..loss.step import MicroBatch, Step
from .collate import Counter, Tally
from .lengths import is_stored
from .sampler import DistributedSortishSampler
from .stream import SortishStream

Order = DistributedSortishSampler | SortishStream | None
# Each step's one collective adds a tally, then these, and last the requests to stop.
_BATCHES, _CHECKSUM, _HEFT = range(len(Tally._fields), len(Tally._fields) + 3)
# The collective adds integers, so heft travels in these fractions of 1.
_HEFT_UNIT = 2**20
_SAMPLED_ROWS = 32


def find_order(loader: Any) -> Order:
    """One of our samplers in a loader that the user built, whose fillers then get their zero weight too."""
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if isinstance(sampler, DistributedSortishSampler) else None


def describe(dataset: Any, order: Order, args: Any, batch_size: int, max_tokens: int | None) -> dict[str, Any]:
    """Everything that decides which rows a step trains on, under names that users know."""
    streamed = not hasattr(dataset, "__len__")
    settings = {
        "sampler": "sortish" if order is not None else args.train_sampling_strategy,
        "rows": None if streamed else len(dataset),
        "data checksum": None if streamed else _checksum(dataset, order),
        "batch size": None if max_tokens else batch_size,
        "max_tokens_per_batch": max_tokens,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "number of ranks": args.world_size,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "dataloader_drop_last": args.dataloader_drop_last,
    }
    if streamed:
        settings["dataloader_num_workers"] = max(args.dataloader_num_workers, 1)
    if isinstance(order, SortishStream):
        settings["sortish_buffer_size"] = args.sortish_buffer_size
    return settings


def _checksum(dataset: Any, order: Order) -> int:
    checksum = 0
    if isinstance(order, DistributedSortishSampler):
        checksum = order.lengths.checksum()
    if is_stored(dataset) or isinstance(dataset, list | tuple):
        for number in np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS, dtype=int).tolist():
            row = dataset[number]
            for name in ("input_ids", "labels"):
                if isinstance(row, Mapping) and (ids := np.asarray(row.get(name))).dtype.kind in "iu":
                    checksum = zlib.crc32(ids.astype("<i8").tobytes(), checksum)
    return checksum


class Feed:
    def __init__(self, order: Order, settings: dict[str, Any], counter: Counter, backend: Backend, args: Any) -> None:
        self._order, self._settings, self._counter, self._backend, self._args = order, settings, counter, backend, args
        self._epoch = self._batches = self._checksum = 0
        self._exhausted = False
        self._spare: MicroBatch | None = None

    @property
    def position(self) -> dict[str, Any]:
        epoch, batches = (self._epoch + 1, 0) if self._exhausted else (self._epoch, self._batches)
        return {"settings": self._settings, "epoch": epoch, "batches": batches, "stream_checksum": self._checksum}

    def resume(self, saved: dict[str, Any] | None, upstreams: tuple[int, int], sized: bool) -> tuple[int, int]:
        """Where to go on, given where upstream would. Refuses to repeat or skip data silently."""
        epoch, batches = upstreams
        if self._args.ignore_data_skip:
            return epoch if sized or saved is None else saved["epoch"], 0
        if saved is None:
            reordered = (
                " The rest of this epoch comes in sortish order, so some rows repeat and some wait for the next."
            )
            warn(
                "This checkpoint was not written by s2strain, so tokens_seen and samples_seen start from 0."
                + (reordered if batches and self._order is not None else "")
            )
            return epoch, batches
        changes = [
            f"{name} was {saved['settings'].get(name)} and is {value}"
            for name, value in self._settings.items()
            if saved["settings"].get(name) != value
        ]
        if changes:
            raise ValueError(
                f"Resuming would repeat or skip data, because {'; '.join(changes)}. Restore that, or set "
                "ignore_data_skip=True to go on regardless, from the start of an epoch."
            )
        if batches and self._settings["sampler"] == "group_by_length":
            warn("group_by_length cannot restore its order, so this epoch repeats some rows. sortish_sampler can.")
        if sized:
            return epoch, batches
        if isinstance(self._order, SortishStream) and saved["batches"] and self._is_shared(self._order):
            self._order.expect(saved["batches"], saved["stream_checksum"])
        return saved["epoch"], saved["batches"]

    def start_epoch(self, epoch: int, batches: int) -> None:
        self._epoch, self._batches, self._exhausted = epoch, batches, False
        if self._order is not None:
            self._order.set_epoch(epoch)

    def take(self, batches: Iterator[Any], wanted: int, stop_requested: bool) -> tuple[Step, Tensor] | None:
        """The next step and its totals over all ranks, or ``None`` at the end of the data."""
        if self._exhausted:
            return None
        taken = [self._open(batch) for batch in islice(batches, wanted)]
        own = Tally(*map(sum, zip(*(batch.tally for batch in taken if batch.counts), strict=True)))
        heft = round(_HEFT_UNIT * sum(batch.heft for batch in taken))
        totals = self._backend.sum_counts([*own, len(taken), self._checksum, heft, stop_requested])
        if isinstance(self._order, SortishStream):
            taken = self._agree_on_stream(self._order, taken, wanted, totals.cpu())
        if not taken:
            if self._epoch == self._batches == 0:
                raise ValueError("The training data gave no rows. Check its source and any filter applied to it.")
            self._exhausted = True
            return None
        return self._step(taken, own, totals), totals

    def _open(self, batch: Any) -> MicroBatch:
        inputs, tally = self._counter.open(batch)
        filler, heft = False, 1.0
        if isinstance(self._order, SortishStream):
            filler, heft, self._checksum = self._order.receipt(self._batches)
        elif self._order is not None:
            filler, heft = self._order.is_filler(self._batches), self._order.plan.heft[self._batches, self._order.rank]
        self._batches += 1
        if tally.loss_terms == 0 and isinstance(inputs.get("labels"), Tensor):
            # A mean over no tokens is NaN even at weight zero, so give it some.
            inputs["labels"] = inputs["labels"].clamp(min=0)
        self._backend.shard(inputs)
        return MicroBatch(inputs, tally, counts=not filler, heft=heft)

    def _is_shared(self, stream: SortishStream) -> bool:
        return stream.ranks == self._backend.world_size

    def _agree_on_stream(
        self, stream: SortishStream, taken: list[MicroBatch], wanted: int, totals: Tensor
    ) -> list[MicroBatch]:
        """All ranks take a whole step for as long as one of them has data."""
        if self._is_shared(stream) and int(totals[_CHECKSUM]) != self._checksum * stream.ranks:
            raise ValueError(
                "The ranks read different rows from the training stream. Each must see the same stream (seed its "
                "shuffle), or its own share from datasets.distributed.split_dataset_by_node."
            )
        if int(totals[_BATCHES]) == 0:
            return []
        if taken:
            self._spare = MicroBatch(dict(taken[-1].inputs), taken[-1].tally, counts=False)
        if self._spare is None:
            raise ValueError("This rank's share of the training stream has no rows left: use fewer ranks.")
        if not self._is_shared(stream):
            self._batches += wanted - len(taken)
        return taken + [self._spare._replace(inputs=dict(self._spare.inputs)) for _ in range(wanted - len(taken))]

    def _step(self, taken: list[MicroBatch], own: Tally, totals: Tensor) -> Step:
        terms: int | Tensor = own.loss_terms
        ranks = self._backend.world_size if self._args.average_tokens_across_devices else 1
        if ranks > 1:
            terms = totals[Tally._fields.index("loss_terms")]
            terms = int(terms) if terms.device.type == "cpu" else terms
        num_items = self._backend.scalar(max(terms, 1)) if isinstance(terms, int) else terms.clamp(min=1)
        # DeepSpeed has stepped before its gradients could be scaled.
        weighs = self._order is not None and self._args.weigh_steps_by_tokens and not self._args.deepspeed_plugin
        heft = totals[_HEFT] / totals[_BATCHES] / _HEFT_UNIT if weighs else None
        return Step(taken, terms, ranks, num_items, heft)
