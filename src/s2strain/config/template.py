"""``source_template``: text with the names of columns in braces."""

import re
from collections.abc import Callable

from ..errors import InputError

_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}|\\[nt]|[{}]")
# A shell and unquoted YAML leave the last two as they were typed.
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t"}


def template_columns(template: str) -> list[str]:
    parts = list(_PART.finditer(template))
    if any(part[0] in "{}" for part in parts):
        raise InputError("source_template has a brace that is not closed. For a brace as text, write it twice.")
    columns = list(dict.fromkeys(part[1].strip() for part in parts if part[1]))
    if not columns:
        raise InputError('source_template names no column. Put each in braces, as in "{question}\\n\\n{passage}".')
    return columns


def fill_template(template: str, text_of: Callable[[str], str]) -> str:
    """In one pass, so that braces in the data stay text."""
    return _PART.sub(lambda part: text_of(part[1].strip()) if part[1] else _ESCAPES[part[0]], template)
