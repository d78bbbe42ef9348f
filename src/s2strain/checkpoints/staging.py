"""A checkpoint is written aside and renamed into place, so under its own name it is whole or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..backends import Backend
from .folders import find_flaw, list_checkpoints

# Upstream's pushes to the Hub leave out names that begin with an underscore.
STAGING = "_staging"


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        # Windows cannot open folders.
        return
    try:
        os.fsync(descriptor)
    except OSError:
        # Nor can every network file system sync them; for a file, this is a failed write.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill in the middle leaves no half-deleted checkpoint."""
    bin_ = folder.parent / STAGING / f"removed-{uuid.uuid4().hex}"
    bin_.parent.mkdir(exist_ok=True)
    folder.rename(bin_)


def _publish(staged: Path, final: Path) -> None:
    claimed = staged.with_name(f"claimed-{uuid.uuid4().hex}")
    try:
        staged.rename(claimed)
    except FileNotFoundError:
        # A node on the same file system has published it.
        return
    if final.exists():
        _remove(final)
    claimed.rename(final)
    _sync(final.parent)


class Staging:
    """Every rank must call each method. ``tends_folder`` is true for one rank on each node."""

    def __init__(self, run_dir: str, step: int, backend: Backend, tends_folder: bool) -> None:
        self.root = Path(run_dir, STAGING)
        self.final = Path(run_dir, f"checkpoint-{step}")
        self.staged = self.root / self.final.name
        self._backend, self._tends_folder = backend, tends_folder

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Publishes what the block wrote to ``staged``, once all ranks have written their part."""
        self._clear()
        try:
            yield
            self._backend.gather(None)
            if self._tends_folder:
                for path in (*self.staged.rglob("*"), self.staged):
                    _sync(path)
        except (OSError, SafetensorError, RuntimeError) as error:
            shutil.rmtree(self.staged, ignore_errors=True)
            raise OSError(
                f"Could not write {self.final}: {error}. Earlier checkpoints are untouched. Check the disk's free "
                "space and permissions, then resume with resume_from_checkpoint=True."
            ) from error
        self._backend.gather(None)
        for turn in (True, False):
            if self._tends_folder and (self._backend.rank == 0) == turn:
                _publish(self.staged, self.final)
            self._backend.gather(None)

    def rotate(self, limit: int | None, best: str | None, saves: bool) -> None:
        """Keep ``limit`` checkpoints, and always this one and the best. Broken ones go first, then the oldest."""
        if saves and limit is not None and limit > 0:
            present = list_checkpoints(self.final.parent)
            kept = {self.final.name, Path(best or self.final).name}
            others = [path for path in present if path.name not in kept]
            try:
                others.sort(key=lambda path: (find_flaw(path) is None, path.stat().st_mtime))
                for path in others[: max(len(present) - limit, 0)]:
                    _remove(path)
            except FileNotFoundError:
                # Another node on the same file system is doing the same.
                pass
        self._backend.gather(None)
        self._clear()

    def _clear(self) -> None:
        if self._tends_folder:
            shutil.rmtree(self.root, ignore_errors=True)
        self._backend.gather(None)
