"""Whether a checkpoint can be resumed."""

import json
import re
import zipfile
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .layout import BESIDE_WEIGHTS, MODEL_RECORD, TRAINER_STATE, WEIGHTS

_DIVERGED = "weights-are-not-finite.txt"
_ELSEWHERE = "weights-are-elsewhere.txt"
_INCOMPLETE = "checkpoint-is-incomplete.txt"
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state.*\.pth")


def find_flaw(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, or ``None``. Reads only the files' headers and indexes."""
    if not folder.is_dir():
        return "there is no such folder"
    if (folder / _INCOMPLETE).exists():
        return "it is marked as incomplete"
    try:
        # Stock writes this file last.
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return f"{TRAINER_STATE} is missing or cut short"
    if not (folder / _ELSEWHERE).exists() and not has_weights(folder):
        return "it has no weights"
    return next((f"{path.name} is cut short" for path in folder.iterdir() if is_cut_short(path)), None)


def has_weights(folder: Path) -> bool:
    """A subclass may keep them in a file of any name."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in BESIDE_WEIGHTS)
    return any(
        path.suffix not in (".json", ".txt", ".md") and not _TRAINING_STATE.fullmatch(path.name) for path in files
    )


def mark_weights_elsewhere(folder: Path) -> None:
    (folder / _ELSEWHERE).write_text("The trainer that wrote this checkpoint keeps its weights somewhere else.\n")


def is_trainers_own(name: str) -> bool:
    """Whether a checkpoint's file says something of one save, and so must not pass into another."""
    marks = (_DIVERGED, _ELSEWHERE, _INCOMPLETE, MODEL_RECORD)
    return name in marks or bool(_TRAINING_STATE.fullmatch(name)) or any(fnmatch(name, pattern) for pattern in WEIGHTS)


def is_cut_short(path: Path) -> bool:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt"):
                return False
        except (SafetensorError, OSError):
            return True
    return bool(re.fullmatch(r"(optimizer|scheduler)\.pt|rng_state.*\.pth", path.name)) and not zipfile.is_zipfile(path)


def has_diverged(folder: Path) -> bool:
    return (folder / _DIVERGED).exists()


def is_good(folder: Path) -> bool:
    return not has_diverged(folder) and find_flaw(folder) is None
