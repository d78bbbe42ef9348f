"""A conversation as people store it, checked, as roles and texts."""

import reprlib
from collections.abc import Mapping, Sequence

from ..config.checks import did_you_mean
from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, check_decoded, too_large

Message = dict[str, str]
USER, ASSISTANT = "user", "assistant"
# ShareGPT's names are the last two.
_ROLES = {role: role for role in ("system", "developer", USER, ASSISTANT, "tool")} | {"human": USER, "gpt": ASSISTANT}


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_messages(given: Sequence[object], where: str) -> list[Message]:
    messages = [_message(each, f"{where}, message {number}") for number, each in enumerate(given, 1)]
    if sum(len(message["content"]) for message in messages) > MAX_ROW_CHARACTERS:
        raise too_large(where)
    return messages


def _message(given: object, where: str) -> Message:
    fields = {str(key).lower(): value for key, value in given.items()} if isinstance(given, Mapping) else {}
    named = fields.get("role") or fields.get("from")
    if not isinstance(named, str) or not {"content", "value"} & {*fields}:
        raise InputError(f'{where}: expected {{"role": ..., "content": ...}}, but found {reprlib.repr(given)[:60]}.')
    if (role := _ROLES.get(named.strip().lower())) is None:
        known = f" The roles are {', '.join(dict.fromkeys(_ROLES.values()))}."
        raise InputError(f"{where}: unknown role {named[:40]!r}.{did_you_mean(named.lower(), _ROLES) or known}")
    if fields.get("tool_calls"):
        raise InputError(f"{where} has tool_calls, which are not read. Write each call as text in its content.")
    content = fields.get("content", fields.get("value"))
    parts = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise InputError(f"{where}: the content must be text, but is {reprlib.repr(content)[:60]}.")
    check_decoded(text := "".join(part["text"] for part in parts), where)
    if (weight := fields.get("weight")) not in (None, 0, 1, "0", "1", "0.0", "1.0"):
        raise InputError(f"{where}: the weight must be 0 or 1, but is {reprlib.repr(weight)}.")
    untrained = {"weight": "0"} if weight is not None and not float(weight) else {}
    return {"role": role, "content": text.strip() if role == ASSISTANT else text, **untrained}


def is_trained(turn: Message) -> bool:
    return turn["role"] == ASSISTANT and "weight" not in turn


def last_question(turns: Sequence[Message]) -> str:
    return next((turn["content"] for turn in reversed(turns) if turn["role"] == USER), "")


def ends_with_answer(turns: Sequence[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == ASSISTANT


def split_answer(turns: list[Message], needs_answer: bool) -> tuple[list[Message], list[str] | None]:
    """The prompt and the last answer. A question at the end is what to predict for, and nothing to learn from."""
    if not (needs_answer or ends_with_answer(turns)):
        return turns, None
    answers = [place for place, turn in enumerate(turns) if is_trained(turn)] if needs_answer else [len(turns) - 1]
    return (turns[: answers[-1]], [turns[answers[-1]]["content"]]) if answers else (turns, [])
