"""Tools and their calls, in OpenAI's and ShareGPT's spellings."""

import json
import reprlib
from collections.abc import Mapping

from ..errors import InputError
from ..textfiles import check_decoded
from ..types import Options, ToolCall
from .json_rows import Number


def read_tools(given: object, where: str) -> list[Options]:
    """Each as ``{"type": "function", "function": ...}``."""
    tools: list[Options] = []
    for tool in _objects(given, where, "tools"):
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{where}: a tool needs a name, but one is {reprlib.repr(tool)[:60]}.")
        tools.append(tool if "function" in tool else {"type": "function", "function": tool})
    return tools


def read_calls(given: object, where: str) -> list[ToolCall]:
    calls = []
    for call in _objects(given, where, "tool calls"):
        function = call.get("function") or call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{where}: a tool call needs a name, but one is {reprlib.repr(call)[:60]}.")
        arguments = _parsed(function.get("arguments", function.get("parameters")) or {}, where, "a call's arguments")
        if not isinstance(arguments, dict):
            raise InputError(f"{where}: a call's arguments must be an object, but are {reprlib.repr(arguments)[:60]}.")
        calls.append(ToolCall(function["name"], arguments, str(call["id"]) if call.get("id") else None))
    return calls


def calls_as_text(calls: list[ToolCall]) -> str:
    return "\n".join(json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in calls)


def _objects(given: object, where: str, what: str) -> list[dict[str, object]]:
    parsed = _parsed(given, where, what)
    listed = parsed if isinstance(parsed, list) else [parsed]
    objects = [_parsed(item, where, what) for item in listed if item is not None]
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{where}: {what} must be JSON objects, but are {reprlib.repr(given)[:60]}.")
    return [item for item in objects if isinstance(item, dict)]


def _parsed(given: object, where: str, what: str) -> object:
    """They are often stored as JSON inside a string."""
    try:
        if isinstance(given, str):
            given = json.loads(given) if given.strip() else None
        plain = as_json(given)
        check_decoded(json.dumps(plain, ensure_ascii=False), where)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{where}: {what} are not JSON ({str(error)[:100]}).") from error
    return plain


def as_json(value: object) -> object:
    """Here a number is one, where the readers keep it as text."""
    if isinstance(value, Number):
        return json.loads(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return value


def without_nulls(value: object) -> object:
    """Arrow gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    if isinstance(value, list):
        return list(map(without_nulls, value))
    return value
