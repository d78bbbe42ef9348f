"""Drives a decoder and the search over a batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from .decoder import Decoder
from .fixed_processors import FixedProcessors, without_repeats
from .memory import MemoryBudget
from .pace import Lazy, Pace
from .plan import GenerationPlan
from .rows import Compaction, some_rows
from .sampling import Sample
from .search import Beam, Greedy, Search


class Decoded(NamedTuple):
    sequences: Tensor
    """(rows x returned, max_length), with the prompts."""
    scores: Tensor


@dataclass(frozen=True)
class Job:
    """The rows to decode. When sampling, each sample is a row.

    Args:
        start: Makes a decoder for some of the rows.
        processors: In the place of the plan's, for a pace with fixed shapes.
        prompts: (rows, prompt width), of which the first ``padding`` tokens of each row are no part.
        keys: For sampling.
    """

    plan: GenerationPlan
    start: Callable[[np.ndarray], Decoder]
    pace: Pace
    processors: FixedProcessors | None
    prompts: Tensor
    padding: Tensor | None = None
    keys: Tensor | None = None

    def search(self, rows: np.ndarray) -> Search:
        config, prompts = self.plan.search, some_rows(self.prompts, rows)
        if self.keys is not None:
            return Sample(config, prompts, self.keys[rows], self.plan.warpers)
        return (Greedy if config.beams == 1 else Beam)(config, prompts)


class Step:
    """One more token for each row. With fixed shapes, a call is the same operators on the same buffers each time."""

    def __init__(self, job: Job, rows: np.ndarray) -> None:
        self._job, self.decoder, self.search = job, job.start(rows), job.search(rows)
        self._padding = None if job.padding is None else job.padding[rows]
        self._position = torch.tensor([job.plan.search.prompt_width - 1]).to(job.prompts.device)

    def prepare(self, index: int) -> None:
        self._length = index + 1
        self.decoder.prepare(index)

    def __call__(self) -> None:
        logits = self.decoder.step(self.search.tokens, self._position)
        self._position += 1
        padding, beams, fixed = self._padding, self._job.plan.search.beams, self._job.processors
        if padding is not None:
            padding = padding[:, None, None].expand(-1, beams, 1).flatten(0, 1)
        adjust = partial(self._process, padding) if fixed is None else partial(fixed, self._position, padding)
        if (parents := self.search.advance(logits, adjust, self._position)) is not None:
            self.decoder.follow(parents)

    def compact(self, compaction: Compaction) -> None:
        self._padding = None if self._padding is None else compaction(self._padding)
        self.decoder.compact(compaction)
        self.search.compact(compaction)

    def _process(self, padding: Tensor | None, tokens: Tensor, scores: Tensor) -> Tensor:
        # Not through upstream's list, which inspects each processor's signature at every step.
        for processor in self._job.plan.processors:
            seen = tokens[:, : self._length]
            if padding is not None and isinstance(processor, RepetitionPenaltyLogitsProcessor):
                # Padding is often the end token. In its place, the row's first token counts once more, to no effect.
                seen = seen.gather(1, torch.arange(self._length, device=seen.device).maximum(padding))
            if padding is not None and isinstance(processor, NoRepeatNGramLogitsProcessor):
                scores = without_repeats(seen, self._position, padding, processor.ngram_size, scores)
            else:
                scores = processor(seen, scores)
        return scores


def _without_cudnn_attention(device: torch.device) -> AbstractContextManager[object]:
    """It builds a kernel for each new shape, and here few shapes come twice."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


def decode(job: Job, memory: MemoryBudget | None) -> Decoded:
    """From a lazy device the result comes on the host, where picking rows compiles nothing."""
    config, size = job.plan.search, len(job.prompts)
    device = torch.device("cpu") if isinstance(job.pace, Lazy) else job.prompts.device
    sequences = torch.full((size, config.returned, config.max_length), config.pad_token, device=device)
    result = Decoded(sequences, torch.zeros(size, config.returned, device=device))
    waiting, at_once = np.arange(size), size
    with _without_cudnn_attention(device):
        while len(waiting):
            rows, waiting = waiting[:at_once], waiting[at_once:]
            if len(deferred := _decode_rows(job, rows, result, memory)):
                waiting, at_once = (
                    np.concatenate([deferred, waiting]),
                    max(len(rows) // 2, memory.rows if memory else 1),
                )
    return Decoded(*(part.flatten(0, 1) for part in result))


def _decode_rows(job: Job, rows: np.ndarray, result: Decoded, memory: MemoryBudget | None) -> np.ndarray:
    """Fill ``result`` for ``rows``. Returns those that must start again because the outputs outgrew the budget."""
    config, pace, step = job.plan.search, job.pace, Step(job, rows)
    deferred, reshaped, last = [rows[:0]], True, config.max_length - 2
    for count, index in enumerate(range(config.prompt_width - 1, last + 1), 1):
        step.prepare(index)
        pace.run(step, reshaped)
        growth = None if index == last else step.decoder.growth(index + 1)
        reshaped = growth is not None
        if count % pace.steps_between_reads and not reshaped and index < last:
            continue
        live = ~step.search.done.cpu().numpy() & (index < last)
        room = len(rows) if memory is None or growth is None else memory.room(step.decoder.held_tokens, growth)
        # Growing reshapes the step anyway.
        idle_share = max(step.decoder.idle_share, 0 if reshaped else pace.idle_share)
        going_on = pace.rows_for(int(live.sum()), config.beams)
        if len(rows) <= room and len(rows) - going_on < max(idle_share * len(rows), 1):
            continue
        places = torch.from_numpy(np.stack([np.flatnonzero(~live), rows[~live]])).to(result.scores.device)
        for whole, part in zip(result, step.search.best(), strict=True):
            whole[places[1]] = part.to(whole.device)[places[0]]
        excess = np.flatnonzero(live)[room:]
        deferred.append(rows[excess])
        live[excess] = False
        if not live.any():
            break
        fillers = np.flatnonzero(~live)[::-1][: max(min(going_on, room) - int(live.sum()), 0)]
        live[fillers] = True
        step.compact(compaction := Compaction.keeping(live, job.prompts.device))
        rows, reshaped = rows[compaction.kept], True
    return np.concatenate(deferred)
