"""Where a chat template puts an answer's reasoning, its text and its end. Probes show that."""

from dataclasses import dataclass

from ..reasoning import CLOSE, OPEN
from ..types import Message
from .chat_renderer import CALLING, PROBE, QUESTION, ChatRenderer

_THOUGHT = "Th0ught"
_PLAIN: Message = {"role": "assistant", "content": PROBE}


@dataclass(frozen=True)
class AnswerLayout:
    """
    Args:
        tail: All that follows an answer's text.
        call: An answer that calls a tool, to its end. Empty if the template has none.
        leads: What stands before the text: in a plain answer, and after any reasoning.
        opening, closing: Around the reasoning. The opening is empty if the prompt has it.
        has_slot: The template takes a message's reasoning.
        keeps_block: It leaves a block of reasoning in an answer's text as it is.
    """

    tail: str
    call: str
    leads: tuple[str, str]
    opening: str
    closing: str
    has_slot: bool
    keeps_block: bool

    @classmethod
    def of(cls, renderer: ChatRenderer) -> "AnswerLayout":
        prompt = renderer.probe([QUESTION], asks=True)

        def after_prompt(answer: Message) -> str:
            whole = renderer.probe([QUESTION, answer])
            start = prompt if whole.startswith(prompt) else prompt.rstrip().removesuffix(OPEN)
            return whole[len(shared_start(start, whole)) :]

        lead, _, tail = after_prompt(_PLAIN).rpartition(PROBE)
        call = after_prompt(CALLING)
        opening, has_slot, rest = after_prompt({**_PLAIN, "reasoning": _THOUGHT}).partition(_THOUGHT)
        if has_slot:
            between = rest.rpartition(PROBE)[0]
            before_call = after_prompt({**CALLING, "reasoning": _THOUGHT}).partition(_THOUGHT)[2]
            closing = shared_start(between, before_call) or between
            leads = lead, between.removeprefix(closing)
        else:
            opening = "" if opens_reasoning(prompt) else f"{OPEN}\n"
            closing = f"\n{CLOSE}\n\n"
            leads = lead, ""
        inline = f"{OPEN}{_THOUGHT}{CLOSE}{PROBE}"
        keeps_block = inline in after_prompt({**_PLAIN, "content": inline}) and not opens_reasoning(prompt)
        return cls(tail, call if PROBE in call else "", leads, opening, closing, bool(has_slot), keeps_block)

    def split(self, output: str) -> tuple[str, str]:
        """The reasoning and the answer in what a model wrote, with its special tokens spelt out."""
        text = output.lstrip()
        reasoning = ""
        for opening, closing in ((self.opening.strip(), self.closing.strip()), (OPEN, CLOSE)):
            if not closing or not text.startswith(opening):
                continue
            if closing in text:
                reasoning, _, text = text.removeprefix(opening).partition(closing)
                break
            # It was cut short before it came to answer.
            if opening:
                return text.removeprefix(opening), ""
        for lead in self.leads:
            text = text.lstrip().removeprefix(lead.strip())
        return reasoning.strip().removeprefix(OPEN), text


def shared_start(first: str, second: str) -> str:
    differences = (place for place, (own, other) in enumerate(zip(first, second, strict=False)) if own != other)
    return first[: next(differences, len(second))]


def opens_reasoning(prompt: str) -> bool:
    return prompt[-100:].rstrip().endswith(OPEN)


def rules_out_reasoning(prompt: str) -> bool:
    return prompt[-100:].rstrip().endswith(CLOSE)
