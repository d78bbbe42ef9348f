"""The options of generation, merged from everywhere that they can be set."""

import copy
import json
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from torch import nn
from transformers import GenerationConfig

from ..batching.lengths import Lengths
from ..models import adapter_for
from ..models.base import token_ids
from ..types import Nested, Options
from ..upstream.internals import explicit_generation_options
from ..upstream.patches import with_generation_config

_RIVALS = (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"))
# Only the sequences and their scores come back, so asking for more would cost memory for nothing.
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
LIMIT_FOR_UNKNOWN_DATA = 256


def merge_config(config: GenerationConfig, options: Options) -> GenerationConfig:
    """A copy of ``config`` with those ``options`` that it knows. A limit in one unit displaces one in the other."""
    merged = copy.deepcopy(config)
    for total, new in _RIVALS:
        if options.get(total) is not None or options.get(new) is not None:
            setattr(merged, total, None)
            setattr(merged, new, None)
    vars(merged).update({name: value for name, value in options.items() if hasattr(config, name)})
    for total, new in _RIVALS:
        if getattr(merged, new) is not None:
            setattr(merged, total, None)
    return merged


def _without_unset(layer: Options) -> dict[str, Nested]:
    return {name: value for name, value in layer.items() if value is not None or name not in _UNSET_BY_NONE}


def _as_merged(options: Options, config: GenerationConfig) -> dict[str, Nested]:
    merged = {name: getattr(config, name, value) for name, value in options.items()}
    return {name: value for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class GenerationSettings:
    """
    Args:
        config: Stands in for the model's generation config while generating.
        options: What is passed to ``generate`` besides.
        prompt_tokens, hidden_prompt_tokens: As the model's adapter has them.
        scored: ``output_scores`` was asked for, which here means one score for each sequence.
        seed: For sampling.
        room: The model's positions, if it has hidden prompt tokens.
    """

    config: GenerationConfig
    options: Options
    prompt_tokens: int
    hidden_prompt_tokens: int = 0
    scored: bool = False
    seed: int = 0
    room: int | None = None

    @classmethod
    def resolve(cls, model: nn.Module, *layers: Options) -> "GenerationSettings":
        """Each layer holds keyword arguments of ``generate``, and overrides the model and the layers before it."""
        adapter = adapter_for(model)
        config = copy.deepcopy(getattr(adapter.model, "generation_config", None) or GenerationConfig())
        passed: dict[str, Nested] = {}
        for layer in layers:
            options = _without_unset(layer)
            given = options.pop("generation_config", None)
            if given is not None:
                # It may have entries of its own, such as Whisper's tables.
                own = explicit_generation_options(given)
                vars(config).update({name: value for name, value in own.items() if not hasattr(config, name)})
                config = merge_config(config, own)
            config = merge_config(config, options)
            passed.update(options)
        scored = bool(config.output_scores)
        seed = passed.pop("seed", 0)
        vars(config).update(dict.fromkeys(_EXTRA_OUTPUTS))
        for total, new in _RIVALS:
            # Counting the prompt would make a row's limit depend on the padding of its batch.
            if adapter.decoder_only and getattr(config, total):
                config = merge_config(config, {new: getattr(config, total)})
        room = adapter.position_limit if adapter.hidden_prompt_tokens else None
        options = _as_merged(passed, config)
        return cls(config, options, adapter.prompt_tokens, adapter.hidden_prompt_tokens, scored, seed, room)

    def with_options(self, options: Options) -> "GenerationSettings":
        config = merge_config(self.config, options)
        return replace(self, config=config, options=_as_merged({**self.options, **options}, config))

    @property
    def limit(self) -> int | None:
        """The most tokens that are generated for a row."""
        if self.config.max_new_tokens is not None or self.config.max_length is None:
            return self.config.max_new_tokens
        limit = self.config.max_length - self.prompt_tokens
        if self.room is not None:
            limit = min(limit, self.room - self.hidden_prompt_tokens)
        return limit

    @property
    def beams(self) -> int:
        return self.config.num_beams or 1

    @property
    def samples(self) -> int:
        """How many sequences are drawn for each row; 1 without sampling."""
        if not self.config.do_sample:
            return 1
        return self.config.num_return_sequences or 1

    @property
    def eos_tokens(self) -> tuple[int, ...]:
        return token_ids(self.config.eos_token_id)

    def describe(self) -> Options:
        """What a score depends on, as far as JSON can hold it."""
        options = {**explicit_generation_options(self.config), **self.options, "max_new_tokens": self.limit}
        if self.config.do_sample:
            options["seed"] = self.seed
        unshown = ("max_length", "lang_to_id", "task_to_id", "alignment_heads", "use_cache")
        return {
            name: value if _survives_json(value) else type(value).__name__
            for name, value in sorted({"num_beams": 1, "do_sample": False, **options}.items())
            if name not in unshown
        }

    def limit_for(self, model: nn.Module, lengths: Lengths | None) -> int:
        """A limit for a model that has none: twice the longest target, or source if there are no targets."""
        limit = LIMIT_FOR_UNKNOWN_DATA
        if lengths is not None and lengths.longest_output:
            limit = max(2 * lengths.longest_output, _SMALLEST_LIMIT)
        limit = max(limit, 2 * (self.config.min_new_tokens or self.config.min_length or 0))
        return min(limit, self.most_new_tokens(model))

    def most_new_tokens(self, model: nn.Module) -> int:
        """As many as the model has positions for."""
        positions = adapter_for(model).position_limit
        if positions is None:
            return sys.maxsize
        return positions - self.prompt_tokens - self.hidden_prompt_tokens


def merged_options(*layers: Options) -> dict[str, object]:
    """Keyword arguments of ``generate`` as one layer. A limit in one unit displaces an earlier one in the other."""
    merged: dict[str, object] = {}
    for layer in layers:
        given = _without_unset(layer)
        displaced: set[str] = set()
        if "generation_config" in given:
            displaced.update(explicit_generation_options(given["generation_config"]))
        for rivals in _RIVALS:
            if any(name in given or name in displaced for name in rivals):
                displaced.update(rivals)
        merged = {name: value for name, value in merged.items() if name not in displaced} | given
    return merged


def storable_options(*layers: Options) -> dict[str, object]:
    """What the layers set, as plain options, as far as JSON can hold them."""
    merged = merged_options(*layers)
    config = merged.pop("generation_config", None)
    options = {**(explicit_generation_options(config) if isinstance(config, GenerationConfig) else {}), **merged}
    return json.loads(json.dumps({name: value for name, value in options.items() if _survives_json(value)}))


def generation_config_over_models(model: nn.Module, config: GenerationConfig | None) -> AbstractContextManager[None]:
    """Within the block, the model's own ``generate`` follows ``config`` too."""
    adapter = adapter_for(model)
    if config is None or not adapter.can_generate:
        return nullcontext()
    merged = merge_config(adapter.model.generation_config, explicit_generation_options(config))
    return with_generation_config(adapter.model, merged)


def config_to_save(model: nn.Module, derived_limit: int | None, *layers: Options) -> GenerationConfig | None:
    """The config with which a plain ``generate`` does what evaluation did, as far as JSON can hold the options."""
    adapter = adapter_for(model)
    if not adapter.can_generate:
        return None
    own = adapter.model.generation_config
    storable = [
        {name: value for name, value in layer.items() if name == "generation_config" or _survives_json(value)}
        for layer in layers
    ]
    settings = GenerationSettings.resolve(model, *storable)
    if settings.limit is None and derived_limit is not None:
        settings = settings.with_options({"max_new_tokens": derived_limit})
    config = settings.config
    vars(config).update({name: getattr(own, name) for name in _EXTRA_OUTPUTS})
    # Upstream refuses to save options that have no effect, such as a summariser's length_penalty with one beam.
    idle: list[str] = []
    if not config.do_sample:
        idle += _SAMPLING_ONLY
    if settings.beams == 1:
        idle += _BEAMS_ONLY
    vars(config).update({name: None for name in idle if hasattr(config, name)})
    return config


def _survives_json(value: object) -> bool:
    if isinstance(value, tuple):
        value = list(value)
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False
