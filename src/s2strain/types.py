"""Names for the shapes of data that pass between packages. ``Any`` here is a value that the user chooses."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypedDict

IGNORED = -100
"""The label of a position that has no target."""

Row = Mapping[str, Any]
"""One example of a data set."""
Inputs = Mapping[str, Any]
"""A collated batch: mostly tensors, and whatever else the collator adds."""
Options = Mapping[str, Any]
"""Keyword arguments that are passed on, such as those of ``generate``."""
LogLine = dict[str, Any]
"""A log line or an evaluation's metrics."""
Nested = Any
"""A tensor or array, or any nesting of them in tuples, lists and mappings, as models and subclasses return them."""

Collator = Callable[[list[Any]], Any]
"""Rows and batches are mappings by convention only."""


class IndexedRows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...


Rows = IndexedRows | Iterable[Row]
"""A data set: a list, a torch or Arrow data set, or a stream."""
Loader = Iterable[Inputs]
TextRecord = Mapping[str, str | list[str] | None]
"""The source, prediction and reference of one row."""


class ToolCall(NamedTuple):
    name: str
    arguments: Options
    id: str | None = None


class _RoleAndText(TypedDict):
    role: str
    content: str


class Message(_RoleAndText, total=False):
    """One turn of a conversation. A ``weight`` is there only if it is 0, and a tool's result may say whose it is."""

    weight: str
    reasoning: str
    tool_calls: list[ToolCall]
    name: str
    tool_call_id: str
