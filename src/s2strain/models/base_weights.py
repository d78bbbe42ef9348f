"""Loads a model's own weights, in a precision and without any adapter."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig

from ..errors import InputError, MissingLibraryError, checking_input
from .base import Model
from .kinds import Kind
from .loading import ModelSpec, load_generation_config, with_dropout
from .multimodal import WHOLE_CLASS, fits_text_class, is_multimodal, keep_processor_files
from .student import make_student, student_config

_HEADS = ["lm_head", "proj_out", "embed_out"]


class Precision(NamedTuple):
    """Of the weights that do not train. With ``in_4bit``, they are quantised on ``device`` as they load."""

    dtype: torch.dtype = torch.float32
    in_4bit: bool = False
    device: torch.device | None = None


def load_base(
    spec: ModelSpec, config: PreTrainedConfig, trained: Path | None, tokens: int, precision: Precision
) -> Model:
    """``trained`` holds an adapter, or whole weights for a tokenizer of that many ``tokens``."""
    adapter = spec.adapter_in(trained)
    whole = None if adapter else trained
    source = str(whole or spec.base_name)
    kind = Kind.of(config, source)
    options = {**spec.base_options, "dtype": precision.dtype}
    if whole is not None and not (whole / "config.json").exists():
        # Upstream would look for generation options there.
        own = load_generation_config(spec) if kind is Kind.SPEECH else None
        options["generation_config"] = own or transformers.GenerationConfig.from_model_config(config)
    if spec.student and whole is not None:
        config, _ = student_config(config, **spec.student)
    if whole is not None:
        config = _with_size_of(config, tokens)
    if precision.in_4bit:
        options["quantization_config"] = _in_4bit(spec, config, precision.dtype)
        options["device_map"] = {"": precision.device or "cpu"}
    keeps_all = _keeps_all_parts(spec, config, adapter)
    auto = getattr(transformers, WHOLE_CLASS if keeps_all else kind.value)
    with checking_input():
        base = auto.from_pretrained(source, config=with_dropout(config, spec), **options)
    if keeps_all:
        keep_processor_files(base, spec.base_name, spec.base_options)
    for layer in base.modules() if precision.in_4bit else ():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # The kernel that these processors would get has no backward pass.
            layer.support_avx512bf16_for_cpu = False
    if spec.student and whole is None:
        return make_student(base, **spec.student)
    return base


def _keeps_all_parts(spec: ModelSpec, config: PreTrainedConfig, adapter: Path | None) -> bool:
    if not is_multimodal(config):
        return False
    return spec.row_rules > 1 and not (adapter and fits_text_class(config, adapter))


def _with_size_of(config: PreTrainedConfig, tokens: int) -> PreTrainedConfig:
    """As it is once ``make_room`` has made room for that many."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in ("vocab_size", "decoder_vocab_size"):
        if (getattr(text, name, None) or tokens) < tokens:
            setattr(text, name, tokens)
    return config


def _in_4bit(spec: ModelSpec, config: PreTrainedConfig, dtype: torch.dtype) -> transformers.BitsAndBytesConfig:
    """As in the QLoRA paper: NF4, with its scales quantised too."""
    if find_spec("bitsandbytes") is None:
        raise MissingLibraryError("load_in_4bit needs bitsandbytes: pip install bitsandbytes")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{spec.base_name} is quantised already. Drop load_in_4bit.")
    whole = spec.modules_to_save
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*_HEADS, *whole] if whole else None,
    )
