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

from ..errors import checking_input
from .decoder import Decoder
from .fixed_processors import FixedProcessors, without_repeats
from .memory import MemoryBudget
from .plan import GenerationPlan
from .rows import Compaction, some_rows
from .sampling import SamplingSearch
from .search import BeamSearch, GreedySearch, Search
from .step_runner import LazyRunner, StepRunner


class Decoded(NamedTuple):
    sequences: Tensor
    """(rows x returned, max_length), with the prompts."""
    scores: Tensor


@dataclass(frozen=True)
class DecodingJob:
    """The rows to decode. When sampling, each sample is a row.

    Args:
        start: Makes a decoder for some of the rows.
        processors: In the place of the plan's, for a runner with fixed shapes.
        prompts: (rows, prompt width), of which the first ``padding`` tokens of each row are no part.
        keys: For sampling.
    """

    plan: GenerationPlan
    start: Callable[[np.ndarray], Decoder]
    runner: StepRunner
    processors: FixedProcessors | None
    prompts: Tensor
    padding: Tensor | None = None
    keys: Tensor | None = None

    def search(self, rows: np.ndarray) -> Search:
        config = self.plan.search
        prompts = some_rows(self.prompts, rows)
        if self.keys is not None:
            return SamplingSearch(config, prompts, self.keys[rows], self.plan.warpers)
        if config.beams == 1:
            return GreedySearch(config, prompts)
        return BeamSearch(config, prompts)


class DecodingStep:
    """One more token for each row. With fixed shapes, a call is the same operators on the same buffers each time."""

    def __init__(self, job: DecodingJob, rows: np.ndarray) -> None:
        self._job = job
        self.decoder = job.start(rows)
        self.search = job.search(rows)
        self._padding = None if job.padding is None else job.padding[rows]
        self._position = torch.tensor([job.plan.search.prompt_width - 1]).to(job.prompts.device)

    def prepare(self, index: int) -> None:
        self._length = index + 1
        self.decoder.prepare(index)

    def __call__(self) -> None:
        logits = self.decoder.step(self.search.tokens, self._position)
        self._position += 1
        padding = self._padding
        if padding is not None:
            padding = padding[:, None, None].expand(-1, self._job.plan.search.beams, 1).flatten(0, 1)
        if self._job.processors is None:
            adjust = partial(self._process, padding)
        else:
            adjust = partial(self._job.processors, self._position, padding)
        parents = self.search.advance(logits, adjust, self._position)
        if parents is not None:
            self.decoder.follow(parents)

    def compact(self, compaction: Compaction) -> None:
        if self._padding is not None:
            self._padding = compaction(self._padding)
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
                # Some check their tokens only when they first see the vocabulary.
                with checking_input():
                    scores = processor(seen, scores)
        return scores


def _without_cudnn_attention(device: torch.device) -> AbstractContextManager[object]:
    """It builds a kernel for each new shape, and here few shapes come twice."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def decode(job: DecodingJob, memory: MemoryBudget | None) -> Decoded:
    """From a lazy device the result comes on the host, where picking rows compiles nothing."""
    config = job.plan.search
    size = len(job.prompts)
    device = torch.device("cpu") if isinstance(job.runner, LazyRunner) else job.prompts.device
    sequences = torch.full((size, config.returned, config.max_length), config.pad_token, device=device)
    result = Decoded(sequences, torch.zeros(size, config.returned, device=device))
    waiting = np.arange(size)
    at_once = size
    with _without_cudnn_attention(device):
        while len(waiting):
            rows = waiting[:at_once]
            deferred = _decode_rows(job, rows, result, memory)
            waiting = np.concatenate([deferred, waiting[at_once:]])
            if memory is not None and len(deferred):
                at_once = max(len(rows) // 2, memory.rows)
    return Decoded(*(part.flatten(0, 1) for part in result))


def _decode_rows(job: DecodingJob, rows: np.ndarray, result: Decoded, memory: MemoryBudget | None) -> np.ndarray:
    """Fill ``result`` for ``rows``. Returns those that must start again because the outputs outgrew the budget."""
    config = job.plan.search
    runner = job.runner
    step = DecodingStep(job, rows)
    deferred = [rows[:0]]
    reshaped = True
    last = config.max_length - 2
    for count, index in enumerate(range(config.prompt_width - 1, last + 1), 1):
        step.prepare(index)
        runner.run(step, reshaped)
        growth = None if index == last else step.decoder.growth(index + 1)
        reshaped = growth is not None
        if count % runner.steps_between_reads and not reshaped and index < last:
            continue

        live = ~step.search.done.cpu().numpy() & (index < last)
        room = len(rows)
        if memory is not None and growth is not None:
            room = memory.room(step.decoder.held_tokens, growth)
        idle_share = step.decoder.idle_share
        # Growing reshapes the step anyway.
        if not reshaped:
            idle_share = max(idle_share, runner.idle_share)
        going_on = runner.rows_for(int(live.sum()), config.beams)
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

        fillers = max(min(going_on, room) - int(live.sum()), 0)
        live[np.flatnonzero(~live)[::-1][:fillers]] = True
        compaction = Compaction.keeping(live, job.prompts.device)
        step.compact(compaction)
        rows = rows[compaction.kept]
        reshaped = True
    return np.concatenate(deferred)
