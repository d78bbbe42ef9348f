"""Load a model and its tokenizer or processor."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..config.checks import did_you_mean
from ..config.data import PromptSettings
from ..config.model import ModelSettings
from ..errors import InputError, MissingFileError, MissingLibraryError, checking_input
from ..types import Options
from . import adapter_for
from .base import Model, language_token
from .chat_template import answer_ends, ready_for_chat
from .kinds import Kind
from .student import make_student, student_config
from .whisper_prompt import set_prompt
from .wrappers import TextProcessor, tokenizer_of

_ADAPTER_CONFIG = "adapter_config.json"


class ModelSpec(ModelSettings, PromptSettings):
    base_model: str | None = None
    """For an adapter, in place of the one that it names."""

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


def load_config_and_processor(spec: ModelSpec) -> tuple[PreTrainedConfig, TextProcessor]:
    """All that is needed to check the data, and quick beside the weights."""
    name = spec.model_name_or_path
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise MissingFileError(f"model_name_or_path: there is no folder {name}.")
    with _naming(name):
        config = transformers.AutoConfig.from_pretrained(spec.base_name, **spec.hub_options)
    kind = Kind.of(config, name)
    with _naming(name):
        auto = transformers.WhisperProcessor if kind is Kind.SPEECH else transformers.AutoTokenizer
        processor = auto.from_pretrained(spec.tokenizer_name or name, **spec.hub_options)
    if hasattr(processor, "src_lang"):
        set_languages(processor, spec, name)
    if kind is Kind.SPEECH:
        # It would take the space out of French "oui !", and newer versions warn of that.
        tokenizer_of(processor).clean_up_tokenization_spaces = False
    if kind is Kind.CHAT:
        ready_for_chat(tokenizer_of(processor))
        if spec.freeze_encoder:
            raise InputError(f"{name} has no encoder to freeze. Drop freeze_encoder.")
    check_whisper_keys(kind, spec, name)
    _with_dropout(config, spec)
    if spec.student:
        if spec.lora_r is not None or spec.lora_folder:
            raise InputError(
                "A student cannot have LoRA, since its adapter would fit no saved model. Drop one of them."
            )
        student_config(config, **spec.student)
    return config, processor


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model_name_or_path: cannot load {name!r} from a folder or from the Hub. {reason}") from error


def load_generation_config(spec: ModelSpec) -> transformers.GenerationConfig | None:
    with suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(spec.base_name, **spec.hub_options)
    return None


def check_whisper_keys(kind: Kind, prompt: PromptSettings, name: str) -> None:
    if kind is not Kind.SPEECH and (prompt.language or prompt.task):
        raise InputError(f"language and task are for Whisper. For {name}, use source_prefix or target_lang.")


def set_languages(processor: TextProcessor, prompt: PromptSettings, name: str) -> None:
    for key, attribute in (("source_lang", "src_lang"), ("target_lang", "tgt_lang")):
        code = getattr(prompt, key)
        if code is None:
            raise InputError(f"{name} is multilingual: set source_lang and target_lang to its language codes.")
        _token_id(tokenizer_of(processor), key, code)
        setattr(processor, attribute, code)


def _token_id(tokenizer: PreTrainedTokenizerBase, key: str, token: str) -> int:
    found = language_token(tokenizer, token)
    if found is None:
        near = did_you_mean(token, [code for code in tokenizer.all_special_tokens if code.startswith(f"{token}_")], 0)
        raise InputError(f"{key}: the tokenizer has no token or language code {token!r}.{near}")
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


def _load_base(spec: ModelSpec, config: PreTrainedConfig, trained: Path | None, dtype: torch.dtype) -> Model:
    """``trained`` holds whole weights."""
    source = str(trained or spec.base_name)
    kind = Kind.of(config, source)
    options = dict(spec.hub_options)
    if trained is not None and not (trained / "config.json").exists():
        # Upstream would look for generation options there.
        own = load_generation_config(spec) if kind is Kind.SPEECH else None
        options["generation_config"] = own or transformers.GenerationConfig.from_model_config(config)
    if spec.student and trained is not None:
        config, _ = student_config(config, **spec.student)
    auto = getattr(transformers, kind.value)
    with checking_input():
        base = auto.from_pretrained(source, config=_with_dropout(config, spec), dtype=dtype, **options)
    if spec.student and trained is None:
        return make_student(base, **spec.student)
    return base


def load_model(
    spec: ModelSpec,
    config: PreTrainedConfig,
    processor: TextProcessor,
    trained: Path | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """``trained`` is a checkpoint or the saved model of a run with this ``spec``, whose weights or adapter to load.

    Training takes float32 whatever was saved: updates smaller than a half-precision weight's last digit would be lost.
    """
    lora = trained if trained is not None and (trained / _ADAPTER_CONFIG).exists() else spec.lora_folder
    kind = Kind.of(config, spec.model_name_or_path)
    tokenizer = tokenizer_of(processor)
    base = _load_base(spec, config, None if lora else trained, dtype)
    # PEFT would leave this file unread.
    if spec.lora_folder and (spec.lora_folder / "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(spec.lora_folder)
    if len(tokenizer) > cast(nn.Embedding, base.get_input_embeddings()).num_embeddings:
        base.resize_token_embeddings(len(tokenizer))
    if spec.forced_bos_token is not None:
        base.generation_config.forced_bos_token_id = _token_id(tokenizer, "forced_bos_token", spec.forced_bos_token)
    elif hasattr(tokenizer, "src_lang") and spec.target_lang is not None:
        vars(base.generation_config).update(adapter_for(base).language_named(spec.target_lang, tokenizer))
    set_up_generation(base, tokenizer, kind, spec)
    model: nn.Module = base
    if spec.lora_r is not None or lora:
        with checking_input():
            model = _with_lora(base, spec, kind, lora)
    if spec.freeze_encoder:
        base.get_encoder().requires_grad_(False)
    if spec.freeze_embeds:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
    return model


def set_up_generation(model: Model, tokenizer: PreTrainedTokenizerBase, kind: Kind, prompt: PromptSettings) -> None:
    """So that a plain ``generate`` begins and ends as the training rows do."""
    if kind is Kind.CHAT:
        model.generation_config.eos_token_id = answer_ends(model.generation_config, tokenizer)
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    if kind is Kind.SPEECH:
        set_prompt(model.generation_config, prompt.language, prompt.task)


def load_teacher(name: str, student: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> nn.Module:
    """``tokenizer`` is the student's, whose ids the teacher will be given."""
    revision = student.model_revision if name == student.model_name_or_path else None
    shared = student.model_dump(include={"trust_remote_code", "cache_dir", "source_lang", "target_lang"})
    spec = ModelSpec.of({**shared, "model_name_or_path": name, "model_revision": revision})
    try:
        config, own = load_config_and_processor(spec)
    except (ValueError, FileNotFoundError) as error:
        raise InputError(str(error).replace("model_name_or_path:", "teacher:")) from error
    if tokenizer_of(own).get_vocab() != tokenizer.get_vocab():
        raise InputError(
            f"The teacher {name} has another vocabulary than the model. Distil from its predictions instead."
        )
    return load_model(spec, config, own)


def _with_lora(model: PreTrainedModel, spec: ModelSpec, kind: Kind, trained: Path | None) -> nn.Module:
    try:
        import peft
    except ImportError as error:
        raise MissingLibraryError("LoRA needs peft: pip install peft") from error
    if trained is not None:
        loaded = peft.PeftModel.from_pretrained(model, str(trained), is_trainable=True)
        rank = getattr(loaded.active_peft_config, "r", None)
        if spec.lora_r not in (None, rank):
            raise InputError(f"lora_r is {spec.lora_r}, but the adapter in {trained} has rank {rank}. Drop that key.")
        return loaded
    assert spec.lora_r is not None
    config = peft.LoraConfig(
        task_type=kind.lora_task,
        target_modules=spec.lora_target_modules or "all-linear",
        r=spec.lora_r,
        lora_alpha=spec.lora_alpha or 2 * spec.lora_r,
        lora_dropout=spec.lora_dropout,
    )
    return peft.get_peft_model(model, config)
