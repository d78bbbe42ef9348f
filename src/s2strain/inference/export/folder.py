"""The folder that is exported to: what it may hold before, and how it is filled."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import InputError
from ...runs import layout

CARD = "README.md"
_OF_A_RUN = (layout.CONFIG, layout.RUN_RECORD, layout.HISTORY, layout.TRAINER_STATE, layout.LOCK, "checkpoint-*")


def check_target(folder: Path, sources: Iterable[Path], overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    is_source = folder.exists() and any(source.exists() and folder.samefile(source) for source in sources)
    if is_source or layout.find(folder, *_OF_A_RUN):
        raise InputError(f"{folder} holds a run, or a model that this one is made from. Export to another folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise InputError(
            f"{folder} has files in it. Name another folder, or pass --overwrite to replace the model and its card."
        )


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft, whose files then replace those of any model in ``folder``. Other files stay."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Inside a folder that is there, which may be a disk of its own.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder if folder.exists() else folder.parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        yield draft
        if not folder.exists():
            draft.rename(folder)
            return
        # The weights go first and come last, so that a kill never leaves them beside another model's files.
        for path in layout.find(folder, *layout.WEIGHTS, *layout.BESIDE_WEIGHTS):
            path.unlink()
        weights = layout.find(draft, *layout.WEIGHTS)
        for path in sorted(draft.iterdir(), key=weights.__contains__):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
