"""The fingerprints of the sources that a job has trained on, so that any later score can say which rows it had seen."""

from pathlib import Path

import numpy as np

from ..files import replacing, writing
from .layout import TRAINED_ROWS


def read_trained_rows(folder: Path) -> np.ndarray | None:
    """Sorted. ``None`` if they are not known."""
    try:
        return np.load(folder / TRAINED_ROWS)
    except (OSError, ValueError, EOFError):
        return None


def write_trained_rows(folder: Path, fingerprints: np.ndarray) -> None:
    path = folder / TRAINED_ROWS
    with writing(path), replacing(path) as draft, draft.open("wb") as file:
        np.save(file, fingerprints)
