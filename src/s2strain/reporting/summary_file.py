"""metrics.json: whole and current after every log, at a cost that does not grow with the run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..files import replacing
from ..runs.layout import METRICS, SPARE_METRICS

_TAIL = b"\n  ]\n}\n"
_SMALL = 2**14


class _Contents(NamedTuple):
    """How far a file has been written: the room for its head, its evaluations, and where they end."""

    head_room: int
    evaluations: int
    end: int


class SummaryFile:
    """A small file is written anew. A large one has a twin, which is brought up to date and then takes its place."""

    def __init__(self, folder: Path) -> None:
        self._path, self._spare = folder / METRICS, folder / SPARE_METRICS
        self._evaluations: list[bytes] = []
        self._shown: _Contents | None = None
        self._hidden: _Contents | None = None

    def add_evaluation(self, line: str) -> None:
        self._evaluations.append(f"{',' if self._evaluations else ''}\n    {line}".encode())

    def write(self, head: str) -> None:
        """``head`` is the text up to the opening of the list of evaluations."""
        shown, hidden, encoded = self._shown, self._hidden, head.encode()
        if shown is None or shown.end < _SMALL:
            self.drop_twin()
            with replacing(self._path) as draft:
                self._shown = self._update(draft, encoded, None, len(encoded))
            return
        if hidden is None or len(encoded) > hidden.head_room or not self._spare.exists():
            hidden = None
        written, self._hidden = self._update(self._spare, encoded, hidden, 2 * len(encoded)), None
        link = self._spare.with_suffix(".link")
        # Without hard links there is no twin, and each write is of the whole file.
        with suppress(OSError):
            os.link(self._path, link)
            self._hidden = shown
        self._spare.replace(self._path)
        self._shown = written
        if self._hidden is not None:
            link.replace(self._spare)

    def drop_twin(self) -> None:
        self._hidden = None
        for path in (self._spare, self._spare.with_suffix(".link")):
            path.unlink(missing_ok=True)

    def _update(self, path: Path, head: bytes, before: _Contents | None, head_room: int) -> _Contents:
        room, known, end = before or (head_room, 0, head_room)
        with path.open("r+b" if before else "wb") as file:
            # JSON allows any amount of space there.
            file.write(head.ljust(room))
            file.seek(end)
            file.writelines(self._evaluations[known:])
            end = file.tell()
            file.write(_TAIL)
        return _Contents(room, len(self._evaluations), end)
