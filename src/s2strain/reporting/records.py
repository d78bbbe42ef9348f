"""Log lines: what kind they are, and how they are rounded and written."""

import json
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..checkpoints.history import eval_key
from ..types import LogLine

if TYPE_CHECKING:
    from transformers import TrainingArguments

FLOS_SERIES = "cumulative_flos"
# Control characters, line separators, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def rounded(value: Any, digits: int) -> Any:
    """Floats to ``digits`` significant digits, at any depth. Integers stay exact."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: rounded(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item, digits) for item in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: object) -> str:
    """One line of strict JSON, where NaN and infinity are null. Text stays readable, and safe to ``cat``."""
    text = json.dumps(_finite(value), ensure_ascii=False, allow_nan=False, default=str)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control characters are spelt out."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def evaluation_prefix(logs: LogLine) -> str | None:
    """The prefix of an evaluation's keys, such as ``eval`` or ``eval_dev``; ``None`` for any other line."""
    for key in logs:
        if key.endswith("_runtime") and key != "train_runtime":
            return key.removesuffix("_runtime")
    if any(key.startswith("eval_") for key in logs):
        return "eval"
    return "train" if "train_runtime" in logs and not {"loss", "total_flos"} & logs.keys() else None


def deciding_key(metric_for_best_model: str | None, logs: LogLine) -> str:
    """The key that makes an evaluation the best: the user's choice, or else its loss."""
    if metric_for_best_model is None:
        return f"{evaluation_prefix(logs)}_loss"
    return eval_key(metric_for_best_model)


def is_new_best(logs: LogLine, best: LogLine | None, args: "TrainingArguments") -> bool:
    key = deciding_key(args.metric_for_best_model, best or logs)
    if key not in logs or not math.isfinite(logs[key]):
        return False
    if best is None or key not in best:
        return True
    rising = args.metric_for_best_model is not None and args.greater_is_better
    return logs[key] > best[key] if rising else logs[key] < best[key]
