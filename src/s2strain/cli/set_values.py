"""The values of train_sets and validation_sets, typed as the config's own keys are."""

import inspect
import re

from ..config.checks import COLUMN_ALIASES
from ..config.text import Entry
from ..data.sets import SET_KEYS
from ..errors import InputError
from .job import Job, checked_delimiter
from .values import Keys, Values


def typed_sets(key: str, given: object, where: str) -> dict[str, Values]:
    if not isinstance(given, dict) or not given:
        raise InputError(f"{where}: {key} must give each set a name, as in `{key}: {{news: {{file: news.jsonl}}}}`.")
    if repeated := getattr(given, "repeated", None):
        raise InputError(f"{where}: {key} has two sets called {repeated}.")
    sets = {}
    for name, own in given.items():
        # It becomes part of log keys and of file names.
        if not re.fullmatch(r"\w[\w.-]*", name) or name == "mean":
            raise InputError(
                f"{where}: {name!r} cannot name a set. Use letters, digits, '_', '-' and '.', but not mean."
            )
        sets[name] = _typed_set(own, key.removesuffix("_sets"), f"{where}: {key}: {name}")
    return sets


def _typed_set(given: object, split: str, where: str) -> Values:
    given = given if isinstance(given, dict) else {"file": given}
    if repeated := getattr(given, "repeated", None):
        raise InputError(f"{where}: {repeated} is set twice.")
    if "weight" in given:
        raise InputError(f"{where}: weights go in one key beside the sets, as in `dataset_weights: {{news: 3, ...}}`.")
    hints = inspect.get_annotations(Job)
    types = {"file": hints["train_file"], "target_file": hints["train_file"], "max_samples": int | None}
    aliases = {**COLUMN_ALIASES, f"{split}_file": "file", f"{split}_target_file": "target_file"}
    keys = Keys({**types, **{key: hints[key] for key in SET_KEYS}}, aliases)
    merged = given.get("<<", [])
    values: Values = {}
    for part in (*reversed(merged if isinstance(merged, list) else [merged]), given):
        if not isinstance(part, dict):
            raise InputError(f"{where}: << must be followed by an alias of a mapping.")
        values |= keys.typed([(key, Entry(value, where)) for key, value in part.items() if key != "<<"], False)
    if bool(values.get("file")) == bool(values.get("dataset_name")):
        raise InputError(f"{where}: give either file or dataset_name.")
    if values.get("max_samples") is not None and values["max_samples"] < 1:
        raise InputError(f"{where}: max_samples must be at least 1, but is {values['max_samples']}.")
    return {**values, "delimiter": checked_delimiter(values["delimiter"])} if "delimiter" in values else values
