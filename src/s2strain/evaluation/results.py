"""What each batch gave, and all of it put back in the order of the data set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ..types import Nested, TextRecord

ARRAY_FIELDS = ("predictions", "labels", "inputs", "losses", "answers", "lengths", "cut", "scores", "prompts")


def map_arrays(function: Callable[..., object], *nested: Nested) -> Nested:
    """Apply ``function`` to the corresponding arrays of some structures of the same layout."""
    first = nested[0]
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *(item[key] for item in nested)) for key in first}
    if isinstance(first, list | tuple):
        mapped = [map_arrays(function, *items) for items in zip(*nested, strict=True)]
        return mapped if isinstance(first, list) else tuple(mapped)
    if isinstance(first, torch.Tensor | np.ndarray):
        return function(*nested)
    return None


def to_numpy(tensor: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return np.atleast_1d(tensor)
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return np.atleast_1d(tensor.numpy())


def _assemble(fill: int, places: list[np.ndarray], *parts: np.ndarray) -> np.ndarray:
    """Each part's rows at their ``places``, in one array that is made once. One that has no such rows is appended."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    total = sum(map(len, parts))
    joined = np.full((total, *shape), np.array(fill).astype(parts[0].dtype))
    each = total // sum(map(len, places))
    by_row = all(len(part) == each * len(rows) for part, rows in zip(parts, places, strict=True))
    start = 0
    for part, rows in zip(parts, places, strict=True):
        where: np.ndarray | slice = slice(start, start + len(part))
        if by_row:
            where = (rows[:, None] * each + np.arange(each)).ravel()
        joined[(where, *map(slice, part.shape[1:]))] = part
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
    texts: list[TextRecord] | None = None
    """Each row's text fields, where reading it again might give another row."""
    answers: Nested = None
    """The predictions without their prompts, if they have them."""
    lengths: np.ndarray | None = None
    cut: np.ndarray | None = None
    """Whether each sequence reached its length limit."""
    scores: np.ndarray | None = None
    prompts: np.ndarray | None = None
    """The inputs without their answers, if they have them."""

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
    places = np.split(np.argsort(order), np.cumsum([len(result.rows) for result in results])[:-1])

    def joined(name: str) -> Nested:
        values = [getattr(result, name) for result in results]
        if any(value is None for value in values):
            return None
        return map_arrays(partial(_assemble, fill, places), *values)

    scored = [result for result in results if result.loss_terms]
    texts = [text for result in results for text in result.texts or ()]
    return Result(
        rows[order],
        loss_terms=sum(result.loss_terms for result in scored),
        loss_sum=_sum([result.loss_sum for result in scored]),
        unsmoothed_sum=_sum([result.unsmoothed_sum for result in scored]),
        texts=[texts[place] for place in order.tolist()] if texts else None,
        **{name: joined(name) for name in ARRAY_FIELDS},
    )
