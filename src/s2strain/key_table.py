"""Every key of a config, training arguments included: its type, its default and its declaration."""

import inspect
from collections.abc import Iterable
from dataclasses import MISSING, fields
from functools import cache

from .arguments import OptionHelp, Seq2SeqTrainingArguments
from .config.job import GROUPS, job_keys
from .config.keys import Effect, Key, Trait, Values
from .config.training import INHERITED_KEYS
from .config.values import KeyTypes, types_of

# An option that a later transformers adds is refused on a resume until it is listed.
_UNKNOWN = Key("", Effect.FIXED)


@cache
def declared_keys() -> dict[str, Key]:
    helps = {option.name: option.metadata.get("help") for option in fields(Seq2SeqTrainingArguments)}
    ours = {name: text.key for name, text in helps.items() if isinstance(text, OptionHelp)}
    return {**INHERITED_KEYS, **ours, **job_keys()}


@cache
def key_types() -> KeyTypes:
    # From the classes, since HfArgumentParser narrows the types of the fields themselves.
    hints: dict[str, object] = {}
    for cls in reversed(Seq2SeqTrainingArguments.__mro__):
        hints |= inspect.get_annotations(cls)
    types = {option.name: hints[option.name] for option in fields(Seq2SeqTrainingArguments) if option.init}
    # Upstream annotates these more narrowly than it reads them.
    types |= {"fsdp": bool | str | None, "resume_from_checkpoint": bool | str | None}
    types |= {"generation_config": dict | str | None, "format": int}
    aliases = {alias: name for name, key in declared_keys().items() for alias in key.aliases}
    return KeyTypes({**types, **types_of(*GROUPS)}, aliases)


@cache
def _defaults() -> Values:
    defaults = {name: field.default for group in GROUPS for name, field in group.model_fields.items()}
    for option in fields(Seq2SeqTrainingArguments):
        defaults[option.name] = option.default if option.default_factory is MISSING else option.default_factory()
    return defaults


def value_of(values: Values, key: str) -> object:
    return values.get(key, _defaults().get(key))


def with_effect(keys: Iterable[str], *effects: Effect) -> list[str]:
    return [key for key in keys if declared_keys().get(key, _UNKNOWN).effect in effects]


def with_trait(traits: Trait) -> list[str]:
    """The keys that have any of them."""
    return [name for name, key in declared_keys().items() if key.traits & traits]


def storable(values: Values) -> Values:
    return {key: value for key, value in values.items() if key not in with_trait(Trait.UNSTORED)}
