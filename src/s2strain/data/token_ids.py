"""Texts into token ids, in groups of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


def groups(items: Iterable[T], size: Callable[[T], int], room: int, most: int | None = None) -> Iterator[list[T]]:
    """Runs of items that end once their sizes pass ``room``, or at ``most`` items."""
    group, used = [], 0
    for item in items:
        group.append(item)
        used += size(item)
        if len(group) == most or used > room:
            yield group
            group, used = [], 0
    yield from [group] if group else []


def encode(
    tokenizer: PreTrainedTokenizerBase, side: str, texts: list[str], limit: int
) -> tuple[list[list[int]], list[int]]:
    """The ids, and the rows that were truncated. One token more than the limit shows which."""

    def ids(texts: list[str], most: int) -> list[list[int]]:
        if not texts:
            return []
        return tokenizer(**{side: texts}, truncation=True, max_length=most, return_attention_mask=False)["input_ids"]

    rows = ids(texts, limit + 1)
    long = [number for number, row in enumerate(rows) if len(row) > limit]
    for number, row in zip(long, ids([texts[number] for number in long], limit), strict=True):
        rows[number] = row
    return rows, long
