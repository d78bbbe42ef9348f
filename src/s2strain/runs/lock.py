"""One job at a time in a folder. The operating system holds the lock, so it ends with the process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..backends import Backend, decided_by_rank_zero
from ..errors import FolderInUseError, StorageError
from ..files import locked, writing
from ..logs import warn
from .archive import finish_moves
from .layout import LOCK

# An evaluation holds the lock only while it writes its line.
_PATIENCE_SECONDS = 0.3


@contextmanager
def _locked(folder: Path) -> Iterator[FileLock | None]:
    with ExitStack() as stack:
        try:
            lock = stack.enter_context(locked(folder.resolve() / LOCK, _PATIENCE_SECONDS))
        except Timeout:
            raise FolderInUseError(
                f"{folder} is in use by another job. Wait for that one to end, or choose another folder."
            ) from None
        yield lock


def check_not_in_use(folder: Path) -> None:
    """Before work that need not hold the lock."""
    if (folder / LOCK).exists():
        with writing(f"in {folder}"), _locked(folder):
            pass


class FolderLock:
    """Rank 0 holds it for all ranks of its job. A thread that has it may take it again."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        self._folder = folder
        self._backend = backend
        self._descriptor: int | None = None
        self._is_held = False
        self.guards = True
        """False once the file system has turned out to have no locks."""

    @contextmanager
    def held(self) -> Iterator[None]:
        """For a whole job. Every rank must call this."""
        with ExitStack() as stack:
            is_outermost = not self._is_held
            decided_by_rank_zero(self._backend, lambda: stack.enter_context(self.for_writing()))
            if is_outermost and not self.guards:
                warn(f"The file system of {self._folder} has no locks, so a second job there would not be refused.")
            yield

    @contextmanager
    def for_writing(self) -> Iterator[None]:
        """Waits for no other rank, since scripts save and log on one alone."""
        with nullcontext() if self._is_held or self._backend.rank != 0 else self._holding():
            yield

    def check_in_place(self) -> None:
        """Writing on would mix this run into whatever now has the folder's name."""
        if not self._is_in_place():
            raise StorageError(
                f"{self._folder} was moved or deleted while this job was using it. Its checkpoints are whole: run "
                "again with the folder's new place as output_dir."
            )

    def remove_file(self) -> None:
        if self._backend.rank == 0 and self._is_in_place():
            with suppress(OSError):
                (self._folder / LOCK).unlink()

    def _is_in_place(self) -> bool:
        if self._descriptor is None:
            return True
        return self._folder.exists() and os.path.samestat(os.fstat(self._descriptor), self._folder.stat())

    @contextmanager
    def _holding(self) -> Iterator[None]:
        with ExitStack() as stack:
            with writing(f"in {self._folder}"):
                if not self._folder.exists():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    stack.callback(self._remove_if_empty)
                lock = stack.enter_context(_locked(self._folder))
            self.guards = lock is not None
            self._is_held = True
            stack.callback(self._let_go)
            # Kept open, since some file systems number a folder anew otherwise. Windows cannot move one with a lock.
            if os.name == "posix":
                self._descriptor = os.open(self._folder, os.O_RDONLY)
            if lock is None or lock.lock_counter == 1:
                stack.callback(self.remove_file)
            finish_moves(self._folder)
            yield

    def _let_go(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._is_held = False

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()
