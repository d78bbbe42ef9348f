"""Read and write a YAML or JSON config."""

import inspect
import json
from dataclasses import fields
from functools import cache
from pathlib import Path

import yaml

from ..arguments import Seq2SeqTrainingArguments
from ..config.checks import COLUMN_ALIASES
from ..config.text import read_entries
from ..errors import InputError
from ..files import replace_file
from .job import Job
from .set_values import typed_sets
from .values import Keys, Values

FORMAT = 1


@cache
def config_keys() -> Keys:
    # From the classes, since HfArgumentParser narrows the types of the fields themselves.
    hints: dict[str, object] = {}
    for cls in (*reversed(Seq2SeqTrainingArguments.__mro__), Job):
        hints |= inspect.get_annotations(cls)
    known = {
        option.name: hints[option.name] for option in (*fields(Seq2SeqTrainingArguments), *fields(Job)) if option.init
    }
    # Upstream annotates these more narrowly than it reads them.
    wider = {"fsdp": bool | str | None, "resume_from_checkpoint": bool | str | None}
    types = {**known, **wider, "generation_config": dict | str | None, "format": int}
    return Keys(
        types,
        {**COLUMN_ALIASES, "num_beams": "generation_num_beams"},
        dict.fromkeys(("train_sets", "validation_sets"), typed_sets),
    )


def load_config(path: str, flags: list[str]) -> Values:
    keys = config_keys()
    values = keys.typed(read_entries(path), repeats_allowed=False) | keys.read_flags(flags)
    if (found := values.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {found}, and this is format {FORMAT}: upgrade s2strain.")
    return values


def save_config(values: Values, path: Path) -> None:
    # Quoted throughout, as the reader takes a plain null or 1e3 by its key's type.
    lines = (f"{key}: {_inline(value)}\n" for key, value in {"format": FORMAT, **values}.items() if key != "hub_token")
    replace_file(path, lines)


def _inline(value: object) -> str:
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**31).strip()
    return json.dumps(value, ensure_ascii=False)
