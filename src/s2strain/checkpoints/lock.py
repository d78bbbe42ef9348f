"""One job at a time in a folder. The operating system holds the lock, so it ends with the process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..backends import Backend, decided_by_rank_zero
from .layout import LOCK


@contextmanager
def locked(folder: Path, backend: Backend) -> Iterator[None]:
    """Rank 0 holds the lock for all ranks of its job. A thread that has it may take it again."""
    with ExitStack() as stack:
        decided_by_rank_zero(backend, lambda: stack.enter_context(_holding(folder)))
        yield


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / LOCK
    lock = FileLock(path, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(
            f"{folder} is in use by another job. Wait for that one to end, or choose another output_dir."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.lock_counter == 1:
                path.unlink()
            if made and not any(folder.iterdir()):
                folder.rmdir()
        lock.release()
