"""One step of an encoder-decoder's decoder. A row's beams are the queries of one attention call, and share its keys."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..models import Attention
from .cache import BeamCache
from .fused import FusedLinear, WeightBudget
from .rows import Compaction, WidthGroup, real_widths, width_groups
from .stack import DecoderStack
from .step_runner import LazyRunner, StepRunner, aligned

# Of keys and values, which a CPU reads in about the time of one more call of attention.
_BYTES_WORTH_A_CALL = 2**19


class Decoder(Protocol):
    """What the search drives. ``index`` is the place in the search's history of the last token that is known."""

    held_tokens: int
    """Of sources or prompts, whose keys and values stay allocated while any row runs."""
    idle_share: float
    """Finished rows stay in the batch until they are this share of it, where dropping them is not cheap."""

    def growth(self, index: int) -> int | None:
        """If the step at ``index`` takes more memory, for how many generated tokens."""

    def prepare(self, index: int) -> None:
        """The host's part of a step."""

    def step(self, history: Tensor, position: Tensor) -> Tensor:
        """Logits, (rows, beams, vocabulary), after ``history``, (rows, beams, length).

        ``position`` is ``index`` as a tensor of one element: a graph that uses only the tensor serves every step.
        """

    def follow(self, parents: Tensor) -> None:
        """Each beam now continues the beam of its row that ``parents`` names."""

    def compact(self, compaction: Compaction) -> None: ...


def _source_keys_and_values(attention: Attention, encoded: Tensor, real: Tensor | None, head_size: int) -> Tensor:
    """(rows, heads of keys and then of values, source, head size). Only the ``real`` places, if given, are computed."""

    def project(states: Tensor) -> list[Tensor]:
        layers = (FusedLinear([layer], WeightBudget(0)) for layer in (attention.key, attention.value))
        return [layer(states).unflatten(1, (-1, head_size)) for layer in layers]

    rows, width = encoded.shape[:2]
    if real is None:
        return torch.cat(
            [each.unflatten(0, (rows, width)).transpose(1, 2) for each in project(encoded.flatten(0, 1))], 1
        )
    pair = project(encoded[real[0], real[1]])
    stored = pair[0].new_zeros(rows, 2 * pair[0].shape[1], width, head_size)
    for half, each in zip(stored.transpose(1, 2).chunk(2, 2), pair, strict=True):
        half[real[0], real[1]] = each
    return stored


class CrossDecoder:
    """
    Args:
        encoded: The encoder's output, (rows, source, width).
        source_mask: True at its real positions; ``None`` if all are.
        prompts: Each row's first tokens, of which all but the last are read at once.
    """

    idle_share = 0.0

    def __init__(
        self,
        stack: DecoderStack,
        encoded: Tensor,
        source_mask: Tensor | None,
        prompts: Tensor,
        beams: int,
        max_length: int,
        runner: StepRunner,
    ) -> None:
        self._stack = stack
        adapter = stack.adapter
        device = encoded.device
        self._widths = None
        real = None
        if source_mask is not None and not isinstance(runner, LazyRunner):
            self._widths = real_widths(source_mask)
            encoded = encoded[:, : self._widths.max()]
            source_mask = source_mask[:, : self._widths.max()]
            # A row with no real place attends to all alike.
            real = (source_mask | ~source_mask.any(1, keepdim=True)).nonzero().T
        rows, width = encoded.shape[:2]
        self.held_tokens = rows * width
        self._cross = [
            _source_keys_and_values(layer.cross_attention, encoded, real, adapter.sizes.head_size)
            for layer in adapter.layers
            if layer.cross_attention is not None
        ]
        like = self._cross[0]
        self._source_bias = None
        if source_mask is not None:
            bias = like.new_zeros(rows, width).masked_fill(~source_mask, torch.finfo(like.dtype).min)
            self._source_bias = pad(bias, (0, aligned(width) - width))[:, None, None, :width]
        self._groups = self._source_groups()
        self._positions = adapter.position_table(max_length)
        self._distance_bias = adapter.distance_bias(max_length)
        if self._distance_bias is not None:
            # Places that lie ahead of the position read the zeros.
            self._distance_bias = pad(self._distance_bias.to(like.dtype), (max_length, 0))
            self._distances = (max_length - torch.arange(max_length * beams) // beams).to(device)
        self._cache = BeamCache(adapter, like, like.new_zeros(rows, 0), beams, max_length, runner)
        for index in range(prompts.shape[1] - 1):
            self.prepare(index)
            self._read(prompts[:, index, None].expand(-1, beams), torch.tensor([index]).to(device))

    def growth(self, index: int) -> int | None:
        return self._cache.growth(index)

    def prepare(self, index: int) -> None:
        self._cache.prepare(index)

    def step(self, history: Tensor, position: Tensor) -> Tensor:
        return self._stack.logits(self._read(history.index_select(2, position).squeeze(2), position))

    def follow(self, parents: Tensor) -> None:
        self._cache.follow(parents)

    def compact(self, compaction: Compaction) -> None:
        self._cache.compact(compaction)
        width = None
        if self._widths is not None and self._source_bias is not None:
            self._widths = self._widths[compaction.kept]
            width = self._widths.max()
            self._source_bias = compaction(self._source_bias)[..., :width]
        self._cross = [compaction(stored)[:, :, :width] for stored in self._cross]
        self._groups = self._source_groups()

    def _source_groups(self) -> list[WidthGroup]:
        """On a CPU, attention takes as long as reading its keys, so short sources leave their padding unread."""
        like = self._cross[0]
        if self._widths is None or not like.is_cpu:
            return []
        return width_groups(self._widths, _BYTES_WORTH_A_CALL // like[0, :, 0].nbytes)

    def _attend_to_source(self, layer: int, scale: float, queries: Tensor, _: Tensor) -> Tensor:
        keys, values = self._cross[layer].chunk(2, 1)
        bias = self._source_bias
        attend = partial(scaled_dot_product_attention, scale=scale)
        if bias is None or len(self._groups) < 2:
            return attend(queries, keys, values, bias)
        parts = [
            attend(queries[rows], keys[rows, :, :width], values[rows, :, :width], bias[rows, :, :, :width])
            for rows, width in self._groups
        ]
        return torch.cat(parts)

    def _read(self, tokens: Tensor, position: Tensor) -> Tensor:
        places, bias = self._cache.begin_step(position)
        if self._distance_bias is not None:
            distances = self._distances[: bias.shape[3]] + position
            bias = bias + self._distance_bias.index_select(1, distances).unsqueeze(1)

        def attend(layer: int, scale: float, queries: Tensor, keys_and_values: Tensor) -> Tensor:
            keys, values = self._cache.write(layer, places, keys_and_values)
            return scaled_dot_product_attention(queries, keys, values, attn_mask=bias, scale=scale)

        row = None if self._positions is None else self._positions.index_select(0, position)
        return self._stack(self._stack.adapter.embed(tokens, row), attend, self._attend_to_source)
