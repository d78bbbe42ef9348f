"""The mean of several checkpoints."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..logs import warn
from ..metrics.direction import lower_is_better
from ..runs import layout
from ..runs.best import Criterion
from ..runs.history import equal_but_for_rounding, eval_key, is_finite
from ..runs.stored_run import StoredRun

Module = TypeVar("Module", bound=nn.Module)
Source = TypeVar("Source")


def choose_checkpoints(run: StoredRun, request: str, metric: str | None) -> tuple[dict[int, Path], str]:
    """For "best:N" or "last:N": the weights by step, and words for that choice."""
    if not (parts := re.fullmatch(r"(best|last):\s*([1-9]\d{0,8})", request.strip().lower())):
        raise InputError(f"average must be best:N or last:N, such as best:3, but is {request!r}.")
    count, kept = int(parts[2]), dict(run.checkpoints)
    if run.finished is not None and layout.find(run.path, *layout.WEIGHTS):
        kept.setdefault(run.finished.step, run.path)
    if parts[1] == "last":
        steps, words = sorted(kept)[-count:], f"the last {count}"
        cure = "and a save_steps that saves that often"
    else:
        criterion = _criterion(run, metric)
        steps, words = _best_steps(run, criterion, kept, count), f"the best {count} by {criterion.name}"
        cure = "and save at each evaluation: save_strategy and save_steps as eval_strategy and eval_steps"
    if len(steps) < count:
        raise InputError(
            f"{request} needs {count} {'evaluated ' if parts[1] == 'best' else ''}checkpoints, but {run.path} has kept "
            f"{len(steps)}. Ask for fewer, or train with a save_total_limit of {count} or more (or none), {cure}."
        )
    return {step: kept[step] for step in sorted(steps)}, words


def _best_steps(run: StoredRun, criterion: Criterion, kept: dict[int, Path], count: int) -> list[int]:
    ranked = criterion.ranked(run.evaluations, run.evaluations)
    if run.evaluations and not ranked:
        logged = {key.removeprefix("eval_") for line in run.evaluations.values() for key in line if "eval_" in key}
        raise InputError(f"{run.path} has logged no {criterion.name}. It has {', '.join(sorted(logged))}.")
    steps = [step for step in ranked if step in kept][:count]
    if len(steps) == count and (gone := sorted(set(ranked[:count]) - set(kept))):
        warn(f"Step(s) {', '.join(map(str, gone))} scored better than some that are averaged, but have no checkpoint.")
    return steps


def _criterion(run: StoredRun, metric: str | None) -> Criterion:
    own = (run.finished and run.finished.chosen_by) or run.config.get("metric_for_best_model") or _metric_of_best(run)
    key = eval_key(metric or own)
    rises = run.config.get("greater_is_better") if key == eval_key(own) else None
    return Criterion(key, not lower_is_better(key) and rises is not False)


def _metric_of_best(run: StoredRun) -> str:
    """A checkpoint has the best score but not its name, which the log tells."""
    if not run.checkpoints:
        return "loss"
    state = json.loads((run.checkpoints[max(run.checkpoints)] / layout.TRAINER_STATE).read_bytes())
    best, line = state.get("best_metric"), run.evaluations.get(state.get("best_global_step"), {})
    scores = ((key, value) for key, value in line.items() if key.startswith("eval_") and is_finite(value))
    return next((key for key, value in scores if best is not None and equal_but_for_rounding(value, best)), "loss")


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight comes once."""
    named = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


@torch.no_grad()
def mean_of(paths: Sequence[Source], load: Callable[[Source], Module]) -> Module:
    """The first model holds the running mean, and each other one is dropped before the next is loaded."""
    mean = load(paths[0])
    totals = _tensors(mean)
    for count, path in enumerate(paths[1:], 2):
        own = _tensors(load(path))
        if {name: each.shape for name, each in own.items()} != {name: each.shape for name, each in totals.items()}:
            raise InputError(f"{path} and {paths[0]} hold models of different shapes, which have no mean.")
        for name, total in totals.items():
            total.lerp_(own.pop(name), 1 / count)
    return mean
