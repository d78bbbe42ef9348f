"""Which parts of generation run under autocast: those that do in stock.

accelerate puts autocast around the model's ``forward``. ``generate`` calls that for each step, but it calls the encoder
directly, and it passes by the ``forward`` of a PEFT wrapper. Flan-T5's encoder would overflow in fp16.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import wraps

from torch import nn

from ..backends import Backend
from ..models.wrappers import base_model, is_sharded
from ..types import Nested
from ..upstream.internals import has_autocast_forward
from ..upstream.patches import replacing_forward


class Precision:
    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._base = base_model(model)
        self._backend = backend
        # XLA's autocast also spares it the reading of masks, and FSDP1 gathers its blocks in two precisions.
        self._covers_encoder = backend.fixed_shapes or is_sharded(model)
        self._covers_steps = self._covers_encoder or backend.owns_precision or has_autocast_forward(self._base)

    def of_steps(self) -> AbstractContextManager[object]:
        """Around whatever takes the place of the model's ``forward``."""
        return self._backend.autocast() if self._covers_steps else nullcontext()

    def of_generate(self) -> AbstractContextManager[object]:
        """Around a call of ``generate`` or of the encoder."""
        if self._covers_encoder:
            return self._backend.autocast()
        if self._backend.owns_precision:
            return self._with_autocast_forward()
        return nullcontext()

    def _with_autocast_forward(self) -> AbstractContextManager[object]:
        forward = self._base.forward

        # `generate` reads the signature.
        @wraps(forward)
        def under_autocast(*args: Nested, **kwargs: Nested) -> Nested:
            with self._backend.autocast():
                return forward(*args, **kwargs)

        return replacing_forward(self._base, under_autocast)
