"""Which checkpoint is best, by which metric."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from transformers import TrainingArguments

from ..logs import get_logger, warn
from ..state import TrainerState
from ..types import LogLine
from .history import equal_but_for_rounding, eval_key, is_finite
from .layout import step_of


class Criterion(NamedTuple):
    key: str
    greater_is_better: bool

    @classmethod
    def of(cls, args: TrainingArguments) -> "Criterion | None":
        if args.metric_for_best_model is None:
            return None
        return cls(eval_key(args.metric_for_best_model), bool(args.greater_is_better))

    @property
    def name(self) -> str:
        return self.key.removeprefix("eval_")

    def ranked(self, evaluations: Mapping[int, LogLine], steps: Collection[int]) -> list[int]:
        """Those of ``steps`` that have this score, the best first, and of equals the earliest."""
        sign = -1 if self.greater_is_better else 1
        scored = [step for step in sorted(steps) if is_finite(evaluations.get(step, {}).get(self.key))]
        return sorted(scored, key=lambda step: sign * evaluations[step][self.key])

    def best_step(self, evaluations: Mapping[int, LogLine], steps: Collection[int]) -> int | None:
        return next(iter(self.ranked(evaluations, steps)), None)


def restore_best(
    state: TrainerState,
    args: TrainingArguments,
    evaluations: Mapping[int, LogLine],
    checkpoints: Mapping[int, Path],
    rescored: bool,
) -> bool:
    """Make a resumed state's best true of today's metric and of the checkpoints that exist, wherever they lie now.

    Returns whether it had to be chosen again.
    """
    criterion, earlier = Criterion.of(args), state.best_global_step
    if criterion is None:
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        return False
    if (reason := _why_void(state, criterion, evaluations, checkpoints, args, rescored)) is None:
        # Where the best step was not saved, upstream names an earlier best that was.
        named = state.best_model_checkpoint and checkpoints.get(step_of(Path(state.best_model_checkpoint)))
        found = checkpoints.get(earlier or 0) or named
        state.best_model_checkpoint = str(found) if found else None
        return False
    state.best_global_step = step = criterion.best_step(evaluations, checkpoints)
    if step is None:
        state.best_metric = state.best_model_checkpoint = state.best_evaluation = None
        if earlier is not None:
            warn(
                f"{reason}, and no checkpoint has a logged {criterion.name}. The best will be among the steps to come."
            )
    else:
        state.best_evaluation, state.best_metric = evaluations[step], evaluations[step][criterion.key]
        state.best_model_checkpoint = str(checkpoints[step])
        get_logger().info(f"{reason}. By {criterion.name}, the best checkpoint is {checkpoints[step]}.")
    return True


def _why_void(
    state: TrainerState,
    criterion: Criterion,
    evaluations: Mapping[int, LogLine],
    checkpoints: Mapping[int, Path],
    args: TrainingArguments,
    rescored: bool,
) -> str | None:
    step, score = state.best_global_step, state.best_metric
    if rescored:
        return "The validation has changed"
    if step is None or score is None:
        return "No best was recorded" if score is None and evaluations else None
    # A checkpoint does not name its metric, so the log tells. A metric that a subclass never logs is taken on trust.
    line = evaluations.get(step, {})
    keys = [
        key
        for key, value in line.items()
        if key.startswith("eval_") and is_finite(value) and equal_but_for_rounding(value, score)
    ]
    if keys and criterion.key not in keys:
        return f"Step {step} was the best by {'another metric' if keys[1:] else keys[0].removeprefix('eval_')}"
    winner = criterion.best_step(evaluations, {*checkpoints, step})
    if keys and winner is not None and evaluations[winner][criterion.key] != line[criterion.key]:
        return f"Step {step} was the best by another rule"
    if args.load_best_model_at_end and step not in checkpoints:
        return f"The best step, {step}, has no whole checkpoint"
    return None
