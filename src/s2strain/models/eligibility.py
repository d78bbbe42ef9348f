"""Whether a model is what its adapter describes, so that a fast path may stand in for its ``forward``."""

from torch import nn

from ..upstream.hooks import Feature, missing_hook
from . import adapter_for
from .base import NotApplicable
from .layered import LayeredAdapter
from .wrappers import has_user_hooks, is_overridden, learns_prompts, unwrap


def check_hooks_exist(feature: Feature) -> None:
    """As ``require_hooks``, for a fast path: raises ``NotApplicable``."""
    missing = missing_hook(feature)
    if missing is not None:
        raise NotApplicable(missing)


def check_plain_wrapper(model: nn.Module) -> None:
    """Raises ``NotApplicable`` unless the model sees only real tokens, on one device."""
    if learns_prompts(unwrap(model)):
        raise NotApplicable("the adapter adds virtual tokens")
    if len(set((getattr(adapter_for(model).model, "hf_device_map", None) or {}).values())) > 1:
        raise NotApplicable("the model is spread over several devices")


def check_plain_forward(model: nn.Module) -> None:
    """As ``check_plain_wrapper``, and unless its top-level forward is upstream's."""
    check_plain_wrapper(model)
    for module in (model, unwrap(model), adapter_for(model).model):
        if is_overridden(module, "forward"):
            raise NotApplicable(f"{type(module).__name__}.forward is overridden")
        if has_user_hooks(module):
            raise NotApplicable(f"{type(module).__name__} has a forward hook")


def layered_adapter(model: nn.Module) -> LayeredAdapter:
    adapter = adapter_for(model)
    if not (isinstance(adapter, LayeredAdapter) and adapter.knows_layers):
        raise NotApplicable(f"it has no adapter for {type(adapter.model).__name__}")
    check_plain_forward(model)
    return adapter
