"""What a run's log says of it: whether it finished, how each step scored, and whether a checkpoint is its own."""

import json
import math
from pathlib import Path
from typing import TypeGuard

from ..errors import InputError
from ..types import LogLine
from .integrity import is_good
from .layout import HISTORY, TRAINER_STATE, list_checkpoints, step_of


def read_history(folder: str | Path) -> list[LogLine]:
    """The lines of a run's log_history.jsonl. A last line that is still being written is left out."""
    path = Path(folder, HISTORY)
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                records.append(json.loads(line))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: not JSON ({error}). Mend or delete the line.") from error
    return records


def checkpoint_history(checkpoint: Path) -> list[LogLine]:
    return json.loads((checkpoint / TRAINER_STATE).read_bytes())["log_history"]


def is_closing(line: LogLine) -> bool:
    """An evaluation under the prefix "train" has a ``train_runtime`` too, and so may a training log."""
    return "train_runtime" in line and "total_flos" in line


def closing_line(history: list[LogLine]) -> LogLine | None:
    """The line with which training finished, if it did."""
    return next((line for line in reversed(history) if is_closing(line)), None)


def evaluations_by_step(history: list[LogLine]) -> dict[int, LogLine]:
    """Each step's first scores on every set, during training. Later ones may be of another checkpoint's weights."""
    found: dict[int, LogLine] = {}
    closing = closing_line(history)
    for line in history:
        if line is closing:
            break
        if line.get("step") and any(key.startswith("eval_") for key in line):
            found[line["step"]] = {**line, **found.get(line["step"], {})}
    return found


def eval_key(metric: str) -> str:
    """The log key of a ``metric_for_best_model``, which may be given with or without its prefix."""
    return f"eval_{metric.removeprefix('eval_')}"


def is_finite(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def equal_but_for_rounding(first: float, second: float) -> bool:
    pairs = ((first, second), (second, first))
    return first == second or any(float(f"{a:.{digits}g}") == b for a, b in pairs for digits in range(1, 17))


def same_run(first: list[LogLine], second: list[LogLine]) -> bool | None:
    """Whether two histories have the same losses at the steps that both logged; ``None`` if there are no such steps."""
    own, other = _losses(first), _losses(second)
    shared = own.keys() & other.keys()
    return all(equal_but_for_rounding(own[key], other[key]) for key in shared) if shared else None


def good_checkpoints(folder: Path, history: list[LogLine], up_to: float) -> dict[int, Path]:
    """By step. Leaves out those of another run than ``history``'s, which stock and release 0.1.0 leave mixed in."""
    return {
        step: path
        for path in list_checkpoints(folder)
        if (step := step_of(path)) <= up_to
        and is_good(path)
        and same_run(checkpoint_history(path), history) is not False
    }


def _losses(history: list[LogLine]) -> dict[tuple[int, str], float]:
    lines = (*(line for line in history if "loss" in line), *evaluations_by_step(history).values())
    return {
        (line["step"], key): line[key] for line in lines for key in ("loss", "eval_loss") if is_finite(line.get(key))
    }
