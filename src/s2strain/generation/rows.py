"""Spend no work on padding or on finished rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# In tokens, on a CPU. A GPU computes any padding of a batch in less time than it takes to launch another pass.
_PADDING_WORTH_A_PASS = 128


def real_widths(mask: Tensor) -> np.ndarray:
    """For each row, the number of columns up to its last real one."""
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp(min=1).cpu().numpy()


def some_rows(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """Without a copy, if they are all its rows in order."""
    return tensor if np.array_equal(rows, np.arange(len(tensor))) else tensor[rows]


def in_parts(rows: np.ndarray, batch_size: int, device: torch.device, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """From long to short. A part ends early where its padding would cost more than another pass."""
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    while len(rows):
        size = batch_size
        if device.type == "cpu":
            part = lengths[rows[:batch_size]]
            size = int((np.cumsum(part[0] - part) <= _PADDING_WORTH_A_PASS).sum())
        yield rows[:size]
        rows = rows[size:]


class WidthGroup(NamedTuple):
    rows: slice
    width: int


def width_groups(widths: np.ndarray, least_saving: int) -> list[WidthGroup]:
    """Runs of rows that are mostly from long to short. Each cut spares at least so many places of padding."""
    reach = np.maximum.accumulate(widths[::-1])[::-1]

    def cut(start: int, stop: int) -> list[WidthGroup]:
        savings = (reach[start] - reach[start:stop]) * np.arange(stop - start, 0, -1)
        if savings.max() < max(least_saving, 1):
            return [WidthGroup(slice(start, stop), int(reach[start]))]
        middle = start + int(savings.argmax())
        return cut(start, middle) + cut(middle, stop)

    return cut(0, len(widths))


@dataclass(frozen=True)
class Compaction:
    """Moves the last live rows into the places of finished ones, in place, and cuts off the rest.

    Its cost depends only on how many finished.
    """

    kept: np.ndarray
    """For each new place, the old one."""
    holes: Tensor
    movers: Tensor

    @classmethod
    def keeping(cls, live: np.ndarray, device: torch.device) -> "Compaction":
        count = int(live.sum())
        holes = np.flatnonzero(~live[:count])
        movers = count + np.flatnonzero(live[count:])
        kept = np.arange(count)
        kept[holes] = movers
        on_device = torch.from_numpy(np.stack([holes, movers])).to(device)
        return cls(kept, on_device[0], on_device[1])

    def __call__(self, tensor: Tensor) -> Tensor:
        if len(self.holes):
            tensor.index_copy_(0, self.holes, tensor.index_select(0, self.movers))
        return tensor[: len(self.kept)]
