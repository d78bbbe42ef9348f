"""A few batch shapes for a device that compiles each one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from transformers.trainer_pt_utils import find_batch_size

from ..types import IGNORED, Inputs
from .collate import take_rows
from .lengths import Lengths

_SOURCE_KEYS = ("input_ids", "attention_mask", "token_type_ids")
_TARGET_KEYS = ("labels", "decoder_input_ids", "decoder_attention_mask")
_CANDIDATES = 64
_SAMPLED_ROWS = 200_000


def choose_shapes(lengths: Lengths, count: int) -> list[tuple[int, int]]:
    """At most ``count`` (source, target) widths, each containing the one before, with the least padding."""
    largest = int(lengths.source.max()), int(lengths.target.max())
    sample = lengths[:: max(len(lengths) // _SAMPLED_ROWS, 1)]
    size = np.maximum(sample.source / max(sample.source.mean(), 1), sample.target / max(sample.target.mean(), 1))
    sample = sample[np.argsort(size, kind="stable")]
    ends = np.unique(np.linspace(0, len(sample), _CANDIDATES + 1).astype(int))
    source, target = (np.maximum.accumulate(side)[ends[1:] - 1] for side in (sample.source, sample.target))
    source[-1], target[-1] = largest
    # best[j]: the fewest padded tokens for the rows before ends[j], and the candidates that give them.
    best: list[tuple[float, list[int]]] = [(0, []), *[(np.inf, [])] * len(source)]
    for _ in range(count):
        best = [best[0]] + [
            min(
                (cost + int(ends[j + 1] - ends[i]) * int(source[j] + target[j]), [*chosen, j])
                for i, (cost, chosen) in enumerate(best[: j + 1])
            )
            for j in range(len(source))
        ]
    return sorted({(int(source[j]), int(target[j])) for j in best[-1][1]})


@dataclass(frozen=True)
class Buckets:
    """Pads a batch to the smallest shape that holds it, or to powers of two where the data was not known.

    Args:
        rows: Rows in every batch, unless ``max_tokens`` decides.
        row_multiple: The devices that share a batch.
        decoder_inputs: Adds ``decoder_input_ids``, for a model that cannot derive them for a row without labels.
    """

    shapes: list[tuple[int, int]]
    rows: int
    max_tokens: int | None
    row_multiple: int
    pad_token_id: int
    decoder_only: bool
    position_limit: int | None = None
    decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None = None

    def shape_for(self, source: int, target: int) -> tuple[int, int]:
        for shape in self.shapes:
            if source <= shape[0] and target <= shape[1]:
                return shape
        power = max(1 << (max(source, target) - 1).bit_length(), 16)
        width = max(min(power, self.position_limit or power), source, target)
        return width if source else 0, width if target else 0

    def rows_for(self, shape: tuple[int, int]) -> int:
        if self.max_tokens is None:
            return self.rows
        return max(self.max_tokens // max(sum(shape), 1), 1) * self.row_multiple

    def round_up(self, lengths: Lengths) -> Lengths:
        keys, places = np.unique(lengths.source.astype(np.int64) << 32 | lengths.target, return_inverse=True)
        return Lengths.of([self.shape_for(key >> 32, key & 0xFFFFFFFF) for key in keys.tolist()])[places]

    def describe(self, lengths: Lengths) -> str:
        real_share = lengths.total / max(self.round_up(lengths).total, 1)
        shapes = ", ".join(f"{self.rows_for(shape)} x ({shape[0]} + {shape[1]})" for shape in self.shapes)
        return f"XLA buckets, as rows x (source + target): {shapes}; at least {1 - real_share:.0%} padding."

    def _padding_of(self, key: str) -> int:
        if key == "labels":
            return IGNORED
        return self.pad_token_id if key.endswith("input_ids") else 0

    def __call__(self, inputs: Inputs) -> Inputs:
        batch = dict(inputs)
        if self.decoder_inputs is not None and "labels" in batch and "decoder_input_ids" not in batch:
            batch["decoder_input_ids"] = self.decoder_inputs(batch["labels"])
        source = 0
        target = 0
        source_keys: tuple[str, ...] = ()
        target_keys: tuple[str, ...] = ()
        # Without input_ids, an attention mask belongs to audio, which keeps its width.
        if "input_ids" in batch:
            source = batch["input_ids"].shape[1]
            source_keys = (*_SOURCE_KEYS, "labels") if self.decoder_only else _SOURCE_KEYS
        if "labels" in batch and not self.decoder_only:
            target = batch["labels"].shape[1]
            target_keys = _TARGET_KEYS
        shape = self.shape_for(source, target)
        for keys, width in zip((source_keys, target_keys), shape, strict=True):
            for key in batch.keys() & keys:
                added = width - batch[key].shape[1]
                batch[key] = torch.nn.functional.pad(batch[key], (0, added), value=self._padding_of(key))
        rows = find_batch_size(batch)
        # Copies of a real row, since a row of nothing but padding can give NaN. Their labels count for nothing.
        copies = [0] * (self.rows_for(shape) - rows)
        batch = take_rows(batch, [*range(rows), *copies], rows)
        if "labels" in batch:
            batch["labels"][rows:] = IGNORED
        return batch
