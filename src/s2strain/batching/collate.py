"""Collate rows and count their tokens on the host, so that counting never waits for the device."""

from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers.trainer_pt_utils import find_batch_size

IGNORED = -100


class Tally(NamedTuple):
    rows: int = 0
    source_tokens: int = 0
    target_tokens: int = 0
    padded_tokens: int = 0
    loss_terms: int = 0
    """What the batch's loss is a mean over: its target tokens, or its rows if it has no labels."""


class Batch(UserDict):  # type: ignore[type-arg]
    """A collator's output with its tally. Not a ``dict``, since loaders rebuild those and would lose the tally."""

    tally: Tally | None = None

    @classmethod
    def of(cls, inputs: Any, tally: Tally) -> "Batch":
        batch = cls()
        batch.data, batch.tally = inputs, tally
        return batch

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        self.data = send_to_device(self.data, device, non_blocking=non_blocking)
        return self

    def __getattr__(self, name: str) -> Any:
        # As on BatchEncoding, `batch.input_ids` reads a key.
        if name in vars(self).get("data", ()):
            return self.data[name]
        raise AttributeError(name)


@dataclass(frozen=True)
class Counter:
    decoder_only: bool = False
    pad_token_id: int | None = None

    def count(self, inputs: Mapping[str, Any]) -> Tally:
        ids, mask, labels = (inputs.get(name) for name in ("input_ids", "attention_mask", "labels"))
        rows = int(find_batch_size(inputs) or 0)
        source = target = padded = 0
        if isinstance(ids, torch.Tensor):
            if mask is None or mask.shape != ids.shape:
                mask = torch.ones_like(ids) if self.pad_token_id is None else ids != self.pad_token_id
            source, padded = int(mask.count_nonzero()), ids.numel()
        if not isinstance(labels, torch.Tensor):
            return Tally(rows, source, 0, padded, rows)
        if self.decoder_only:
            # Nothing predicts the first token, and a token that is both read and predicted counts once.
            target = int((labels[..., 1:] != IGNORED).sum())
            return Tally(rows, max(source - target, 0), target, padded, target)
        target = int((labels != IGNORED).sum())
        return Tally(rows, source, target, padded + labels.numel(), target)

    def open(self, batch: Any) -> tuple[Any, Tally]:
        """The inputs of any loader's batch, and its tally."""
        if not isinstance(batch, Batch):
            return batch, self.count(batch) if isinstance(batch, Mapping) else Tally(loss_terms=1)
        # torch-xla's loader turns tuples into lists.
        return batch.data, self.count(batch) if batch.tally is None else Tally(*batch.tally)


@dataclass(frozen=True)
class Collate:
    """Wraps the user's collator.

    Args:
        needs_targets: The model fails on a row without labels, as mBART does.
        reshape: Pads a batch further, for devices that compile each shape.
    """

    collator: Callable[[list[Any]], Any]
    counter: Counter
    needs_targets: bool = False
    max_tokens: int | None = None
    reshape: Callable[[Any], Any] | None = None

    def __call__(self, rows: list[Any]) -> Any:
        if self.needs_targets and any(map(lacks_targets, rows)):
            raise ValueError(
                "A row has no target tokens (its labels are empty or all -100), and this model takes the decoder's "
                "first token from them. Filter such rows out."
            )
        inputs = self.collator(rows)
        if not isinstance(inputs, Mapping):
            return inputs
        # DataCollatorForSeq2Seq writes `labels: None` for rows without labels.
        if isinstance(inputs, dict | UserDict) and inputs.get("labels", True) is None:
            del inputs["labels"]
        tally = self.counter.count(inputs)
        if self.max_tokens is not None and tally.padded_tokens > self.max_tokens:
            raise ValueError(
                f"The collator made a batch of {tally.padded_tokens} tokens, over max_tokens_per_batch="
                f"{self.max_tokens}: its rows came out longer than they were measured. Pass their padded lengths as "
                "train_lengths, or pad only to the longest row."
            )
        if self.reshape is not None:
            inputs = self.reshape(inputs)
            tally = tally._replace(padded_tokens=self.counter.count(inputs).padded_tokens)
        return Batch.of(inputs, tally)


def lacks_targets(row: Any) -> bool:
    return isinstance(row, Mapping) and row.get("labels") is not None and not np.any(np.ravel(row["labels"]) != IGNORED)


def take_rows(inputs: Mapping[str, Any], rows: Any, size: int) -> dict[str, Any]:
    """Some rows of a batch of ``size`` rows, by slice or by a list of positions."""
    taken = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim and len(value) == size:
            taken[name] = value[rows]
        elif isinstance(value, list | tuple) and len(value) == size:
            taken[name] = [value[row] for row in np.arange(size)[rows]]
    return taken
