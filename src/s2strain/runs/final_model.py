"""Saving a model with its record, without losing the one that was there."""

import filecmp
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError
from ..files import move_over
from ..logs import get_logger, warn
from . import layout, migrate
from .archive import RunArchive
from .layout import find
from .model_files import FolderWatch, foreign_config, model_files
from .records import ModelRecord, weights_checksum
from .run_folder import RunFolder
from .set_aside import SetAside, has_finished
from .stored_run import StoredRun


def _record_in(folder: Path) -> ModelRecord | None:
    with suppress(InputError):
        return migrate.read_model_record(folder)
    return None


@contextmanager
def recording(folder: Path, record: ModelRecord) -> Iterator[None]:
    """Around a save into ``folder``, on a rank that writes."""
    watch = FolderWatch(folder)
    yield
    if folder.is_dir():
        migrate.write_model_record(record.describing(folder, watch.written()), folder)


@contextmanager
def keeping_finished_model(folder: Path) -> Iterator[None]:
    """Around a script's ``save_model``: other weights that a finished run left here are kept, with their scores."""
    earlier = _record_in(folder)
    is_final = (earlier is not None and earlier.last_step is not None) or has_finished(StoredRun(folder))
    before = weights_checksum(folder) if is_final else None
    if before is None:
        yield
        return
    archive = RunArchive(folder)
    archive.copy([*model_files(folder), *find(folder, layout.TRAINED_ROWS)])
    yield
    if before != weights_checksum(folder):
        archive.move(find(folder, *layout.SCORES))
        warn(f"{folder} held other weights, from the end of its run. They are now in {archive.path}.")
        return
    shutil.rmtree(archive.path)
    with suppress(OSError):
        archive.path.parent.rmdir()
    # The run that trained them knows more of them than one that only saves them again.
    if earlier is not None and earlier.weights_checksum == before:
        saved = _record_in(folder) or earlier
        migrate.write_model_record(earlier.updated({"files": saved.files}), folder)


def keep_foreign_config(folder: Path) -> None:
    """Before a script's save."""
    path = foreign_config(folder)
    if path is not None:
        archive = RunArchive(folder)
        archive.copy([path])
        warn(f"{path} is no model's, and the model needs that name. A copy is in {archive.path}.")


def publish_model(folder: RunFolder, save: Callable[[Path], None]) -> None:
    """For a job: ``save`` fills a draft, whose files then take the place of those here. Every rank must call this."""
    folder.lock.check_in_place()
    with folder.staging.draft("model", f"the model in {folder.path}") as staged:
        save(staged)
    folder.staging.in_turn(lambda: _move_in(staged, folder))
    folder.staging.clear()


def _move_in(staged: Path, folder: RunFolder) -> None:
    if not find(staged, "*"):
        return
    earlier = _record_in(folder.path)
    # Pushing a checkpoint to the Hub leaves a copy of its weights here.
    is_copy = earlier is not None and earlier.last_step is None and earlier.run_id == folder.record.id
    if not is_copy:
        archive = RunArchive(folder.path)
        with archive.together():
            SetAside(folder.stored(), archive, is_job=True).model()
        archive.move(_in_the_way(staged, folder.path))
        if archive.used:
            get_logger().info(f"What this model replaces is now in {archive.path}.")
    move_model(staged, folder.path)


def _in_the_way(draft: Path, folder: Path) -> list[Path]:
    """Files of the user's that have the name of one of the model's."""
    pairs = ((path, folder / path.name) for path in draft.iterdir())
    return [there for own, there in pairs if there.is_file() and not filecmp.cmp(own, there, shallow=False)]


def move_model(draft: Path, folder: Path) -> None:
    """The weights come late and the record last, so that a kill never leaves either beside another model's files."""
    last = find(draft, *layout.WEIGHTS, layout.MODEL_RECORD)
    others = [path for path in draft.rglob("*") if path.is_file() and path not in last]
    for path in (*others, *last):
        target = folder / path.relative_to(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        move_over(path, target)
