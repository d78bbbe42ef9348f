"""Batch samplers that group rows by source and target length."""

import math
from collections.abc import Iterator

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from ..errors import InputError
from ..types import IndexedRows
from .lengths import GivenLengths, Lengths, as_lengths
from .plan import FILLER, EpochPlan, count_token_steps, plan_by_rows, plan_by_tokens


class DistributedSortishSampler(Sampler[list[int]]):
    """One rank's batches of like length, for ``DataLoader(batch_sampler=...)``.

    Each row appears on exactly one rank in an epoch, and all ranks get the same number of batches. A rank with nothing
    left gets a one-row filler, whose loss must be multiplied by zero: see ``is_filler``. The order depends only on
    ``seed`` and on the epoch given to ``set_epoch``.

    Args:
        data: A tokenised data set, one length for each row, or one (source, target) pair of lengths for each row.
        batch_size: Rows in a batch.
        max_tokens: Instead of ``batch_size``, a cap on a batch's padded source plus padded target tokens.
        num_replicas: The number of ranks; by default the process group's.
        rank: This rank; by default the process group's.
        drop_last: Leave out the rows, other ones in each epoch, that would not fill a batch on every rank.
            Has no effect with ``max_tokens``.
    """

    def __init__(
        self,
        data: IndexedRows | GivenLengths | Lengths,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if (batch_size is None) == (max_tokens is None):
            raise InputError("Give either batch_size or max_tokens.")
        self._size = batch_size or max_tokens or 0
        if self._size < 1:
            raise InputError(f"batch_size or max_tokens must be at least 1, but is {self._size}.")
        grouped = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if grouped else 1
        if rank is None:
            rank = dist.get_rank() if grouped else 0
        self.num_replicas = num_replicas
        self.rank = rank
        if not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank must be from 0 to num_replicas - 1 = {self.num_replicas - 1}, but is {self.rank}.")
        self.lengths: Lengths = as_lengths(data)
        self.batch_size = batch_size
        self.max_tokens = max_tokens
        self.seed = seed
        self.drop_last = drop_last
        self.epoch = 0
        self._plan: EpochPlan | None = None
        self._steps = self._count_steps()

    def _count_steps(self) -> int:
        rows = len(self.lengths)
        if rows == 0:
            raise InputError("The data set is empty: there is nothing to make batches from.")
        if self.max_tokens is not None:
            self.lengths.check_budget(self.max_tokens)
            return count_token_steps(self.lengths.source, self.lengths.target, self.max_tokens, self.num_replicas)
        per_step = self._size * self.num_replicas
        if self.drop_last and rows < per_step:
            raise InputError(
                f"drop_last leaves nothing of {rows} rows, as one step takes {per_step}. "
                "Turn dataloader_drop_last off or lower the batch size."
            )
        return rows // per_step if self.drop_last else math.ceil(rows / per_step)

    @property
    def plan(self) -> EpochPlan:
        if self._plan is None:
            self._plan = self._make_plan()
        return self._plan

    def _make_plan(self) -> EpochPlan:
        start = (self.lengths.source, self.lengths.target, np.random.default_rng([self.seed, self.epoch]))
        if self.max_tokens is None:
            return plan_by_rows(*start, self._size, self.num_replicas, self.drop_last)
        return plan_by_tokens(*start, self._size, self.num_replicas, self._steps)

    def set_epoch(self, epoch: int) -> None:
        """Call before each epoch, on every rank, to get that epoch's order."""
        if epoch != self.epoch:
            self.epoch = epoch
            self._plan = None

    def is_filler(self, step: int) -> bool:
        """Whether this rank's batch number ``step`` of the current epoch only keeps it in step with the others."""
        return bool(self.plan.steps[step, self.rank] == FILLER)

    def __iter__(self) -> Iterator[list[int]]:
        plan = self.plan
        return (plan.rows(step, self.rank) for step in range(self._steps))

    def __len__(self) -> int:
        return self._steps


class SortishSampler(DistributedSortishSampler):
    """Batches of like length for one process. The arguments are those of ``DistributedSortishSampler``."""

    def __init__(
        self,
        data: IndexedRows | GivenLengths | Lengths,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(
            data, batch_size, max_tokens=max_tokens, num_replicas=1, rank=0, seed=seed, drop_last=drop_last
        )
