"""Drives a decoder and the search over a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from .decoder import Decoder
from .fixed_processors import FixedProcessors
from .memory import MemoryBudget
from .plan import GenerationPlan
from .rows import Compaction
from .sampling import Sample
from .search import Adjust, Beam, Greedy, Search

# With fixed shapes a finished row saves nothing, so the host asks only this often whether all are done.
_STEPS_BETWEEN_READS = 8


class Decoded(NamedTuple):
    sequences: Tensor
    """(rows x returned, max_length), with the prompts."""
    scores: Tensor


@dataclass(frozen=True)
class Job:
    """The rows to decode. When sampling, each sample is a row.

    Args:
        start: Makes a decoder for some of the rows.
        prompts: (rows, prompt width), of which the first ``padding`` tokens of each row are no part.
        keys: For sampling.
    """

    plan: GenerationPlan
    start: Callable[[np.ndarray], Decoder]
    prompts: Tensor
    padding: Tensor | None = None
    keys: Tensor | None = None

    def search(self, rows: np.ndarray | slice) -> Search:
        config, prompts = self.plan.search, self.prompts[rows]
        if self.keys is not None:
            return Sample(config, prompts, self.keys[rows], self.plan.warpers)
        return (Greedy if config.beams == 1 else Beam)(config, prompts)


def _advance(decoder: Decoder, search: Search, adjust: Adjust, index: int, position: Tensor) -> None:
    logits = decoder.step(search.tokens, index, position)
    if (parents := search.advance(logits, adjust, position + 1)) is not None:
        decoder.follow(parents)


def _processing(plan: GenerationPlan, length: int, padding: Tensor | None) -> Adjust:
    def adjust(tokens: Tensor, scores: Tensor) -> Tensor:
        # Not through upstream's list, which inspects each processor's signature at every step.
        for processor in plan.processors:
            seen = tokens[:, :length]
            if padding is not None and isinstance(processor, RepetitionPenaltyLogitsProcessor):
                # Padding is often the end token. In its place, the row's first token counts once more, to no effect.
                first = padding.repeat_interleave(plan.search.beams).unsqueeze(1)
                seen = seen.gather(1, torch.arange(length, device=seen.device).maximum(first))
            scores = processor(seen, scores)
        return scores

    return adjust


def decode(job: Job, memory: MemoryBudget | None) -> Decoded:
    """Finished rows leave the batch, at one host read a step."""
    config, size = job.plan.search, len(job.prompts)
    sequences = job.prompts.new_full((size, config.returned, config.max_length), config.pad_token)
    result = Decoded(sequences, torch.zeros(size, config.returned, device=sequences.device))
    waiting, at_once = np.arange(size), size
    while len(waiting):
        rows, waiting = waiting[:at_once], waiting[at_once:]
        if len(deferred := _decode_rows(job, rows, result, memory)):
            waiting, at_once = np.concatenate([deferred, waiting]), max(len(rows) // 2, memory.rows if memory else 1)
    return Decoded(*(part.flatten(0, 1) for part in result))


def _decode_rows(job: Job, rows: np.ndarray, result: Decoded, memory: MemoryBudget | None) -> np.ndarray:
    """Fill ``result`` for ``rows``. Returns those that must start again because the outputs outgrew the budget."""
    config, device = job.plan.search, job.prompts.device
    decoder, search = job.start(rows), job.search(rows)
    padding = None if job.padding is None else job.padding[rows]
    positions = torch.arange(config.max_length, device=device)
    deferred = [rows[:0]]
    for index in range(config.prompt_width - 1, config.max_length - 1):
        _advance(decoder, search, _processing(job.plan, index + 1, padding), index, positions[index : index + 1])
        live = ~search.done.cpu().numpy()
        room = len(rows)
        if memory is not None and live.any() and (generated := decoder.growth(index + 1)) is not None:
            room = memory.room(decoder.held_tokens, generated)
        if len(rows) <= room and (~live).sum() < max(decoder.idle_share * len(rows), 1):
            continue
        places = torch.from_numpy(np.stack([np.flatnonzero(~live), rows[~live]])).to(device)
        for whole, part in zip(result, search.best(), strict=True):
            whole[places[1]] = part[places[0]]
        excess = np.flatnonzero(live)[room:]
        deferred.append(rows[excess])
        live[excess] = False
        if not live.any():
            break
        compaction = Compaction.keeping(live, device)
        rows, padding = rows[compaction.kept], None if padding is None else compaction(padding)
        decoder.compact(compaction)
        search.compact(compaction)
    return np.concatenate(deferred)


def decode_fixed(job: Job, vocabulary: int, flush: Callable[[], None]) -> Decoded:
    """As ``decode``, for a compiler: every step is the same graph. The result is on the host."""
    config, device = job.plan.search, job.prompts.device
    processors = FixedProcessors(job.plan, vocabulary, device)
    decoder, search = job.start(np.arange(len(job.prompts))), job.search(slice(None))
    flush()
    for index in range(config.prompt_width - 1, config.max_length - 1):
        position = torch.tensor([index]).to(device)
        _advance(decoder, search, processors.at(index + 1, position + 1), index, position)
        flush()
        if index % _STEPS_BETWEEN_READS == _STEPS_BETWEEN_READS - 1 and search.done.cpu().all():
            break
    sequences, scores = search.best()
    return Decoded(sequences.cpu().flatten(0, 1), scores.cpu().flatten() if config.scored else scores)
