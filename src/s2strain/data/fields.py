"""What each column of a row is for, and the example that they make together."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..config.template import fill_template
from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, too_large
from ..types import Message, Row
from .cells import joined_text, text_of, texts_of
from .example import Example
from .messages import ASSISTANT, USER, ends_with_answer, is_conversation, read_messages, split_answer
from .tools import read_tools

INSTRUCTIONS = ("instruction", "prompt", "question", "query", "problem")
CONTEXTS = ("input", "inputs", "context", "passage")
ANSWERS = ("output", "response", "completion", "answer", "chosen", "solution", "outputs", "targets")
CHATS = ("messages", "conversations", "conversation")
LABELS = ("label", "kto_tag")
BESIDE_A_CHAT = {
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
}
_VERDICTS = {"true": True, "false": False}
_COUNTED_VERDICTS = {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False}
_CHAT_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(?:role|from|content|value)"')


@dataclass(frozen=True)
class Fields:
    """Each value names a column.

    Args:
        source: ``None`` with a ``template``, whose columns are in ``filling`` by their names in it.
        contexts: Follow the source, if that is text.
        others: By the keys of ``BESIDE_A_CHAT``.
        label: Says whether the answer is a good one, if it is true or false.
        label_may_count: It may be 1 or 0 too. In other layouts that is a class.
        is_chat: The source must be a conversation.
        needs_answer: A question at the end of one is then dropped.
        texts_only: Of its messages.
    """

    source: str | None
    targets: Sequence[str] = ()
    template: str | None = None
    filling: Mapping[str, str] = field(default_factory=dict)
    contexts: Sequence[str] = ()
    others: Mapping[str, str] = field(default_factory=dict)
    label: str | None = None
    label_may_count: bool = False
    is_chat: bool = False
    needs_answer: bool = True
    texts_only: bool = False

    @property
    def columns(self) -> list[str]:
        sources = [*self.filling.values()] if self.source is None else [self.source]
        rest = [*self.contexts, *self.others.values(), *([] if self.label is None else [self.label])]
        return list(dict.fromkeys([*sources, *self.targets, *rest]))

    def references(self, row: Row, where: str) -> list[str] | None:
        if not self.targets:
            return None
        return [text for name in self.targets for text in texts_of(row[name], name, where)]

    def example(self, row: Row, where: str) -> Example:
        example = self._example(row, where)
        if self.verdict(row) is False:
            return example._replace(references=example.references and [], answer=None, is_rejected=True)
        return example

    def verdict(self, row: Row) -> bool | None:
        """Whether the row's answer is labelled as a good one."""
        if self.label is None:
            return None
        label = str(row[self.label]).strip().lower()
        return _VERDICTS.get(label, _COUNTED_VERDICTS.get(label) if self.label_may_count else None)

    def _example(self, row: Row, where: str) -> Example:
        if self.source is not None and (self.is_chat or is_conversation(row[self.source])):
            return self._chat(self._messages(row, self.source, where), row, where)
        source = self._source(row, where)
        has_others = any(row[name] not in (None, "", "[]", []) for name in self.others.values())
        if source.strip() and (has_others or is_conversation(self._target(row))):
            return self._chat([*self._history(row, where), {"role": USER, "content": source}], row, where)
        return Example(source, self.references(row, where), where=where)

    def _source(self, row: Row, where: str) -> str:
        if self.source is not None and not self.contexts:
            return text_of(row[self.source], self.source, where)
        if self.source is not None:
            parts = (joined_text(row[name], name, where) for name in (self.source, *self.contexts))
            source = "\n\n".join(part for part in parts if part.strip())
        else:
            texts = {own: joined_text(row[name], name, where) for own, name in self.filling.items()}
            is_empty = not "".join(texts.values()).strip()
            source = "" if is_empty else fill_template(self.template or "", texts.__getitem__)
        if len(source) > MAX_ROW_CHARACTERS:
            raise too_large(where)
        return source

    def _messages(self, row: Row, name: str, where: str) -> list[Message]:
        cell = _listed(row[name])
        # A table can hold a conversation only as JSON.
        if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell):
            cell = _parsed(cell, name, where)
        if not isinstance(cell, list | tuple | None) and cell != "":
            raise InputError(f"{where}: {name!r} must be a list of messages, each with its role and content.")
        return read_messages(cell or (), where, self.texts_only)

    def _target(self, row: Row) -> object:
        return _listed(row[self.targets[0]]) if self.targets else None

    def _other(self, row: Row, key: str) -> object:
        return row[self.others[key]] if key in self.others else None

    def _history(self, row: Row, where: str) -> list[Message]:
        history = self._other(row, "history") or []
        if isinstance(history, str):
            history = _parsed(history, "history", where)
        if isinstance(history, list | tuple) and is_conversation(history):
            return read_messages(history, where)
        if not isinstance(history, list | tuple) or not all(isinstance(own, list) and len(own) == 2 for own in history):
            raise InputError(f"{where}: history must be a list of messages, or of [question, answer] pairs.")
        turns = (zip((USER, ASSISTANT), pair, strict=True) for pair in history)
        return read_messages([{"role": role, "content": text} for pair in turns for role, text in pair], where)

    def _chat(self, turns: list[Message], row: Row, where: str) -> Example:
        target = self._target(row)
        if is_conversation(target) and not ends_with_answer(turns):
            rest = self._messages(row, self.targets[0], where)
            # Some preference sets repeat the prompt there.
            repeats = any(turn["role"] == USER for turn in rest) and turns[-1] in rest
            turns = rest if repeats else [*turns, *rest]
        system = text_of(self._other(row, "system"), "system", where)
        if system.strip() and turns and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        elif turns and system.strip() not in turns[0]["content"] and not self.texts_only:
            turns = [{**turns[0], "content": f"{system}\n\n{turns[0]['content']}"}, *turns[1:]]
        tools = read_tools(self._other(row, "tools"), where)
        if not self.targets or is_conversation(target) or ends_with_answer(turns):
            return Example.of_chat(*split_answer(turns, self.needs_answer), tools, where)
        references = self.references(row, where) or []
        example = Example.of_chat(turns, None, tools, where)._replace(references=references)
        reasoning = text_of(self._other(row, "reasoning"), "reasoning", where).strip()
        if reasoning and references:
            return example._replace(
                answer={"role": ASSISTANT, "content": references[0].strip(), "reasoning": reasoning}
            )
        return example


def _listed(cell: object) -> object:
    """Preference sets have a lone message as their answer."""
    is_message = isinstance(cell, Mapping) and ({"role", "content"} <= {*cell} or {"from", "value"} <= {*cell})
    return [cell] if is_message else cell


def _parsed(text: str, column: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {column!r} is not JSON ({str(error)[:100]}).") from error
