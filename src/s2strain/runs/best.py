"""A resumed run's best checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from transformers import TrainingArguments

from ..logs import get_logger, warn
from ..state import TrainerState
from ..types import LogLine
from . import migrate
from .criterion import Criterion
from .layout import step_of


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
    criterion = Criterion.of(args)
    if rescored:
        state.best_evaluation = None
    if criterion is None:
        state.best_metric = state.best_global_step = state.best_model_checkpoint = state.best_criterion = None
        return False
    reason = "The validation has changed" if rescored else _why_void(state, criterion, evaluations, checkpoints, args)
    state.best_criterion = criterion
    if reason is None:
        found = checkpoints.get(state.best_global_step or 0)
        # Where the best step was not saved, upstream names an earlier best that was.
        if found is None and state.best_model_checkpoint:
            found = checkpoints.get(step_of(Path(state.best_model_checkpoint)))
        state.best_model_checkpoint = str(found) if found else None
        return False
    step = criterion.best_step(evaluations, checkpoints)
    if step is None:
        if state.best_global_step is not None:
            warn(
                f"{reason}, and no checkpoint that can compete has a logged {criterion.name}. "
                "The best will be among the steps to come."
            )
        state.best_metric = state.best_model_checkpoint = state.best_evaluation = None
    else:
        state.best_evaluation = evaluations[step]
        state.best_metric = evaluations[step][criterion.key]
        state.best_model_checkpoint = str(checkpoints[step])
        get_logger().info(f"{reason}. By {criterion.name}, the best checkpoint is {checkpoints[step]}.")
    state.best_global_step = step
    return True


def _why_void(
    state: TrainerState,
    criterion: Criterion,
    evaluations: Mapping[int, LogLine],
    checkpoints: Mapping[int, Path],
    args: TrainingArguments,
) -> str | None:
    step = state.best_global_step
    if state.best_metric is None:
        return "No best was recorded" if evaluations else None
    earlier = migrate.best_criterion(state, evaluations, criterion, checkpoints)
    if earlier.key != criterion.key:
        return f"Step {step} was the best by {earlier.name}"
    if earlier != criterion:
        return f"Step {step} was the best by another rule"
    if args.load_best_model_at_end and step is not None and step not in checkpoints:
        return f"The best step, {step}, has no whole checkpoint that can compete"
    return None
