"""Where the files go that a run would otherwise overwrite."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

from ..files import copy, replace_file
from .layout import EARLIER_RUNS, JOURNAL


class RunArchive:
    """One ``earlier-runs/N``, made when the first file is put there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.used = False
        self._planned: list[Path] | None = None

    @cached_property
    def path(self) -> Path:
        places = (self._folder / EARLIER_RUNS / str(number) for number in count(1))
        return next(path for path in places if not path.exists())

    @contextmanager
    def together(self) -> Iterator[None]:
        """The block's moves happen at its end. If a kill cuts them short, the next job finishes them."""
        planned: list[Path] = []
        self._planned = planned
        yield
        self._planned = None
        if planned:
            pairs = [(path, self._place_for(path)) for path in planned]
            journal = [[str(path.relative_to(self._folder)) for path in pair] for pair in pairs]
            replace_file(self._folder / JOURNAL, [json.dumps(journal)])
            finish_moves(self._folder)

    def move(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.used = True
            if self._planned is None:
                _move(path, self._place_for(path))
            else:
                self._planned.append(path)

    def copy(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.used = True
            copy(path, self._place_for(path))

    def _place_for(self, path: Path) -> Path:
        return self.path / path.relative_to(self._folder)


def finish_moves(folder: Path) -> None:
    journal = folder / JOURNAL
    if journal.exists():
        for source, target in json.loads(journal.read_bytes()):
            if (folder / source).exists():
                _move(folder / source, folder / target)
        journal.unlink()


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        # A relative link would point elsewhere from its new place.
        target.symlink_to(path.resolve())
        path.unlink()
    else:
        path.rename(target)
