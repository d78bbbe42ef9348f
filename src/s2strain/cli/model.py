"""Load the model and the tokenizer that a job names."""

import copy
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ..evaluation.languages import language_option
from .job import Job

# Each family's name for the main dropout.
_DROPOUT_NAMES = {
    "dropout": ("dropout", "dropout_rate"),
    "attention_dropout": ("attention_dropout",),
    "activation_dropout": ("activation_dropout",),
}


def _hub_options(job: Job) -> dict[str, Any]:
    return {
        "cache_dir": job.cache_dir,
        "revision": job.model_revision or "main",
        "trust_remote_code": job.trust_remote_code,
    }


def load_config_and_tokenizer(job: Job) -> tuple[Any, Any]:
    """All that is needed to check the data, and quick beside the weights."""
    name = job.model_name_or_path
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"model_name_or_path: there is no folder {name}.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_hub_options(job))
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.tokenizer_name or name, **_hub_options(job))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"model_name_or_path: cannot load {name!r} from a folder or from the Hub. {reason}") from error
    if type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is a {config.model_type} model; the command line trains text encoder-decoders.")
    if hasattr(tokenizer, "src_lang"):
        for key, attribute in (("source_lang", "src_lang"), ("target_lang", "tgt_lang")):
            if (code := getattr(job, key)) is None:
                raise ValueError(f"{name} is multilingual: set source_lang and target_lang to its language codes.")
            _token_id(tokenizer, key, code)
            setattr(tokenizer, attribute, code)
    with_dropout(config, job)
    return config, tokenizer


def _token_id(tokenizer: Any, key: str, token: str) -> int:
    found = getattr(tokenizer, "lang_code_to_id", {}).get(token, tokenizer.get_vocab().get(token))
    if found is None:
        raise ValueError(f"{key}: the tokenizer has no token or language code {token!r}.")
    return found


def with_dropout(config: Any, job: Job) -> Any:
    config = copy.deepcopy(config)
    for key, names in _DROPOUT_NAMES.items():
        if (value := getattr(job, key)) is not None:
            if (name := next((name for name in names if hasattr(config, name)), None)) is None:
                raise ValueError(f"{config.model_type} models have no {key} of their own. Drop that key.")
            setattr(config, name, float(value))
    return config


def load_model(job: Job, config: Any, tokenizer: Any, trained: Path | None = None) -> Any:
    """``trained`` is a checkpoint or the saved model of this job, whose weights or adapter to load."""
    auto = transformers.AutoModelForSeq2SeqLM
    adapter = trained if trained is not None and (trained / "adapter_config.json").exists() else None
    source = job.model_name_or_path if trained is None or adapter else str(trained)
    # In float32 whatever was saved: updates smaller than a half-precision weight's last digit would be lost.
    model = auto.from_pretrained(source, config=with_dropout(config, job), dtype="float32", **_hub_options(job))
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if job.forced_bos_token is not None:
        model.generation_config.forced_bos_token_id = _token_id(tokenizer, "forced_bos_token", job.forced_bos_token)
    elif hasattr(tokenizer, "src_lang") and job.target_lang is not None:
        token = _token_id(tokenizer, "target_lang", job.target_lang)
        setattr(model.generation_config, language_option(tokenizer), token)
    if job.lora_r is not None or adapter:
        model = _with_lora(model, job, adapter)
    if job.freeze_encoder:
        model.get_encoder().requires_grad_(False)
    if job.freeze_embeds:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
    return model


def _with_lora(model: Any, job: Job, adapter: Path | None) -> Any:
    try:
        import peft
    except ImportError as error:
        raise ImportError("lora_r needs peft: pip install peft") from error
    if adapter is not None:
        return peft.PeftModel.from_pretrained(model, str(adapter))
    assert job.lora_r is not None
    options = {"r": job.lora_r, "lora_alpha": job.lora_alpha or 2 * job.lora_r, "lora_dropout": job.lora_dropout}
    targets = job.lora_target_modules or "all-linear"
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=targets, **options))
