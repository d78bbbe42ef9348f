"""Whether a model's weights are still numbers."""

import math

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..upstream.internals import local_part

# The square of a larger number overflows float32, and so does any layer that has it as a weight.
_LARGEST_NORM = 1e18


@torch.no_grad()
def weights_are_finite(model: nn.Module, backend: Backend) -> bool:
    """One pass over the trained weights and one host read. Every rank must call this."""
    parts = (local_part(parameter) for parameter in model.parameters() if parameter.requires_grad)
    norms: dict[torch.device, list[Tensor]] = {}
    for part in parts:
        norm = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
        norms.setdefault(part.device, []).append(norm.float())
    return all(backend.gather(all(float(torch.stack(each).max()) < _LARGEST_NORM for each in norms.values())))


class DivergenceWatch:
    """Finds the step at which training diverged, without reading from the device at every step."""

    def __init__(self, step: int, backend: Backend) -> None:
        self._checked, self._backend = step, backend
        self._grad_norms: dict[int, Tensor | float] = {}

    def add_step(self, step: int, grad_norm: Tensor | float | None) -> bool:
        """Returns whether the norm is already known to be NaN or infinite, as it is on a CPU."""
        if grad_norm is None:
            return False
        self._grad_norms[step] = grad_norm
        on_host = not isinstance(grad_norm, Tensor) or grad_norm.device.type == "cpu"
        return on_host and not math.isfinite(float(grad_norm))

    def when_diverged(self, model: nn.Module, step: int) -> str | None:
        """``None`` if the weights are finite. Every rank must call this."""
        if step == self._checked:
            return None
        first, grad_norms = self._checked + 1, self._grad_norms
        self._checked, self._grad_norms = step, {}
        if weights_are_finite(model, self._backend):
            return None
        known = next((at for at, norm in grad_norms.items() if not math.isfinite(float(norm))), None)
        return f"at step {known or step}" if known or first == step else f"between steps {first} and {step}"
