"""Texts into token ids, with memory that grows neither with their number nor with their length."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
# A tokenizer takes about 200 bytes for each character, so a long text is given to it in parts.
_PART = 2**13
_OVERLAP = 200
# Texts are cut only here, since within a word the first tokens can depend on the last letters.
_WORD_END = re.compile(r"(?<=[^\W_])[ \t\n，、。]")
# Unigram breaks ties by a score that it sums from the last space on, so a text's end must begin at one.
_SPACE_AFTER_WORD = re.compile(r"(?<=[^\W_]) ")


def groups(items: Iterable[T], size: Callable[[T], int], room: int, most: int | None = None) -> Iterator[list[T]]:
    """Runs of items that end once their sizes pass ``room``, or at ``most`` items."""
    group = []
    used = 0
    for item in items:
        group.append(item)
        used += size(item)
        if len(group) == most or used > room:
            yield group
            group = []
            used = 0
    if group:
        yield group


def _word_end(text: str, start: int, pattern: re.Pattern[str] = _WORD_END) -> int:
    """The first from ``start`` on, or a place beyond the text."""
    found = pattern.search(text, start)
    return found.start() if found else len(text) + 1


def _whole_words(text: str, size: int, from_end: bool) -> str:
    """Within the first or last ``size`` characters."""
    if from_end:
        return text[_word_end(text, len(text) - size, _SPACE_AFTER_WORD) :]
    return text[: max((found.start() for found in _WORD_END.finditer(text, 0, size)), default=0)]


def enough_for(count: int, text: str, tokenise: Callable[[str], list[int]], from_end: bool = False) -> str:
    """A part of the text that has its first ``count`` tokens, or its last. A short text stays whole.

    The part grows until more words no longer change those tokens.
    """
    size = max(_PART, 4 * count)
    last_part = ""
    last_ids: list[int] = []
    while 4 * size < len(text):
        part = _whole_words(text, size, from_end)
        size *= 2
        if part == last_part:
            continue
        ids = tokenise(part)
        ids = ids[-count:] if from_end else ids[:count]
        if len(ids) == count and ids == last_ids:
            return part
        last_part = part
        last_ids = ids
    return text


def token_starts(text: str, spans: Callable[[str], list[tuple[int, int]]]) -> Iterator[int]:
    """Where each token begins. Each part is tokenised with some words of its neighbours, whose tokens are dropped."""
    left = 0
    begin = 0
    while begin <= len(text):
        next_left = _word_end(text, begin + _PART)
        end = _word_end(text, next_left + _OVERLAP)
        right = _word_end(text, end + _OVERLAP)
        yield from (left + start for start, _ in spans(text[left:right]) if begin <= left + start < end)
        left = next_left
        begin = end


def encode(
    tokenizer: PreTrainedTokenizerBase, side: str, texts: list[str], limit: int, loses_middle: bool = False
) -> tuple[list[list[int]], list[int]]:
    """The ids, and the rows that were truncated. One token more than the limit shows which."""

    def plain_ids(text: str) -> list[int]:
        return tokenizer(**{side: text}, add_special_tokens=False, verbose=False)["input_ids"]

    def ids(texts: list[str], most: int) -> list[list[int]]:
        if not texts:
            return []
        return tokenizer(**{side: texts}, truncation=True, max_length=most, return_attention_mask=False)["input_ids"]

    def first_and_last(text: str) -> list[int]:
        last = limit // 2
        parts = enough_for(limit, text, plain_ids), enough_for(limit, text, plain_ids, from_end=True)
        # A short text is both of them.
        whole = tokenizer(**{side: list(dict.fromkeys(parts))}, return_attention_mask=False, verbose=False)["input_ids"]
        return whole[0][: limit - last] + whole[-1][len(whole[-1]) - last :]

    from_end = tokenizer.truncation_side == "left"
    shortened = texts
    # The sentencepiece library sums over the whole text, so there the last tokens depend on all before them.
    if tokenizer.is_fast or not from_end:
        shortened = [enough_for(limit + 1, text, plain_ids, from_end) for text in texts]
    rows = ids(shortened, limit + 1)
    long = [number for number, row in enumerate(rows) if len(row) > limit]
    if loses_middle:
        cut = [first_and_last(texts[number]) for number in long]
    else:
        cut = ids([shortened[number] for number in long], limit)
    for number, row in zip(long, cut, strict=True):
        rows[number] = row
    return rows, long
