"""One row of data, whatever file and columns it came from."""

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..types import Message, Options
from .audio import Clip
from .messages import is_plain, last_question, text_of_answer


class Example(NamedTuple):
    source: str
    references: list[str] | None
    """``None`` where the data has no targets."""
    turns: list[Message] | None = None
    """Of a conversation, all before the answer. ``source`` is then its last question."""
    clip: Clip | None = None
    """Of speech. ``source`` is then its file's name, as written."""
    where: str = ""
    answer: Message | None = None
    """If it is more than its text, which is the reference."""
    tools: list[Options] | None = None
    is_rejected: bool = False
    """Its answer is labelled as a bad one, so it has no references."""
    kept: Options | None = None
    """The cells that are to be copied beside its prediction."""

    @classmethod
    def of_chat(cls, turns: list[Message], answer: Message | None, tools: list[Options], where: str) -> "Example":
        # In test data, conversations with an answer and without one may alternate.
        references = [] if answer is None else [text_of_answer(answer)]
        whole = None if answer is None or is_plain(answer) else answer
        return cls(last_question(turns), references, turns, None, where, whole, tools or None)

    @property
    def is_usable(self) -> bool:
        """For training or validation."""
        return bool(self.source.strip()) and any(text.strip() for text in self.references or ())


Examples = Iterator[Example | None]
"""``None`` stands for an empty row."""


def checksums(examples: Iterable[Example]) -> dict[str, int]:
    """Of the texts alone, whatever file they came from and whatever model reads them."""
    sources = 0
    references = 0
    for example in examples:
        sources = zlib.crc32(json.dumps(example.source).encode(), sources)
        texts = [text for text in example.references or () if text.strip()]
        references = zlib.crc32(json.dumps(texts).encode(), references)
    return {"sources": sources, "references": references}
