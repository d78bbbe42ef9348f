"""Where each token of a packed batch lies. It is worked out on the host, and goes to the device in one copy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .extents import Extents, Runs

# The attention scores, for one head, that cost as much as the operators of one more group.
_GROUP_COST = {"cpu": 6_000}
_GROUP_COST_ELSEWHERE = 1_000_000


class Group(NamedTuple):
    """Rows of like length, each padded to this many queries and keys."""

    rows: int
    queries: int
    keys: int


@dataclass(frozen=True)
class AttentionPlan:
    """
    Args:
        query_slots, key_slots: For each slot of each group, the packed token in it. Padding repeats a row's last.
        real_keys: Which of the key slots are no padding.
        real_queries: For each packed token, its query slot.
    """

    groups: list[Group]
    query_slots: Tensor
    key_slots: Tensor
    real_keys: Tensor
    real_queries: Tensor


@dataclass(frozen=True)
class Side:
    """``places`` are its tokens' in the flattened batch, and ``positions`` count from each row's first."""

    places: Tensor
    positions: Tensor
    attention: AttentionPlan


@dataclass(frozen=True)
class BatchPlan:
    """
    Args:
        predicting: The decoder's packed tokens that predict a label.
        labelled: Their places in the flattened batch.
    """

    source: Side | None
    target: Side
    cross: AttentionPlan | None
    predicting: Tensor
    labelled: Tensor


def plan_batch(extents: Extents, device: torch.device) -> BatchPlan:
    cost = _GROUP_COST.get(device.type, _GROUP_COST_ELSEWHERE)
    source = extents.source
    target = extents.target
    predicting = np.flatnonzero(extents.predicts.ravel()[target.places])
    pairs = [(target, target)] if source is None else [(target, target), (source, source), (target, source)]
    groups, slots = zip(*(_attention(queries, keys, cost) for queries, keys in pairs), strict=True)
    sides = [target] if source is None else [target, source]
    arrays = [predicting, target.places[predicting], *(array for own in slots for array in own)]
    arrays += [array for side in sides for array in (side.places, side.positions)]
    tensors = iter(_upload(arrays, device))
    labels = next(tensors), next(tensors)
    plans = [AttentionPlan(own, next(tensors), next(tensors), next(tensors).bool(), next(tensors)) for own in groups]
    placed = [Side(next(tensors), next(tensors), plan) for plan in plans[: len(sides)]]
    if source is None:
        return BatchPlan(None, placed[0], None, *labels)
    return BatchPlan(placed[1], placed[0], plans[2], *labels)


def _upload(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    joined = torch.from_numpy(np.concatenate(arrays, dtype=np.int64))
    if device.type == "cuda":
        # From memory that is not pinned, the copy would wait for all earlier work.
        joined = joined.pin_memory()
    return joined.to(device, non_blocking=device.type == "cuda").split([len(array) for array in arrays])


def _attention(queries: Runs, keys: Runs, cost: int) -> tuple[list[Group], list[np.ndarray]]:
    """The groups, and the arrays of an ``AttentionPlan``."""
    parts = _grouped(queries.lengths, keys.lengths, cost)
    groups = [Group(len(rows), int(queries.lengths[rows].max()), int(keys.lengths[rows].max())) for rows in parts]
    query_slots, real_queries = _slots(queries, parts)
    key_slots, real_keys = _slots(keys, parts)
    of_tokens = np.empty(real_queries.sum(), np.int64)
    of_tokens[query_slots[real_queries]] = np.flatnonzero(real_queries)
    return groups, [query_slots, key_slots, real_keys, of_tokens]


def _slots(runs: Runs, parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    offsets = runs.offsets
    tokens = []
    real = []
    for rows in parts:
        lengths = runs.lengths[rows, None]
        columns = np.arange(lengths.max())
        tokens.append((offsets[rows, None] + np.minimum(columns, lengths - 1)).ravel())
        real.append((columns < lengths).ravel())
    return np.concatenate(tokens), np.concatenate(real)


def _grouped(queries: np.ndarray, keys: np.ndarray, cost: int) -> list[np.ndarray]:
    """The rows that have tokens, from long to short, cut wherever that saves more scores than ``cost``."""
    order = np.argsort(-queries * keys, kind="stable")[: np.count_nonzero(queries)]

    def cut(rows: np.ndarray) -> list[np.ndarray]:
        counts = np.arange(1, len(rows) + 1)
        heads = counts * np.maximum.accumulate(queries[rows]) * np.maximum.accumulate(keys[rows])
        tails = counts * np.maximum.accumulate(queries[rows[::-1]]) * np.maximum.accumulate(keys[rows[::-1]])
        sums = heads[:-1] + tails[-2::-1][: len(rows) - 1]
        if not len(sums) or heads[-1] - sums.min() <= cost:
            return [rows]
        place = int(sums.argmin()) + 1
        return cut(rows[:place]) + cut(rows[place:])

    return cut(order)
