"""A conversation as people store it, checked, as roles and texts."""

import reprlib
from collections.abc import Mapping, Sequence

from ..config.checks import did_you_mean
from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, check_decoded, too_large

Message = dict[str, str]
USER = "user"
ASSISTANT = "assistant"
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
    fields = {}
    if isinstance(given, Mapping):
        fields = {str(key).lower(): value for key, value in given.items()}
    named = fields.get("role") or fields.get("from")
    if not isinstance(named, str) or not {"content", "value"} & {*fields}:
        raise InputError(f'{where}: expected {{"role": ..., "content": ...}}, but found {reprlib.repr(given)[:60]}.')
    role = _ROLES.get(named.strip().lower())
    if role is None:
        known = f" The roles are {', '.join(dict.fromkeys(_ROLES.values()))}."
        raise InputError(f"{where}: unknown role {named[:40]!r}.{did_you_mean(named.lower(), _ROLES) or known}")
    if fields.get("tool_calls"):
        raise InputError(f"{where} has tool_calls, which are not read. Write each call as text in its content.")
    text = _text_of(fields.get("content", fields.get("value")), where)
    check_decoded(text, where)
    if role == ASSISTANT:
        text = text.strip()
    message = {"role": role, "content": text}
    weight = fields.get("weight")
    if weight in (0, "0", "0.0"):
        message["weight"] = "0"
    elif weight not in (None, 1, "1", "1.0"):
        raise InputError(f"{where}: the weight must be 0 or 1, but is {reprlib.repr(weight)}.")
    return message


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise InputError(f"{where}: the content must be text, but is {reprlib.repr(content)[:60]}.")


def is_trained(turn: Message) -> bool:
    return turn["role"] == ASSISTANT and "weight" not in turn


def last_question(turns: Sequence[Message]) -> str:
    return next((turn["content"] for turn in reversed(turns) if turn["role"] == USER), "")


def ends_with_answer(turns: Sequence[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == ASSISTANT


def split_answer(turns: list[Message], needs_answer: bool) -> tuple[list[Message], list[str] | None]:
    """The prompt and the last answer. A question at the end is what to predict for, and nothing to learn from."""
    if needs_answer:
        last = max((place for place, turn in enumerate(turns) if is_trained(turn)), default=None)
        if last is None:
            return turns, []
        return turns[:last], [turns[last]["content"]]
    if ends_with_answer(turns):
        return turns[:-1], [turns[-1]["content"]]
    return turns, None
