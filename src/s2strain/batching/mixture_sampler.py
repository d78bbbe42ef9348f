"""Batches from a mixture. Rows are sorted only between the places where a corpus starts over, so none comes early."""

import math
from itertools import pairwise

import numpy as np

from .grouping import Capacity, group, split_to_count
from .lengths import Lengths
from .mixture import Mix
from .plan import FILLER, SPARE_BATCHES, EpochPlan, by_cost, step_weights
from .sampler import DistributedSortishSampler

Stretch = list[np.ndarray]
"""Batches that may be trained in any order."""


class MixtureSampler(DistributedSortishSampler):
    """An epoch is one round of ``mix``. Under a token budget, batches that overflow an epoch begin the next."""

    def __init__(
        self, mix: Mix, lengths: Lengths, capacity: Capacity, sortish: bool, ranks: int, rank: int, seed: int
    ) -> None:
        self.mix = mix
        self.sortish = sortish
        self._capacity = capacity
        self._rewind()
        if capacity.in_tokens:
            super().__init__(lengths, max_tokens=capacity.size, num_replicas=ranks, rank=rank, seed=seed)
        else:
            super().__init__(lengths, capacity.size, num_replicas=ranks, rank=rank, seed=seed)

    def _rewind(self) -> None:
        self._next_epoch = 0
        self._next_round = 0
        self._waiting: list[Stretch] = []

    def _count_steps(self) -> int:
        rows = int(self.mix.quotas.sum())
        if not self._capacity.in_tokens:
            return math.ceil(rows / (self._size * self.num_replicas))
        self.lengths.check_budget(self._size)
        batches = sum(map(len, self._round(0)))
        return math.ceil(min(int(batches * SPARE_BATCHES), rows) / self.num_replicas)

    def _round(self, number: int) -> list[Stretch]:
        rows, restarts = self.mix.draw(number)
        source = self.lengths.source
        target = self.lengths.target
        rng = np.random.default_rng([self.seed, number, 2])
        block = self._capacity.rows(int(source[rows].mean() + target[rows].mean()))
        # A batch's worth of rows around each restart stays in the order in which it was drawn.
        in_order = np.full(math.ceil(len(rows) / block), not self.sortish)
        in_order[restarts // block] = True
        edges = [0, *(np.flatnonzero(np.diff(in_order)) + 1).tolist(), len(in_order)]
        stretches: list[Stretch] = []
        for start, stop in pairwise(edges):
            own = rows[start * block : stop * block]
            if in_order[start]:
                stretches += ([batch] for batch in np.split(own, self._capacity.cuts(source[own], target[own])))
            else:
                order, bounds = group(source[own], target[own], self._capacity, rng)
                stretches.append(np.split(own[order], bounds[1:-1]))
        return stretches

    def _stretches(self, epoch: int) -> list[Stretch]:
        if not self._capacity.in_tokens:
            return self._round(epoch)
        if epoch < self._next_epoch:
            self._rewind()
        while self._next_epoch <= epoch:
            taken = self._take(len(self) * self.num_replicas)
            self._next_epoch += 1
        return taken

    def _take(self, room: int) -> list[Stretch]:
        if sum(map(len, self._waiting)) < room:
            self._waiting += self._round(self._next_round)
            self._next_round += 1
        taken = []
        left = []
        for stretch in self._waiting:
            taken.append(stretch[:room])
            left.append(stretch[room:])
            room -= len(taken[-1])
        self._waiting = list(filter(None, left))
        return list(filter(None, taken))

    def _make_plan(self) -> EpochPlan:
        stretches = self._stretches(self.epoch)
        ranks = self.num_replicas
        batches = [batch for stretch in stretches for batch in stretch]
        order = np.concatenate(batches)
        bounds = np.cumsum([0, *map(len, batches)])
        edges = bounds[np.cumsum([0, *map(len, stretches)])]
        if self._capacity.in_tokens:
            bounds = split_to_count(bounds, len(self) * ranks)
        rng = np.random.default_rng([self.seed, self.epoch, 3])
        table = np.full(len(self) * ranks, FILLER)
        table[: len(bounds) - 1] = np.arange(len(bounds) - 1)
        for start, stop in pairwise(bounds.searchsorted(edges).tolist()):
            if stop - start > 1:
                rows = order[bounds[start] : bounds[stop]]
                own = bounds[start : stop + 1] - bounds[start]
                table[start:stop] = start + by_cost(self.lengths.source, self.lengths.target, rows, own)
                # Whole steps are shuffled, so that ranks get batches of like cost. The most costly stays first.
                rng.shuffle(table[(start // ranks + 1) * ranks : stop // ranks * ranks].reshape(-1, ranks))
        steps = rng.permuted(table.reshape(-1, ranks), axis=1)
        return EpochPlan(order, bounds, steps, step_weights(self.lengths.target, order, bounds, steps))
