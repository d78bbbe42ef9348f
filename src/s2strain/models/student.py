"""A shallower copy of a model, as DistilBART was made."""

import copy
import re
from typing import TypeVar

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..config.checks import check_count
from ..errors import InputError
from ..upstream import patches
from .base import ADAPTERS, ModelAdapter
from .wrappers import is_sharded

Teacher = TypeVar("Teacher", bound=PreTrainedModel)
_LAYER = re.compile(r"\b(?P<side>encoder|decoder)\.(?:block|layers)\.(?P<number>\d+)\.")


def student_config(
    config: PreTrainedConfig, encoder_layers: int | None, decoder_layers: int | None
) -> tuple[PreTrainedConfig, dict[str, list[int]]]:
    """With the teacher's layers that the encoder and the decoder keep."""
    keys = ADAPTERS.get(config.model_type, ModelAdapter).depth_keys
    if not keys:
        raise InputError(f"Students can be made of the T5, BART and Whisper families, but not of {config.model_type}.")
    config = copy.deepcopy(config)
    kept = {}
    for side, count in (("encoder", encoder_layers), ("decoder", decoder_layers)):
        depth = getattr(config, keys[side])
        if count is None:
            count = depth
        check_count(f"The student's number of {side} layers", count)
        if count > depth:
            raise InputError(f"The student is to have {count} {side} layers, but the model has only {depth}.")
        kept[side] = [place * (depth - 1) // max(count - 1, 1) for place in range(count)]
        setattr(config, keys[side], int(count))
    return config, kept


def make_student(teacher: Teacher, *, encoder_layers: int | None = None, decoder_layers: int | None = None) -> Teacher:
    """A copy with evenly spaced layers, first and last included: 3 of 6 are layers 0, 2 and 5. One is the first.

    It shares no weight with the teacher, and has its dtype, device and generation config.

    Args:
        teacher: Of the T5, BART or Whisper family.
        encoder_layers, decoder_layers: How many to keep; by default all.
    """
    is_plain = isinstance(teacher, PreTrainedModel) and not getattr(teacher, "peft_config", None)
    if not is_plain or getattr(teacher, "is_quantized", False) or is_sharded(teacher):
        raise InputError(
            "A student is made of a plain model: not wrapped, quantised or sharded, and any adapter merged."
        )
    config, kept = student_config(teacher.config, encoder_layers, decoder_layers)
    weights: dict[str, Tensor] = {}
    copies: dict[int, Tensor] = {}
    for name, weight in teacher.state_dict(keep_vars=True).items():
        match = _LAYER.search(name)
        if match:
            layers = kept[match["side"]]
            number = int(match["number"])
            if number not in layers:
                continue
            name = name[: match.start("number")] + str(layers.index(number)) + name[match.end("number") :]
        if id(weight) not in copies:
            copies[id(weight)] = weight.detach().to("cpu", copy=True)
        weights[name] = copies[id(weight)]
    with patches.without_progress_bars():
        student = type(teacher).from_pretrained(None, config=config, state_dict=weights, dtype=teacher.dtype)
    generation = copy.deepcopy(teacher.generation_config)
    student.generation_config = generation
    # Whisper's heads for word timestamps are named by their layer.
    heads = getattr(generation, "alignment_heads", None)
    if heads:
        layers = kept["decoder"]
        vars(generation)["alignment_heads"] = [[layers.index(layer), head] for layer, head in heads if layer in layers]
    return student.to(teacher.device)
