"""What a hyperparameter search needs besides upstream's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Union

from transformers import TrainingArguments
from transformers.trainer_pt_utils import LabelSmoother

from ..backends import Backend

if TYPE_CHECKING:
    import optuna


Trial = Union["optuna.Trial", dict[str, object], None]


class Pruned(Exception):
    """Rank 0 has ended this trial."""


@contextmanager
def pruning_all_ranks(backend: Backend) -> Iterator[None]:
    """Only rank 0 has the study, and raises in the block to prune. The others would wait for it in the next step."""
    pruned = True
    try:
        yield
        pruned = False
    finally:
        if backend.gather(pruned)[0] and not pruned:
            raise Pruned


def smoother_for_trial(smoother: LabelSmoother | None, args: TrainingArguments) -> LabelSmoother | None:
    """Upstream keeps the smoother that it made at the start, whatever factor a trial chose."""
    if smoother is not None and type(smoother) is not LabelSmoother:
        return smoother
    return LabelSmoother(epsilon=args.label_smoothing_factor) if args.label_smoothing_factor else None
