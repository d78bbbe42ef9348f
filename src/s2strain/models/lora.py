"""LoRA adapters, with the rows of the tokens that must train beside them."""

import copy
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from ..config.checks import did_you_mean
from ..config.model import ModelSettings
from ..errors import InputError, MissingLibraryError
from ..upstream.internals import gathered_for_editing
from .base import Model
from .kinds import Kind
from .multimodal import is_multimodal
from .token_layers import plain_layer, token_layers
from .token_rows import token_weights, vocabulary_size
from .wrappers import base_model

try:
    import peft
    from peft.utils import ModulesToSaveWrapper
except ImportError as error:
    raise MissingLibraryError("LoRA needs peft: pip install peft") from error


def new_adapter(model: Model, settings: ModelSettings, kind: Kind, tokens: Sequence[int]) -> nn.Module:
    assert settings.lora_r is not None
    config = peft.LoraConfig(
        task_type=kind.lora_task,
        target_modules=_targets(model, settings),
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        lora_dropout=settings.lora_dropout,
        modules_to_save=_checked_modules(model, settings.lora_modules_to_save),
    )
    tied = _tied_modules(model)
    named = [name for name in config.modules_to_save or () if any(_is_named(path, [name]) for path in tied)]
    if named and not model.config.is_encoder_decoder:
        config.ensure_weight_tying = True
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), _token_layer_names(model)[0]]))
    elif named and len(token_weights(model)) > 1:
        raise InputError(
            f"lora_modules_to_save: PEFT cannot train this model's {named[0]} apart from its head. Drop it."
        )
    elif named:
        # PEFT would train a copy that neither the encoder nor the decoder reads.
        config.modules_to_save = [name for name in config.modules_to_save or () if name not in named] or None
        tokens = range(vocabulary_size(model))
    return _in_float32(_with_tokens(model, config, tokens))


def _is_named(path: str, names: Iterable[str] | None) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names or ())


def _tied_modules(model: Model) -> list[str]:
    """Those that share the embeddings' weight, if there are several."""
    embeddings = token_weights(model)[0]
    paths = [path for path, module in model.named_modules() if getattr(module, "weight", None) is embeddings]
    return paths if len(paths) > 1 else []


def _checked_modules(model: Model, names: list[str] | None) -> list[str] | None:
    """PEFT passes over a name that matches nothing."""
    paths = [path for path, _ in model.named_modules()]
    for name in names or ():
        if not any(_is_named(path, [name]) for path in paths):
            near = did_you_mean(name, {path.rpartition(".")[2] for path in paths})
            raise InputError(f"lora_modules_to_save: the model has no module {name!r}.{near}")
    return names and list(names)


def _targets(model: Model, settings: ModelSettings) -> list[str] | str:
    wanted = settings.lora_target_modules
    if not is_multimodal(model.config):
        return wanted or "all-linear"
    # The other parts have layers of the same names, which text never reaches.
    own = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    paths = [path for path, module in model.named_modules() if module in own and isinstance(module, nn.Linear)]
    chosen = [path for path in paths if wanted is None or _is_named(path, wanted)]
    return "|".join(sorted({re.sub(r"\d+", r"\\d+", re.escape(path)) for path in chosen})) or list(wanted or ())


def _token_layer_names(model: Model) -> list[str]:
    """Of the embeddings and of the head."""
    names = {id(module): name for name, module in model.named_modules()}
    return [names[id(model.get_input_embeddings())], names[id(model.get_output_embeddings())]]


def _in_float32(model: nn.Module) -> nn.Module:
    """All that trains. PEFT leaves whole modules and tokens' rows in the base model's precision."""
    dtype = cast(torch.dtype, base_model(model).dtype)
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper) and dtype != torch.float32:
            for own in module.modules_to_save.values():
                own.register_forward_pre_hook(lambda _, inputs: tuple(_cast(each, torch.float32) for each in inputs))
                own.register_forward_hook(lambda _, __, output: _cast(output, dtype))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model


