"""A conversation as one row of tokens, with labels over its answers alone."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby, islice
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ...errors import InputError
from ...models.chat_template import ChatTemplate
from ...types import IGNORED, Row
from ..columns import Example
from ..messages import USER, Message, is_trained
from ..row_format import Cells, RowFormat, Tally
from ..token_ids import enough_for, token_starts

# A character for private use, which shows where a template puts a text.
_MARK = "\U000f5253"
_SHOWN_CHARACTERS = 400
# More than the end of the prompt has, which is tokenised with an answer.
_SPARE_TOKENS = 1000


class _Prompt(NamedTuple):
    turns: list[Message]
    text: str
    ids: list[int]
    truncated: bool


class _TemplateWithLimit(ChatTemplate):
    """Of a long text, ``ids`` are only the first, of which ``most`` are sure."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, most: int) -> None:
        self._most = most
        super().__init__(tokenizer)

    def ids(self, text: str) -> list[int]:
        return super().ids(enough_for(self._most, text, super().ids))

    def count_tokens(self, text: str) -> int:
        return sum(1 for _ in token_starts(text, self.spans))

    def first_tokens(self, text: str, count: int) -> str:
        """Their text, of one that has more."""
        start = next(islice(token_starts(text, self.spans), count, None))
        # Some tokenizers place a last space's token after it. Cutting nothing would never end.
        return text[: min(start, len(text) - 1)]


def share_positions(max_source: int, max_target: int, room: int) -> tuple[int, int]:
    """The prompt and the answer lie in one row. Either may have half of it, and more if the other needs less."""
    source = min(max_source, max(room - max_target, room // 2))
    return source, min(max_target, room - source)


class ChatFormat(RowFormat):
    @cached_property
    def _template(self) -> _TemplateWithLimit:
        return _TemplateWithLimit(self.tokenizer, max(self.options.max_source, self.options.max_target) + _SPARE_TOKENS)

    @property
    def identity(self) -> object:
        return super().identity, self.tokenizer.chat_template

    def prompts(self, examples: list[Example], tally: Tally) -> tuple[list[list[int]], list[int]]:
        """The ids, and the rows that were truncated."""
        prompts = [self._prompt(example, tally) for example in examples]
        return [each.ids for each in prompts], [row for row, each in enumerate(prompts) if each.truncated]

    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        rows = []
        labels = []
        for example in examples:
            prompt = self._prompt(example, tally)
            text = (example.references or [""])[0].strip()
            answer = []
            if text:
                answer = self._answer(prompt, text, example.where, tally)
            rows.append(prompt.ids + answer)
            if self.options.keep_texts:
                # Evaluation generates the last answer, so there all before it is the prompt.
                labels.append([IGNORED] * len(prompt.ids) + answer)
            else:
                labels.append(self._earlier_answers(prompt, tally) + answer)
        if examples[0].references:
            return {"input_ids": rows, "labels": labels}
        return {"input_ids": rows}

    def _prompt(self, example: Example, tally: Tally) -> _Prompt:
        limit = self.options.max_source
        given = example.turns or [{"role": USER, "content": example.source}]
        turns = [self._with_prefix(turn) for turn in given]
        truncated = False
        while True:
            text = self._template.prompt(turns, example.where)
            ids = self._template.ids(text)
            if len(ids) <= limit:
                break
            turns = self._shortened(turns, self._template.count_tokens(text), limit)
            truncated = True
        tally.counts[f"prompt(s) truncated to {limit} tokens"] += truncated
        tally.unknown["source"].add(self.tokenizer, [ids], [example.source])
        return _Prompt(turns, text, ids, truncated)

    def _with_prefix(self, turn: Message) -> Message:
        if turn["role"] != USER:
            return turn
        return {**turn, "content": self.options.prefix + turn["content"]}

    def _shortened(self, turns: list[Message], length: int, limit: int) -> list[Message]:
        """Without the oldest exchanges, or if there is only one, without the end of its longest text."""
        sizes = [self._template.count_tokens(turn["content"]) for turn in turns]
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
            raise InputError(
                f"max_source_length leaves {limit} tokens for a prompt, and the chat template alone takes "
                f"{length - sum(sizes)}. Raise it."
            )
        cut = {**turns[longest], "content": self._template.first_tokens(turns[longest]["content"], kept)}
        return [*turns[:longest], cut, *turns[longest + 1 :]]

    def _answer(self, prompt: _Prompt, text: str, where: str, tally: Tally) -> list[int]:
        ids = self._template.answer(prompt.turns, prompt.text, text, where)
        end = self._template.end_ids
        room = max(self.options.max_target - len(end), 0)
        tally.counts[f"answer(s) truncated to {self.options.max_target} tokens"] += len(ids) > room
        tally.unknown["target"].add(self.tokenizer, [ids], [text])
        return ids[:room] + end

    def _earlier_answers(self, prompt: _Prompt, tally: Tally) -> list[int]:
        """The prompt's labels. Many templates do not say which of their text is an answer, so marks show it."""
        labels = [IGNORED] * len(prompt.ids)
        marked = [dict(turn) for turn in prompt.turns]
        for turn in filter(is_trained, marked):
            turn["content"] = f"{_MARK}{turn['content']}{_MARK}"
        if marked == prompt.turns:
            return labels
        pieces = self._template.prompt(marked).split(_MARK)
        if "".join(pieces) != prompt.text or len(pieces) % 2 == 0:
            tally.counts["trained on their last answer alone, as the template rewrites earlier ones"] += 1
            return labels
        end = self._template.end_text
        trained = bytearray(len(prompt.text))
        edges = list(accumulate(map(len, pieces)))
        for start, stop in zip(edges[::2], edges[1::2], strict=False):
            if start < stop and prompt.text.startswith(end, stop):
                stop += len(end)
            trained[start:stop] = b"\1" * (stop - start)
        spans = self._template.spans(prompt.text)
        for place, (token, (start, stop)) in enumerate(zip(prompt.ids, spans, strict=True)):
            if any(trained[min(start, stop - 1) : stop]):
                labels[place] = token
        return labels


def with_trained_part_marked(row: Row, tokenizer: PreTrainedTokenizerBase) -> str:
    def shown(ids: Sequence[int]) -> str:
        half = _SHOWN_CHARACTERS // 2
        return re.sub(rf"(?s)^(.{{{half}}}).{{10,}}(.{{{half}}})$", r"\1 ... \2", str(tokenizer.decode(list(ids))))

    runs = groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != IGNORED)
    texts = ((trained, shown([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for trained, text in texts)
