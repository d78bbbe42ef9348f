"""The precision in which a job loads its model."""

import torch

from ..arguments import Seq2SeqTrainingArguments
from ..errors import InputError
from ..logs import warn
from ..models.base_weights import Precision
from ..models.loading import ModelSpec


def choose_precision(spec: ModelSpec, args: Seq2SeqTrainingArguments, trains: bool) -> Precision:
    """Weights that train are float32: updates smaller than a half-precision weight's last digit would be lost."""
    is_sharded = bool(args.fsdp or args.deepspeed)
    if spec.load_in_4bit and is_sharded:
        raise InputError("load_in_4bit cannot be combined with FSDP or DeepSpeed. Use DDP, or drop it.")
    if spec.lora_modules_to_save and not spec.is_adapter:
        raise InputError("lora_modules_to_save needs lora_r. Without LoRA, all modules train.")
    if trains and not spec.is_adapter:
        if spec.load_in_4bit:
            raise InputError("Weights in 4 bits cannot train, so load_in_4bit needs lora_r.")
        if spec.model_dtype not in (None, "float32"):
            warn("model_dtype has no effect without LoRA, as weights that train stay in float32. bf16 speeds them up.")
        return Precision()
    # A sharded group of weights must have one dtype.
    halves = spec.is_adapter and args.bf16 and spec.row_rules > 1 and not is_sharded
    dtype = spec.model_dtype or ("bfloat16" if halves else "float32")
    return Precision(getattr(torch, dtype), spec.load_in_4bit, args.device)
