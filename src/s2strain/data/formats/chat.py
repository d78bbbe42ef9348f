"""A conversation as rows of tokens, with labels over its answers alone."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby

from transformers import PreTrainedTokenizerBase

from ...models.answer_layout import shared_start
from ...models.chat_template import Prompt
from ...models.decoding import TextDecoder
from ...reasoning import CLOSE, OPEN
from ...types import IGNORED, Message, Row
from ..example import Example
from ..messages import ASSISTANT, USER, is_plain, is_trained, size_of_turn
from ..row_format import Cells, RowFormat, Tally
from .chat_prompts import FittedPrompt, TemplateWithLimit

# A character for private use, which shows where a template puts a text.
_MARK = "\U000f5253"
_SHOWN_CHARACTERS = 400
# A prompt's last marker may begin as an answer does.
_MARKER_CHARACTERS = 20
_Span = tuple[int, int]


def share_positions(max_source: int, max_target: int, room: int) -> tuple[int, int]:
    """The prompt and the answer lie in one row. Either may have half of it, and more if the other needs less."""
    source = min(max_source, max(room - max_target, room // 2))
    return source, min(max_target, room - source)


class ChatFormat(RowFormat):
    @cached_property
    def _template(self) -> TemplateWithLimit:
        return TemplateWithLimit(self.tokenizer, self.options)

    @cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self.tokenizer)

    @property
    def identity(self) -> object:
        return super().identity, self.tokenizer.chat_template

    def prompts(self, examples: list[Example], tally: Tally) -> tuple[list[list[int]], list[int]]:
        """The ids, and the rows that were truncated."""
        prompts = [self._last_prompt(self._turns(example), example, tally) for example in examples]
        return [each.ids for each in prompts], [row for row, each in enumerate(prompts) if each.truncated]

    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        make = self._scored_rows if self.options.keep_texts else self._training_rows
        rows = [row for example in examples for row in make(example, tally)]
        columns = {"input_ids": [ids for ids, _ in rows]}
        if examples[0].references:
            columns["labels"] = [labels for _, labels in rows]
        return columns

    def references(self, example: Example) -> list[str] | None:
        """A call of a tool is scored as the template writes it."""
        if example.answer is None or "tool_calls" not in example.answer:
            return example.references
        prompt = self._template.prompt(self._turns(example), example.tools, example.where)
        return [self._decoder.of_answer(self._template.answer(prompt, self._answer(example))).text]

    def target_ids(self, target: str) -> list[int]:
        prompt = self._template.prompt([{"role": USER, "content": "a"}])
        answer = self._template.with_reasoning_apart({"role": ASSISTANT, "content": target.strip()})
        return self._template.ids_after(prompt.text, self._template.answer(prompt, answer)) + self._template.end.ids

    def _turns(self, example: Example) -> list[Message]:
        turns = example.turns or [{"role": USER, "content": example.source}]
        return [self._with_prefix(self._template.with_reasoning_apart(turn)) for turn in turns]

    def _with_prefix(self, turn: Message) -> Message:
        """Always a new object, as turns are told apart by that."""
        prefix = self.options.prefix if turn["role"] == USER else ""
        return {**turn, "content": prefix + turn["content"]}

    def _answer(self, example: Example) -> Message:
        plain: Message = {"role": ASSISTANT, "content": (example.references or [""])[0].strip()}
        return self._template.with_reasoning_apart(example.answer or plain)

    def _last_prompt(self, turns: list[Message], example: Example, tally: Tally) -> FittedPrompt:
        prompt = self._template.fitted(turns, example)
        tally.counts[f"prompt(s) truncated to {self.options.max_source} tokens"] += prompt.truncated
        tally.unknown["source"].add(self.tokenizer, [prompt.ids], [example.source])
        return prompt

    def _scored_rows(self, example: Example, tally: Tally) -> Iterator[tuple[list[int], list[int]]]:
        """Evaluation generates the last answer, so all before it is the prompt."""
        prompt = self._last_prompt(self._turns(example), example, tally)
        answer = self._answer(example)
        ids = self._answer_ids(prompt, answer, tally) if size_of_turn(answer) else []
        yield prompt.ids + ids, [IGNORED] * len(prompt.ids) + ids

    def _training_rows(self, example: Example, tally: Tally) -> Iterator[tuple[list[int], list[int]]]:
        """An answer that a later one's prompt drops, cuts or rewrites gets a row of its own."""
        turns = [*self._turns(example), self._answer(example)]
        last = len(turns) - 1
        waiting = {id(turn): place for place, turn in enumerate(turns) if is_trained(turn) and size_of_turn(turn)}
        waiting[id(turns[last])] = last
        while waiting:
            _, place = waiting.popitem()
            if place == last:
                prompt = self._last_prompt(turns[:place], example, tally)
            else:
                prompt = self._template.fitted(turns[:place], example)
            answer = self._answer_ids(prompt, turns[place], tally)
            if not answer:
                continue
            tally.counts["added for earlier answers that the later prompt lacks or rewrites"] += place != last
            if self.options.row_rules == 1:
                earlier = [turn for turn in prompt.rendered.turns if is_trained(turn)]
                waiting.clear()
            else:
                earlier = [turn for turn in prompt.rendered.turns if id(turn) in waiting]
            spans = self._spans(prompt.rendered, earlier)
            for turn in spans:
                waiting.pop(turn, None)
            yield prompt.ids + answer, self._labels(prompt, spans.values()) + answer

    def _answer_ids(self, prompt: FittedPrompt, answer: Message, tally: Tally) -> list[int]:
        """Empty if the row is left out."""
        text = self._template.answer(prompt.rendered, answer)
        ids = self._template.ids_after(prompt.rendered.text, text)
        tally.unknown["target"].add(self.tokenizer, [ids], [text])
        end = self._template.end_of(answer).ids
        most = min(self.options.max_target, self.options.positions - len(prompt.ids))
        if len(ids) + len(end) <= most:
            return ids + end
        if self.options.skips_long:
            tally.counts[self._left_out] += 1
            return []
        tally.counts[f"answer(s) truncated to {min(self.options.max_target, self.options.positions)} tokens"] += 1
        if self.options.row_rules == 1:
            return ids[: max(most - len(end), 0)] + end
        # With an end token, it would teach the model to stop in the middle.
        return (ids + end)[:most]

    @property
    def _left_out(self) -> str:
        if self.options.max_target < self.options.positions:
            return f"left out for an answer over {self.options.max_target:,} tokens"
        return f"left out for not fitting in the model's {self.options.positions:,} positions"

    def _spans(self, prompt: Prompt, answers: list[Message]) -> dict[int, _Span]:
        """Where the prompt has each of these turns, by its ``id``."""
        spans = self._marked_spans(prompt, {id(turn) for turn in answers if is_plain(turn)})
        others = {id(turn) for turn in answers if not is_plain(turn)}
        for place, turn in enumerate(prompt.turns):
            span = self._found_span(prompt, place) if id(turn) in others else None
            if span is not None:
                spans[id(turn)] = span
        return spans

    def _marked_spans(self, prompt: Prompt, wanted: set[int]) -> dict[int, _Span]:
        """Many templates do not say which of their text is an answer, so marks show it."""
        if not wanted:
            return {}
        marked = [turn.copy() for turn in prompt.turns]
        places = [place for place, turn in enumerate(prompt.turns) if id(turn) in wanted]
        for place in places:
            marked[place]["content"] = f"{_MARK}{marked[place]['content']}{_MARK}"
        pieces = self._template.prompt(marked, prompt.tools, prompt.where).text.split(_MARK)
        if "".join(pieces) != prompt.text or len(pieces) != 2 * len(places) + 1:
            return {}
        edges = list(accumulate(map(len, pieces)))
        return {
            id(prompt.turns[place]): self._with_end(prompt, (start, stop), prompt.turns[place])
            for place, start, stop in zip(places, edges[::2], edges[1::2], strict=False)
        }

    def _found_span(self, prompt: Prompt, place: int) -> _Span | None:
        """Of a turn with calls or reasoning, if the prompt has it as it would be written as an answer."""
        turn = prompt.turns[place]
        own = self._template.prompt(prompt.turns[:place], prompt.tools, prompt.where)
        text = self._template.answer(own, turn)
        if "reasoning" not in turn and text.partition(CLOSE)[0].strip() in ("", OPEN):
            # Templates have an empty block of reasoning in the last answer alone.
            text = text.partition(CLOSE)[2].lstrip()
        begin = len(shared_start(own.text, prompt.text))
        start = prompt.text.find(text, max(begin - _MARKER_CHARACTERS, 0), begin + len(text) + 4 * _MARKER_CHARACTERS)
        return None if start < 0 else self._with_end(prompt, (start, start + len(text)), turn)

    def _with_end(self, prompt: Prompt, span: _Span, answer: Message) -> _Span:
        start, stop = span
        end = self._template.end_of(answer).text
        if start < stop and prompt.text.startswith(end, stop):
            stop += len(end)
        return start, stop

    def _labels(self, prompt: FittedPrompt, spans: Collection[_Span]) -> list[int]:
        if not spans:
            return [IGNORED] * len(prompt.ids)
        trained = bytearray(len(prompt.rendered.text))
        for start, stop in spans:
            trained[start:stop] = b"\1" * (stop - start)
        places = zip(prompt.ids, self._template.spans(prompt.rendered.text), strict=True)
        return [token if any(trained[min(start, stop - 1) : stop]) else IGNORED for token, (start, stop) in places]


def with_trained_part_marked(row: Row, tokenizer: PreTrainedTokenizerBase) -> str:
    def shown(ids: Sequence[int]) -> str:
        half = _SHOWN_CHARACTERS // 2
        return re.sub(rf"(?s)^(.{{{half}}}).{{10,}}(.{{{half}}})$", r"\1 ... \2", str(tokenizer.decode(list(ids))))

    runs = groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != IGNORED)
    texts = ((trained, shown([token for token, _ in run])) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for trained, text in texts)
