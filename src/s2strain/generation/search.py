"""Greedy and beam search that choose as ``model.generate`` does.

A row's result never depends on the other rows, so finished rows may be dropped. They may also stay, where shapes must
not change. A step can be captured as a graph: it writes in place, reads nothing back, and its position is a tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .maxima import best_token, best_tokens
from .rows import Compaction

# transformers' score for "no hypothesis". It is finite, so it outranks a forbidden token.
_NO_SCORE = -1e9

Adjust = Callable[[Tensor, Tensor], Tensor]
"""(tokens so far, scores) -> scores, both with one row for each beam: the logits processors."""


@dataclass(frozen=True)
class SearchConfig:
    prompt_width: int
    max_length: int
    eos_tokens: tuple[int, ...]
    pad_token: int
    beams: int
    returned: int
    length_penalty: float
    early_stopping: bool | str
    top_k: int | None = None
    scored: bool = False
    """Whether a search without beams keeps scores too, which costs it a softmax for each token."""


class Search(ABC):
    def __init__(self, config: SearchConfig, prompts: Tensor) -> None:
        self.config = config
        rows, width = prompts.shape
        padded = torch.nn.functional.pad(prompts, (0, config.max_length - width), value=config.pad_token)
        self.tokens = padded.unsqueeze(1).repeat(1, config.beams, 1)
        self.done = torch.zeros(rows, dtype=torch.bool, device=prompts.device)
        self._eos = torch.tensor(config.eos_tokens or (-1,)).to(prompts.device)

    @abstractmethod
    def advance(self, logits: Tensor, adjust: Adjust, position: Tensor) -> Tensor | None:
        """Choose the tokens at ``position``. Returns the beam that each beam continues, if they can differ."""

    @abstractmethod
    def best(self) -> tuple[Tensor, Tensor]:
        """The sequences to return, (rows, returned, max_length), and their scores; final once a row is done or full."""

    def compact(self, compaction: Compaction) -> None:
        self.tokens = compaction(self.tokens)
        self.done = compaction(self.done)

    def _is_end(self, tokens: Tensor) -> Tensor:
        if len(self._eos) == 1:
            return tokens == self._eos
        return (tokens.unsqueeze(-1) == self._eos).any(-1)


class GreedySearch(Search):
    """A sequence's score is the log-probability that the model gives it, over its length to the ``length_penalty``."""

    def __init__(self, config: SearchConfig, prompts: Tensor) -> None:
        super().__init__(config, prompts)
        self._total = torch.zeros(len(prompts), 1, device=prompts.device)
        self._length = torch.zeros(len(prompts), 1, device=prompts.device)

    def choose(self, scores: Tensor, position: Tensor) -> Tensor:
        return best_token(scores)

    def advance(self, logits: Tensor, adjust: Adjust, position: Tensor) -> None:
        raw = logits.squeeze(1).float()
        log_probs = raw.log_softmax(-1) if self.config.scored else None
        chosen = self.choose(adjust(self.tokens.squeeze(1), raw), position)
        if log_probs is not None:
            self._total += log_probs.gather(1, chosen.unsqueeze(1)).masked_fill_(self.done.unsqueeze(1), 0)
            self._length += (~self.done).float().unsqueeze(1)
        self.tokens.index_copy_(2, position, chosen.masked_fill_(self.done, self.config.pad_token).view(-1, 1, 1))
        self.done |= self._is_end(chosen)

    def best(self) -> tuple[Tensor, Tensor]:
        if not self.config.scored:
            return self.tokens, self._total
        return self.tokens, self._total / self._length**self.config.length_penalty

    def compact(self, compaction: Compaction) -> None:
        super().compact(compaction)
        if self.config.scored:
            self._total = compaction(self._total)
            self._length = compaction(self._length)


def _pick(sequences: Tensor, beams: Tensor) -> Tensor:
    return sequences.gather(1, beams.unsqueeze(-1).expand(-1, -1, sequences.shape[-1]))


class BeamSearch(Search):
    def __init__(self, config: SearchConfig, prompts: Tensor) -> None:
        super().__init__(config, prompts)
        # The beams start alike, so only the first may have children.
        first_scores = [0.0] + [_NO_SCORE] * (config.beams - 1)
        self._scores = torch.tensor([first_scores] * len(prompts), dtype=torch.float32).to(prompts.device)
        self._finished = self.tokens.clone()
        self._finished_scores = torch.full_like(self._scores, _NO_SCORE)
        # Enough candidates that a full set runs on even if every beam ends in every possible way.
        self._candidates = max(2, 1 + len(config.eos_tokens)) * config.beams
        generated = [max(position + 1 - config.prompt_width, 1) for position in range(config.max_length)]
        divisors = [float(length) ** config.length_penalty for length in generated]
        best_case = divisors
        if config.early_stopping == "never" and config.length_penalty > 0:
            best_case = [divisors[-1]] * len(divisors)
        self._divisors = torch.tensor([divisors, best_case], dtype=torch.float32).T.contiguous().to(prompts.device)

    def advance(self, logits: Tensor, adjust: Adjust, position: Tensor) -> Tensor:
        rows, beams, vocabulary = logits.shape
        raw = logits.flatten(0, 1).float().contiguous()
        log_probs = adjust(self.tokens.flatten(0, 1), torch.log_softmax(raw, -1, out=raw))
        # A row's best candidates are among each of its beams' best, so only those get the running score added.
        each = min(self._candidates, vocabulary)
        gains, options = best_tokens(log_probs, each)
        scores, picks = (gains.view(rows, beams, each) + self._scores.unsqueeze(-1)).flatten(1).topk(self._candidates)
        parents = picks // each
        tokens = options.view(rows, -1).gather(1, picks)
        sequences = _pick(self.tokens, parents).index_copy_(2, position, tokens.unsqueeze(2))
        ends = self._is_end(tokens) | (position == self.config.max_length - 1)
        divisor, best_case = self._divisors.index_select(0, position)[0]

        # Only a candidate that would have been a beam may finish.
        arrivals = (scores[:, :beams] / divisor).masked_fill_(~ends[:, :beams] | self.done.unsqueeze(1), _NO_SCORE)
        finished_scores, kept = torch.cat([self._finished_scores, arrivals], 1).topk(beams)
        self._finished_scores.copy_(finished_scores)
        self._finished.copy_(_pick(torch.cat([self._finished, sequences[:, :beams]], 1), kept))

        scores, running = scores.add_(ends.float(), alpha=_NO_SCORE).topk(beams)
        self._scores.copy_(scores)
        self.tokens.copy_(_pick(sequences, running))

        worst = finished_scores[:, -1]
        self.done |= ~(scores[:, 0] / best_case > worst)
        if self.config.early_stopping is True:
            self.done |= worst > _NO_SCORE
        return parents.gather(1, running)

    def best(self) -> tuple[Tensor, Tensor]:
        return self._finished[:, : self.config.returned], self._finished_scores[:, : self.config.returned]

    def compact(self, compaction: Compaction) -> None:
        super().compact(compaction)
        self._scores = compaction(self._scores)
        self._finished = compaction(self._finished)
        self._finished_scores = compaction(self._finished_scores)
