"""What a call of ``train`` moves out of its way, so that nothing is overwritten or taken for its own."""

from dataclasses import dataclass
from pathlib import Path

from ..logs import warn
from . import layout, migrate
from .archive import RunArchive
from .history import LineKind, closing_line, lines_of
from .layout import find, list_checkpoints, step_of
from .model_files import model_files
from .stored_run import StoredRun


@dataclass
class SetAside:
    """
    Args:
        is_job: A job writes every model file in its folder. A script may have put its own beside ours.
        keeps_weights: The model was loaded from this folder, so those weights are copied and stay.
        keeps_checkpoints: Nothing will save one, so none is in danger.
    """

    run: StoredRun
    archive: RunArchive
    is_job: bool
    keeps_weights: bool = False
    keeps_checkpoints: bool = False

    def _find(self, *patterns: str) -> list[Path]:
        return find(self.run.path, *patterns)

    def whole_run(self) -> None:
        checkpoints = list_checkpoints(self.run.path)
        trained = lines_of(self.run.history, LineKind.TRAINING) or closing_line(self.run.history)
        if not (trained or checkpoints or (self.is_job and self._find(*layout.WEIGHTS, *layout.SCORES))):
            return
        self.archive.move(self._find(layout.CONFIG, layout.RUN_RECORD))
        self.model()
        self.archive.move(self._find(*layout.TRAINING_RESULTS, *layout.LOGS))
        extent = ""
        if checkpoints and self.keeps_checkpoints:
            extent = ", whose checkpoints stay as this run saves none"
        elif checkpoints:
            self.archive.move(checkpoints)
            extent = f", up to checkpoint-{step_of(checkpoints[-1])}"
        if self.archive.used:
            warn(f"{self.run.path} held an earlier run{extent}. It is now in {self.archive.path}.")

    def work_after(self, step: int) -> None:
        closing = closing_line(self.run.history)
        if closing is not None and closing["step"] > step:
            warn(f"The run had finished at step {closing['step']}, and now goes back to step {step}.")
        moved = []
        if has_finished(self.run) and self._find(*layout.WEIGHTS):
            self.archive.copy(self._find(layout.CONFIG, layout.RUN_RECORD, layout.TRAINED_ROWS, layout.DROPPED_ROWS))
            self.model()
            self.archive.move(self._find(*layout.TRAINING_RESULTS))
            moved.append("the finished model with its results")
        later = [path for path in list_checkpoints(self.run.path) if step_of(path) > step]
        if later and not self.keeps_checkpoints:
            self.archive.move(later)
            moved.append(f"the checkpoints after step {step}")
        if moved:
            warn(f"Moved {' and '.join(moved)} to {self.archive.path}.")

    def model(self) -> None:
        """With its scores."""
        files = model_files(self.run.path)
        # The record goes first, so that it never lies beside a part of its model.
        own = self._find(*migrate.RECORD_FILES, *layout.WEIGHTS)
        if self.keeps_weights:
            self.archive.copy(files)
        elif self.is_job:
            self.archive.move([*own, *(path for path in files if path not in own)])
        else:
            self.archive.copy(path for path in files if path not in own)
            self.archive.move(own)
        if self._find(*layout.SCORES):
            self.archive.move(self._find(*layout.SCORES, layout.ALL_RESULTS))


def has_finished(run: StoredRun) -> bool:
    return closing_line(run.history) is not None or run.finished is not None
