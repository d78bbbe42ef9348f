"""The generation options of one evaluation, merged from everywhere that they can be set."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from .. import _compat
from ..batching.lengths import Lengths
from ..decoding.recipe import token_ids
from ..introspection import base_model, is_decoder_only, position_limit

_RIVALS = (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"))
# Only the sequences come back, so asking for more would cost memory for nothing.
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)
_UNSET_BY_NONE = ("max_length", "max_new_tokens", "num_beams", "generation_config")
_SAMPLING_ONLY = ("temperature", "top_p", "min_p", "top_h", "typical_p", "top_k", "epsilon_cutoff", "eta_cutoff")
_BEAMS_ONLY = ("early_stopping", "length_penalty")
_SMALLEST_LIMIT = 64
_LIMIT_FOR_UNKNOWN_DATA = 256
# Start of transcript, language, task and "no timestamps".
_WHISPER_PROMPT = 4


def merge_config(config: Any, options: Mapping[str, Any]) -> Any:
    """A copy of ``config`` with ``options`` over it. A limit in one unit displaces an earlier one in the other."""
    merged = copy.deepcopy(config)
    for total, new in _RIVALS:
        if options.get(total) is not None or options.get(new) is not None:
            setattr(merged, total, None)
            setattr(merged, new, None)
    vars(merged).update(options)
    for total, new in _RIVALS:
        if getattr(merged, new) is not None:
            setattr(merged, total, None)
    return merged


@dataclass(frozen=True)
class Settings:
    config: Any
    """Stands in for the model's generation config while generating."""
    options: dict[str, Any]
    """What is passed to ``generate`` besides."""
    prompt_tokens: int
    """How many leading tokens of each output were not generated."""
    hidden_prompt_tokens: int = 0
    """How many count towards ``max_length`` and are not in the output."""

    @classmethod
    def resolve(cls, model: Any, *layers: Mapping[str, Any]) -> "Settings":
        """Each layer holds keyword arguments of ``generate``, and overrides the model and the layers before it."""
        base = base_model(model)
        config = copy.deepcopy(getattr(base, "generation_config", None) or GenerationConfig())
        passed: dict[str, Any] = {}
        for layer in layers:
            options = {name: value for name, value in layer.items() if value is not None or name not in _UNSET_BY_NONE}
            if (given := options.pop("generation_config", None)) is not None:
                config = merge_config(config, _compat.set_generation_options(given))
            config = merge_config(config, {name: value for name, value in options.items() if hasattr(config, name)})
            passed.update(options)
        vars(config).update(dict.fromkeys(_EXTRA_OUTPUTS))
        if (decoder_only := is_decoder_only(base)) and config.max_length is not None:
            # Counting the prompt would make a row's limit depend on the padding of its batch.
            config = merge_config(config, {"max_new_tokens": config.max_length})
        passed = {name: getattr(config, name, value) for name, value in passed.items()}
        passed = {name: value for name, value in passed.items() if value is not None}
        if is_whisper(base):
            return cls(config, passed, 0, _WHISPER_PROMPT)
        return cls(config, passed, 0 if decoder_only else 1)

    def with_options(self, options: Mapping[str, Any]) -> "Settings":
        config = merge_config(
            self.config, {name: value for name, value in options.items() if hasattr(self.config, name)}
        )
        passed = {name: getattr(config, name, value) for name, value in {**self.options, **options}.items()}
        passed = {name: value for name, value in passed.items() if value is not None}
        return Settings(config, passed, self.prompt_tokens, self.hidden_prompt_tokens)

    @property
    def limit(self) -> int | None:
        """The most tokens that are generated for a row."""
        if self.config.max_new_tokens is not None or self.config.max_length is None:
            return self.config.max_new_tokens
        return self.config.max_length - self.prompt_tokens - self.hidden_prompt_tokens

    @property
    def eos_tokens(self) -> tuple[int, ...]:
        return token_ids(self.config.eos_token_id)

    def limit_for(self, model: Any, lengths: Lengths | None) -> int:
        """A limit for a model that has none: twice the longest target, or source if there are no targets."""
        longest = 0 if lengths is None else int(lengths.target.max()) or int(lengths.source.max())
        limit = max(2 * longest, _SMALLEST_LIMIT) if longest else _LIMIT_FOR_UNKNOWN_DATA
        limit = max(limit, 2 * (self.config.min_new_tokens or self.config.min_length or 0))
        room = position_limit(model)
        return limit if room is None else min(limit, room - self.prompt_tokens - self.hidden_prompt_tokens)


def config_to_save(model: Any, derived_limit: int | None, *layers: Mapping[str, Any]) -> GenerationConfig:
    """The config with which a plain ``generate`` does what evaluation did, as far as JSON can hold the options."""
    own = base_model(model).generation_config
    storable = [
        {name: value for name, value in layer.items() if name == "generation_config" or _survives_json(value)}
        for layer in layers
    ]
    settings = Settings.resolve(model, *storable)
    if settings.limit is None and derived_limit is not None:
        settings = settings.with_options({"max_new_tokens": derived_limit})
    config = settings.config
    vars(config).update({name: getattr(own, name) for name in _EXTRA_OUTPUTS})
    # Upstream refuses to save options that have no effect, such as a summariser's length_penalty with one beam.
    idle = (*(() if config.do_sample else _SAMPLING_ONLY), *(() if (config.num_beams or 1) > 1 else _BEAMS_ONLY))
    vars(config).update({name: None for name in idle if hasattr(config, name)})
    return config


def _survives_json(value: object) -> bool:
    try:
        return json.loads(json.dumps(value)) == (list(value) if isinstance(value, tuple) else value)
    except (TypeError, ValueError):
        return False


def is_whisper(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == "whisper"
