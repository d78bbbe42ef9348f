"""The run that a folder holds, as far as the command line knows it."""

from dataclasses import dataclass
from pathlib import Path

from ..runs import layout
from ..runs.history import closing_line
from ..runs.layout import find, step_of
from ..runs.records import ModelRecord, RunRecord, weights_checksum
from ..runs.run_folder import RunFolder
from ..state import TrainerState
from ..types import LogLine
from .config import load_config
from .values import Values


def stored_config(folder: Path) -> Values | None:
    if (record := RunRecord.read(folder)) is not None:
        return record.config
    return load_config(str(folder / layout.CONFIG), []) if (folder / layout.CONFIG).is_file() else None


@dataclass
class EarlierRun:
    """
    Args:
        finished: What the run saved when it ended, if it has.
        intact: Whether the folder still has those weights.
    """

    path: Path
    config: Values | None
    record: RunRecord | None
    finished: ModelRecord | None
    intact: bool
    history: list[LogLine]
    checkpoints: dict[int, Path]

    @classmethod
    def read(cls, folder: RunFolder) -> "EarlierRun":
        path, history = folder.path, folder.history()
        config, record, finished = stored_config(path), RunRecord.read(path), ModelRecord.read(path)
        checkpoints = folder.good_checkpoints(history)
        if finished is None and record is None and config is not None:
            finished = _finished_without_records(path, config, history, checkpoints)
        if finished is not None:
            checkpoints = {step: each for step, each in checkpoints.items() if step <= finished.last_step}
        intact = finished is not None and finished.weights_checksum in {weights_checksum(path)} - {None}
        return cls(path, config, record, finished, intact, history, checkpoints)


def _finished_without_records(
    path: Path, config: Values, history: list[LogLine], checkpoints: dict[int, Path]
) -> ModelRecord | None:
    """Release 0.1.0 kept no records. Its log ends with a closing line, and by default it saved the last step."""
    if (closing := closing_line(history)) is None or not find(path, *layout.WEIGHTS):
        return None
    record = ModelRecord(closing["step"], closing["step"], closing.get("epoch", 0), None, weights_checksum(path))
    own = [each for step, each in checkpoints.items() if step <= record.last_step]
    if config.get("load_best_model_at_end") and own:
        state = TrainerState.load_from_json(str(own[-1] / layout.TRAINER_STATE))
        if state.best_model_checkpoint is not None:
            record.step = step_of(Path(state.best_model_checkpoint))
            first_metric = (config.get("metrics") or ["bleu"])[0].replace("rouge", "rougeL")
            default = first_metric if config.get("predict_with_generate") else "loss"
            record.chosen_by = (config.get("metric_for_best_model") or default).removeprefix("eval_")
    return record
