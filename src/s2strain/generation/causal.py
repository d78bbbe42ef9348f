"""A decoder-only model of the Llama layout: one pass over the prompts, then steps whose beams share its keys."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..models import Attention
from ..models.llama import Llama
from ..types import IGNORED
from .cache import BeamCache
from .decoder import split_heads
from .rows import Compaction

# In tokens.
_SHORTEST_COMMON_START, _PADDING_WORTH_A_PASS = 8, 128
Attend = Callable[[int, Attention, Tensor, Tensor, Tensor], Tensor]
"""(layer, its attention, queries, keys, values) -> the mixed values, all as (rows, heads, tokens, head size)."""


def _through_layers(adapter: Llama, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    hidden, size = adapter.embed(tokens, None), adapter.sizes.head_size
    cos, sin = (part.unsqueeze(1) for part in adapter.rotation(hidden, positions))
    signed = torch.cat([-sin[..., : size // 2], sin[..., size // 2 :]], -1)
    for number, layer in enumerate(adapter.layers):
        attention = layer.self_attention
        normed = attention.norm(hidden)
        queries, keys, values = (
            split_heads(project(normed).contiguous(), size)
            for project in (attention.query, attention.key, attention.value)
        )
        if attention.rotates:
            queries, keys = ((x * cos + x.roll(size // 2, -1) * signed).to(values.dtype) for x in (queries, keys))
        mixed = attend(number, attention, queries.to(values.dtype), keys.to(values.dtype), values)
        hidden = hidden + attention.output(mixed.transpose(1, 2).flatten(2))
        hidden = hidden + layer.feed_forward(layer.feed_forward_norm(hidden))
    return hidden


class Prompts:
    """A batch's prompts, and the answers that follow them if its loss is wanted too.

    Args:
        real: True at the positions of ``ids`` that are no padding.
        prompt_lengths: How many of each row's real tokens are its prompt.
        batch_size: So many rows pass through the layers at a time.
    """

    def __init__(
        self, adapter: Llama, ids: Tensor, real: Tensor, prompt_lengths: Tensor, labels: Tensor | None, batch_size: int
    ) -> None:
        self._adapter, self._batch_size = adapter, batch_size
        # With the padding at the right, causal attention needs no mask.
        places = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        self._ids, self._labels = ids.gather(1, places), None if labels is None else labels.gather(1, places)
        self.lengths, self._with_answers = prompt_lengths.cpu().numpy(), real.sum(1).cpu().numpy()
        self.scored: list[tuple[Tensor, Tensor]] = []
        """After the first pass, the head's input at each labelled position, and its label."""

    def read(self, rows: np.ndarray, make_cache: Callable[[Tensor], BeamCache]) -> BeamCache:
        """The keys and values of all but each prompt's last token. A row that is named twice is read once."""
        caches: list[BeamCache] = []
        labels, self._labels = self._labels, None
        lengths, distinct = self.lengths if labels is None else self._with_answers, np.unique(rows)
        distinct, device = distinct[np.argsort(-lengths[distinct], kind="stable")], self._ids.device

        common = self._common_start(distinct)
        opening: list[tuple[Tensor, ...]] = []

        def attend(
            copies: Tensor, kept: int, layer: int, attention: Attention, queries: Tensor, *own: Tensor
        ) -> Tensor:
            pair = own
            if layer < len(opening):
                starts = (each.expand(len(queries), -1, -1, -1) for each in opening[layer])
                pair = tuple(torch.cat(parts, 2) for parts in zip(starts, own, strict=True))
            elif common:
                opening.append(own)
            caches[:] = caches or [make_cache(pair[0].new_empty(len(rows)))]
            for stored, new in zip(caches[0].layers[layer], pair, strict=True):
                stored[copies[0], :, :kept] = new[copies[1], :, :kept]
            return _attend_causally(queries, pair[0], pair[1], attention.scale)

        def through(part: np.ndarray, first: int, stop: int, kept: int) -> Tensor:
            copies = torch.from_numpy(np.stack(np.nonzero(rows[:, None] == part))).to(device)
            positions = torch.arange(first, stop, device=device).unsqueeze(0)
            return _through_layers(self._adapter, self._ids[part, first:stop], positions, partial(attend, copies, kept))

        if common:
            through(distinct[:1], 0, common, 0)
        for part in self._parts(distinct, lengths[distinct] - common):
            stop = max(int(lengths[part].max()) - 1, common + 1)
            hidden = through(part, common, stop, int(self.lengths[part].max()) - 1)
            if labels is not None:
                wanted = labels[part, common + 1 : stop + 1]
                labelled = wanted != IGNORED
                states = self._adapter.before_head(hidden[:, : wanted.shape[1]][labelled])
                self.scored.append((states, wanted[labelled]))
        return caches[0]

    def _parts(self, rows: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Of rows from long to short. A part ends early where its padding would cost more than another pass."""
        while len(rows):
            size = int((np.cumsum(lengths[0] - lengths[: self._batch_size]) <= _PADDING_WORTH_A_PASS).sum())
            yield rows[:size]
            rows, lengths = rows[size:], lengths[size:]

    def _common_start(self, rows: np.ndarray) -> int:
        """How many tokens all these prompts begin with, such as a system message, if that is worth reading once."""
        starts = self._ids[rows, : int(self.lengths[rows].min()) - 1]
        common = int((starts == starts[:1]).all(0).cumprod(0).sum())
        return common if common >= _SHORTEST_COMMON_START and len(rows) > 1 else 0


def _attend_causally(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The queries are those of the last keys."""
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    if not (earlier := keys.shape[2] - queries.shape[2]):
        return scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
    seen = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool, device=keys.device).tril(earlier)
    return scaled_dot_product_attention(queries, keys, values, attn_mask=seen, scale=scale)


