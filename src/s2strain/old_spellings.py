"""Arguments that tutorials still use and transformers has dropped."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .errors import InputError
from .logs import warn

if TYPE_CHECKING:
    from .arguments import Seq2SeqTrainingArguments

# old name -> (current name, its default, how the value translates)
RENAMED: dict[str, tuple[str, object, Callable[[Any], object]]] = {
    "evaluation_strategy": ("eval_strategy", "no", lambda strategy: strategy),
    "evaluate_during_training": ("eval_strategy", "no", lambda _: "steps"),
    "group_by_length": ("train_sampling_strategy", "random", lambda _: "group_by_length"),
    # warmup_steps is a share of the run only below 1.
    "warmup_ratio": ("warmup_steps", 0, lambda ratio: min(ratio, math.nextafter(1, 0))),
    "label_smoothing": ("label_smoothing_factor", 0, lambda factor: factor),
}


def translate_old_spellings(args: "Seq2SeqTrainingArguments") -> None:
    if args.warmup_ratio is not None and not 0 <= args.warmup_ratio <= 1:
        raise InputError(f"warmup_ratio must lie between 0 and 1, but is {args.warmup_ratio}.")
    for old, (new, default, translate) in RENAMED.items():
        given = getattr(args, old)
        if given is None or given is False:
            continue
        value = translate(given)
        current = getattr(args, new)
        if value != default and current not in (default, value):
            raise InputError(f"{old}={given!r} contradicts {new}={current!r}. Keep only {new}.")
        warn(f"{old} is an old spelling: write {new}={value!r}.")
        if value != default:
            setattr(args, new, value)
        # A copy of the arguments must not translate it again.
        setattr(args, old, False if given is True else None)
    if args.overwrite_output_dir:
        warn("overwrite_output_dir has no effect and can be dropped: a used output_dir is never refused.")
