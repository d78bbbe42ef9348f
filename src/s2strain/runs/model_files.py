"""Which files in a folder are a model's, and so may be moved, replaced or uploaded with it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import transformers

from ..errors import InputError
from . import layout, migrate
from .layout import find

_NO_MODELS = ("checkpoint-", layout.EARLIER_RUNS, layout.PREDICTIONS, "runs", "wandb", "_", ".")


def model_files(folder: Path) -> list[Path]:
    """Those that its record lists. Without a list, the weights, their configs, and what its tokenizer reads."""
    listed = _listed(folder)
    weights = find(folder, *layout.WEIGHTS)
    if not (listed or weights):
        return []
    names = {*listed, *migrate.RECORD_FILES}
    # Other weights may have been saved over the record's, with a tokenizer of their own.
    names |= {*layout.MODEL_CONFIGS, *_vocabulary_files(folder)}
    return sorted({*weights, *(folder / name for name in names if (folder / name).is_file())})


def foreign_config(folder: Path) -> Path | None:
    """A ``config.json`` that is not a model's."""
    path = folder / "config.json"
    is_foreign = path.is_file() and not find(folder, *layout.WEIGHTS) and b'"model_type"' not in path.read_bytes()
    return path if is_foreign else None


def _listed(folder: Path) -> list[str]:
    try:
        record = migrate.read_model_record(folder)
    except InputError:
        return []
    # A record from elsewhere must not lead out of its folder.
    paths = map(PurePosixPath, record.files if record else ())
    return [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts and "\\" not in str(path)]


def _vocabulary_files(folder: Path) -> Iterable[str]:
    # A tokenizer that has this file reads no other.
    if (folder / "tokenizer.json").exists():
        return ()
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, ImportError):
        name = json.loads((folder / "tokenizer_config.json").read_bytes())["tokenizer_class"]
        return getattr(transformers, name).vocab_files_names.values()
    return ()


class FolderWatch:
    """Tells which files a save into a used folder wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._before = self._stamps()
        self._known = {*layout.BESIDE_WEIGHTS, *_listed(folder)}

    def _stamps(self) -> dict[str, tuple[int, int]]:
        # PEFT's adapters and further chat templates have folders of their own.
        inner = [path for path in self._folder.glob("*/") if not path.name.startswith(_NO_MODELS)]
        stamps = {}
        for path in (path for folder in (self._folder, *inner) for path in folder.glob("*")):
            with suppress(OSError):
                if path.is_file() and not path.name.startswith(("_", ".")):
                    status = path.stat()
                    stamps[path.relative_to(self._folder).as_posix()] = status.st_mtime_ns, status.st_size
        return stamps

    def written(self) -> list[str]:
        """A file of the user's that has only changed meanwhile, as a job's log does, is not among them."""
        now = self._stamps()
        new = now.keys() - self._before.keys()
        changed = {name for name in self._known & now.keys() if now[name] != self._before.get(name)}
        # The script may have saved these itself, and a coarse clock does not show every write.
        usual = {path.relative_to(self._folder).as_posix() for path in model_files(self._folder)}
        return sorted(new | changed | usual)
