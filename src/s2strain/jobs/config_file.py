"""Read and write a YAML or JSON config."""

import json
from collections.abc import Mapping
from pathlib import Path

import yaml

from ..config.keys import Values
from ..config.text import read_entries
from ..errors import InputError, WrongTypeError
from ..files import replace_file
from ..key_table import key_types
from ..runs import layout
from ..runs.stored_run import StoredRun

FORMAT = 1
Config = str | Path | Mapping[str, object]


def load_config(config: Config, overrides: Values | None = None) -> Values:
    """``overrides`` have their types already."""
    overrides = overrides or {}
    if isinstance(config, Mapping):
        values = key_types().read_mapping(config, "The config")
    elif isinstance(config, str | Path):
        values = _as_own_config(Path(config), key_types().typed(read_entries(str(config))))
    else:
        raise WrongTypeError(f"A config is a file's name or a mapping of keys, but this is a {type(config).__name__}.")
    values |= overrides
    # Unset, it may be handed on. An empty one says that there is none.
    if values.get("source_prefix", "") is None:
        del values["source_prefix"]
    found = values.pop("format", FORMAT)
    if found != FORMAT:
        raise InputError(f"The config has format {found}, and this is format {FORMAT}: upgrade s2strain.")
    return values


def _as_own_config(path: Path, values: Values) -> Values:
    """A run's own config means the folder that it lies in, wherever that has been moved or copied to."""
    if path.name != layout.CONFIG or not layout.find(path.parent, layout.RUN_RECORD, layout.HISTORY):
        return values
    stored = StoredRun(path.parent).values or {}
    if values.get("output_dir") not in (None, stored.get("output_dir")):
        return values
    # How one command began is no setting of the run.
    values.pop("resume_from_checkpoint", None)
    return {**values, "output_dir": str(path.parent)}


def save_config(values: Values, path: Path) -> None:
    # Quoted throughout, as the reader takes a plain null or 1e3 by its key's type.
    lines = (f"{key}: {_inline(value)}\n" for key, value in {"format": FORMAT, **values}.items() if key != "hub_token")
    replace_file(path, lines)


def _inline(value: object) -> str:
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**31).strip()
    return json.dumps(value, ensure_ascii=False)
