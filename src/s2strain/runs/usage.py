"""How saved weights say that they are to be used."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from ..config.data import MIDDLE, PromptSettings
from ..config.keys import Values
from ..config.model import ModelUsage
from ..errors import InputError
from ..escaping import printable
from ..logs import get_logger, warn
from ..types import Options
from . import layout, migrate
from .records import ModelRecord, weights_checksum

_USAGE = "s2strain_usage"


def may_be_on_hub(name: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        return False
    return True


def hub_has(name: str, file: str, hub: Options) -> bool:
    with suppress(OSError, huggingface_hub.errors.EntryNotFoundError):
        return bool(huggingface_hub.hf_hub_download(name, file, **hub))
    return False


def folder_with_record(name: str, hub: Options) -> Path | None:
    """``name`` itself, or for a model on the Hub that has a record, a copy of that and of its weights."""
    if Path(name).is_dir():
        return Path(name)
    if not (may_be_on_hub(name) and any(hub_has(name, file, hub) for file in migrate.RECORD_FILES)):
        return None
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*migrate.RECORD_FILES, *layout.WEIGHTS], **hub))


def matching_record(folder: Path, given: PromptSettings) -> ModelRecord | None:
    """The record in ``folder``, if it is of the weights there. Refuses to guess what ``given`` leaves open."""
    record = migrate.read_model_record(folder)
    if record is None or record.weights_checksum is None or record.describes(weights_checksum(folder)):
        return record
    cause = f"The weights in {folder} are not those that its {layout.MODEL_RECORD} describes"
    recorded = [prompt.known() for prompt in (record.prompt, *(record.corpora or {}).values())]
    for key, value in (item for prompt in recorded for item in prompt.items()):
        if value and getattr(given, key) is None:
            raise InputError(
                f"{cause}, so its {key} {value!r} may not be theirs. Give {key} yourself, or delete that file."
            )
    warn(f"{cause}, so its settings are not used.")
    return None


def note_usage(model: object, usage: ModelUsage) -> None:
    """Once a model trains, the folder that it was loaded from no longer speaks for it."""
    setattr(model, _USAGE, usage)


def usage_of_model(model: object, given: PromptSettings) -> ModelUsage | None:
    """Of a model that a script has trained, or loaded from a folder."""
    name = getattr(model, "name_or_path", "")
    if hasattr(model, _USAGE):
        return getattr(model, _USAGE)
    return matching_record(Path(name), given) if name and Path(name).is_dir() else None


def warn_of_unknown_prefix(name: str) -> None:
    warn(
        f"It is not known whether {name} was trained with a prefix, so none is used. Give source_prefix, or an empty "
        "one to say that there was none."
    )


# What a user sets in place of a key.
_DISPLACED_BY = {
    "forced_bos_token": ("target_lang",),
    "source_template": ("source_column",),
    "language": ("language_column",),
    "task": ("task_column",),
    "generation_num_beams": ("generation_config",),
    "generation_max_length": ("generation_config", "max_target_length", "val_max_target_length"),
}


def not_displaced(keys: Values, given: Collection[str]) -> Values:
    return {key: value for key, value in keys.items() if {*_DISPLACED_BY.get(key, ())}.isdisjoint(given)}


def handed_on(usage: ModelUsage, name: str, given: Collection[str], known: Collection[str], trains: bool) -> Values:
    """The config keys, of those ``known``, that a new run takes from the model that it starts with."""
    keys = usage.usage.model_dump(exclude={"corpora", "generation", "seed"})
    # The model is scored as it was trained, but a default of the past is not handed on to new training.
    if usage.truncation == MIDDLE or (trains and usage.row_rules == 1):
        del keys["truncation"]
    keys["generation_num_beams"] = usage.generation.get("num_beams")
    keys["generation_max_length"] = usage.generation.get("max_length")
    taken = not_displaced(
        {key: value for key, value in keys.items() if value and key in known and key not in given}, given
    )
    if taken:
        listed = ", ".join(f"{key} {value!r}" for key, value in taken.items())
        if "generation_max_length" in taken and "max_target_length" not in taken:
            listed += " or as much as the data needs"
        get_logger().info(printable(f"From {name}: {listed}."))
    return taken
