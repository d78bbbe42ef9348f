"""One epoch's batches for all ranks. Pure NumPy, so that every rank derives the same plan without talking."""

import math
from dataclasses import dataclass

import numpy as np

from .grouping import JITTER, Capacity, group, split_to_count

FILLER = -1
# Room for an epoch whose noise packs worse than the noiseless order does.
SPARE_BATCHES = 1.01


@dataclass(frozen=True)
class EpochPlan:
    order: np.ndarray
    """Row numbers; batch ``b`` is ``order[bounds[b]:bounds[b + 1]]``."""
    bounds: np.ndarray
    steps: np.ndarray
    """Batch numbers by (micro-step, rank), or ``FILLER``."""
    step_weight: np.ndarray
    """Target tokens by (micro-step, rank), over their mean. All 1 where the targets' lengths are unknown."""

    def rows(self, step: int, rank: int) -> list[int]:
        batch = self.steps[step, rank]
        if batch == FILLER:
            # A filler is a real row, since models fail on rows without labels, and a short one.
            return self.order[-1:].tolist()
        return self.order[self.bounds[batch] : self.bounds[batch + 1]].tolist()


def plan_by_rows(
    source: np.ndarray, target: np.ndarray, rng: np.random.Generator, batch_size: int, ranks: int, drop_last: bool
) -> EpochPlan:
    # The rows that fill no batch are drawn at random: were they the shortest, drop_last would never train on those.
    odd = len(source) % (batch_size * ranks)
    if drop_last and odd:
        kept = np.delete(np.arange(len(source)), rng.choice(len(source), odd, replace=False))
        order, bounds = group(source[kept], target[kept], Capacity(batch_size), rng)
        order = kept[order]
    else:
        order, bounds = group(source, target, Capacity(batch_size), rng)
    return _deal(source, target, order, bounds, rng, ranks, math.ceil((len(bounds) - 1) / ranks))


def count_token_steps(source: np.ndarray, target: np.ndarray, max_tokens: int, ranks: int) -> int:
    """Micro-steps that every epoch fits in. The schedule and the ETA need the number before the first one."""
    _, bounds = group(source, target, Capacity(max_tokens, in_tokens=True), np.random.default_rng(0), jitter=0)
    return math.ceil(min(int((len(bounds) - 1) * SPARE_BATCHES), len(source)) / ranks)


def plan_by_tokens(
    source: np.ndarray, target: np.ndarray, rng: np.random.Generator, max_tokens: int, ranks: int, steps: int | None
) -> EpochPlan:
    """Plan exactly ``steps`` micro-steps (from ``count_token_steps``), or as few as it takes if ``None``."""
    for jitter in (JITTER, JITTER / 2, JITTER / 4, 0):
        order, bounds = group(source, target, Capacity(max_tokens, in_tokens=True), rng, jitter)
        steps = steps or math.ceil((len(bounds) - 1) / ranks)
        if len(bounds) - 1 <= steps * ranks:
            break
    assert steps is not None
    return _deal(source, target, order, split_to_count(bounds, steps * ranks), rng, ranks, steps)


def _deal(
    source: np.ndarray,
    target: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    rng: np.random.Generator,
    ranks: int,
    steps: int,
) -> EpochPlan:
    """Give the ranks batches of like cost in each step, and shuffle all steps but the most costly."""
    table = np.full(steps * ranks, FILLER)
    table[: len(bounds) - 1] = by_cost(source, target, order, bounds)
    shuffled = np.concatenate([[0], 1 + rng.permutation(steps - 1)])
    table = rng.permuted(table.reshape(steps, ranks)[shuffled], axis=1)
    return EpochPlan(order, bounds, table, step_weights(target, order, bounds, table))


def by_cost(source: np.ndarray, target: np.ndarray, order: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Batch numbers, the most costly first."""
    width = np.maximum.reduceat(source[order], bounds[:-1]) + np.maximum.reduceat(target[order], bounds[:-1])
    # At equal tokens the wider batch costs more, since attention grows with the square of the length.
    return np.lexsort((-width, -np.diff(bounds) * width))


def step_weights(target: np.ndarray, order: np.ndarray, bounds: np.ndarray, table: np.ndarray) -> np.ndarray:
    tokens = np.add.reduceat(target[order], bounds[:-1])[table] * (table != FILLER)
    return tokens / tokens.mean() if tokens.any() else np.ones(table.shape)
