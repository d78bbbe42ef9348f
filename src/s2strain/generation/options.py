"""Options of generation as a user gives them outside a trainer, checked before any work is done."""

from collections.abc import Sequence

from torch import nn
from transformers import GenerationConfig

from ..config.checks import check_count, check_names
from ..errors import InputError
from ..models import adapter_for
from ..models.whisper import Whisper
from ..types import Options
from ..upstream.internals import as_generation_config
from .settings import GenerationSettings

# A config's keys, which users carry over to the other commands.
ALIASES = {
    "generation_max_length": "max_length",
    "generation_num_beams": "num_beams",
    "max_target_length": "max_new_tokens",
    "val_max_target_length": "max_new_tokens",
}
_BESIDE_CONFIG = ("generation_config", "seed", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_COUNTS = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1, "max_length": 2}
_COUNTS |= dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "top_k"), 0)
_NUMBERS = ("temperature", "top_p", "min_p", "typical_p", "length_penalty", "repetition_penalty")
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


def option_names() -> list[str]:
    names = (name for name in vars(GenerationConfig()) if not name.startswith("_") and name != "transformers_version")
    return [*names, "return_timestamps", *_BESIDE_CONFIG, *ALIASES]


def generation_layers(model: nn.Module, given: Options) -> list[Options]:
    """``given`` as layers for ``GenerationSettings``."""
    check_names(given, [*option_names(), *vars(adapter_for(model).model.generation_config)])
    options = {ALIASES.get(name, name): value for name, value in given.items()}
    if options.get("return_timestamps") is not None and not isinstance(adapter_for(model), Whisper):
        raise InputError("Timestamps and subtitles are for Whisper, and this model reads text.")
    for name, value in options.items():
        if name in _COUNTS and value is not None:
            check_count(name, value, _COUNTS[name])
        if name in _NUMBERS and (isinstance(value, bool) or not isinstance(value, int | float | None)):
            raise InputError(f"{name} must be a number, but is {value!r}.")
        if name in ("do_sample", "return_timestamps") and not isinstance(value, bool | None):
            raise InputError(f"{name} must be true or false, but is {value!r}.")
    # Upstream's processors refuse a whole number.
    options |= {name: float(options[name]) for name in _NUMBERS if options.get(name) is not None}
    return [{"generation_config": as_generation_config(options.pop("generation_config", None))}, options]


def checked_settings(model: nn.Module, layers: Sequence[Options]) -> GenerationSettings:
    """With a length limit."""
    settings = GenerationSettings.resolve(model, *layers)
    config = settings.config
    if not config.do_sample:
        for name in _OF_SAMPLING:
            if layers[-1].get(name) is not None:
                raise InputError(f"{name} has no effect without sampling. Set do_sample too.")
        count = config.num_return_sequences or 1
        if count > settings.beams:
            raise InputError(f"num_return_sequences={count} needs num_beams={count} or more, or do_sample.")
    if settings.limit is None:
        return settings.with_options({"max_new_tokens": settings.limit_for(model, None)})
    most = settings.most_new_tokens(model)
    if settings.limit > most:
        return settings.with_options({"max_new_tokens": most})
    return settings
