"""What upstream's resume loses or ignores: changed settings, and the schedule."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import TrainingArguments
from transformers.optimization import GreedyLR

from ..errors import InputError
from ..logs import get_logger, warn
from ..state import TrainerState
from ..types import Options

# A parameter group's keys, and their names for users.
_OPTIMIZER_SETTINGS = {
    "initial_lr": "learning_rate",
    "weight_decay": "weight_decay",
    "betas": "(adam_beta1, adam_beta2)",
    "eps": "adam_epsilon",
}
_FOLLOW_A_METRIC = (ReduceLROnPlateau, GreedyLR)


def apply_intervals(state: TrainerState, args: TrainingArguments) -> None:
    """Upstream keeps the checkpoint's ``logging_steps``, ``eval_steps`` and ``save_steps``."""
    before = {name: getattr(state, name) for name in ("logging_steps", "eval_steps", "save_steps")}
    state.compute_steps(args, state.max_steps)
    _announce({name: (value, getattr(state, name)) for name, value in before.items() if getattr(state, name) != value})


def settings_of(optimizer: Optimizer | None, scheduler: LRScheduler | None) -> list[Options]:
    """Empty if a schedule in DeepSpeed's config restores itself."""
    if optimizer is None or scheduler is None or isinstance(scheduler, DeepSpeedSchedulerWrapper):
        return []
    note_initial_rates(optimizer, scheduler)
    return [{key: group[key] for key in _OPTIMIZER_SETTINGS if key in group} for group in optimizer.param_groups]


@contextmanager
def keeping_settings(
    optimizer: Optimizer | None, scheduler: LRScheduler | None, wanted: list[Options], checkpoint: str | None, step: int
) -> Iterator[None]:
    """Around the loading of a checkpoint's optimizer and schedule, which would bring its settings back too."""
    yield
    if optimizer is None or scheduler is None or checkpoint is None or not wanted:
        return
    if not Path(checkpoint, "scheduler.pt").exists():
        warn(
            f"{checkpoint} has no optimizer state, as with save_only_model. The optimizer starts again, so the run "
            f"will differ from an uninterrupted one; the learning rate schedule goes on from step {step}."
        )
        _advance(scheduler, step)
        return
    known = isinstance(scheduler, (LambdaLR, *_FOLLOW_A_METRIC))
    changes = {}
    for group, settings in zip(optimizer.param_groups, wanted, strict=True):
        # Other schedulers, such as OneCycleLR, vary the momentum by themselves.
        for key in settings if known else settings.keys() & {"initial_lr"}:
            # torch-xla saves tuples as lists.
            stored = {**settings, **group}[key]
            if not np.array_equal(stored, settings[key]):
                changes[_OPTIMIZER_SETTINGS[key]] = stored, settings[key]
                if key == "initial_lr":
                    group["lr"] = settings[key]
            group[key] = settings[key]
    if changes and not known:
        raise InputError(
            "learning_rate was {} and is {}, but ".format(*changes["learning_rate"])
            + f"the state of {type(scheduler).__name__} cannot follow that. Restore it, or load the checkpoint's "
            "weights and start a new run."
        )
    _announce(changes)
    if isinstance(scheduler, LambdaLR):
        # Also after a change of the run's length, the warm-up or the kind of schedule.
        scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        _advance(scheduler, scheduler.last_epoch)


def note_initial_rates(optimizer: Optimizer | None, scheduler: LRScheduler | None) -> None:
    """Other schedulers store this in the optimizer's state, where a resume can tell it from a changed one."""
    if optimizer and isinstance(scheduler, _FOLLOW_A_METRIC):
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])


def _advance(scheduler: LRScheduler, step: int) -> None:
    if isinstance(scheduler, _FOLLOW_A_METRIC):
        return
    if isinstance(scheduler, LambdaLR):
        scheduler.last_epoch = step - 1
    with warnings.catch_warnings():
        # torch warns of a scheduler that steps before its optimizer.
        warnings.simplefilter("ignore")
        for _ in range(step - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()


def _announce(changes: dict[str, tuple[object, object]]) -> None:
    for name, (old, new) in changes.items():
        get_logger().info(f"{name} was {old} and is {new} from here on.")
