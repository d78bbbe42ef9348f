"""All that depends on the kind of model. An adapter's file in this package is found without being listed."""

import pkgutil
from importlib import import_module

from torch import nn

from .base import ADAPTERS, Language, ModelAdapter, NotApplicable
from .decoder_only import DecoderOnly
from .layered import Attention, LayeredAdapter
from .wrappers import base_model

__all__ = ["Attention", "Language", "LayeredAdapter", "ModelAdapter", "NotApplicable", "adapter_for"]


def adapter_for(model: nn.Module) -> ModelAdapter:
    """The adapter of any module, wrapped or not. One that s2strain knows nothing about gets the plain one."""
    base = base_model(model)
    config = getattr(base, "config", None)
    adapter = ADAPTERS.get(getattr(config, "model_type", ""), ModelAdapter)
    # BART's decoder alone is a "bart" too.
    if ModelAdapter(base).can_generate and not base.config.is_encoder_decoder and not adapter.decoder_only:
        adapter = DecoderOnly
    # And a Llama with a classifier's head is a "llama".
    elif adapter.decoder_only and not ModelAdapter(base).can_generate:
        adapter = ModelAdapter
    return adapter(base)


for _module in pkgutil.iter_modules(__path__):
    # It needs peft, which is optional.
    if _module.name != "lora":
        import_module(f".{_module.name}", __name__)
