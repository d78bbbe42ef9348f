"""metrics.json, log_history.jsonl and the predictions in a run's folder."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from ..escaping import to_json
from ..files import replace_file, writing
from ..logs import get_logger, warn
from ..runs.archive import RunArchive
from ..runs.history import KIND, LineKind
from ..runs.layout import HISTORY, METRICS, PREDICTIONS, find
from ..runs.migrate import read_history
from ..state import TrainerState
from ..types import LogLine, TextRecord

FORMAT = 1


class RunFiles:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.scoring: dict[str, LogLine] = {}
        self.best_scoring: LogLine | None = None
        self._run_id: str | None = None
        self._latest: LogLine = {}
        self._best: LogLine | None = None
        self._evaluations: list[str] = []
        self._log_size: int | None = None
        """As this object left it. Another size means that another job has written since."""
        self._only_own_evaluations = False

    def start(self, state: TrainerState, best: LogLine | None, resumed: bool, archive: RunArchive) -> None:
        """Begin a call of ``train`` with the history of its state. What that displaces is moved aside, not deleted."""
        self._run_id = state.run_id
        self.best_scoring = self._stored_scoring_of(best)
        history = state.log_history
        if self._only_own_evaluations and self._is_current() and not resumed:
            history = read_history(self.folder)
        else:
            self._set_aside(history, state.global_step, resumed, archive)
        self._only_own_evaluations = False
        self._load(history, best)
        self._write_metrics()

    def add(self, line: LogLine, best: LogLine | None) -> None:
        if self._is_current():
            self._best = best or self._best
        else:
            self._join()
        self._note(line)
        log = self.folder / HISTORY
        with writing(log), log.open("a", encoding="utf-8", newline="\n") as file:
            file.write(to_json(line) + "\n")
        self._log_size = log.stat().st_size
        self._write_metrics()

    def set_best(self, best: LogLine) -> None:
        self._join()
        self._best = best
        self.best_scoring = self._stored_scoring_of(best)
        self._write_metrics()

    def write_predictions(self, prefix: str, step: int, rows: Iterable[TextRecord]) -> None:
        stem = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', prefix)}-step-{step}"
        names = (f"{stem}.jsonl" if number == 1 else f"{stem}.{number}.jsonl" for number in count(1))
        paths = (self.folder / PREDICTIONS / name for name in names)
        replace_file(next(path for path in paths if not path.exists()), (to_json(row) + "\n" for row in rows))

    def _is_current(self) -> bool:
        log = self.folder / HISTORY
        return log.exists() and log.stat().st_size == self._log_size

    def _join(self) -> None:
        """An evaluation without training adds to what the folder holds."""
        try:
            history = read_history(self.folder)
            stored = self._stored_metrics()
        except (ValueError, KeyError, TypeError):
            self._set_aside([], 0, False, RunArchive(self.folder))
            history = []
            stored = {}
        self._run_id = stored.get("run_id")
        self.scoring = stored.get("scoring", {}) | self.scoring
        self.best_scoring = stored.get("best_scoring")
        self._load(history, stored.get("best"))
        self._only_own_evaluations = not history

    def _stored_metrics(self) -> LogLine:
        if not (self.folder / METRICS).exists():
            return {}
        stored = json.loads((self.folder / METRICS).read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError("another format")
        return stored

    def _stored_scoring_of(self, best: LogLine | None) -> LogLine | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = self._stored_metrics()
            if best and stored["best"]["step"] == best["step"]:
                return stored["best_scoring"]
        return None

    def _load(self, history: list[LogLine], best: LogLine | None) -> None:
        self._latest = {}
        self._best = best
        self._evaluations = []
        for line in history:
            self._note(line)
        replace_file(self.folder / HISTORY, (to_json(line) + "\n" for line in history))
        self._log_size = (self.folder / HISTORY).stat().st_size

    def _note(self, line: LogLine) -> None:
        self._latest.update({key: value for key, value in line.items() if key != KIND})
        if line.get(KIND) == LineKind.EVALUATION:
            self._evaluations.append(f"\n    {to_json(line)}")

    def _write_metrics(self) -> None:
        head = {"format": FORMAT, "run_id": self._run_id, "latest": self._latest, "best": self._best}
        if self.scoring:
            head["scoring"] = self.scoring
        if self._best and self.best_scoring:
            head["best_scoring"] = self.best_scoring
        lines = [f'  "{key}": {to_json(value)},\n' for key, value in head.items()]
        evaluations = ",".join(self._evaluations)
        replace_file(self.folder / METRICS, ["{\n", *lines, f'  "evaluations": [{evaluations}\n  ]\n}}\n'])

    def _set_aside(self, history: list[LogLine], step: int, resumed: bool, archive: RunArchive) -> None:
        displaced = []
        for path in find(self.folder / PREDICTIONS, "*-step-*.jsonl"):
            numbered = re.search(r"-step-(\d+)(\.\d+)?\.jsonl$", path.name)
            if numbered and (not resumed or int(numbered[1]) > step):
                displaced.append(path)
        if not self._log_begins(history):
            displaced += find(self.folder, HISTORY, METRICS)
        announced = archive.used
        archive.move(displaced)
        if not displaced or announced:
            return
        if resumed:
            get_logger().info(f"The logs go on from step {step}. They are kept as they were in {archive.path}.")
        else:
            warn(f"{self.folder} held the logs of an earlier run. They are now in {archive.path}.")

    def _log_begins(self, history: list[LogLine]) -> bool:
        """Whether ``history`` begins with the stored log, which then loses nothing by being rewritten."""
        try:
            stored = read_history(self.folder)
        except ValueError:
            return False
        kept = [json.loads(to_json(line)) for line in history[: len(stored)]]
        return (self.folder / HISTORY).exists() and kept == stored
