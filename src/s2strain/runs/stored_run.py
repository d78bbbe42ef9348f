"""A run's folder as it is read, to resume, predict, compare or export. Nothing here writes."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..config.job import JobConfig
from ..config.keys import Values
from ..config.model import ModelUsage
from ..errors import InputError
from ..types import LogLine
from . import layout, migrate
from .history import evaluations_by_step
from .integrity import is_good
from .layout import list_checkpoints, step_of
from .records import ModelRecord, RunRecord, segment_at


@dataclass(frozen=True)
class StoredRun:
    """Any folder, as it is when it is first asked. What it does not record is empty."""

    path: Path

    @cached_property
    def record(self) -> RunRecord | None:
        return migrate.read_run_record(self.path)

    @cached_property
    def finished(self) -> ModelRecord | None:
        """The record of the model that the run ended with."""
        model = migrate.read_model_record(self.path)
        if model is None or model.last_step is None or self.record is None:
            return None
        return model if model.run_id == self.record.id else None

    @property
    def values(self) -> Values | None:
        """The config, unless the run is a script's."""
        return self.record.config if self.record else None

    @cached_property
    def config(self) -> JobConfig:
        return (self.record or RunRecord()).parsed_config()

    @cached_property
    def history(self) -> list[LogLine]:
        """Empty for a damaged log, which a run then sets aside."""
        return migrate.history_if_whole(self.path)

    def owns(self, checkpoint: Path) -> bool:
        """Whether a whole checkpoint, wherever it lies, is of a step that this run took."""
        state = migrate.read_state(checkpoint)
        ours = segment_at(self.record.lineage, state.global_step) if self.record else None
        if state.lineage:
            return ours == state.lineage[-1]["id"]
        twins = [path for path in list_checkpoints(self.path) if step_of(path) == state.global_step]
        if not any(_same_state(path, checkpoint) for path in twins):
            return False
        return not migrate.logs_disagree(state.log_history, self.history)

    @cached_property
    def checkpoints(self) -> dict[int, Path]:
        """By step, the run's own whole ones."""
        own = {step_of(path): path for path in list_checkpoints(self.path) if is_good(path) and self.owns(path)}
        if self.finished is None:
            return own
        return {step: path for step, path in own.items() if step <= (self.finished.last_step or 0)}

    @cached_property
    def evaluations(self) -> dict[int, LogLine]:
        """By step, those whose scores compare."""
        history = self.history
        if not history and self.checkpoints:
            history = migrate.read_state(self.checkpoints[max(self.checkpoints)]).log_history
        return self.record.comparable_evaluations(history) if self.record else evaluations_by_step(history)

    def results(self, prefix: str) -> LogLine:
        path = self.path / f"{prefix}_results.json"
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it or delete it.") from error

    def locate(self, name: str) -> str:
        """A path in the config is relative to where the run was started, which its ``output_dir`` gives away."""
        inner = Path(self.config.values.get("output_dir") or ".")
        here = self.path.absolute()
        if not inner.parts or inner.is_absolute() or here.parts[-len(inner.parts) :] != inner.parts:
            return name
        start = here.parents[len(inner.parts) - 1]
        if start == Path.cwd() or Path(name).is_absolute():
            return name
        is_there = (start / name).exists() or any(start.glob(name))
        return str(start / name) if is_there else name


def _same_state(first: Path, second: Path) -> bool:
    paths = [first / layout.TRAINER_STATE, second / layout.TRAINER_STATE]
    return paths[0].is_file() and paths[0].read_bytes() == paths[1].read_bytes()


def asked_alike(checkpoints: dict[int, Path], usage: ModelUsage) -> dict[int, Path]:
    """Without those that were trained with another prefix or language, and so cannot stand in for today's model."""
    records = {step: migrate.read_model_record(path) for step, path in checkpoints.items()}
    return {step: checkpoints[step] for step, own in records.items() if own is None or not own.differences(usage)}
