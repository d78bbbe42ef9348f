"""Whether the fast decoder computes what a model's own forward does."""

from collections.abc import Callable
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..models import LayeredAdapter, NotApplicable
from ..models.eligibility import layered_adapter
from ..models.wrappers import has_user_hooks, is_overridden, is_sharded, unwrap
from ..upstream.internals import GENERATION_METHODS
from .decoder import Decoder

_agrees: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def checked_adapter(model: nn.Module, fixed_shapes: bool, flush: Callable[[], None]) -> LayeredAdapter:
    """Raises ``NotApplicable`` unless the fast decoder gives this model's logits."""
    adapter = layered_adapter(model)
    base = adapter.model
    if is_sharded(model):
        raise NotApplicable("the weights are sharded")
    for owner in (unwrap(model), base):
        for method in GENERATION_METHODS:
            if is_overridden(owner, method):
                raise NotApplicable(f"{type(owner).__name__}.{method} is overridden")
    for name, module in base.named_modules():
        if has_user_hooks(module):
            raise NotApplicable(f"{name} has a forward hook")
        # Leaves, such as a quantised Linear or a fused norm, are called as they are.
        if next(module.children(), None) is not None and is_overridden(module, "forward"):
            raise NotApplicable(f"the forward of {name} is overridden")
    try:
        _ = adapter.layers, adapter.sizes
        if model not in _agrees:
            _agrees[model] = _agrees_with_forward(adapter, fixed_shapes, flush)
    except (AttributeError, TypeError, ValueError) as error:
        raise NotApplicable(f"{type(base).__name__} is not laid out as expected ({error})") from error
    if not _agrees[model]:
        raise NotApplicable(f"its logits differ from those of {type(base).__name__}.forward")
    return adapter


@torch.no_grad()
def _agrees_with_forward(adapter: LayeredAdapter, fixed_shapes: bool, flush: Callable[[], None]) -> bool:
    """Upstream may change a model's arithmetic in any release, so compare a few steps on made-up tokens."""
    model, length = adapter.model, 4
    vocabulary = min(cast(Tensor, model.get_input_embeddings().weight).shape[0], adapter.head.weight.shape[0])
    tokens = torch.randint(vocabulary, (2, 2, length), generator=torch.Generator().manual_seed(0))
    tokens[tokens == model.config.pad_token_id] = (model.config.pad_token_id + 1) % vocabulary
    mask = torch.tensor([[1] * length, [1] * (length - 1) + [0]])
    source, target, mask = (tensor.to(model.device) for tensor in (tokens[0], tokens[1], mask))
    expected = model(input_ids=source, attention_mask=mask, decoder_input_ids=target, use_cache=False, return_dict=True)
    decoder = Decoder(adapter, expected.encoder_last_hidden_state, mask.bool(), 1, length, fixed_shapes)
    if not fixed_shapes:
        decoder.grow()
    steps = [
        decoder.step(target[:, index : index + 1], index, torch.tensor([index]).to(model.device))
        for index in range(length)
    ]
    actual, wanted = torch.cat(steps, 1), expected.logits
    flush()
    actual, wanted = actual.cpu().float(), wanted.cpu().float()
    # TPUs and TF32 round the inputs of a float32 product, so those count as low precision too.
    exact = model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(model.device.type)
    exact = exact and not fixed_shapes and not (model.device.type == "cuda" and _allows_tf32())
    finite = wanted.isfinite()
    error, spread = (actual - wanted)[finite].norm(), (wanted[finite] - wanted[finite].mean()).norm()
    return bool(error <= (1e-3 if exact else 0.1) * spread)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
