"""The keys that say which model is trained, and which of its weights."""

from typing import Annotated

from pydantic import Field, field_validator

from ..errors import InputError
from .choices import ROW_RULES
from .data import PromptSettings
from .keys import AtLeastOne, Effect, Key, Settings, Trait

_Rate = Field(ge=0, lt=1)


def dtype_name(key: str, given: object) -> str:
    name = str(given).lower().removeprefix("torch.")
    name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)
    if name not in ("float32", "bfloat16", "float16"):
        raise InputError(f"{key} must be float32, bfloat16 or float16, but is {given!r}.")
    return name


def _shape(help: str, traits: Trait = Trait.NONE) -> Key:
    return Key(help, Effect.FIXED, Trait.OF_MODEL | traits)


def _dropout(help: str, traits: Trait = Trait.NONE) -> Key:
    return Key(help, Effect.TUNING, Trait.SWEPT | traits)


class LoadingSettings(Settings):
    """Training and predicting both take these."""

    tokenizer_name: Annotated[str | None, _shape("A tokenizer in place of the model's.", Trait.FOLDER)] = None
    model_revision: Annotated[str | None, _shape("A branch, tag or commit on the Hub.")] = None
    trust_remote_code: Annotated[bool, Key("Run the model repository's own code.", Effect.HARMLESS)] = False
    cache_dir: Annotated[str | None, Key("For downloads and tokenised data.", Effect.HARMLESS)] = None
    forced_bos_token: Annotated[
        str | None,
        Key(
            "First generated token. Default: target_lang, if the model needs it.",
            Effect.TUNING,
            Trait.OF_MODEL | Trait.DECIDES_SCORES,
        ),
    ] = None


class TokenizerSettings(Settings):
    """What a run changes in its tokenizer, which is then saved so."""

    add_missing_characters: Annotated[
        bool, Key("Add the characters that the training rows need and the tokenizer lacks.", Effect.FIXED)
    ] = True
    new_tokens: Annotated[list[str] | None, _shape("Texts that become one token each, such as tags.")] = None
    new_languages: Annotated[
        dict[str, str] | None, _shape("Each new language's code, with a related one that it starts as a copy of.")
    ] = None
    chat_template: Annotated[
        str | None, Key("A Jinja file, in place of the tokenizer's template.", Effect.BATCHES, Trait.OF_MODEL)
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, object] | None,
        Key("The template's own settings, such as {enable_thinking: false}.", Effect.BATCHES, Trait.OF_MODEL),
    ] = None

    @field_validator("new_tokens")
    @classmethod
    def _not_blank(cls, given: list[str] | None) -> list[str] | None:
        for token in given or ():
            if not token or token != token.strip():
                raise InputError(f"new_tokens: {token!r} is empty, or begins or ends with a space.")
        return given


class ModelSettings(LoadingSettings, TokenizerSettings):
    model_name_or_path: Annotated[str, _shape("A model on the Hub or in a folder. Required.", Trait.FOLDER)] = ""
    teacher: Annotated[
        str | None, Key("A model or a finished run to distil, with the same vocabulary.", Effect.TUNING, Trait.FOLDER)
    ] = None
    student_encoder_layers: Annotated[
        int | None, AtLeastOne, _shape("Keep this many of the model's, evenly spaced.", Trait.ON_CARD)
    ] = None
    student_decoder_layers: Annotated[int | None, AtLeastOne, _shape("As student_encoder_layers.", Trait.ON_CARD)] = (
        None
    )
    dropout: Annotated[float | None, _Rate, _dropout("Overrides the model's.", Trait.ON_CARD)] = None
    attention_dropout: Annotated[float | None, _Rate, _dropout("Overrides the model's.")] = None
    activation_dropout: Annotated[float | None, _Rate, _dropout("Overrides the model's.")] = None
    freeze_encoder: Annotated[
        bool, Key("Train none of the encoder's weights, shared embeddings included.", Effect.FIXED, Trait.ON_CARD)
    ] = False
    freeze_embeds: Annotated[bool, Key("Train no token or position embeddings.", Effect.FIXED, Trait.ON_CARD)] = False
    model_dtype: Annotated[
        str | None,
        Key(
            "Of the frozen weights beside LoRA: float32, bfloat16 or float16. Default: bfloat16 with bf16.",
            Effect.TUNING,
            Trait.OF_SCORING | Trait.ON_CARD,
        ),
    ] = None
    load_in_4bit: Annotated[
        bool, Key("Quantise the frozen weights, for QLoRA.", Effect.FIXED, Trait.OF_SCORING | Trait.ON_CARD)
    ] = False
    lora_r: Annotated[
        int | None,
        AtLeastOne,
        _shape("Train LoRA adapters of this rank instead of the model.", Trait.ON_CARD | Trait.SWEPT),
    ] = None
    lora_alpha: Annotated[
        int | None, AtLeastOne, _shape("Scales the adapters. Default: twice lora_r.", Trait.ON_CARD | Trait.SWEPT)
    ] = None
    lora_dropout: Annotated[float, _Rate, _dropout("On the adapters' inputs.", Trait.ON_CARD)] = 0.0
    lora_target_modules: Annotated[
        list[str] | None, _shape("Layers that get adapters. Default: every linear one but the output's.", Trait.ON_CARD)
    ] = None
    lora_modules_to_save: Annotated[
        list[str] | None, _shape("Modules that train whole beside the adapters, such as lm_head.", Trait.ON_CARD)
    ] = None

    @field_validator("model_dtype")
    @classmethod
    def _known_dtype(cls, given: str | None) -> str | None:
        return given and dtype_name("model_dtype", given)


class ModelUsage(PromptSettings):
    """How a set of weights is to be used. The fields are the config keys of the same names.

    Args:
        model_dtype, load_in_4bit: How an adapter's base model was loaded, unless in float32.
        corpora: Of a mixture, each one's prefix and languages.
        length_ratio: Of its training targets to their sources, where one follows the other. It is no key.
        generation: The options of ``generate`` that its run set. Its generation config has them too.
    """

    max_source_length: int | None = None
    source_template: str | None = None
    truncation: str | None = None
    max_target_length: int | None = None
    row_rules: int = ROW_RULES
    model_dtype: str | None = None
    load_in_4bit: bool = False
    forced_bos_token: str | None = None
    seed: int | None = None
    corpora: dict[str, PromptSettings] | None = None
    length_ratio: float | None = None
    generation: dict[str, object] = Field(default_factory=dict)

    @property
    def prompt(self) -> PromptSettings:
        return PromptSettings.of(dict(self))

    @property
    def usage(self) -> "ModelUsage":
        """Without the fields of a subclass."""
        return ModelUsage.of(dict(self))

    def differences(self, other: PromptSettings) -> list[str]:
        theirs = getattr(other, "corpora", None) or {}
        in_corpora = [
            key for name, own in (self.corpora or {}).items() if name in theirs for key in own.differences(theirs[name])
        ]
        return super().differences(other) or in_corpora
