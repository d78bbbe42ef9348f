"""The mean of several checkpoints."""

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
from ..runs import layout, migrate
from ..runs.criterion import Criterion
from ..runs.history import eval_key
from ..runs.stored_run import StoredRun

Module = TypeVar("Module", bound=nn.Module)


def choose_checkpoints(run: StoredRun, request: str, metric: str | None) -> tuple[dict[int, Path], str]:
    """For "best:N" or "last:N": the weights by step, and words for that choice."""
    parts = re.fullmatch(r"(best|last):\s*([1-9]\d{0,8})", request.strip().lower())
    if not parts:
        raise InputError(f"average must be best:N or last:N, such as best:3, but is {request!r}.")
    count = int(parts[2])
    kept = dict(run.checkpoints)
    if run.finished is not None and layout.find(run.path, *layout.WEIGHTS):
        kept.setdefault(run.finished.step, run.path)
    if parts[1] == "last":
        steps = sorted(kept)[-count:]
        words = f"the last {count}"
        cure = "and a save_steps that saves that often"
    else:
        criterion = _criterion(run, metric)
        steps = _best_steps(run, criterion, kept, count)
        words = f"the best {count} by {criterion.name}"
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
    gone = sorted(set(ranked[:count]) - set(kept))
    if len(steps) == count and gone:
        warn(f"Step(s) {', '.join(map(str, gone))} scored better than some that are averaged, but have no checkpoint.")
    return steps


def _criterion(run: StoredRun, metric: str | None) -> Criterion:
    values = run.config.values
    key = eval_key((run.finished and run.finished.chosen_by) or values.get("metric_for_best_model") or "loss")
    own = Criterion(key, not lower_is_better(key) and values.get("greater_is_better") is not False)
    if run.checkpoints and not (run.values and run.finished and run.finished.chosen_by):
        state = migrate.read_state(run.checkpoints[max(run.checkpoints)])
        own = migrate.best_criterion(state, run.evaluations, own)
    if metric is None or eval_key(metric) == own.key:
        return own
    return Criterion(eval_key(metric), not lower_is_better(metric))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight comes once."""
    named = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


@torch.no_grad()
def mean_of(paths: Sequence[str], load: Callable[[str], Module]) -> Module:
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
