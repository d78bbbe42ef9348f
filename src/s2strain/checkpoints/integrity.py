"""Whether a checkpoint can be resumed."""

import json
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .layout import TRAINER_STATE

_DIVERGED = "weights-are-not-finite.txt"


def find_flaw(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, or ``None``. Reads only the files' headers and indexes."""
    if not folder.is_dir():
        return "there is no such folder"
    if (folder / "checkpoint-is-incomplete.txt").exists():
        return "it is marked as incomplete"
    try:
        # Stock writes this file last.
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return f"{TRAINER_STATE} is missing or cut short"
    if not any(next(folder.glob(pattern), None) for pattern in ("**/*.safetensors", "*model*", "global_step*")):
        return "it has no weights"
    return next((f"{path.name} is cut short" for path in folder.iterdir() if is_cut_short(path)), None)


def is_cut_short(path: Path) -> bool:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt"):
                return False
        except (SafetensorError, OSError):
            return True
    return bool(re.fullmatch(r"(optimizer|scheduler)\.pt|rng_state.*\.pth", path.name)) and not zipfile.is_zipfile(path)


def mark_diverged(folder: Path) -> None:
    (folder / _DIVERGED).write_text("Training had diverged: some of these weights are NaN or have overflowed.\n")


def has_diverged(folder: Path) -> bool:
    return (folder / _DIVERGED).exists()


def is_good(folder: Path) -> bool:
    return not has_diverged(folder) and find_flaw(folder) is None
