"""Where the files go that a run would otherwise overwrite."""

import shutil
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from pathlib import Path

from ..files import replacing
from .layout import EARLIER_RUNS


class Shelf:
    """One ``earlier-runs/N``, made when the first file is put there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.used = False

    @cached_property
    def path(self) -> Path:
        return next(path for number in count(1) if not (path := self._folder / EARLIER_RUNS / str(number)).exists())

    def move(self, paths: Iterable[Path]) -> None:
        for path in paths:
            target = self._place_for(path)
            if path.is_symlink():
                # A relative link would point elsewhere from its new place.
                target.symlink_to(path.resolve())
                path.unlink()
            else:
                path.rename(target)

    def copy(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with replacing(self._place_for(path)) as draft:
                shutil.copy2(path, draft)

    def _place_for(self, path: Path) -> Path:
        target = self.path / path.relative_to(self._folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        self.used = True
        return target
