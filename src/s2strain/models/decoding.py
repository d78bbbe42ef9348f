"""Generated ids as text. Only the markers that frame a sequence are dropped, so that users' own tags come out."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np
from transformers import GenerationConfig, PreTrainedTokenizerBase

from .answer_layout import AnswerLayout
from .base import token_ids
from .chat_renderer import CALLING, QUESTION, ChatRenderer
from .languages import is_multilingual, language_codes

IdRows = Sequence[np.ndarray] | Sequence[list[int]] | np.ndarray
_AT_ONCE = 256
_MARKERS = ("decoder_start_token_id", "forced_bos_token_id", "eos_token_id", "pad_token_id")


class Output(NamedTuple):
    text: str
    reasoning: str = ""


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    marked = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)) | marked


def frame_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The special tokens that the tokenizer or its template put around a text."""
    special = special_tokens(tokenizer)
    frame = {getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos", "unk")}
    frame.update(tokenizer("")["input_ids"])
    if is_multilingual(tokenizer):
        frame.update(language_codes(tokenizer).values())
    if "<|startoftranscript|>" in special.values():
        frame.update(number for number, token in special.items() if token.startswith("<|"))
    if tokenizer.chat_template:
        frame.update(tokenizer(_sample_chats(tokenizer), add_special_tokens=False, verbose=False)["input_ids"])
    return frame & special.keys()


def _sample_chats(tokenizer: PreTrainedTokenizerBase) -> str:
    renderer = ChatRenderer(tokenizer)
    exchange = [QUESTION, {"role": "assistant", "content": "b", "reasoning": "c"}]
    chats = [exchange, [{"role": "system", "content": "d"}, *exchange, *exchange]]
    texts = [renderer.probe(chat) for chat in chats]  # type: ignore[arg-type]
    # Of a call only the end, as its other markers tell the reader that it is one.
    call = tokenizer(renderer.probe([QUESTION, CALLING]), add_special_tokens=False, verbose=False)["input_ids"]
    special = special_tokens(tokenizer)
    last = [special[token] for token in call if token in special][-1:]
    return "".join([*texts, *last, renderer.probe([QUESTION], asks=True)])


class TextDecoder:
    """
    Args:
        config: That the sequences were generated with. The special tokens at which it starts and stops are dropped too.
        names_language: Each sequence begins with a language's token, which the tokenizer need not know as one.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: GenerationConfig | None = None, names_language: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._special = special_tokens(tokenizer)
        markers = {token for name in _MARKERS for token in token_ids(getattr(config, name, None))}
        self._frame = frame_tokens(tokenizer) | (self._special.keys() & markers)
        self._tags = self._special.keys() - self._frame
        self._names_language = names_language or is_multilingual(tokenizer)
        self._layout = AnswerLayout.of(ChatRenderer(tokenizer)) if tokenizer.chat_template else None

    def texts(self, ids: IdRows) -> list[str]:
        return [output.text for output in self.outputs(ids)]

    def outputs(self, ids: IdRows) -> Iterator[Output]:
        """Any -100 is left out."""
        for start in range(0, len(ids), _AT_ONCE):
            rows = [row[row >= 0].tolist() for row in map(np.asarray, ids[start : start + _AT_ONCE])]
            if self._layout is None:
                yield from map(Output, self._plain(rows))
            else:
                yield from map(self.of_answer, self._tokenizer.batch_decode(rows))

    def _plain(self, rows: list[list[int]]) -> Iterator[str]:
        for row, text in zip(rows, self._tokenizer.batch_decode(rows, skip_special_tokens=True), strict=True):
            if not self._tags.isdisjoint(row):
                text = str(self._tokenizer.decode(self._without_frame(row)))
            yield text.strip()

    def _without_frame(self, row: list[int]) -> list[int]:
        if self._names_language:
            starts = [getattr(self._tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")]
            first = next((place for place, token in enumerate(row) if token not in starts), 0)
            # The first mBART's labels have their language at the end.
            if row[first] in self._tags and (row[-1] in starts or row[-1] not in self._special):
                row = row[first + 1 :]
        return [token for token in row if token not in self._frame]

    def of_answer(self, text: str) -> Output:
        """From a chat's answer with its special tokens spelt out."""
        # Labels have padding in the place of their prompt.
        text = re.sub(f"^(?:{re.escape(self._tokenizer.pad_token or '')})+", "", text)
        reasoning, answer = self._layout.split(text) if self._layout else ("", text)
        return Output(self._without_markers(answer), self._without_markers(reasoning))

    def _without_markers(self, text: str) -> str:
        """One between two words leaves a space, as in the header of a call."""
        parts = [part for part in self._frame_pattern.split(text) if part]
        gaps = (" " * (before[-1].isalnum() and after[0].isalnum()) for before, after in pairwise(parts))
        return "".join(part + gap for part, gap in zip_longest(parts, gaps, fillvalue="")).strip()

    @cached_property
    def _frame_pattern(self) -> re.Pattern[str]:
        spelt = sorted((self._special[token] for token in self._frame), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spelt)))
