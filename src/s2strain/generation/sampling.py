"""Sampling whose random numbers are a function of the seed, the row, the step and the token, and of nothing else."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..types import Inputs
from .rows import Compaction
from .search import GreedySearch, SearchConfig

# SplitMix64's constants, as signed integers.
_STEP, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
# transformers keeps the tokens that tie with the k-th, which in half precision is common.
_ROOM_FOR_TIES = 16


def sample_keys(inputs: Inputs, samples: int, seed: int) -> Tensor:
    """One for each sample of each row, from the row's input without its padding."""
    name = next(name for name in ("input_ids", *inputs) if isinstance(inputs.get(name), Tensor) and "mask" not in name)
    values = inputs[name].cpu()
    mask = inputs.get("attention_mask")
    is_masked = mask is not None and mask.shape == values.shape
    real = inputs["attention_mask"].cpu().bool() if is_masked else values != 0
    values = values.float() if values.is_floating_point() else values.long()
    keys = [
        hashlib.shake_128(f"{seed}:".encode() + row[kept].numpy().tobytes()).digest(8 * samples)
        for row, kept in zip(values, real, strict=True)
    ]
    return torch.from_numpy(np.frombuffer(b"".join(keys), "<i8").copy())


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        bits = (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(bits).mul_(factor)
    return bits


def _gumbel_noise(keys: Tensor, step: Tensor, tokens: Tensor) -> Tensor:
    bits = _mixed(_mixed(keys + step * _STEP).unsqueeze(1) + tokens * _STEP)
    uniform = ((bits >> 33).bitwise_and_(2**31 - 1).float().add_(0.5) / 2**31).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


class SamplingSearch(GreedySearch):
    """Takes the best token after adding Gumbel noise. Unlike a search of the running sum, that hardly ever turns on
    the last digits of the logits, which differ with the batch's shape.

    Args:
        warpers: They get only the best ``config.top_k`` tokens' scores, if that is set.
    """

    def __init__(self, config: SearchConfig, prompts: Tensor, keys: Tensor, warpers: Sequence[LogitsProcessor]) -> None:
        super().__init__(config, prompts)
        self._keys = keys.to(prompts.device)
        self._warpers = warpers

    def choose(self, scores: Tensor, position: Tensor) -> Tensor:
        if self.config.top_k:
            scores, tokens = scores.topk(min(self.config.top_k + _ROOM_FOR_TIES, scores.shape[1]))
        else:
            tokens = torch.arange(scores.shape[1], device=scores.device).unsqueeze(0)
        for warper in self._warpers:
            scores = warper(self.tokens.squeeze(1), scores)
        best = _gumbel_noise(self._keys, position - self.config.prompt_width, tokens).add_(scores).argmax(-1)
        if not self.config.top_k:
            return best
        return tokens.gather(1, best.unsqueeze(1)).squeeze(1)

    def compact(self, compaction: Compaction) -> None:
        super().compact(compaction)
        self._keys = compaction(self._keys)
