"""How a key is declared."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import InputError

Group = TypeVar("Group", bound="Settings")
Values = dict[str, Any]
"""A config as it is written and stored: each key that is set, with a value of that key's own type."""
AtLeastOne = Field(ge=1)


class Effect(Enum):
    """What it means to change a key between two runs in one folder."""

    HARMLESS = auto()
    """Takes effect, and leaves the training as it was."""
    SCORING = auto()
    """What is scored and how. Takes effect; checkpoints are scored again if their scores would not compare."""
    LENGTH = auto()
    SELECTION = auto()
    """Which step is saved."""
    READING = auto()
    """Where the training rows are. Harmless if they are the same rows."""
    BATCHES = auto()
    """Which tokens a step trains on. Needs consent, and then the trainer's ``ignore_data_skip``."""
    TUNING = auto()
    """Needs consent, and applies to the steps that are left."""
    FIXED = auto()
    """A checkpoint cannot follow it."""


class Trait(Flag):
    NONE = 0
    OF_MODEL = auto()
    """Says which model this is or how it is asked. Scoring a run takes it from the run, and refuses another value."""
    OF_SCORING = auto()
    """Scoring a run takes it from the run, unless the config sets it."""
    OF_GENERATION = auto()
    DECIDES_SCORES = auto()
    """With the validation rows, it says whether two evaluations compare."""
    ON_CARD = auto()
    SWEPT = auto()
    """A sweep may vary it, although it is no training argument."""
    FOLDER = auto()
    """May name a folder, whose path has many spellings."""
    UNSTORED = auto()
    """A secret, or how one command began: no setting of the run."""


@dataclass(frozen=True)
class Key:
    help: str
    effect: Effect
    traits: Trait = Trait.NONE
    aliases: tuple[str, ...] = ()


class Settings(BaseModel):
    """A group of keys. Each field is annotated with its ``Key``."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    @classmethod
    def declared(cls) -> dict[str, Key]:
        fields = cls.model_fields.items()
        return {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, Key)}

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def of(cls: type[Group], values: Mapping[str, object]) -> Group:
        """From those of ``values`` that are this group's."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise _mistake(error) from None

    def updated(self: Group, values: Mapping[str, object]) -> Group:
        return self.of({**dict(self), **values})

    def known(self) -> Values:
        """The keys that have a value."""
        return {name: value for name, value in self if value is not None}


def _mistake(error: ValidationError) -> InputError:
    first = error.errors()[0]
    context = first.get("ctx", {})
    if isinstance(context.get("error"), InputError):
        return context["error"]
    wanted = first["msg"].replace("Input should be ", "").replace("greater than or equal to", "at least")
    wanted = wanted.replace("a valid string", "text").replace("a valid integer", "a whole number")
    return InputError(f"{first['loc'][0]} must be {wanted}, but is {first['input']!r}.")
