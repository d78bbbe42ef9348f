"""Counts the micro-batches whose loss was NaN or infinite, without a wait for the device at each."""

import math

import torch
from torch import Tensor

from ..backends import Backend

_LOSSES_BETWEEN_READS = 256


class NonfiniteLosses:
    def __init__(self, backend: Backend) -> None:
        self._count = 0.0
        self._weight = 0.0
        self._unread: list[tuple[Tensor, float]] = []
        # A lazy device launches nothing for single operators, and would compile for each length of that list.
        self._on_device = torch.zeros(2).to(backend.device) if backend.fixed_shapes else None

    def screen(self, loss: Tensor, weight: float | Tensor, leave_out: bool) -> Tensor:
        """Note a micro-batch's loss, and if ``leave_out``, keep one that is not finite out of the logged mean."""
        if not leave_out:
            weight = 0
        if self._on_device is not None:
            broken = (~loss.isfinite()).float()
            self._on_device = self._on_device + torch.stack([broken, broken * weight])
        else:
            self._unread.append((loss.reshape(()), float(weight)))
            if len(self._unread) == _LOSSES_BETWEEN_READS:
                self.read()
        return loss.nan_to_num(0.0, 0.0, 0.0) if leave_out else loss

    def read(self) -> list[float]:
        """How many there were, and the weight of those that were left out."""
        if self._on_device is not None:
            return self._on_device.tolist()
        if self._unread:
            losses, weights = zip(*self._unread, strict=True)
            for loss, weight in zip(torch.stack(losses).tolist(), weights, strict=True):
                if not math.isfinite(loss):
                    self._count += 1
                    self._weight += weight
            self._unread = []
        return [self._count, self._weight]
