"""Logits processors for a compiler. transformers' own branch on the length, which would make each step a new graph."""

import torch
from torch import Tensor

from ..models import NotApplicable
from .plan import GenerationPlan
from .search import Adjust

# These overwrite some scores, depending on the position alone. They run on the host, on a row of markers.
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
_UNTOUCHED = 1.0


def check_fixed_shapes(plan: GenerationPlan) -> None:
    if plan.config.do_sample:
        raise NotApplicable("sampling has no form with fixed shapes")
    for processor in plan.processors:
        if type(processor).__name__ not in _BY_POSITION | _ON_DEVICE:
            raise NotApplicable(f"{type(processor).__name__} has no form with fixed shapes")
    if any(len(word) > 1 for word in plan.config.bad_words_ids or ()):
        raise NotApplicable("bad words of several tokens have no form with fixed shapes")


class FixedProcessors:
    def __init__(self, plan: GenerationPlan, vocabulary: int, device: torch.device) -> None:
        self._config = plan.config
        self._by_position = [part for part in plan.processors if type(part).__name__ in _BY_POSITION]
        self._vocabulary, self._device = vocabulary, device

    def at(self, length: int, length_on_device: Tensor) -> Adjust:
        overwritten = torch.full((1, self._vocabulary), _UNTOUCHED)
        for processor in self._by_position:
            overwritten = processor(torch.zeros(1, length, dtype=torch.long), overwritten)

        def adjust(tokens: Tensor, scores: Tensor) -> Tensor:
            steps = torch.arange(tokens.shape[1], device=self._device)
            if (penalty := self._config.repetition_penalty) not in (None, 1):
                seen = self._mark(tokens, (steps < length_on_device).expand_as(tokens))
                scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
            if size := self._config.no_repeat_ngram_size:
                scores = scores.masked_fill(self._repeats(tokens, steps, length_on_device, size), -torch.inf)
            if self._by_position:
                values = overwritten.to(self._device)
                scores = torch.where(values == _UNTOUCHED, scores, values)
            return scores.log_softmax(-1) if self._config.renormalize_logits else scores

        return adjust

    def _mark(self, tokens: Tensor, where: Tensor) -> Tensor:
        counts = torch.zeros(len(tokens), self._vocabulary, device=self._device)
        return counts.scatter_add(1, tokens, where.float()) > 0

    def _repeats(self, tokens: Tensor, steps: Tensor, length: Tensor, size: int) -> Tensor:
        """The tokens that have already followed the last ``size - 1``."""
        matches = ((steps >= size - 1) & (steps < length)).expand_as(tokens)
        for back in range(1, size):
            matches = matches & (tokens.roll(back, 1) == tokens.index_select(1, (length - back).clamp(min=0)))
        return self._mark(tokens, matches)