class CausalDecoder:
    """Decodes ``rows`` of ``prompts``. In the search's history the prompts all end at ``prompt_width``."""

    idle_share = 0.0

    def __init__(
        self, adapter: Llama, prompts: Prompts, rows: np.ndarray, prompt_width: int, beams: int, max_length: int
    ) -> None:
        self._adapter, self._beams, self._first = adapter, beams, prompt_width - 1
        shared, steps = int(prompts.lengths[rows].max()) - 1, max_length - prompt_width
        self._cache = prompts.read(rows, lambda like: BeamCache(adapter, like, beams, steps, False, shared))
        self.held_tokens, like = len(rows) * shared, self._cache.layers[0][0]
        self._zero, self._blocked = like.new_zeros(()), like.new_full((), torch.finfo(like.dtype).min)
        self._read = torch.from_numpy(prompts.lengths[rows] - 1).to(like.device).unsqueeze(1)
        self._in_prompt = torch.arange(shared, device=like.device) < self._read

    def step(self, history: Tensor, index: int, position: Tensor) -> Tensor:
        own, rows = position - self._first, len(history)
        ancestors = self._cache.begin_step(index - self._first, own)
        if ancestors is None:
            ancestors = self._in_prompt.new_ones(rows, 1, 1, self._cache.length)
        seen = torch.cat([self._in_prompt[:, None, None].expand(-1, -1, self._beams, -1), ancestors], -1)
        sizes = self._adapter.sizes
        groups = sizes.heads // (sizes.key_heads or sizes.heads)
        bias = torch.where(seen, self._zero, self._blocked).repeat(1, 1, groups if self._beams > 1 else 1, 1)

        def attend(layer: int, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # The heads that share keys are queries of one call, like the beams, so the keys are never repeated.
            grouped = queries.reshape(rows, keys.shape[1], -1, sizes.head_size)
            keys, values = self._cache.write(layer, keys, values)
            mixed = scaled_dot_product_attention(grouped, keys, values, attn_mask=bias, scale=attention.scale)
            return mixed.reshape(queries.shape)

        tokens = history.index_select(2, position).squeeze(2)
        return self._adapter.logits(_through_layers(self._adapter, tokens, self._read + own, attend))

    def growth(self, index: int) -> int | None:
        return self._cache.growth(index - self._first)

    def follow(self, parents: Tensor) -> None:
        self._cache.follow(parents)

    def compact(self, compaction: Compaction) -> None:
        self._cache.compact(compaction)
        self._read, self._in_prompt = compaction(self._read), compaction(self._in_prompt)
