"""Load a model and its tokenizer or processor."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..config.choices import ROW_RULES
from ..config.data import PromptSettings
from ..config.model import ModelSettings, TokenizerSettings
from ..errors import InputError, MissingFileError
from ..types import Options
from .base import Model, token_ids
from .chat_setup import read_template, ready_for_chat, set_template_defaults
from .chat_template import answer_ends
from .kinds import Kind
from .languages import accept_any_token, code_for, is_multilingual
from .multimodal import is_multimodal
from .student import student_config
from .target_end import target_end
from .whisper_prompt import set_prompt
from .wrappers import TextProcessor, tokenizer_of

_ADAPTER_CONFIG = "adapter_config.json"


class ModelSpec(ModelSettings, PromptSettings):
    base_model: str | None = None
    """For an adapter, in place of the one that it names."""
    row_rules: int = ROW_RULES
    own_tokenizer: str | None = None
    """The folder with the tokenizer that a run has changed, in place of the model's."""

    @property
    def student(self) -> Options:
        """The options of ``make_student``; empty if the model keeps its depth."""
        layers = {"encoder_layers": self.student_encoder_layers, "decoder_layers": self.student_decoder_layers}
        return layers if any(layers.values()) else {}

    @property
    def lora_folder(self) -> Path | None:
        """``model_name_or_path``, if it holds an adapter alone."""
        folder = Path(self.model_name_or_path)
        return folder if (folder / _ADAPTER_CONFIG).exists() and not (folder / "config.json").exists() else None

    def adapter_in(self, trained: Path | None) -> Path | None:
        """The one to load: a run's own, or else the one that it starts from."""
        return trained if trained is not None and (trained / _ADAPTER_CONFIG).exists() else self.lora_folder

    @property
    def modules_to_save(self) -> list[str]:
        if self.lora_folder is None:
            return self.lora_modules_to_save or []
        return json.loads((self.lora_folder / _ADAPTER_CONFIG).read_bytes()).get("modules_to_save") or []

    @property
    def base_name(self) -> str:
        if self.lora_folder is None:
            return self.model_name_or_path
        return (
            self.base_model or json.loads((self.lora_folder / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        )

    @property
    def hub_options(self) -> Options:
        revision = self.model_revision or "main"
        return {"cache_dir": self.cache_dir, "revision": revision, "trust_remote_code": self.trust_remote_code}

    @property
    def base_options(self) -> Options:
        """For an adapter, ``model_revision`` is its base model's, unless it names one itself."""
        if self.lora_folder is None:
            return self.hub_options
        named = json.loads((self.lora_folder / _ADAPTER_CONFIG).read_bytes()).get("revision")
        return {**self.hub_options, "revision": named or self.hub_options["revision"]}

    @property
    def is_adapter(self) -> bool:
        return self.lora_r is not None or self.lora_folder is not None

    @property
    def trains_a_part(self) -> bool:
        """So that the embeddings may be frozen."""
        return self.is_adapter or self.freeze_embeds or self.freeze_encoder


def load_config_and_processor(spec: ModelSpec) -> tuple[PreTrainedConfig, TextProcessor]:
    """All that is needed to check the data, and quick beside the weights. ``set_languages`` comes next."""
    name = spec.model_name_or_path
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise MissingFileError(f"model_name_or_path: there is no folder {name}.")
    with _naming(name):
        config = transformers.AutoConfig.from_pretrained(spec.base_name, **spec.base_options)
    kind = Kind.of(config, name)
    with _naming(spec.tokenizer_name or name, "tokenizer_name" if spec.tokenizer_name else "model_name_or_path"):
        auto = transformers.WhisperProcessor if kind is Kind.SPEECH else transformers.AutoTokenizer
        processor = auto.from_pretrained(spec.own_tokenizer or spec.tokenizer_name or name, **spec.hub_options)
    if spec.row_rules == 1:
        accept_any_token(tokenizer_of(processor))
    set_template(tokenizer_of(processor), kind, spec, is_own=spec.own_tokenizer is not None)
    if kind is Kind.SPEECH:
        # It would take the space out of French "oui !", and newer versions warn of that.
        tokenizer_of(processor).clean_up_tokenization_spaces = False
    if kind is Kind.CHAT and spec.freeze_encoder:
        raise InputError(f"{name} has no encoder to freeze. Drop freeze_encoder.")
    check_whisper_keys(kind, spec, name)
    with_dropout(config, spec)
    if spec.student:
        if spec.is_adapter:
            raise InputError(
                "A student cannot have LoRA, since its adapter would fit no saved model. Drop one of them."
            )
        student_config(config, **spec.student)
    return config, processor


def set_template(
    tokenizer: PreTrainedTokenizerBase, kind: Kind, settings: TokenizerSettings, is_own: bool = False
) -> None:
    """A run's own tokenizer has its template, so that file may be gone."""
    if kind is not Kind.CHAT:
        if settings.chat_template or settings.chat_template_kwargs:
            raise InputError("chat_template and chat_template_kwargs are for decoder-only models. Drop them.")
        return
    if settings.chat_template and (not is_own or Path(settings.chat_template).exists()):
        tokenizer.chat_template = read_template(settings.chat_template)
    ready_for_chat(tokenizer)
    if settings.chat_template_kwargs:
        set_template_defaults(tokenizer, settings.chat_template_kwargs)


@contextmanager
def _naming(name: str, key: str = "model_name_or_path") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{key}: cannot load {name!r} from a folder or from the Hub. {reason}") from error


def load_generation_config(spec: ModelSpec) -> transformers.GenerationConfig | None:
    with suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(spec.base_name, **spec.base_options)
    return None


def check_whisper_keys(kind: Kind, prompt: PromptSettings, name: str) -> None:
    if kind is not Kind.SPEECH and (prompt.language or prompt.task):
        raise InputError(f"language and task are for Whisper. For {name}, use source_prefix or target_lang.")


def set_languages(processor: TextProcessor, prompt: PromptSettings, name: str) -> None:
    """If it has any."""
    if not is_multilingual(processor):
        return
    for key, attribute in (("source_lang", "src_lang"), ("target_lang", "tgt_lang")):
        language = getattr(prompt, key)
        if language is None:
            raise InputError(f"{name} is multilingual: set source_lang and target_lang to its language codes.")
        setattr(processor, attribute, code_for(tokenizer_of(processor), key, language))


def with_dropout(config: PreTrainedConfig, spec: ModelSpec) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for key in ("dropout", "attention_dropout", "activation_dropout"):
        value = getattr(spec, key)
        if value is None:
            continue
        own = config.get_text_config() if is_multimodal(config) else config
        names = [name for name in (key, f"{key}_rate") if hasattr(own, name)]
        if not names:
            raise InputError(f"{config.model_type} models have no {key} of their own. Drop that key.")
        setattr(own, names[0], float(value))
    return config


def set_up_generation(model: Model, tokenizer: PreTrainedTokenizerBase, kind: Kind, prompt: PromptSettings) -> None:
    """So that a plain ``generate`` begins and ends as the training rows do."""
    if kind is Kind.CHAT:
        model.generation_config.eos_token_id = answer_ends(model.generation_config, tokenizer)
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    if kind is Kind.TEXT:
        ends = token_ids(model.generation_config.eos_token_id)
        end = target_end(tokenizer, model.config).token
        if end not in ends:
            model.generation_config.eos_token_id = [*ends, end] if ends else end
    if kind is Kind.SPEECH:
        set_prompt(model.generation_config, prompt.language, prompt.task)
