"""Collate rows and count their tokens on the host, so that counting never waits for the device."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import find_batch_size

from ..data import provenance
from ..errors import InputError
from ..packing.extents import Extents, extents_of
from ..types import IGNORED, Collator, Inputs, Row
from .row_order import marks_of_rows, order_in_batch


class BatchStats(NamedTuple):
    rows: int = 0
    source_tokens: int = 0
    target_tokens: int = 0
    padded_tokens: int = 0
    loss_terms: int = 0
    """What the batch's loss is a mean over: its target tokens, or its rows if it has no labels."""

    @classmethod
    def total(cls, parts: Iterable["BatchStats"]) -> "BatchStats":
        return cls(*map(sum, zip(*parts, strict=True)))


class Batch(UserDict[str, Any]):
    """A collator's output with its stats. Not a ``dict``, since loaders rebuild those and would lose the stats."""

    stats: BatchStats | None = None
    order: list[int] | None = None
    """If the collator reordered its rows, which of them each row of the batch is."""
    extents: Extents | None = None
    row_tokens: list[int] | None = None
    """The real tokens of each row, in the order in which the collator got them."""

    @classmethod
    def of(cls, inputs: Inputs, stats: BatchStats, order: list[int] | None = None) -> "Batch":
        batch = cls()
        batch.data = cast(dict[str, Any], inputs)
        batch.stats = stats
        batch.order = order
        return batch

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        self.data = send_to_device(self.data, device, non_blocking=non_blocking)
        return self

    def __getattr__(self, name: str) -> object:
        # As on BatchEncoding, `batch.input_ids` reads a key.
        if name in vars(self).get("data", ()):
            return self.data[name]
        raise AttributeError(name)


@dataclass(frozen=True)
class TokenCounter:
    decoder_only: bool = False
    pad_token_id: int | None = None
    loss_per_row: bool = False

    def count(self, inputs: Inputs) -> BatchStats:
        ids, mask, labels = (inputs.get(name) for name in ("input_ids", "attention_mask", "labels"))
        rows = count_rows(inputs)
        source = 0
        padded = 0
        if isinstance(ids, torch.Tensor):
            if mask is None or mask.shape != ids.shape:
                mask = self._not_padding(ids)
            source = int(mask.count_nonzero())
            padded = ids.numel()
        if not isinstance(labels, torch.Tensor):
            return BatchStats(rows, source, 0, padded, rows)
        if self.decoder_only:
            # Nothing predicts the first token, and a token that is both read and predicted counts once.
            target = int((labels[..., 1:] != IGNORED).sum())
            return BatchStats(rows, max(source - target, 0), target, padded, target)
        target = int((labels != IGNORED).sum())
        terms = rows if self.loss_per_row else target
        # Classes, numbers and pixels are no tokens.
        if labels.ndim != 2 or labels.is_floating_point():
            return BatchStats(rows, source, 0, padded, terms)
        return BatchStats(rows, source, target, padded + labels.numel(), terms)

    def _not_padding(self, ids: torch.Tensor) -> torch.Tensor:
        if self.pad_token_id is None:
            return torch.ones_like(ids)
        return ids != self.pad_token_id

    def count_each(self, inputs: Inputs, order: list[int] | None) -> list[int]:
        size = count_rows(inputs)
        counted = {name: inputs[name] for name in ("input_ids", "attention_mask", "labels") if name in inputs}
        each = (self.count(take_rows(counted, slice(row, row + 1), size)) for row in np.argsort(order or range(size)))
        return [stats.source_tokens + stats.target_tokens for stats in each]

    def open(self, batch: Inputs) -> tuple[dict[str, Any], BatchStats]:
        """The inputs of any loader's batch, and its stats."""
        if isinstance(batch, dict | UserDict):
            batch.pop(provenance.COLUMN, None)
        inputs = cast(dict[str, Any], batch)
        if isinstance(batch, Batch):
            inputs = batch.data
            if batch.stats is not None:
                # torch-xla's loader turns tuples into lists.
                return inputs, BatchStats(*batch.stats)
        if isinstance(batch, Mapping):
            return inputs, self.count(batch)
        rows = count_rows(batch)
        return inputs, BatchStats(rows, loss_terms=rows or 1)


@dataclass(frozen=True)
class Collate:
    """Wraps the user's collator.

    Args:
        needs_targets: The model fails on a row without labels, as mBART does.
        reshape: Pads a batch further, for devices that compile each shape.
        finds_extents: For packing on a device, which must not be asked for them.
        tracks_order: Notice a collator that sorts its rows, so that each result can be matched to its row.
    """

    collator: Collator
    counter: TokenCounter
    needs_targets: bool = False
    max_tokens: int | None = None
    reshape: Callable[[Inputs], Inputs] | None = None
    tracks_order: bool = False
    counts_each_row: bool = False
    finds_extents: bool = False

    def __call__(self, rows: list[Row]) -> Inputs:
        if self.needs_targets and any(map(lacks_targets, rows)):
            raise InputError(
                "A row has no target tokens (its labels are empty or all -100), and this model takes the decoder's "
                "first token from them. Filter such rows out."
            )
        pad = self.counter.pad_token_id
        given = marks_of_rows(rows, pad) if self.tracks_order else {}
        inputs = self.collator(rows)
        if not isinstance(inputs, Mapping):
            return inputs
        # DataCollatorForSeq2Seq writes `labels: None` for rows without labels.
        if isinstance(inputs, dict | UserDict) and inputs.get("labels", True) is None:
            del inputs["labels"]
        stats = self.counter.count(inputs)
        if self.max_tokens is not None and stats.padded_tokens > self.max_tokens:
            raise InputError(
                f"The collator made a batch of {stats.padded_tokens} tokens, over max_tokens_per_batch="
                f"{self.max_tokens}: its rows came out longer than they were measured. Pass their padded lengths as "
                "train_lengths, or pad only to the longest row."
            )
        order = order_in_batch(given, inputs, pad)
        batch = Batch.of(inputs, stats, order)
        if self.finds_extents:
            batch.extents = extents_of(inputs, self.counter.decoder_only)
        if self.counts_each_row:
            batch.row_tokens = self.counter.count_each(inputs, order)
        if self.reshape is not None:
            batch.data = cast(dict[str, Any], self.reshape(inputs))
            batch.stats = stats._replace(padded_tokens=self.counter.count(batch.data).padded_tokens)
        return batch


def count_rows(inputs: Inputs) -> int:
    """Not by the first tensor, which may hold all images' patches."""
    for name in ("input_ids", "labels"):
        if isinstance(inputs, Mapping) and isinstance(inputs.get(name), torch.Tensor):
            return int(find_batch_size(inputs[name]) or 0)
    return int(find_batch_size(inputs) or 0)


def lacks_targets(row: object) -> bool:
    return isinstance(row, Mapping) and row.get("labels") is not None and not np.any(np.ravel(row["labels"]) != IGNORED)


def take_rows(inputs: Inputs, rows: slice | list[int], size: int) -> dict[str, Any]:
    """Some rows of a batch of ``size`` rows, by slice or by a list of positions."""
    taken = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim and len(value) == size:
            taken[name] = value[rows]
        elif isinstance(value, list | tuple) and len(value) == size:
            taken[name] = [value[row] for row in np.arange(size)[rows]]
    return taken
