"""The model families that the fast paths know. To add one, write its file and list it here."""

from typing import Any

from .bart import Bart
from .base import Attention, Family
from .m2m100 import M2M100
from .marian import Marian
from .mbart import MBart
from .pegasus import Pegasus
from .t5 import T5

__all__ = ["Attention", "Family", "family_of"]

_BY_CLASS = {name: family for family in (T5, Bart, MBart, Marian, Pegasus, M2M100) for name in family.model_classes}


def family_of(model: Any) -> type[Family] | None:
    for cls in type(model).__mro__:
        if cls.__module__.startswith("transformers.models."):
            return _BY_CLASS.get(cls.__name__)
    return None
