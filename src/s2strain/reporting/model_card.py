"""The log as upstream's model card should see it, since that makes a column of every key."""

from ..metrics.outputs import OF_OUTPUTS
from ..runs.history import KIND, LineKind
from ..state import TrainerState
from ..types import LogLine

_NO_SCORES = ("_runtime", "_per_second", "_preparation_time", "_rows", *OF_OUTPUTS)


def history_for_card(state: TrainerState, holds_best: bool) -> list[LogLine]:
    """Evaluations keep their scores alone. The card quotes the last one, which must be the saved model's."""
    history = list(state.log_history)
    last = next((line for line in reversed(history) if "eval_loss" in line or line.get(KIND) == LineKind.CLOSING), {})
    if holds_best and last.get(KIND) == LineKind.CLOSING and state.best_evaluation:
        history.append(state.best_evaluation)
    evaluations = [line for line in history if "eval_loss" in line]
    # The card fails on a key that the first evaluation lacks.
    shared = [key for key in next(iter(evaluations), {}) if all(key in line for line in evaluations)]
    kept = [
        key for key in shared if key in ("epoch", "step") or (key.startswith("eval_") and not key.endswith(_NO_SCORES))
    ]
    return [{key: line[key] for key in kept} if "eval_loss" in line else line for line in history]
