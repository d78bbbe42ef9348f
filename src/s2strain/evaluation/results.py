"""What each batch gave, and all of it put back in the order of the data set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..types import Nested

ARRAY_FIELDS = ("predictions", "labels", "inputs", "losses")


def map_arrays(function: Callable[..., object], *nested: Nested) -> Nested:
    """Apply ``function`` to the corresponding arrays of some structures of the same layout."""
    first = nested[0]
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *(item[key] for item in nested)) for key in first}
    if isinstance(first, list | tuple):
        mapped = [map_arrays(function, *items) for items in zip(*nested, strict=True)]
        return mapped if isinstance(first, list) else tuple(mapped)
    return function(*nested) if isinstance(first, torch.Tensor | np.ndarray) else None


def to_numpy(tensor: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return np.atleast_1d(tensor)
    tensor = tensor.detach().cpu()
    return np.atleast_1d((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())


def _concatenate(fill: int, *parts: np.ndarray) -> np.ndarray:
    shape = np.max([part.shape[1:] for part in parts], axis=0) if parts[0].ndim > 1 else ()
    joined = np.full((sum(map(len, parts)), *shape), np.array(fill).astype(parts[0].dtype))
    start = 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined


@dataclass(frozen=True)
class Result:
    rows: np.ndarray
    predictions: Nested = None
    labels: Nested = None
    inputs: Nested = None
    losses: Nested = None
    """The batch's loss once for each row, as upstream hands it to ``compute_metrics``."""
    loss_terms: int = 0
    loss_sum: float | None = None
    unsmoothed_sum: float | None = None

    def map(self, function: Callable[[np.ndarray], object]) -> "Result":
        return replace(self, **{name: map_arrays(function, getattr(self, name)) for name in ARRAY_FIELDS})


def _sum(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None


def join(results: list[Result], fill: int) -> Result:
    """One result with the rows in order. An array with k entries for each row keeps each row's k together."""
    results = sorted(results, key=lambda result: result.rows[0])
    rows = np.concatenate([result.rows for result in results])
    order = np.argsort(rows, kind="stable")
    moved = bool((np.diff(order) != 1).any())

    def joined(name: str) -> Nested:
        def join_arrays(*parts: np.ndarray) -> np.ndarray:
            array = _concatenate(fill, *parts)
            if not moved or len(array) % len(rows):
                return array
            return array.reshape(len(rows), -1, *array.shape[1:])[order].reshape(array.shape)

        values = [getattr(result, name) for result in results]
        return None if any(value is None for value in values) else map_arrays(join_arrays, *values)

    scored = [result for result in results if result.loss_terms]
    return Result(
        rows[order],
        joined("predictions"),
        joined("labels"),
        joined("inputs"),
        joined("losses"),
        sum(result.loss_terms for result in scored),
        _sum([result.loss_sum for result in scored]),
        _sum([result.unsmoothed_sum for result in scored]),
    )
