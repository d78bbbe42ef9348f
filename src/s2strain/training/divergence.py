"""Whether a model's weights are still numbers."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from ..backends import Backend
from ..errors import DivergenceError
from ..upstream.internals import local_part

# The square of a larger number overflows float32, and so does any layer that has it as a weight.
_LARGEST_NORM = 1e18


def weights_are_finite(model: nn.Module, backend: Backend) -> bool:
    """Every rank must call this."""
    return all(backend.gather(own_weights_are_finite(model)))


@torch.no_grad()
def own_weights_are_finite(model: nn.Module) -> bool:
    """One pass over this rank's trained weights, and one host read."""
    parts = (
        local_part(parameter) for parameter in model.parameters() if parameter.requires_grad and not parameter.is_meta
    )
    norms: dict[torch.device, list[Tensor]] = {}
    for part in parts:
        norm = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
        norms.setdefault(part.device, []).append(norm.float())
    return all(float(torch.stack(each).max()) < _LARGEST_NORM for each in norms.values())


class DivergenceWatch:
    """Finds the step at which training diverged, without reading from the device at every step."""

    def __init__(self, step: int, backend: Backend) -> None:
        self._checked = step
        self._backend = backend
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
        first = self._checked + 1
        grad_norms = self._grad_norms
        self._checked = step
        self._grad_norms = {}
        if weights_are_finite(model, self._backend):
            return None
        known = next((at for at, norm in grad_norms.items() if not math.isfinite(float(norm))), None)
        return f"at step {known or step}" if known or first == step else f"between steps {first} and {step}"


def diverged(when: str, last_good: Path | None) -> DivergenceError:
    cure = "There is no checkpoint from before that. Lower learning_rate, or check the data."
    if last_good is not None:
        cure = (
            f"The last good checkpoint is {last_good}: go on from it with a lower learning_rate and "
            "resume_from_checkpoint set to true."
        )
    return DivergenceError(
        f"Training diverged {when}: the weights are NaN or have overflowed, and were not saved. {cure}"
    )
