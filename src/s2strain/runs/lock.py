"""One job at a time in a folder. The operating system holds the lock, so it ends with the process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..backends import Backend, decided_by_rank_zero
from ..errors import FolderInUseError, StorageError
from .archive import finish_moves
from .layout import LOCK


class FolderLock:
    """Rank 0 holds it for all ranks of its job. A thread that has it may take it again."""

    def __init__(self, folder: Path, backend: Backend) -> None:
        self._folder, self._backend = folder, backend
        self._descriptor: int | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            decided_by_rank_zero(self._backend, lambda: stack.enter_context(self._holding()))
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
        made = not self._folder.exists()
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder.resolve() / LOCK, is_singleton=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FolderInUseError(
                f"{self._folder} is in use by another job. Wait for that one to end, or choose another output_dir."
            ) from None
        # Kept open, since some file systems number a folder anew otherwise. Windows cannot move one with a lock in it.
        outer, self._descriptor = self._descriptor, os.open(self._folder, os.O_RDONLY) if os.name == "posix" else None
        try:
            finish_moves(self._folder)
            yield
        finally:
            if lock.lock_counter == 1:
                self.remove_file()
            if made:
                with suppress(OSError):
                    self._folder.rmdir()
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = outer
            lock.release()
