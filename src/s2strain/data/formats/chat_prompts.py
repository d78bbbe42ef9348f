"""A conversation's prompt, shortened to its limit."""

from itertools import accumulate, islice
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ...config.data import MIDDLE
from ...errors import InputError
from ...models.chat_template import ChatTemplate, Prompt
from ...types import Message
from ..example import Example
from ..messages import USER, size_of_turn
from ..row_format import TokenizerOptions
from ..token_ids import enough_for, token_starts

# More than the end of the prompt has, which is tokenised with an answer.
_SPARE_TOKENS = 1000
# No real text has tokens this long on average.
_MOST_CHARACTERS_IN_A_TOKEN = 64


class FittedPrompt(NamedTuple):
    """The turns that were neither dropped nor cut are the very objects that were given."""

    rendered: Prompt
    ids: list[int]
    truncated: bool


class TemplateWithLimit(ChatTemplate):
    """Of a long text, ``ids`` are only the first, of which as many as a prompt or an answer may have are sure."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: TokenizerOptions) -> None:
        self._options = options
        self._most = max(options.max_source, options.max_target) + _SPARE_TOKENS
        super().__init__(tokenizer, options.row_rules)

    def ids(self, text: str) -> list[int]:
        return super().ids(enough_for(self._most, text, super().ids))

    def fitted(self, turns: list[Message], example: Example) -> FittedPrompt:
        """``turns`` are some of the example's."""
        kept = self._without_distant_past(turns)
        truncated = len(kept) < len(turns)
        while True:
            prompt = self.prompt(kept, example.tools, example.where)
            ids = self.ids(prompt.text)
            if len(ids) <= self._options.max_source:
                return FittedPrompt(prompt, ids, truncated)
            kept = self._shortened(kept, self._count_tokens(prompt.text), example.where)
            truncated = True

    def _without_distant_past(self, turns: list[Message]) -> list[Message]:
        """So that each row of an endless conversation costs no more than its own turns."""
        room = _MOST_CHARACTERS_IN_A_TOKEN * self._options.max_source
        first = next((place for place, turn in enumerate(turns) if turn["role"] == USER), 0)
        for place in range(len(turns) - 1, first, -1):
            room -= len(turns[place]["content"]) + _MOST_CHARACTERS_IN_A_TOKEN
            if room < 0 and turns[place]["role"] == USER:
                return turns[:first] + turns[place:]
        return turns

    def _count_tokens(self, text: str) -> int:
        return sum(1 for _ in token_starts(text, self.spans))

    def _shortened(self, turns: list[Message], length: int, where: str) -> list[Message]:
        """Without the oldest exchanges, or if there is only one, without a part of its longest text."""
        limit = self._options.max_source
        sizes = [self._count_tokens(turn["content"]) for turn in turns]
        first, *later = [place for place, turn in enumerate(turns) if turn["role"] == USER] or [0]
        if later:
            markers = (length - sum(sizes)) / len(turns)
            ends = [0, *accumulate(size + markers for size in sizes)]
            start = next((place for place in later if ends[place] - ends[first] >= length - limit), later[-1])
            return turns[:first] + turns[start:]
        *others, longest = sorted(range(len(turns)), key=sizes.__getitem__)
        second_size = max((sizes[place] for place in others), default=0)
        rival = min(second_size, sizes[longest] // 2)
        kept = max(sizes[longest] - (length - limit), rival)
        if kept < 1:
            has_more = any(size_of_turn(turn) > len(turn["content"]) for turn in turns)
            what = "with its tools, calls and reasoning" if has_more else "alone"
            raise InputError(
                f"{where or 'A row'}: max_source_length leaves {limit} tokens for a prompt, and the chat template "
                f"{what} takes {length - sum(sizes)}. Raise it."
            )
        cut: Message = {**turns[longest], "content": self._cut(turns[longest]["content"], sizes[longest], kept)}
        return [*turns[:longest], cut, *turns[longest + 1 :]]

    def _cut(self, text: str, size: int, kept: int) -> str:
        """To ``kept`` of its ``size`` tokens."""
        last = kept // 2 if self._options.truncation == MIDDLE else 0
        starts = token_starts(text, self.spans)
        # Some tokenizers place a last space's token after it. Cutting nothing would never end.
        begin = min(next(islice(starts, kept - last, None)), len(text) - 1)
        end = next(islice(starts, size - kept - 1, None), len(text)) if last else len(text)
        return text[:begin] + text[max(end, begin + 1) :]
