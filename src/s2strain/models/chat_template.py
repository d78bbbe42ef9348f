"""A tokenizer's chat template: the prompt that it makes, and the answer that follows it."""

from functools import cached_property
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..config.choices import ROW_RULES
from ..errors import InputError
from ..reasoning import CLOSE, OPEN, split_reasoning
from ..types import Message, Options
from .answer_layout import AnswerLayout, opens_reasoning, rules_out_reasoning, shared_start
from .base import token_ids
from .chat_renderer import PROBE, QUESTION, ChatRenderer

# Enough of a prompt's end to tokenise an answer as it would be after all of it.
_CONTEXT = 200


class Prompt(NamedTuple):
    """``text`` is the other fields as the template renders them."""

    turns: list[Message]
    tools: list[Options] | None
    where: str
    text: str


class Ending(NamedTuple):
    """What follows an answer, up to the token at which generation stops. The text is empty if the template has none."""

    text: str
    ids: list[int]


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, row_rules: int = ROW_RULES) -> None:
        self._tokenizer = tokenizer
        self._reasons = row_rules > 1
        self._renderer = ChatRenderer(tokenizer, strict=row_rules > 1)
        # So that a template which takes no conversation at all says why.
        self._renderer.render([QUESTION, {"role": "assistant", "content": PROBE}], False)
        self.layout = AnswerLayout.of(self._renderer)
        self._special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.end = Ending("", [tokenizer.eos_token_id])
        tail = self.layout.tail
        ids = self.ids(tail)
        place = next((place for place, token in enumerate(ids) if token in self._special), None)
        if place is not None:
            self.end = Ending(tail[: self.spans(tail)[place][1]], ids[: place + 1])

    @cached_property
    def call_end(self) -> Ending:
        """Some templates end a call of a tool with another token than an answer."""
        ids = self.ids(self.layout.call.rpartition(PROBE)[2])
        special = [token for token in ids if token in self._special]
        if not special or self.end.ids[-1] in special:
            return self.end
        return Ending(str(self._tokenizer.convert_ids_to_tokens(special[-1])), special[-1:])

    def end_of(self, answer: Message) -> Ending:
        return self.call_end if "tool_calls" in answer else self.end

    def prompt(self, turns: list[Message], tools: list[Options] | None = None, where: str = "") -> Prompt:
        return Prompt(turns, tools, where, self._renderer.render(turns, True, where, tools))

    def ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token lies in the text."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["offset_mapping"]

    def with_reasoning_apart(self, turn: Message) -> Message:
        """A block of reasoning in an answer's text would be dropped or doubled by a template that knows of such."""
        if not self._reasons or turn["role"] != "assistant" or "reasoning" in turn or CLOSE not in turn["content"]:
            return turn
        if self.layout.keeps_block and not self.layout.has_slot:
            return turn
        reasoning, content = split_reasoning(turn["content"])
        apart: Message = {**turn, "content": content}
        if reasoning:
            apart["reasoning"] = reasoning
        return apart

    def answer(self, prompt: Prompt, answer: Message) -> str:
        """All between the prompt and the answer's end, with whatever the template puts before its text."""
        whole = self._renderer.render([*prompt.turns, answer], False, prompt.where, prompt.tools)
        follows_prompt = whole.startswith(prompt.text)
        if "tool_calls" in answer:
            text = self._calls(prompt, answer, whole)
        elif follows_prompt and whole.endswith(self.layout.tail):
            text = whole[len(prompt.text) : len(whole) - len(self.layout.tail)]
        else:
            text = answer["content"]
            follows_prompt = False
        if not self._reasons:
            return text
        return self._with_reasoning(prompt, answer.get("reasoning", ""), text, follows_prompt)

    def _calls(self, prompt: Prompt, answer: Message, whole: str) -> str:
        start = len(prompt.text)
        if not whole.startswith(prompt.text):
            plain: Message = {"role": "assistant", "content": PROBE}
            other = self._renderer.render([*prompt.turns, plain], False, prompt.where, prompt.tools)
            start = len(shared_start(whole, other))
        text = whole[start:]
        if self.call_end.text and self.call_end.text in text:
            text = text.rpartition(self.call_end.text)[0]
        else:
            text = text.removesuffix(self.layout.tail)
        if answer["content"] not in text:
            raise InputError(
                f"{prompt.where}: an answer has text beside its tool calls, which the model's chat template leaves "
                "out. Remove that text, or name another template as chat_template."
            )
        return text

    def _with_reasoning(self, prompt: Prompt, reasoning: str, text: str, follows_prompt: bool) -> str:
        is_open = opens_reasoning(prompt.text)
        if not reasoning:
            return f"\n{CLOSE}\n\n{text}" if is_open and CLOSE not in text else text
        if rules_out_reasoning(prompt.text):
            raise InputError(
                f"{prompt.where} has reasoning, but the prompt turns that off. Remove it from the data, or turn it on "
                "with chat_template_kwargs, as in {enable_thinking: true}."
            )
        if self.layout.has_slot and follows_prompt:
            return text
        lead = self.layout.leads[0] if text.startswith(self.layout.leads[0]) else ""
        opening = "" if is_open else f"{OPEN}\n"
        # The lead may have an empty block, whose place this one takes.
        before = lead.partition(CLOSE)[0].partition(OPEN)[0]
        return f"{before}{opening}{reasoning}\n{CLOSE}\n\n{text.removeprefix(lead)}"

    def ids_after(self, prompt: str, text: str) -> list[int]:
        before = self.ids(prompt[-_CONTEXT:])
        joined = self.ids(prompt[-_CONTEXT:] + text)
        if joined[: len(before)] == before:
            return joined[len(before) :]
        return self.ids(text)


def answer_ends(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> int | list[int]:
    """For ``eos_token_id``. A base model does not know the tokens with which its template ends a turn."""
    template = ChatTemplate(tokenizer)
    ends = list(dict.fromkeys((*token_ids(config.eos_token_id), template.end.ids[-1], template.call_end.ids[-1])))
    return ends[0] if len(ends) == 1 else ends
