"""What makes one evaluation better than another."""

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..types import LogLine
from .history import eval_key, is_finite

if TYPE_CHECKING:
    from transformers import TrainingArguments


class Criterion(NamedTuple):
    key: str
    greater_is_better: bool

    @classmethod
    def of(cls, args: "TrainingArguments") -> "Criterion | None":
        if args.metric_for_best_model is None:
            return None
        return cls(eval_key(args.metric_for_best_model), bool(args.greater_is_better))

    @property
    def name(self) -> str:
        return self.key.removeprefix("eval_")

    def ranked(self, evaluations: Mapping[int, LogLine], steps: Collection[int]) -> list[int]:
        """Those of ``steps`` that have this score, the best first, and of equals that with the lowest loss."""
        sign = -1 if self.greater_is_better else 1
        scored = [step for step in sorted(steps) if is_finite(evaluations.get(step, {}).get(self.key))]
        return sorted(scored, key=lambda step: (sign * evaluations[step][self.key], self.loss_in(evaluations[step])))

    def loss_in(self, line: LogLine) -> float:
        """On the set that this score is of."""
        keys = [key for key in line if key.endswith("_loss") and self.key.startswith(key.removesuffix("loss"))]
        loss = line.get(max(keys, key=len, default=""))
        return loss if is_finite(loss) else math.inf

    def best_step(self, evaluations: Mapping[int, LogLine], steps: Collection[int]) -> int | None:
        return next(iter(self.ranked(evaluations, steps)), None)
