"""Drop finished rows from a batch at a cost that depends only on how many finished."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def real_widths(mask: Tensor) -> np.ndarray:
    """For each row, the number of columns up to its last real one."""
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp(min=1).cpu().numpy()


@dataclass(frozen=True)
class Compaction:
    """Moves the last live rows into the places of finished ones, in place, and cuts off the rest."""

    kept: np.ndarray
    """For each new place, the old one."""
    holes: Tensor
    movers: Tensor

    @classmethod
    def keeping(cls, live: np.ndarray, device: torch.device) -> "Compaction":
        count = int(live.sum())
        holes, movers = np.flatnonzero(~live[:count]), count + np.flatnonzero(live[count:])
        kept = np.arange(count)
        kept[holes] = movers
        on_device = torch.from_numpy(np.stack([holes, movers])).to(device)
        return cls(kept, on_device[0], on_device[1])

    def __call__(self, tensor: Tensor) -> Tensor:
        if len(self.holes):
            tensor.index_copy_(0, self.holes, tensor.index_select(0, self.movers))
        return tensor[: len(self.kept)]
