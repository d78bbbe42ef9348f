"""The folder that is exported to: what it may hold before, and how it is filled."""

import filecmp
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from ...backends import SingleDevice
from ...errors import InputError
from ...files import copy_permissions, draft_of, remove_drafts, writing
from ...runs import layout, migrate
from ...runs.final_model import move_model
from ...runs.layout import CARD, find
from ...runs.lock import FolderLock
from ...runs.model_files import model_files

_DRAFT = ".export-"
_OF_A_RUN = (layout.CONFIG, layout.RUN_RECORD, layout.HISTORY, layout.TRAINER_STATE, "checkpoint-*")


def check_target(folder: Path, sources: Iterable[Path], overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to export to.")
    if find(folder, *_OF_A_RUN) or any(source.exists() and folder.samefile(source) for source in sources):
        raise InputError(f"{folder} holds a run, or a model that this one is made from. Export to another folder.")
    has_files = any(path.name != layout.LOCK and not path.name.startswith(_DRAFT) for path in folder.iterdir())
    # A draft's record is written last and moved last, so the files here are those of an export that was cut short.
    was_cut_short = bool(find(folder, f"{_DRAFT}*/model/{layout.MODEL_RECORD}"))
    if has_files and not (overwrite or was_cut_short):
        raise InputError(
            f"{folder} has files in it. Name another folder, or pass --overwrite to replace the model and its card."
        )


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft, whose files then replace those of any model in ``folder``. Other files stay."""
    with writing(folder, "It is as it was."):
        folder = folder.resolve()
        with _replacing_model(folder) if folder.exists() else _new_folder(folder) as draft:
            yield draft
        remove_drafts(folder)


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    draft = draft_of(folder)
    try:
        draft.mkdir(parents=True)
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _replacing_model(folder: Path) -> Iterator[Path]:
    with FolderLock(folder, SingleDevice(torch.device("cpu"), nullcontext)).for_writing():
        abandoned = find(folder, f"{_DRAFT}*/")
        begun = {name for own in abandoned for name in _files_of(own / "model")}
        for own in abandoned:
            # Its record stays until this export has taken its place.
            for weights in find(own / "model", *layout.WEIGHTS):
                weights.unlink()
        # Inside, as the folder may be a disk of its own.
        scratch = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder))
        draft = scratch / "model"
        try:
            draft.mkdir()
            yield draft
            replaced = {*model_files(folder), *(folder / name for name in begun)}
            _check_nothing_else_is_replaced(draft, folder, replaced)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        # The weights go first and come last, so that a kill never leaves them beside another model's files.
        weights_here = find(folder, *layout.WEIGHTS)
        for path in weights_here:
            if (draft / path.name).exists():
                copy_permissions(path, draft / path.name)
            path.unlink()
        for path in replaced:
            if not (draft / path.relative_to(folder)).exists():
                path.unlink(missing_ok=True)
        move_model(draft, folder)
        for own in (*abandoned, scratch):
            shutil.rmtree(own, ignore_errors=True)


def _files_of(draft: Path) -> list[str]:
    record = migrate.read_model_record(draft) if (draft / layout.MODEL_RECORD).exists() else None
    return [name for name in record.files if Path(name).name == name] if record else []


def _check_nothing_else_is_replaced(draft: Path, folder: Path, replaced: set[Path]) -> None:
    also_replaced = (CARD, layout.MODEL_RECORD) if replaced else (layout.MODEL_RECORD,)
    for path in draft.iterdir():
        present = folder / path.name
        is_others = present.is_file() and present not in replaced and path.name not in also_replaced
        if is_others and not filecmp.cmp(path, present, shallow=False):
            raise InputError(f"{present} is no part of the model there, and the new one needs that name. Move it away.")
