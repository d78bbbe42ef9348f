"""metrics.json, log_history.jsonl and the predictions in a run's folder."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import cast

from ..errors import InputError
from ..escaping import to_json
from ..files import replace_file
from ..logs import get_logger, warn
from ..runs.archive import RunArchive
from ..runs.history import is_closing, read_history
from ..runs.layout import HISTORY, METRICS, PREDICTIONS
from ..types import LogLine, TextRecord
from .records import evaluation_prefix
from .summary_file import SummaryFile

FORMAT = 1


class RunFiles:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._latest: LogLine = {}
        self._best: LogLine | None = None
        self._summary = SummaryFile(self.folder)
        self.scoring: dict[str, LogLine] = {}
        self.best_scoring: LogLine | None = None
        self._opened = False
        self._only_own_evaluations = False

    def start(
        self, history: list[LogLine], best: LogLine | None, step: int, resumed: bool, archive: RunArchive
    ) -> None:
        """Begin a call of ``train`` with the history of its state. What that displaces is moved aside, not deleted."""
        self.best_scoring = self._stored_scoring_of(best)
        if self._only_own_evaluations and not resumed:
            history = read_history(self.folder)
        else:
            self._set_aside(history, step, resumed, archive)
        self._opened, self._only_own_evaluations = True, False
        self._load(history, best)
        replace_file(self.folder / HISTORY, (to_json(record) + "\n" for record in history))
        self._write_metrics()

    def add(self, record: LogLine, best: LogLine | None) -> None:
        if not self._opened:
            self._join()
        self._best = best or self._best
        self._note(record)
        with (self.folder / HISTORY).open("a", encoding="utf-8", newline="\n") as file:
            file.write(to_json(record) + "\n")
        self._write_metrics()
        if is_closing(record):
            self._summary.drop_twin()

    def set_best(self, best: LogLine) -> None:
        self._join()
        self._best, self.best_scoring = best, self._stored_scoring_of(best)
        self._write_metrics()

    def write_predictions(self, prefix: str, step: int, rows: Iterable[TextRecord]) -> Path:
        stem = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', prefix)}-step-{step}"
        names = (f"{stem}.jsonl" if number == 1 else f"{stem}.{number}.jsonl" for number in count(1))
        path = next(path for name in names if not (path := self.folder / PREDICTIONS / name).exists())
        replace_file(path, (to_json(row) + "\n" for row in rows))
        return path

    def _join(self) -> None:
        """An evaluation without training adds to what the folder holds."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            history, best = read_history(self.folder), None
            if (self.folder / METRICS).exists():
                stored = json.loads((self.folder / METRICS).read_bytes())
                if stored["format"] != FORMAT:
                    raise InputError("another format")
                best, self.scoring = stored["best"], stored.get("scoring", {}) | self.scoring
                self.best_scoring = stored.get("best_scoring")
        except (ValueError, KeyError, TypeError):
            self._set_aside([], 0, False, RunArchive(self.folder))
            history, best = [], None
        self._load(history, best)
        replace_file(self.folder / HISTORY, (to_json(record) + "\n" for record in history))
        self._opened, self._only_own_evaluations = True, not history

    def _stored_scoring_of(self, best: LogLine | None) -> LogLine | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            if best and (stored := json.loads((self.folder / METRICS).read_bytes()))["best"]["step"] == best["step"]:
                return cast(LogLine, stored["best_scoring"])
        return None

    def _load(self, history: list[LogLine], best: LogLine | None) -> None:
        self._latest, self._best, self._summary = {}, best, SummaryFile(self.folder)
        for record in history:
            self._note(record)

    def _note(self, record: LogLine) -> None:
        self._latest.update(record)
        if evaluation_prefix(record) is not None:
            self._summary.add_evaluation(to_json(record))

    def _write_metrics(self) -> None:
        head = {"format": FORMAT, "latest": self._latest, "best": self._best}
        head |= {"scoring": self.scoring} if self.scoring else {}
        head |= {"best_scoring": self.best_scoring} if self._best and self.best_scoring else {}
        lines = "".join(f'  "{key}": {to_json(value)},\n' for key, value in head.items())
        self._summary.write(f'{{\n{lines}  "evaluations": [')

    def _set_aside(self, history: list[LogLine], step: int, resumed: bool, archive: RunArchive) -> None:
        displaced = [
            path
            for path in sorted((self.folder / PREDICTIONS).glob("*-step-*.jsonl"))
            if (found := re.search(r"-step-(\d+)(\.\d+)?\.jsonl$", path.name)) and (not resumed or int(found[1]) > step)
        ]
        log = self.folder / HISTORY
        kept = "".join(to_json(record) + "\n" for record in history).encode()
        # A history that the new one begins with loses nothing by being rewritten.
        if not (log.exists() and kept.startswith(log.read_bytes())):
            displaced += [path for path in (log, self.folder / METRICS) if path.exists()]
        announced = archive.used
        archive.move(displaced)
        if displaced and not announced and resumed:
            get_logger().info(f"The logs go on from step {step}. They are kept as they were in {archive.path}.")
        elif displaced and not announced:
            warn(f"{self.folder} held the logs of an earlier run. They are now in {archive.path}.")
