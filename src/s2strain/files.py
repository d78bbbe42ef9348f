"""Writing, copying and locking, also on file systems that lack parts of POSIX."""

import errno
import glob
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .errors import StorageError, UserError

# What Lustre, NFS, SMB and mounted buckets answer to a call that they do not have.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


@contextmanager
def writing(described: object, outcome: str = "") -> Iterator[None]:
    """Turns a failed write into one line. ``outcome`` says what is left."""
    try:
        yield
    except (UserError, BrokenPipeError):
        raise
    except Exception as error:
        # torch, safetensors and tokenizers each report the system's error as one of their own.
        is_of_system = any(words in str(error) for words in ("os error", "inline_container.cc", "iostream error"))
        if not (is_of_system or isinstance(error, OSError)):
            raise
        message = f"Could not write {described}: {error}. Check the disk's free space and permissions. {outcome}"
        raise StorageError(message.strip()) from error


def draft_of(path: Path) -> Path:
    """A hidden name beside ``path`` that no other writer has."""
    return path.with_name(f"{_draft_stem(path)}.{uuid.uuid4().hex[:12]}.draft")


def _draft_stem(path: Path) -> str:
    # The whole name could make the draft's too long.
    return f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}"


def remove_drafts(path: Path) -> None:
    """Those that killed jobs left. A job that is still writing one has been overtaken."""
    for draft in path.parent.glob(f"{glob.escape(_draft_stem(path))}.*.draft"):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of ``path``. A reader never sees a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        # Private until it gets the permissions of the file that it replaces.
        draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        yield draft
        try:
            move_over(draft, path)
        except FileNotFoundError:
            # Unless another writer of the same file came first, and removed this draft.
            if not path.exists():
                raise
    finally:
        draft.unlink(missing_ok=True)
    remove_drafts(path)


def move_over(draft: Path, path: Path) -> None:
    """Whoever could not read the file at ``path`` cannot read its successor."""
    if path.is_file():
        copy_permissions(path, draft)
    draft.replace(path)


def copy_permissions(source: Path, target: Path) -> None:
    """As far as the file system and the user's rights allow."""
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
    with suppress(OSError):
        shutil.copymode(source, target)


def replace_file(path: Path, parts: Iterable[str]) -> None:
    with writing(path), replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(parts)


def copy(source: Path, target: Path) -> None:
    """A file, or a folder into one that may exist. ``shutil``'s own fail where permissions cannot be set."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            copy(path, target / path.name)
        return
    with replacing(target) as draft:
        shutil.copyfile(source, draft)
        copy_permissions(source, draft)


def sync(path: Path) -> bool:
    """To the disk. Returns whether the file system can be asked for that."""
    try:
        # Windows syncs only what is open for writing.
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    except (FileNotFoundError, PermissionError):
        # Nor can it open folders.
        return False
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED and not path.is_dir():
            raise
        return False
    finally:
        os.close(descriptor)
    return True


@contextmanager
def locked(path: Path, seconds: float = -1) -> Iterator[FileLock | None]:
    """Waits for at most ``seconds``. Yields ``None`` on a file system without locks. A thread may take it again."""
    # A lock that is only a file would outlive a killed job.
    lock = FileLock(path, is_singleton=True, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    if not lock.is_locked:
        yield None
        return
    try:
        yield lock
    finally:
        lock.release()
