"""A tokenizer's chat template: the prompt that it makes, and how it ends an answer."""

from typing import cast

from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..errors import InputError, checking_input
from .base import token_ids

Turns = list[dict[str, str]]
_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PROBE = "Pr0be"
# Enough of a prompt's end to tokenise an answer as it would be after all of it.
_CONTEXT = 200


def ready_for_chat(tokenizer: PreTrainedTokenizerBase) -> None:
    """What is added here is saved with the tokenizer, so that plain transformers prompts the model in the same way."""
    if tokenizer.eos_token is None or not tokenizer.is_fast:
        raise InputError("A decoder-only model needs a fast tokenizer with an eos_token. Name one with tokenizer_name.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not tokenizer.chat_template:
        adds_start = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{ bos_token }}" + _PLAIN if adds_start else _PLAIN


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        probe = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}], False, "")
        self._tail = probe.rpartition(_PROBE)[2]
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        ids = self.ids(self._tail)
        self.end_ids: list[int] = [tokenizer.eos_token_id]
        """What follows an answer, up to the token at which generation stops."""
        self.end_text = ""
        end = next((place for place, token in enumerate(ids) if token in special), None)
        if end is not None:
            self.end_ids = ids[: end + 1]
            self.end_text = self._tail[: self.spans(self._tail)[end][1]]

    def _render(self, turns: Turns, asks: bool, where: str) -> str:
        try:
            with checking_input():
                return cast(str, self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks))
        except TemplateError as error:
            raise InputError(f"{where or 'A row'}: the model's chat template refuses it: {error}") from error

    def prompt(self, turns: Turns, where: str = "") -> str:
        return self._render(turns, True, where)

    def ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token lies in the text."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["offset_mapping"]

    def answer(self, turns: Turns, prompt: str, text: str, where: str) -> list[int]:
        """The tokens between the prompt and ``end_ids``, with whatever the template puts before an answer."""
        whole = self._render([*turns, {"role": "assistant", "content": text}], False, where)
        if whole.startswith(prompt) and whole.endswith(self._tail):
            text = whole[len(prompt) : len(whole) - len(self._tail)]
        before = self.ids(prompt[-_CONTEXT:])
        joined = self.ids(prompt[-_CONTEXT:] + text)
        if joined[: len(before)] == before:
            return joined[len(before) :]
        return self.ids(text)


def answer_ends(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> int | list[int]:
    """For ``eos_token_id``. A base model does not know the token with which its template ends a turn."""
    ends = list(dict.fromkeys((*token_ids(config.eos_token_id), ChatTemplate(tokenizer).end_ids[-1])))
    return ends[0] if len(ends) == 1 else ends
