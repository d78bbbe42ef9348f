"""Chooses the pace of an adapter's steps, from the device, the model and the options."""

import torch
from torch import nn

from ..backends import Backend
from ..logs import LogOnce
from ..models import NotApplicable, adapter_for
from ..models.wrappers import is_overridden
from . import graphs
from .fixed_processors import FixedProcessors, check_fixed_shapes
from .pace import Lazy, Pace, Vectorised
from .plan import GenerationPlan


class Pacing:
    def __init__(self, model: nn.Module, backend: Backend, log_once: LogOnce) -> None:
        self._adapter, self._log_once = adapter_for(model), log_once
        self._device = self._adapter.model.device
        self.lazy = Lazy(backend.flush) if backend.fixed_shapes else None
        self.pace: Pace = self.lazy or (Vectorised() if self._device.type == "cpu" else Pace())
        self.plan_device = torch.device("cpu") if self.lazy else self._device
        """Where upstream's processors keep their tensors."""

    def try_graphs(self) -> None:
        """Not over a user's code, which a replay would skip, nor over layers that may read the device."""
        if not graphs.has_graphs(self._device):
            return
        for module in (*self._adapter.model.get_decoder().modules(), *self._adapter.head.modules()):
            if is_overridden(module, "forward") or hasattr(module, "_hf_hook"):
                return self._without_graphs(f"{type(module).__name__} has a forward of its own")
        self.pace = graphs.Replay(self._device, self._log_once)

    def check(self, plan: GenerationPlan) -> None:
        """Raises ``NotApplicable`` for a plan that a lazy device cannot run."""
        if self.lazy is not None:
            if plan.config.do_sample:
                raise NotApplicable("sampling has no form with fixed shapes")
            check_fixed_shapes(plan)

    def for_plan(self, plan: GenerationPlan) -> tuple[Pace, FixedProcessors | None]:
        if isinstance(self.pace, graphs.Replay):
            try:
                check_fixed_shapes(plan)
                self.pace = Pace() if self.pace.failed else self.pace
            except NotApplicable as reason:
                self._without_graphs(reason)
        if not self.pace.fixed_shapes:
            return self.pace, None
        return self.pace, FixedProcessors(plan, self._adapter.head.weight.shape[0], self._device, self.plan_device)

    def _without_graphs(self, reason: object) -> None:
        self.pace = Pace()
        self._log_once.info(f"The fast decoder runs without CUDA graphs: {reason}.")
