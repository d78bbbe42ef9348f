"""A checkpoint is written aside and renamed into place, so under its own name it is whole or absent."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..backends import Backend
from ..files import sync, writing
from .layout import STAGING


def discard(folder: Path) -> None:
    """Into the staging folder, which is cleared later, so that a kill leaves no half-deleted checkpoint."""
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
        discard(final)
    claimed.rename(final)
    sync(final.parent)


class Staging:
    """Every rank must call each method. ``writes`` is true for one rank on each node."""

    def __init__(self, folder: Path, backend: Backend, writes: bool) -> None:
        self.root = folder / STAGING
        self._backend = backend
        self._writes = writes

    @contextmanager
    def draft(self, name: str, described: object) -> Iterator[Path]:
        """A folder to write in. After the block, what all ranks wrote there is on the disk."""
        self.clear()
        staged = self.root / name
        try:
            with writing(described, "Earlier checkpoints are untouched: resume with resume_from_checkpoint=True."):
                yield staged
                self._backend.gather(None)
                if self._writes:
                    for path in (*staged.rglob("*"), staged):
                        sync(path)
        except Exception:
            shutil.rmtree(staged, ignore_errors=True)
            raise
        self._backend.gather(None)

    @contextmanager
    def checkpoint(self, final: Path) -> Iterator[Path]:
        """Publishes the yielded folder as ``final``, once all ranks have written their part."""
        with self.draft(final.name, final) as staged:
            yield staged
        self.in_turn(lambda: _publish(staged, final))

    def in_turn(self, change: Callable[[], object]) -> None:
        """Rank 0 first, so that nodes which share its file system find nothing left to do."""
        for first in (True, False):
            if self._writes and (self._backend.rank == 0) == first:
                change()
            self._backend.gather(None)

    def clear(self) -> None:
        if self._writes:
            shutil.rmtree(self.root, ignore_errors=True)
        self._backend.gather(None)
