"""What a run's log says of it: whether it finished, and how each step scored."""

import math
from enum import Enum
from typing import TypeGuard

from ..types import LogLine

KIND = "log_kind"
"""The key under which a stored line has its kind."""


class LineKind(str, Enum):
    TRAINING = "training"
    EVALUATION = "evaluation"
    CLOSING = "closing"
    """The line with which training finished."""
    OTHER = "other"


def guess_kind(line: LogLine) -> tuple[LineKind, str]:
    """With an evaluation's prefix. For lines that others made: a user's own call of ``log``, or stock's trainer."""
    if "train_runtime" in line and "total_flos" in line:
        return LineKind.CLOSING, ""
    if "loss" in line:
        return LineKind.TRAINING, ""
    for key in line:
        if key.endswith("_runtime"):
            return LineKind.EVALUATION, key.removesuffix("_runtime")
    if any(key.startswith("eval_") for key in line):
        return LineKind.EVALUATION, "eval"
    return LineKind.OTHER, ""


def lines_of(history: list[LogLine], kind: LineKind) -> list[LogLine]:
    return [line for line in history if line.get(KIND) == kind]


def closing_line(history: list[LogLine]) -> LogLine | None:
    return next(reversed(lines_of(history, LineKind.CLOSING)), None)


def evaluations_by_step(history: list[LogLine]) -> dict[int, LogLine]:
    """Each step's first scores on every set, during training. Later ones may be of another checkpoint's weights."""
    found: dict[int, LogLine] = {}
    closing = closing_line(history)
    for line in history:
        if line is closing:
            break
        if line.get("step") and line.get(KIND) == LineKind.EVALUATION:
            found[line["step"]] = {**line, **found.get(line["step"], {})}
    return found


def eval_key(metric: str) -> str:
    """The log key of a ``metric_for_best_model``, which may be given with or without its prefix."""
    return f"eval_{metric.removeprefix('eval_')}"


def is_finite(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
