"""Early stopping is upstream's callback. Here its count is carried through a resume, which upstream loses."""

from typing import cast

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainingArguments
from transformers.trainer_callback import ExportableState

from ..logs import get_logger
from ..runs.history import eval_key, evaluations_by_step
from ..state import TrainerState
from ..types import LogLine, Options

_COUNTER = "early_stopping_patience_counter"


def should_stop(callback: EarlyStoppingCallback) -> bool:
    return callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)


def restore_patience(state: TrainerState, callbacks: list[TrainerCallback], best_has_changed: bool) -> bool:
    """Returns whether early stopping had already ended the run."""
    states = cast(dict[str, Options], state.stateful_callbacks)
    stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback)]
    names = {type(callback).__name__ for callback in stoppers}
    # Upstream hands on the states of callbacks that are gone, and their counts would be stale if they came back.
    for name in [name for name, own in states.items() if _COUNTER in str(own) and name not in names]:
        del states[name]
    had_stopped = False
    for callback in stoppers:
        stored = states.get(type(callback).__name__)
        if stored is None or best_has_changed:
            callback.early_stopping_patience_counter = _evaluations_since_best(state)
            continue
        if isinstance(stored, list):
            # With several of a class, each save appends the states of all.
            alike = [other for other in stoppers if type(other) is type(callback)]
            stored = stored[max(alike.index(callback) - len(alike), -len(stored))]
        callback.early_stopping_patience_counter = stored["attributes"].get(_COUNTER, 0)
        had_stopped = had_stopped or should_stop(callback)
    for other in callbacks:
        if isinstance(other, ExportableState):
            # Upstream's next save fails on a callback that the checkpoint did not have.
            states.setdefault(type(other).__name__, other.state())
    if had_stopped:
        get_logger().info(f"Early stopping ended this run at step {state.global_step}, so nothing is left to train.")
    return had_stopped


def is_best_step(state: TrainerState) -> bool:
    return state.best_evaluation is not None and state.best_evaluation["step"] == state.global_step


def _evaluations_since_best(state: TrainerState) -> int:
    best = state.best_evaluation["step"] if state.best_evaluation else state.global_step
    return sum(step > best for step in evaluations_by_step(state.log_history))


class Patience(EarlyStoppingCallback):
    """For a config's ``early_stopping_patience``: quiet, and with a checkpoint at the step where it stops."""

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Upstream would warn if the last step is kept, which a config has to ask for."""

    def on_evaluate(  # type: ignore[override]
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: LogLine, **_: object
    ) -> None:
        # Of several validation sets, only the one that decides can tell.
        if eval_key(args.metric_for_best_model or "loss") not in metrics:
            return
        was_stopping = control.should_training_stop
        super().on_evaluate(args, state, control, metrics)
        if is_best_step(state):
            # Also if it only broke a tie.
            self.early_stopping_patience_counter = 0
            control.should_training_stop = was_stopping
        if should_stop(self):
            # So that the run can go on with more patience.
            control.should_save = args.save_strategy != "no"
