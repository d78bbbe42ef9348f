"""In fp16 the scaler skips a step whose gradients are not finite. A run in which it skips them all learns nothing."""

import math

from torch import Tensor

from ..errors import DivergenceError
from ..logs import warn

# Each skip halves the scale, which starts at 2^16. No sound run needs one of 2^-16.
_MOST_IN_A_ROW = 32
_CURE = "Use bf16 or float32, or check the data and the loss."


class SkippedSteps:
    """Goes by the gradients' norms, since a fused optimizer does not tell the host that it has skipped."""

    def __init__(self, step: int) -> None:
        self._start = step
        self._step = step
        self._last_taken = step
        self._unread: dict[int, Tensor | float] = {}

    def add_step(self, step: int, grad_norm: Tensor | float | None, is_last: bool) -> bool:
        """Returns whether the run is stuck. Reads from the device only when it may be."""
        if grad_norm is None or step == self._step:
            return False
        self._step = step
        self._unread[step] = grad_norm
        if step - self._last_taken < _MOST_IN_A_ROW and not is_last:
            return False
        taken = (at for at, norm in reversed(self._unread.items()) if math.isfinite(float(norm)))
        self._last_taken = next(taken, self._last_taken)
        self._unread = {}
        skipped = step - self._last_taken
        if skipped >= _MOST_IN_A_ROW:
            return True
        if self._last_taken == self._start:
            warn(f"The fp16 loss scaler skipped all {skipped} steps, whose gradients were NaN or infinite. {_CURE}")
        return False

    def error(self) -> DivergenceError:
        return DivergenceError(
            f"Training is stuck: in fp16 the gradients of {_MOST_IN_A_ROW} steps in a row, from step "
            f"{self._last_taken + 1}, were NaN or infinite at every loss scale, so all were skipped. {_CURE}"
        )
