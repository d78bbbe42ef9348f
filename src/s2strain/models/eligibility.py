"""Whether a model is what its adapter describes, so that a fast path may stand in for its ``forward``."""

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..upstream.hooks import Feature, missing_hook
from ..upstream.internals import attention_name
from . import adapter_for
from .base import NotApplicable
from .layered import LayeredAdapter
from .wrappers import has_user_hooks, is_overridden, is_patched, learns_prompts, unwrap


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


def check_plain_attention(adapter: LayeredAdapter) -> None:
    """A function that the user has registered may agree with ours on any short probe."""
    name = attention_name(adapter.model.config)
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is not None and is_patched(getattr(function, "func", function)):
        raise NotApplicable(f"its attention, {name}, is a function of your own")


def layered_adapter(model: nn.Module) -> LayeredAdapter:
    adapter = adapter_for(model)
    if not (isinstance(adapter, LayeredAdapter) and adapter.knows_layers):
        raise NotApplicable(f"it has no native steps for {type(adapter.model).__name__}")
    check_plain_forward(model)
    check_plain_attention(adapter)
    return adapter
