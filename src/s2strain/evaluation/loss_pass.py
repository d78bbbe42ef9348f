"""The loss of a batch that the fast decoder has encoded, and which may be larger than the user's batch size."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..generation.rows import real_widths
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
    counts, sources, targets = (
        real.sum(1).cpu().numpy(),
        real_widths(inputs["attention_mask"].bool()),
        real_widths(real),
    )
    order = np.argsort(-targets, kind="stable")
    order = order[counts[order] > 0]
    total = torch.zeros(
        2, dtype=torch.float64 if encoded.dtype == torch.float64 else torch.float32, device=encoded.device
    )
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        places, count = torch.from_numpy(rows).to(encoded.device), int(counts[rows].sum())
        source, target = int(sources[rows].max()), int(targets[rows].max())
        part: dict[str, object] = {
            name: value[places, : source if name in _SOURCE_KEYS else target] for name, value in inputs.items()
        }
        part["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded[places, :source])
        loss = mean_loss(part, count)
        total += count * torch.stack([loss.mean, loss.mean if loss.unsmoothed is None else loss.unsmoothed])
    return Loss(*(total / max(int(counts.sum()), 1)))
