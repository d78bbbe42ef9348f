"""Logits processors for a graph. transformers' own branch on the length, which would make each step a new one."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from transformers import (
    LogitNormalization,
    LogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from ..errors import checking_input
from ..models import NotApplicable
from .plan import GenerationPlan

# These overwrite some scores, depending on the position alone. They run beforehand, on a row of markers.
_BY_POSITION = {
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
    "SuppressTokensLogitsProcessor",
}
# transformers applies the first two before those above, and the last after them.
_ON_DEVICE = {"RepetitionPenaltyLogitsProcessor", "NoRepeatNGramLogitsProcessor", "LogitNormalization"}
# These neither branch nor read anything back, so they serve as they are.
_WARPERS = {f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "MinP")}
_UNTOUCHED = 1.0


def check_fixed_shapes(plan: GenerationPlan) -> None:
    for processor in (*plan.processors, *plan.warpers):
        if type(processor).__name__ not in _BY_POSITION | _ON_DEVICE | _WARPERS:
            raise NotApplicable(f"{type(processor).__name__} has no form with fixed shapes")
    if any(len(word) > 1 for word in plan.config.bad_words_ids or ()):
        raise NotApplicable("bad words of several tokens have no form with fixed shapes")


def _overwritten(
    processors: Sequence[LogitsProcessor], first: int, stop: int, vocabulary: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The distinct rows of markers, and which of them applies after each number of tokens."""
    rows: list[Tensor] = []

    @cache
    def number_at(length: int) -> int:
        row = torch.full((1, vocabulary), _UNTOUCHED, device=device)
        with checking_input():
            for processor in processors:
                row = processor(torch.zeros(1, length, dtype=torch.long, device=device), row)
        for number, known in enumerate(rows):
            if torch.equal(row, known):
                return number
        rows.append(row)
        return len(rows) - 1

    def numbers(low: int, high: int) -> list[int]:
        # Tokens are forced only at the first two lengths and the last. Between them, a ban that ends stays ended.
        if high - low <= 1 or (first + 2 <= low and high < stop and number_at(low) == number_at(high - 1)):
            return [number_at(low)] * (high - low)
        return numbers(low, (low + high) // 2) + numbers((low + high) // 2, high)

    which = torch.tensor([0] * first + numbers(first, stop))
    return torch.cat(rows), which


def _mark(tokens: Tensor, where: Tensor, scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_add_(1, tokens, where.to(scores.dtype)) > 0


def without_repeats(tokens: Tensor, length: Tensor, padding: Tensor | None, size: int, scores: Tensor) -> Tensor:
    """Bans the tokens that have already followed the last ``size - 1``. Unlike upstream's, it leaves padding out."""
    steps = torch.arange(tokens.shape[1], device=tokens.device)
    first_end: Tensor | int = size - 1
    if padding is not None:
        first_end = padding + first_end
    matches = ((steps >= first_end) & (steps < length)).expand_as(tokens)
    for back in range(1, size):
        matches = matches & (tokens.roll(back, 1) == tokens.index_select(1, (length - back).clamp(min=0)))
    return scores.masked_fill(_mark(tokens, matches, scores), -torch.inf)


class FixedProcessors:
    """``own_device`` is where the plan's processors keep their tensors."""

    def __init__(self, plan: GenerationPlan, vocabulary: int, device: torch.device, own_device: torch.device) -> None:
        search = plan.search
        parts = plan.processors
        self._penalties = [part.penalty for part in parts if isinstance(part, RepetitionPenaltyLogitsProcessor)]
        self._ngram_sizes = [part.ngram_size for part in parts if isinstance(part, NoRepeatNGramLogitsProcessor)]
        self._normalises = any(isinstance(part, LogitNormalization) for part in parts)
        self._steps = torch.arange(search.max_length, device=device)
        self._overwritten = None
        by_position = [part for part in parts if type(part).__name__ in _BY_POSITION]
        if by_position:
            found = _overwritten(by_position, search.prompt_width, search.max_length, vocabulary, own_device)
            self._overwritten = [each.to(device) for each in found]

    def __call__(self, length: Tensor, padding: Tensor | None, tokens: Tensor, scores: Tensor) -> Tensor:
        """Of ``tokens``, the first ``length`` are known, and the first ``padding`` of each row are no part."""
        for penalty in self._penalties:
            known = self._steps < length
            if padding is not None:
                known = known & (self._steps >= padding)
            seen = _mark(tokens, known.expand_as(tokens), scores)
            scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        for size in self._ngram_sizes:
            scores = without_repeats(tokens, length, padding, size, scores)
        if self._overwritten is not None:
            rows, which = self._overwritten
            values = rows.index_select(0, which.index_select(0, length))
            scores = torch.where(values == _UNTOUCHED, scores, values)
        if self._normalises:
            scores = scores.log_softmax(-1)
        return scores
