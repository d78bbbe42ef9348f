"""A chat model that also sees or hears. Tuned on text, it keeps those parts as they are."""

from contextlib import suppress
from pathlib import Path

import transformers
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from ..files import replace_file
from ..types import Options
from .base import Model

WHOLE_CLASS = "AutoModelForImageTextToText"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_KEPT_FILES = "processor_files"


def is_multimodal(config: PreTrainedConfig) -> bool:
    if config.is_encoder_decoder or "text_config" not in config.sub_configs or len(config.sub_configs) < 2:
        return False
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def fits_text_class(config: PreTrainedConfig, adapter: Path) -> bool:
    """Whether the adapter was made for the language model alone, whose layers have other names."""
    path = adapter / "adapter_model.safetensors"
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not path.exists():
        return False
    with safe_open(path, "pt") as weights:
        return not any("language_model" in name for name in weights.keys())  # noqa: SIM118


def language_parts(model: Model) -> list[nn.Module]:
    return [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]


def freeze_other_parts(model: Model) -> None:
    """Text gives them no gradient, which DDP would wait for."""
    own = {id(weight) for part in language_parts(model) for weight in part.parameters()}
    for weight in model.parameters():
        if id(weight) not in own:
            weight.requires_grad_(False)


def keep_processor_files(model: Model, source: str, hub: Options) -> None:
    """As text, since loading the processor would need the libraries for images."""
    texts = {}
    for name in _PROCESSOR_FILES:
        with suppress(OSError):
            path = cached_file(source, name, cache_dir=hub["cache_dir"], revision=hub["revision"])
            texts[name] = Path(str(path)).read_text(encoding="utf-8")
    setattr(model, _KEPT_FILES, texts)


def save_processor_files(model: nn.Module, folder: Path) -> None:
    for name, text in getattr(model, _KEPT_FILES, {}).items():
        replace_file(folder / name, [text])
