"""Whether a model is what its adapter describes, so that a fast path may stand in for its ``forward``."""

from torch import nn

from . import adapter_for
from .base import NotApplicable
from .layered import LayeredAdapter
from .wrappers import has_user_hooks, is_overridden, learns_prompts, unwrap


def layered_adapter(model: nn.Module) -> LayeredAdapter:
    """The adapter of a model whose top-level forward is upstream's and sees only real tokens."""
    adapter, outer = adapter_for(model), unwrap(model)
    if not (isinstance(adapter, LayeredAdapter) and adapter.knows_layers):
        raise NotApplicable(f"it does not know {type(adapter.model).__name__}")
    if learns_prompts(outer):
        raise NotApplicable("the adapter adds virtual tokens")
    for module in (model, outer, adapter.model):
        if is_overridden(module, "forward"):
            raise NotApplicable(f"{type(module).__name__}.forward is overridden")
        if has_user_hooks(module):
            raise NotApplicable(f"{type(module).__name__} has a forward hook")
    if len(set((getattr(adapter.model, "hf_device_map", None) or {}).values())) > 1:
        raise NotApplicable("the model is spread over several devices")
    return adapter
