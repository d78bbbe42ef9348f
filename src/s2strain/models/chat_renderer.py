"""Messages as a chat template spells them. What a template would drop is refused."""

import json
from functools import cached_property
from typing import NamedTuple, cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..errors import InputError, checking_input
from ..types import Message, Options, ToolCall

PROBE = "Pr0be"
QUESTION: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "b"}
_ARGUMENT = "Argum3nt"
# Mistral's template wants ids of nine characters.
_CALL = ToolCall(PROBE, {_ARGUMENT: "c"}, "a12345678")
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_PARAMETERS = {"type": "object", "properties": {"c": {"type": "string", "description": "c"}}, "required": ["c"]}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "d", "parameters": _PARAMETERS}}
_OTHER_TEMPLATE = "Choose a model whose template has them, or name another as chat_template."


class _CallSpelling(NamedTuple):
    arguments_as_text: bool
    no_content: str | None


class ChatRenderer:
    """``strict`` refuses a role that the template leaves out."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, strict: bool = True) -> None:
        self._tokenizer = tokenizer
        self._strict = strict
        self._drops_role: dict[str, bool] = {}
        self._drops_later: dict[str, bool] = {}

    def render(self, turns: list[Message], asks: bool, where: str = "", tools: list[Options] | None = None) -> str:
        """``asks`` adds what the template has before an answer."""
        where = where or "A row"
        self._check(turns, tools, where)
        try:
            with checking_input():
                return self._apply([self._spelt(turn) for turn in turns], asks, tools)
        except (TemplateError, TypeError) as error:
            raise InputError(f"{where}: the model's chat template refuses it: {error}") from error

    def probe(self, turns: list[Message], asks: bool = False) -> str:
        """Empty if the template refuses them."""
        return self._try([self._spelt(turn) for turn in turns], asks, None)

    def _try(self, messages: list[Options], asks: bool, tools: list[Options] | None) -> str:
        try:
            return self._apply(messages, asks, tools)
        except (TemplateError, TypeError, ValueError):
            return ""

    def _apply(self, messages: list[Options], asks: bool, tools: list[Options] | None) -> str:
        options: Options = {"tokenize": False, "add_generation_prompt": asks, "tools": tools or None}
        return cast(str, self._tokenizer.apply_chat_template(cast(list[dict[str, str]], messages), **options))

    def _spelt(self, turn: Message, spelling: _CallSpelling | None = None) -> Options:
        message: dict[str, object] = dict(turn)
        if "reasoning" in turn:
            message |= dict.fromkeys(("reasoning_content", "thinking"), turn["reasoning"])
        if "tool_calls" in turn:
            spelling = spelling or self._call_spelling or _CallSpelling(False, "")
            message["content"] = turn["content"] or spelling.no_content
            message["tool_calls"] = [_spelt_call(call, spelling.arguments_as_text) for call in turn["tool_calls"]]
        return message

    @cached_property
    def _call_spelling(self) -> _CallSpelling | None:
        """The first in which a call comes out with its arguments as JSON, and not as Python prints a dict."""
        spellings = [_CallSpelling(as_text, content) for as_text in (False, True) for content in ("", None)]
        for spelling in spellings:
            text = self._try([QUESTION, self._spelt(CALLING, spelling)], False, None)
            if PROBE in text and _ARGUMENT in text and f"'{_ARGUMENT}'" not in text:
                return spelling
        return None

    @cached_property
    def _takes_tools(self) -> bool:
        return PROBE in self._try([QUESTION], True, [_TOOL])

    def _drops(self, role: str) -> bool:
        if role not in self._drops_role:
            own: Message = {"role": role, "content": "R0le"}
            turns = [own, QUESTION]
            if role == "tool":
                own["tool_call_id"] = _CALL.id or ""
                turns = [QUESTION, CALLING if self._call_spelling else _ANSWER, own]
            text = self.probe(turns, asks=True)
            self._drops_role[role] = bool(text) and own["content"] not in text
        return self._drops_role[role]

    def _drops_a_later(self, role: str) -> bool:
        """Some templates keep one system message, or only one that comes first."""
        if role not in self._drops_later:
            first: Message = {"role": role, "content": "F1rst"}
            later: Message = {"role": role, "content": "Lat3r"}
            text = self.probe([first, QUESTION, _ANSWER, later, QUESTION], asks=True)
            self._drops_later[role] = bool(text) and not (first["content"] in text and later["content"] in text)
        return self._drops_later[role]

    @cached_property
    def _takes_several_calls(self) -> bool:
        other = _CALL._replace(name="S3cond", id="b12345678")
        text = self.probe([QUESTION, {**CALLING, "tool_calls": [_CALL, other]}])
        return not text or (PROBE in text and other.name in text)

    def _check_instructions(self, turns: list[Message], where: str) -> None:
        for role in ("system", "developer"):
            places = [place for place, turn in enumerate(turns) if turn["role"] == role and turn["content"]]
            if not any(places) or not self._drops_a_later(role):
                continue
            text = self.probe(turns, asks=True)
            if text and not all(turns[place]["content"].strip() in text for place in places):
                raise InputError(
                    f"{where} has a {role} message after its first message, and the model's chat template then leaves "
                    "one out. Join them at the start, or name another template as chat_template."
                )

    def _check(self, turns: list[Message], tools: list[Options] | None, where: str) -> None:
        if tools and not self._takes_tools:
            raise InputError(f"{where} has tools, which the model's chat template leaves out. {_OTHER_TEMPLATE}")
        for turn in turns:
            role = turn["role"]
            if "tool_calls" in turn and self._call_spelling is None:
                raise InputError(
                    f"{where} has tool calls, which the model's chat template leaves out. {_OTHER_TEMPLATE}"
                )
            if len(turn.get("tool_calls", ())) > 1 and not self._takes_several_calls:
                raise InputError(
                    f"{where}: an answer has several tool calls, and the model's chat template leaves some out. "
                    "Give each a message of its own, or name another template as chat_template."
                )
            if self._strict and role not in ("user", "assistant") and turn["content"] and self._drops(role):
                raise InputError(
                    f"{where} has {role} messages, which the model's chat template leaves out. {_OTHER_TEMPLATE}"
                )
        if self._strict:
            self._check_instructions(turns, where)


def _spelt_call(call: ToolCall, arguments_as_text: bool) -> Options:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if arguments_as_text else call.arguments
    spelt = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return spelt if call.id is None else {"id": call.id, **spelt}
