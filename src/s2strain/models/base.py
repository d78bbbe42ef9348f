"""What s2strain asks of a model, with the answers that hold for most."""

from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..types import IGNORED, Inputs
from .languages import language_token

if TYPE_CHECKING:
    from transformers import GenerationMixin

    class Model(PreTrainedModel, GenerationMixin):
        """A model of transformers' that can generate."""

else:
    Model = PreTrainedModel

Language = tuple[tuple[str, str | int], ...]
"""The options of ``generate`` that choose a target language, in a form that can be sorted and hashed."""

ADAPTERS: dict[str, type["ModelAdapter"]] = {}


class NotApplicable(Exception):
    """A fast path cannot promise the ordinary path's answer. The message says why."""


class ModelAdapter:
    """A subclass serves the configs whose ``model_type`` it lists."""

    model_types: ClassVar[tuple[str, ...]] = ()
    decoder_only: ClassVar[bool] = False
    rotates_labels: ClassVar[bool] = False
    """Whether the decoder's first input is a row's last label, so that a row without labels has none."""
    overflows_in_fp16: ClassVar[bool] = False
    prompt_tokens: ClassVar[int] = 1
    """How many leading tokens of each output were not generated."""
    hidden_prompt_tokens: ClassVar[int] = 0
    """How many take up positions, and are neither in the output nor counted by ``max_length``."""
    encoder_ignores: ClassVar[tuple[str, ...]] = ()
    """Arguments that the encoder takes and does not use."""
    depth_keys: ClassVar[dict[str, str]] = {}
    """The config's names for the number of layers in the encoder and the decoder, where students can be made."""

    def __init_subclass__(cls) -> None:
        ADAPTERS.update(dict.fromkeys(vars(cls).get("model_types", ()), cls))

    def __init__(self, model: Model) -> None:
        self.model = model

    @property
    def can_generate(self) -> bool:
        return hasattr(self.model, "can_generate") and self.model.can_generate()

    @property
    def is_encoder_decoder(self) -> bool:
        return getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)

    @property
    def loss_per_row(self) -> bool:
        """CTC's loss is not a mean over the labels."""
        return hasattr(getattr(self.model, "config", None), "ctc_loss_reduction") and not self.can_generate

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the decoder has position embeddings for."""
        config = getattr(self.model.config, "decoder", None) or self.model.config
        limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        return int(limit) if limit else None

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    @property
    def logits_bias(self) -> Tensor | None:
        """What the model adds to the head's output."""
        return getattr(self.model, "final_logits_bias", None)

    def pad_token_id(self, tokenizer: PreTrainedTokenizerBase | None) -> int | None:
        owners = (tokenizer, getattr(self.model, "generation_config", None), getattr(self.model, "config", None))
        for name in ("pad_token_id", "eos_token_id"):
            for owner in owners:
                token = getattr(owner, name, None)
                if token is not None:
                    return token[0] if isinstance(token, list) else token
        return None

    def in_own_precision(self, inputs: Inputs) -> Inputs:
        """Audio and image features come as float32, which a model in half precision rejects."""
        features = [name for name in ("input_features", "input_values", "pixel_values") if inputs.get(name) is not None]
        dtype = getattr(self.model, "dtype", None) if features else None
        if dtype is None:
            return inputs
        return {**inputs, **{name: inputs[name].to(dtype) for name in features}}

    def for_loss(self, inputs: Inputs) -> Inputs:
        """As the model's forward needs them for a loss that does not depend on the padding."""
        return self.in_own_precision(inputs)

    def decoder_input_ids(self, labels: Tensor) -> Tensor:
        prepare = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        if prepare is not None:
            return prepare(labels=labels)
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=self.model.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.model.config.pad_token_id)

    def without_labels(self, inputs: Inputs) -> Inputs:
        """The inputs without the labels, and with what the model would have derived from them."""
        rest = {name: value for name, value in inputs.items() if name != "labels"}
        given = rest.get("decoder_input_ids") is not None or rest.get("decoder_inputs_embeds") is not None
        if given or inputs.get("labels") is None or not (self.can_generate and self.is_encoder_decoder):
            return rest
        return {**rest, "decoder_input_ids": self.decoder_input_ids(inputs["labels"])}

    def language_in_labels(self, labels: list[int]) -> Language:
        """Empty if they name none."""
        return tuple(("forced_bos_token_id", token) for token in labels[:1])

    def language_named(self, name: str | int | list[str], tokenizer: PreTrainedTokenizerBase | None) -> Language:
        """From a tokenizer's language code or a token id. Empty if the tokenizer has no such code."""
        token = name if isinstance(name, int) else language_token(tokenizer, str(name))
        if token is None:
            return ()
        return ((self.language_option(tokenizer), token),)

    def language_option(self, tokenizer: PreTrainedTokenizerBase | None) -> str:
        return "forced_bos_token_id"


def token_ids(setting: int | list[int] | Tensor | None) -> tuple[int, ...]:
    """A setting that may be ``None``, one id or several."""
    if setting is None:
        return ()
    return tuple(torch.as_tensor(setting).flatten().tolist())
