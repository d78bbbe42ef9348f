"""Load a model and its tokenizer or processor."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..config.choices import ROW_RULES
from ..config.data import PromptSettings
from ..config.model import ModelSettings, TokenizerSettings
from ..errors import InputError, MissingFileError, checking_input
from ..types import Options
from . import adapter_for
from .base import Model, token_ids
from .chat_setup import read_template, ready_for_chat, set_template_defaults
from .chat_template import answer_ends
from .kinds import Kind
from .languages import accept_any_token, code_for, exact_token, is_multilingual, language_token
from .student import make_student, student_config
from .target_end import target_end
from .token_layers import note_all_new_rows, token_layers
from .token_rows import NewRow, make_room, note_trained_tokens, thaw_token_weights, untrained, vocabulary_size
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


@dataclass(frozen=True)
class TokenPlan:
    """
    Args:
        new: How the rows of a run's new tokens start.
        trained: Their rows train, also where the embeddings do not.
        doubtful: Likewise, if pretraining has left them out.
    """

    new: Mapping[int, NewRow] = field(default_factory=dict)
    trained: Sequence[int] = ()
    doubtful: Sequence[int] = ()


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
    _with_dropout(config, spec)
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


def _first_token(tokenizer: PreTrainedTokenizerBase, name: str) -> int:
    found = exact_token(tokenizer, name)
    if is_multilingual(tokenizer):
        found = language_token(tokenizer, name) or found
    if found is None:
        raise InputError(f"forced_bos_token: the tokenizer has no token or language code {name!r}.")
    return found


def _with_dropout(config: PreTrainedConfig, spec: ModelSpec) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for key in ("dropout", "attention_dropout", "activation_dropout"):
        value = getattr(spec, key)
        if value is None:
            continue
        names = [name for name in (key, f"{key}_rate") if hasattr(config, name)]
        if not names:
            raise InputError(f"{config.model_type} models have no {key} of their own. Drop that key.")
        setattr(config, names[0], float(value))
    return config


def _load_base(
    spec: ModelSpec, config: PreTrainedConfig, trained: Path | None, tokens: int, dtype: torch.dtype
) -> Model:
    """``trained`` holds whole weights."""
    source = str(trained or spec.base_name)
    kind = Kind.of(config, source)
    options = dict(spec.base_options)
    if trained is not None and not (trained / "config.json").exists():
        # Upstream would look for generation options there.
        own = load_generation_config(spec) if kind is Kind.SPEECH else None
        options["generation_config"] = own or transformers.GenerationConfig.from_model_config(config)
    if spec.student and trained is not None:
        config, _ = student_config(config, **spec.student)
    if trained is not None:
        config = _with_size_of(config, tokens)
    auto = getattr(transformers, kind.value)
    with checking_input():
        base = auto.from_pretrained(source, config=_with_dropout(config, spec), dtype=dtype, **options)
    if spec.student and trained is None:
        return make_student(base, **spec.student)
    return base


def _with_size_of(config: PreTrainedConfig, tokens: int) -> PreTrainedConfig:
    """As it is once ``make_room`` has made room for that many."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in ("vocab_size", "decoder_vocab_size"):
        if (getattr(text, name, None) or tokens) < tokens:
            setattr(text, name, tokens)
    return config


def load_model(
    spec: ModelSpec,
    config: PreTrainedConfig,
    processor: TextProcessor,
    trained: Path | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    tokens: TokenPlan | None = None,
) -> nn.Module:
    """``trained`` is a checkpoint or the saved model of a run with this ``spec``, whose weights or adapter to load.

    Training takes float32 whatever was saved: updates smaller than a half-precision weight's last digit would be lost.
    """
    lora = trained if trained is not None and (trained / _ADAPTER_CONFIG).exists() else spec.lora_folder
    kind = Kind.of(config, spec.model_name_or_path)
    tokenizer = tokenizer_of(processor)
    base = _load_base(spec, config, None if lora else trained, len(tokenizer), dtype)
    # PEFT would leave this file unread.
    if spec.lora_folder and (spec.lora_folder / "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(spec.lora_folder)
    tokens = tokens or TokenPlan()
    size = vocabulary_size(base)
    make_room(base, len(tokenizer), {} if trained else tokens.new)
    if spec.forced_bos_token is not None:
        base.generation_config.forced_bos_token_id = _first_token(tokenizer, spec.forced_bos_token)
    elif is_multilingual(tokenizer) and spec.target_lang is not None:
        vars(base.generation_config).update(adapter_for(base).language_named(spec.target_lang, tokenizer))
    set_up_generation(base, tokenizer, kind, spec)
    rows = set(tokens.trained)
    if spec.trains_a_part:
        rows |= untrained(base, tokens.doubtful)
    if rows:
        # An adapter must have all rows that its base model lacks.
        rows.update(range(size, len(tokenizer)))
    return _with_trained_part(base, spec, kind, lora, sorted(rows))


def _with_trained_part(base: Model, spec: ModelSpec, kind: Kind, adapter: Path | None, rows: list[int]) -> nn.Module:
    model: nn.Module = base
    if adapter or spec.lora_r is not None:
        from .lora import load_adapter, new_adapter

        with checking_input():
            model = load_adapter(base, spec, adapter, rows) if adapter else new_adapter(base, spec, kind, rows)
        if token_layers(base):
            note_all_new_rows(model)
    deltas = [weight for layer in token_layers(base).values() for weight in layer.parameters() if weight.requires_grad]
    if spec.freeze_encoder:
        base.get_encoder().requires_grad_(False)
    if spec.freeze_embeds:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
    for weight in deltas:
        weight.requires_grad_(True)
    if model is base and rows:
        thaw_token_weights(base)
    note_trained_tokens(base, rows)
    return model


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


def teacher_parts(name: str, student: ModelSpec) -> tuple[ModelSpec, PreTrainedConfig, TextProcessor]:
    revision = student.model_revision if name == student.model_name_or_path else None
    shared = student.model_dump(include={"trust_remote_code", "cache_dir", "source_lang", "target_lang", "row_rules"})
    spec = ModelSpec.of({**shared, "model_name_or_path": name, "model_revision": revision})
    try:
        return spec, *load_config_and_processor(spec)
    except (ValueError, FileNotFoundError) as error:
        raise InputError(str(error).replace("model_name_or_path:", "teacher:")) from error


def load_teacher(name: str, student: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> nn.Module:
    """``tokenizer`` is the student's, whose ids the teacher will be given."""
    spec, config, own = teacher_parts(name, student)
    if tokenizer_of(own).get_vocab() != tokenizer.get_vocab():
        raise InputError(
            f"The teacher {name} has another vocabulary than the model. Distil from its predictions instead."
        )
    return load_model(spec, config, own)
