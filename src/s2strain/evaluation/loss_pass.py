"""The loss of a batch that the fast decoder has generated for, and which may be larger than the user's batch size."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..batching.collate import count_rows, take_rows
from ..generation.encoder import EncoderMemory
from ..generation.rows import in_parts, real_widths
from ..loss.objective import Loss
from ..types import IGNORED, Inputs

_SOURCE_KEYS = ("input_ids", "attention_mask")


def loss_from_encoded(
    mean_loss: Callable[[Inputs, int | None], Loss],
    inputs: Mapping[str, Tensor],
    encoded: Tensor,
    batch_size: int | None,
) -> Loss:
    """In parts of ``batch_size`` rows with targets of like length, or whole and untrimmed if that is ``None``."""
    if batch_size is None:
        return mean_loss({**inputs, "encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}, None)
    real = inputs["labels"] != IGNORED
    counts = real.sum(1).cpu().numpy()
    sources = real_widths(inputs["attention_mask"].bool())
    targets = real_widths(real)
    parts = []
    for rows in in_parts(np.flatnonzero(counts), batch_size, encoded.device, targets):
        places = torch.from_numpy(rows).to(encoded.device)
        count = int(counts[rows].sum())
        source = int(sources[rows].max())
        target = int(targets[rows].max())
        part: dict[str, object] = {
            name: value[places, : source if name in _SOURCE_KEYS else target] for name, value in inputs.items()
        }
        part["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded[places, :source])
        parts.append((count, mean_loss(part, count)))
    return _mean_of(parts, encoded.device)


def loss_in_parts(
    mean_loss: Callable[[Inputs, int | None], Loss], inputs: Inputs, encoder: EncoderMemory, batch_size: int, shift: int
) -> Loss:
    """For any model, ``batch_size`` rows at a time. The first ``shift`` labels of a row are not predicted."""
    size = count_rows(inputs)
    labels = inputs["labels"]
    encoder.keeps = True
    if size <= batch_size or labels.ndim != 2:
        return mean_loss(inputs, None)
    counts = (labels[:, shift:] != IGNORED).sum(1).cpu().numpy()
    # What is as wide as the labels, and so can lose the padding at their right.
    aligned = [name for name in inputs if getattr(inputs[name], "shape", None) == labels.shape]
    aligned = [name for name in aligned if shift or name == "labels" or name.startswith("decoder_")]
    widths = real_widths(labels != IGNORED)
    parts = []
    for rows in in_parts(np.flatnonzero(counts), batch_size, labels.device, widths):
        encoder.rows = torch.from_numpy(rows)
        part = take_rows(inputs, rows.tolist(), size)
        part |= {name: part[name][:, : widths[rows].max()].contiguous() for name in aligned}
        count = int(counts[rows].sum())
        parts.append((count, mean_loss(part, count)))
    return _mean_of(parts, labels.device)


def _mean_of(parts: list[tuple[int, Loss]], device: torch.device) -> Loss:
    if not parts:
        return Loss(*torch.zeros(2, device=device))
    total = sum(count for count, _ in parts)
    means = [(count / total, loss.mean.mean(), loss.unsmoothed) for count, loss in parts]
    known = [share * unsmoothed.mean() for share, _, unsmoothed in means if unsmoothed is not None]
    mean = torch.stack([share * mean for share, mean, _ in means]).sum()
    return Loss(mean, torch.stack(known).sum() if len(known) == len(parts) else None)
