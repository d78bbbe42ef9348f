"""A conversation as people store it, checked, in one spelling."""

import reprlib
from collections.abc import Mapping, Sequence

from ..config.checks import did_you_mean
from ..errors import InputError
from ..textfiles import MAX_ROW_CHARACTERS, check_decoded, too_large
from ..types import Message
from .tools import calls_as_text, read_calls

USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
_CALLER = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer", USER, ASSISTANT, TOOL)},
    # ShareGPT's names, and OpenAI's old one.
    **{"human": USER, "gpt": ASSISTANT, _CALLER: ASSISTANT},
    **dict.fromkeys(("observation", "function_response", "function"), TOOL),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALLS = ("tool_calls", _CALLER)


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_messages(given: Sequence[object], where: str, texts_only: bool = False) -> list[Message]:
    messages = [_message(each, f"{where}, message {number}", texts_only) for number, each in enumerate(given, 1)]
    if sum(map(size_of_turn, messages)) > MAX_ROW_CHARACTERS:
        raise too_large(where)
    return messages


def size_of_turn(turn: Message) -> int:
    return len(text_of_answer(turn)) + len(turn.get("reasoning", ""))


def text_of_answer(turn: Message) -> str:
    """With any calls as JSON. How a model writes them is its template's business."""
    if "tool_calls" not in turn:
        return turn["content"]
    return f"{turn['content']}\n{calls_as_text(turn['tool_calls'])}".strip()


def _message(given: object, where: str, texts_only: bool) -> Message:
    fields = {}
    if isinstance(given, Mapping):
        fields = {str(key).lower(): value for key, value in given.items()}
    named = fields.get("role") or fields.get("from")
    if not isinstance(named, str) or not {"content", "value", *_CALLS} & {*fields}:
        raise InputError(f'{where}: expected {{"role": ..., "content": ...}}, but found {reprlib.repr(given)[:60]}.')
    speaker = named.strip().lower()
    if speaker not in _ROLES:
        known = f" The roles are {', '.join(dict.fromkeys(_ROLES.values()))}."
        raise InputError(f"{where}: unknown role {named[:40]!r}.{did_you_mean(speaker, _ROLES) or known}")
    content = _first(fields, ("content", "value"))
    if speaker == _CALLER:
        fields[_CALLER] = content
        content = ""
    message: Message = {"role": _ROLES[speaker], "content": _text_of(content, where)}
    if message["role"] == ASSISTANT:
        message["content"] = message["content"].strip()
    weight = fields.get("weight")
    if weight in (0, "0", "0.0"):
        message["weight"] = "0"
    elif weight not in (None, 1, "1", "1.0"):
        raise InputError(f"{where}: the weight must be 0 or 1, but is {reprlib.repr(weight)}.")
    if not texts_only:
        _add_other_parts(message, fields, where)
    if not texts_only and False in (fields.get("train"), fields.get("training")):
        message["weight"] = "0"
    return message


def _add_other_parts(message: Message, fields: Mapping[str, object], where: str) -> None:
    reasoning = _text_of(_first(fields, _REASONING), where).strip()
    calls = _first(fields, _CALLS)
    if (reasoning or calls) and message["role"] != ASSISTANT:
        raise InputError(f"{where}: only the assistant can have reasoning or tool calls.")
    if reasoning:
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = read_calls(calls, where)
    if message["role"] == TOOL and fields.get("name"):
        message["name"] = _text_of(fields["name"], where)
    if message["role"] == TOOL and fields.get("tool_call_id"):
        message["tool_call_id"] = _text_of(fields["tool_call_id"], where)


def _first(fields: Mapping[str, object], names: Sequence[str]) -> object:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def _text_of(content: object, where: str) -> str:
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise InputError(f"{where}: the content must be text, but is {reprlib.repr(content)[:60]}.")
    text = str(content or "")
    check_decoded(text, where)
    return text


def is_trained(turn: Message) -> bool:
    return turn["role"] == ASSISTANT and "weight" not in turn


def is_plain(turn: Message) -> bool:
    return "reasoning" not in turn and "tool_calls" not in turn


def last_question(turns: Sequence[Message]) -> str:
    return next((turn["content"] for turn in reversed(turns) if turn["role"] == USER), "")


def ends_with_answer(turns: Sequence[Message]) -> bool:
    return bool(turns) and turns[-1]["role"] == ASSISTANT


def split_answer(turns: list[Message], needs_answer: bool) -> tuple[list[Message], Message | None]:
    """The prompt and the last answer. A question at the end is what to predict for, and nothing to learn from."""
    if needs_answer:
        last = max((place for place, turn in enumerate(turns) if is_trained(turn)), default=None)
        if last is not None:
            return turns[:last], turns[last]
    elif ends_with_answer(turns):
        return turns[:-1], turns[-1]
    return turns, None