def _cast(value: object, dtype: torch.dtype) -> object:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def load_adapter(model: Model, settings: ModelSettings, folder: Path, tokens: Sequence[int]) -> nn.Module:
    """It gains those of ``tokens`` that it lacks."""
    has_grown = _has_grown(model, folder)
    tied = _tied_modules(model)
    size = vocabulary_size(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*ignore_mismatched_sizes")
        loaded = peft.PeftModel.from_pretrained(
            model, str(folder), is_trainable=True, ignore_mismatched_sizes=has_grown
        )
    # Or they were rounded to the base model's precision.
    if has_grown or any(weight.requires_grad and weight.dtype != torch.float32 for weight in loaded.parameters()):
        _in_float32(loaded)
        peft.set_peft_model_state_dict(loaded, _with_new_rows(loaded, folder))
    config = loaded.active_peft_config
    _check_shape(loaded, settings, folder, tied if len(_tokens_of(config)) > size // 2 else [])
    own = _tokens_of(config)
    if own.issuperset(tokens) or not isinstance(config, peft.LoraConfig):
        return loaded
    trained = {name: weight for name, weight in loaded.state_dict().items() if _is_adapters(name)}
    with torch.no_grad():
        for layer in token_layers(loaded).values():
            cast(Tensor, plain_layer(layer).weight).copy_(cast(Tensor, layer.weight))
    widened = _with_tokens(cast(Model, loaded.unload()), copy.deepcopy(config), sorted({*own, *tokens}), kept=own)
    _in_float32(widened)
    widened.load_state_dict(trained, strict=False)
    return widened


def _has_grown(model: Model, folder: Path) -> bool:
    """Since an adapter with whole embeddings or a whole head was saved."""
    layers = tuple(f"{name}.weight" for name in _token_layer_names(model))
    stored = peft.load_peft_weights(str(folder), device="cpu")
    return any(name.endswith(layers) and len(weight) < vocabulary_size(model) for name, weight in stored.items())


def _with_new_rows(loaded: peft.PeftModel, folder: Path) -> dict[str, Tensor]:
    stored = peft.load_peft_weights(str(folder), device="cpu")
    for name, own in peft.get_peft_model_state_dict(loaded, save_embedding_layers=False).items():
        if name in stored and own.ndim and len(own) > len(stored[name]):
            stored[name] = torch.cat([stored[name], own[len(stored[name]) :].to(stored[name])])
    return stored


def _check_shape(loaded: peft.PeftModel, settings: ModelSettings, folder: Path, tied: list[str]) -> None:
    """An adapter keeps the shape that it began with. ``tied`` are the modules that it trains through their rows."""
    config = loaded.active_peft_config
    rank = getattr(config, "r", None)
    if settings.lora_r not in (None, rank):
        raise InputError(f"lora_r is {settings.lora_r}, but the adapter in {folder} has rank {rank}. Drop that key.")
    whole = [path for path, module in loaded.named_modules() if isinstance(module, ModulesToSaveWrapper)]
    whole += tied
    for name in settings.lora_modules_to_save or ():
        if not any(_is_named(path, [name]) for path in whole):
            raise InputError(
                f"lora_modules_to_save has {name}, which the adapter in {folder} does not train. Drop that key, or "
                "export the adapter and start from the export."
            )


def _is_adapters(name: str) -> bool:
    return "lora_" in name or "modules_to_save" in name


def _tokens_of(config: peft.PeftConfig) -> set[int]:
    given = getattr(config, "trainable_token_indices", None) or []
    if isinstance(given, dict):
        return {token for tokens in given.values() for token in tokens}
    return set(given)


def _with_tokens(
    model: Model, config: peft.LoraConfig, tokens: Sequence[int], kept: frozenset[int] | set[int] = frozenset()
) -> nn.Module:
    """``kept`` are those of ``tokens`` that an adapter has trained already."""
    layers = _token_layer_names(model)
    targets = () if isinstance(config.target_modules, str) else config.target_modules or ()
    is_adapted = [_is_named(layer, [*(config.modules_to_save or ()), *targets]) for layer in layers]
    config.trainable_token_indices = None
    weights = token_weights(model)
    is_tied = len(weights) == 1 or getattr(model.config, "tie_word_embeddings", False)
    if not tokens or all(is_adapted) or (is_tied and any(is_adapted)):
        return peft.get_peft_model(model, config)
    if is_tied:
        layers = layers[:1]
        # PEFT believes Flan-T5's config, and gives both one row. A head needs its own scale more than embeddings do.
        fresh = [token for token in tokens if token not in kept]
        with gathered_for_editing(weights), torch.no_grad():
            weights[0][fresh] = weights[-1][fresh]
    else:
        layers = [layer for layer, is_whole in zip(layers, is_adapted, strict=True) if not is_whole]
    config.trainable_token_indices = {layer: list(tokens) for layer in layers} or None
    return peft.get_peft_model(model, config)
