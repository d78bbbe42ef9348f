"""Checks of the options that users name and count."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real

from ..errors import InputError


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f" Did you mean {near[0]!r}?" if near else ""


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"Unknown option {name!r}.{did_you_mean(name, known)}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def check_mixing(weights: object, temperature: float | None) -> None:
    if weights is not None and temperature is not None:
        raise InputError("dataset_weights and sampling_temperature both decide the mix. Drop one of them.")
    if temperature is not None and not temperature > 0:
        raise InputError(f"sampling_temperature must be above 0, but is {temperature}.")
    if weights is None:
        return
    if not isinstance(weights, Mapping):
        raise InputError(f"dataset_weights must give each corpus's weight by its name, but is {weights!r}.")
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"dataset_weights: {name} must be a number, 0 or more, but is {weight!r}.")
    if not any(weights.values()):
        raise InputError("dataset_weights leaves nothing to train on: give some corpus a weight above 0.")
