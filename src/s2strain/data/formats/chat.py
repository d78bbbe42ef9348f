"""A conversation as one row of tokens, with labels over its answers alone."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ...errors import InputError
from ...models.chat_template import ChatTemplate
from ...types import IGNORED, Row
from ..columns import Example
from ..messages import USER, Message, is_trained
from ..row_format import Cells, RowFormat, Tally

# A character for private use, which shows where a template puts a text.
_MARK = "\U000f5253"
_SHOWN_CHARACTERS = 400


class _Prompt(NamedTuple):
    turns: list[Message]
    text: str
    ids: list[int]
    truncated: bool


def share_positions(max_source: int, max_target: int, room: int) -> tuple[int, int]:
    """The prompt and the answer lie in one row. Either may have half of it, and more if the other needs less."""
    source = min(max_source, max(room - max_target, room // 2))
    return source, min(max_target, room - source)


class ChatFormat(RowFormat):
    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @property
    def identity(self) -> object:
        return super().identity, self.tokenizer.chat_template

    def prompts(self, pairs: list[Example], tally: Tally) -> tuple[list[list[int]], list[int]]:
        """The ids, and the rows that were truncated."""
        prompts = [self._prompt(pair, tally) for pair in pairs]
        return [each.ids for each in prompts], [row for row, each in enumerate(prompts) if each.truncated]

    def columns(self, pairs: list[Example], tally: Tally) -> Cells:
        rows, labels = [], []
        for pair in pairs:
            prompt = self._prompt(pair, tally)
            text = (pair.references or [""])[0].strip()
            answer = self._answer(prompt, text, pair.where, tally) if text else []
            rows.append(prompt.ids + answer)
            # Evaluation generates the last answer, so there all before it is the prompt.
            earlier = [IGNORED] * len(prompt.ids) if self.options.keep_texts else self._earlier_answers(prompt, tally)
            labels.append(earlier + answer)
        return {"input_ids": rows, **({"labels": labels} if pairs[0].references else {})}

    def _prompt(self, pair: Example, tally: Tally) -> _Prompt:
        given, limit = pair.turns or [{"role": USER, "content": pair.source}], self.options.max_source
        whole = turns = [
            {**turn, "content": self.options.prefix * (turn["role"] == USER) + turn["content"]} for turn in given
        ]
        while len(ids := self._template.ids(text := self._template.prompt(turns, pair.where))) > limit:
            turns = self._shortened(turns, len(ids), limit)
        tally.counts[f"prompt(s) truncated to {limit} tokens"] += turns is not whole
        tally.unknown["source"].add(self.tokenizer, [ids], [pair.source])
        return _Prompt(turns, text, ids, turns is not whole)

    def _shortened(self, turns: list[Message], length: int, limit: int) -> list[Message]:
        """Without the oldest exchanges, or if there is only one, without the end of its longest text."""
        spans = [self._template.spans(turn["content"]) for turn in turns]
        sizes = list(map(len, spans))
        first, *later = [place for place, turn in enumerate(turns) if turn["role"] == USER] or [0]
        if later:
            markers = (length - sum(sizes)) / len(turns)
            ends = [0, *accumulate(size + markers for size in sizes)]
            start = next((place for place in later if ends[place] - ends[first] >= length - limit), later[-1])
            return turns[:first] + turns[start:]
        *others, longest = sorted(range(len(turns)), key=sizes.__getitem__)
        rival = min(sizes[others[-1]] if others else 0, sizes[longest] // 2)
        if (kept := max(sizes[longest] - (length - limit), rival)) < 1:
            raise InputError(
                f"max_source_length leaves {limit} tokens for a prompt, and the chat template alone takes "
                f"{length - sum(sizes)}. Raise it."
            )
        cut = {**turns[longest], "content": turns[longest]["content"][: spans[longest][kept][0]]}
        return [*turns[:longest], cut, *turns[longest + 1 :]]

    def _answer(self, prompt: _Prompt, text: str, where: str, tally: Tally) -> list[int]:
        ids, end = self._template.answer(prompt.turns, prompt.text, text, where), self._template.end_ids
        room = max(self.options.max_target - len(end), 0)
        tally.counts[f"answer(s) truncated to {self.options.max_target} tokens"] += len(ids) > room
        tally.unknown["target"].add(self.tokenizer, [ids], [text])
        return ids[:room] + end

    def _earlier_answers(self, prompt: _Prompt, tally: Tally) -> list[int]:
        """The prompt's labels. Many templates do not say which of their text is an answer, so marks show it."""
        labels, end = [IGNORED] * len(prompt.ids), self._template.end_text
        marked = [
            {**turn, "content": f"{_MARK}{turn['content']}{_MARK}"} if is_trained(turn) else turn
            for turn in prompt.turns
        ]
        if marked == prompt.turns:
            return labels
        pieces = self._template.prompt(marked).split(_MARK)
        if "".join(pieces) != prompt.text or len(pieces) % 2 == 0:
            tally.counts["trained on their last answer alone, as the template rewrites earlier ones"] += 1
            return labels
        trained, edges = bytearray(len(prompt.text)), list(accumulate(map(len, pieces)))
        for start, stop in zip(edges[::2], edges[1::2], strict=False):
            stop += len(end) * (start < stop and prompt.text.startswith(end, stop))
            trained[start:stop] = b"\1" * (stop - start)
        spans = self._template.spans(prompt.text)
        return [
            token if any(trained[min(start, stop - 1) : stop]) else IGNORED
            for token, (start, stop) in zip(prompt.ids, spans, strict=True)
        ]


def with_trained_part_marked(row: Row, tokenizer: PreTrainedTokenizerBase) -> str:
    def shown(ids: Sequence[int]) -> str:
        half = _SHOWN_CHARACTERS // 2
        return re.sub(rf"(?s)^(.{{{half}}}).{{10,}}(.{{{half}}})$", r"\1 ... \2", str(tokenizer.decode(list(ids))))

    runs = groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != IGNORED)
    texts = ((trained, shown([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for trained, text in texts)
