"""Drives the decoder and the search over a batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..models import LayeredAdapter
from .cpu_matmul import fast_cpu_matmul
from .decoder import Decoder
from .fixed_processors import FixedProcessors
from .memory import Footprint
from .plan import GenerationPlan
from .rows import Compaction, real_widths
from .search import Search, start_search

# With fixed shapes a finished row saves nothing, so the host asks only this often whether all are done.
_STEPS_BETWEEN_READS = 8


@dataclass(frozen=True)
class MemoryBudget:
    footprint: Footprint
    budget: int
    rows: int
    """This many rows are always allowed, as stock would hold them too."""


def _advance(
    decoder: Decoder, search: Search, adjust: Callable[[Tensor, Tensor], Tensor], index: int, position: Tensor
) -> None:
    logits = decoder.step(search.tokens.index_select(2, position).squeeze(2), index, position)
    if (parents := search.advance(logits, adjust, position + 1)) is not None:
        decoder.follow(parents)


def decode(
    adapter: LayeredAdapter, plan: GenerationPlan, encoded: Tensor, mask: Tensor, memory: MemoryBudget | None
) -> Tensor:
    """Sequences, (rows, returned, max_length). Finished rows leave the batch, at one host read a step."""
    config, device = plan.search, encoded.device
    result = torch.full((len(encoded), config.returned, config.max_length), config.pad_token, device=device)
    widths = real_widths(mask)
    waiting, at_once = np.arange(len(encoded)), len(encoded)
    while len(waiting):
        rows, waiting = waiting[:at_once], waiting[at_once:]
        with fast_cpu_matmul(adapter.model.get_decoder(), adapter.head):
            deferred = _decode_rows(adapter, plan, encoded, mask, widths, rows, result, memory)
        if len(deferred):
            waiting, at_once = (
                np.concatenate([deferred, waiting]),
                max(len(rows) // 2, memory.rows if memory else 1),
            )
    return result


def _decode_rows(
    adapter: LayeredAdapter,
    plan: GenerationPlan,
    encoded: Tensor,
    mask: Tensor,
    widths: np.ndarray,
    rows: np.ndarray,
    result: Tensor,
    memory: MemoryBudget | None,
) -> np.ndarray:
    """Fill ``result`` for ``rows``. Returns those that must start again because the outputs outgrew the budget."""
    config, device = plan.search, encoded.device
    started, width = len(rows), int(widths[rows].max())
    chosen = slice(None) if started == len(encoded) else torch.from_numpy(rows).to(device)
    decoder = Decoder(adapter, encoded[chosen, :width], mask[chosen, :width], config.beams, config.max_length, False)
    search = start_search(config, started, device)
    positions = torch.arange(config.max_length, device=device)
    deferred = [rows[:0]]
    for index in range(config.max_length - 1):
        if index == decoder.capacity:
            decoder.grow()

        def adjust(tokens: Tensor, scores: Tensor, length: int = index + 1) -> Tensor:
            # Not through the list's own call, which inspects each processor's signature at every step.
            for processor in plan.processors:
                scores = processor(tokens[:, :length], scores)
            return scores

        _advance(decoder, search, adjust, index, positions[index : index + 1])
        live = ~search.done.cpu().numpy()
        if not live.all():
            places = torch.from_numpy(np.stack([np.flatnonzero(~live), rows[~live]])).to(device)
            result[places[1]] = search.best()[places[0]]
        if memory is not None and index + 1 == decoder.capacity:
            # The sources' keys and values stay allocated for every row that started.
            spare = memory.budget - started * width * memory.footprint.cached_token
            room = max(spare // memory.footprint.row(0, decoder.next_capacity()), memory.rows)
            excess = np.flatnonzero(live)[room:]
            deferred.append(rows[excess])
            live[excess] = False
        if not live.any():
            break
        if not live.all():
            compaction = Compaction.keeping(live, device)
            rows = rows[compaction.kept]
            decoder.compact(compaction, int(widths[rows].max()))
            search.compact(compaction)
    return np.concatenate(deferred)


def decode_fixed(
    adapter: LayeredAdapter, plan: GenerationPlan, encoded: Tensor, mask: Tensor, flush: Callable[[], None]
) -> Tensor:
    """As ``decode``, for a compiler: every step is the same graph. The result is on the host."""
    config, device = plan.search, encoded.device
    processors = FixedProcessors(plan, adapter.head.weight.shape[0], device)
    decoder = Decoder(adapter, encoded, mask, config.beams, config.max_length, True)
    search = start_search(config, len(encoded), device)
    flush()
    for index in range(config.max_length - 1):
        position = torch.tensor([index]).to(device)
        _advance(decoder, search, processors.at(index + 1, position + 1), index, position)
        flush()
        if index % _STEPS_BETWEEN_READS == _STEPS_BETWEEN_READS - 1 and search.done.cpu().all():
            break
    return search.best().cpu()
