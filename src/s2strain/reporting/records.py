"""Log lines: their rounding, and which evaluation is best."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..runs.criterion import Criterion
from ..runs.history import eval_key, is_finite
from ..types import LogLine

if TYPE_CHECKING:
    from transformers import TrainingArguments

FLOS_SERIES = "cumulative_flos"


def rounded(value: Any, digits: int) -> Any:
    """Floats to ``digits`` significant digits, at any depth. Integers stay exact."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: rounded(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item, digits) for item in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def interval_of(key: str, logs: LogLine) -> tuple[float, float] | None:
    ends = logs.get(f"{key}_low"), logs.get(f"{key}_high")
    return (ends[0], ends[1]) if is_finite(ends[0]) and is_finite(ends[1]) else None


def is_end_of_interval(key: str, logs: LogLine) -> bool:
    score, _, end = key.rpartition("_")
    return end in ("low", "high") and score in logs and interval_of(score, logs) is not None


def deciding_key(metric_for_best_model: str | None, prefix: str) -> str:
    """The key that makes an evaluation the best: the user's choice, or else its loss."""
    if metric_for_best_model is None:
        return f"{prefix}_loss"
    return eval_key(metric_for_best_model)


def is_new_best(logs: LogLine, prefix: str, best: LogLine | None, args: "TrainingArguments", breaks_ties: bool) -> bool:
    key = deciding_key(args.metric_for_best_model, prefix)
    # Without a metric, the first set's loss decides.
    if args.metric_for_best_model is None and best is not None and key not in best:
        return False
    if key not in logs or not math.isfinite(logs[key]):
        return False
    if best is None or key not in best:
        return True
    rising = args.metric_for_best_model is not None and args.greater_is_better
    if breaks_ties and logs[key] == best[key]:
        criterion = Criterion(key, bool(rising))
        return criterion.loss_in(logs) < criterion.loss_in(best)
    return logs[key] > best[key] if rising else logs[key] < best[key]
