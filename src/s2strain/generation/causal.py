"""A decoder-only model of the Llama layout: one pass over the prompts, then steps whose beams share its keys."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..models.llama import Llama
from ..types import IGNORED
from .cache import BeamCache
from .rows import Compaction, in_parts
from .stack import DecoderStack
from .step_runner import StepRunner

# In tokens.
_SHORTEST_COMMON_START = 8


class PromptReader:
    """A batch's prompts, and the answers that follow them if its loss is wanted too.

    Args:
        real: True at the positions of ``ids`` that are no padding.
        prompt_lengths: How many of each row's real tokens are its prompt.
        batch_size: So many rows pass through the layers at a time.
    """

    def __init__(
        self,
        stack: DecoderStack,
        ids: Tensor,
        real: Tensor,
        prompt_lengths: Tensor,
        labels: Tensor | None,
        batch_size: int,
    ) -> None:
        assert isinstance(stack.adapter, Llama)
        self.stack = stack
        self.adapter = stack.adapter
        self._batch_size = batch_size
        # With the padding at the right, causal attention needs no mask.
        places = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        self._ids = ids.gather(1, places)
        self._labels = None if labels is None else labels.gather(1, places)
        self.lengths = prompt_lengths.cpu().numpy()
        self._with_answers = real.sum(1).cpu().numpy()
        self.scored: list[tuple[Tensor, Tensor]] = []
        """After the first pass, the head's input at each labelled position, and its label."""

    def read(self, rows: np.ndarray, make_cache: Callable[[Tensor], BeamCache]) -> BeamCache:
        """The keys and values of all but each prompt's last token. A row that is named twice is read once."""
        # Only the first pass reads the answers.
        labels = self._labels
        self._labels = None
        lengths = self.lengths if labels is None else self._with_answers
        distinct = np.unique(rows)
        common = self._common_start(distinct)
        device = self._ids.device
        rotations = self.adapter.rotations(int(lengths.max())).unsqueeze(0)
        cache: BeamCache | None = None
        opening: list[Tensor] = []

        def attend(copies: Tensor, kept: int, layer: int, scale: float, queries: Tensor, pair: Tensor) -> Tensor:
            nonlocal cache
            if layer < len(opening):
                pair = torch.cat([opening[layer].expand(len(queries), -1, -1, -1), pair], 2)
            elif common:
                opening.append(pair)
            if cache is None:
                cache = make_cache(pair)
            cache.layers[layer][copies[0], :, :kept] = pair[copies[1], :, :kept]
            return _attend_causally(queries, pair, scale)

        def through(part: np.ndarray, first: int, stop: int, kept: int) -> Tensor:
            copies = torch.from_numpy(np.stack(np.nonzero(rows[:, None] == part))).to(device)
            embedded = self.adapter.embed(self._ids[part, first:stop], None)
            return self.stack(embedded, partial(attend, copies, kept), rotation=rotations[:, first:stop])

        if common:
            through(distinct[:1], 0, common, 0)
        for part in in_parts(distinct, self._batch_size, device, lengths - common):
            stop = max(int(lengths[part].max()) - 1, common + 1)
            hidden = through(part, common, stop, int(self.lengths[part].max()) - 1)
            if labels is not None:
                wanted = labels[part, common + 1 : stop + 1]
                labelled = wanted != IGNORED
                states = self.stack.before_head(hidden[:, : wanted.shape[1]][labelled])
                self.scored.append((states, wanted[labelled]))
        assert cache is not None
        return cache

    def _common_start(self, rows: np.ndarray) -> int:
        """How many tokens all these prompts begin with, such as a system message, if that is worth reading once."""
        starts = self._ids[rows, : int(self.lengths[rows].min()) - 1]
        common = int((starts == starts[:1]).all(0).cumprod(0).sum())
        if common < _SHORTEST_COMMON_START or len(rows) == 1:
            return 0
        return common


def _attend_causally(queries: Tensor, pair: Tensor, scale: float) -> Tensor:
    """The queries are those of the last keys."""
    keys, values = pair.repeat_interleave(2 * queries.shape[1] // pair.shape[1], 1).chunk(2, 1)
    earlier = keys.shape[2] - queries.shape[2]
    if not earlier:
        return scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
    seen = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool, device=keys.device).tril(earlier)
    return scaled_dot_product_attention(queries, keys, values, attn_mask=seen, scale=scale)


class CausalDecoder:
    """Decodes ``rows`` of ``prompts``. In the search's history the prompts all end at ``prompt_width``."""

    idle_share = 0.0

    def __init__(
        self,
        prompts: PromptReader,
        rows: np.ndarray,
        prompt_width: int,
        beams: int,
        max_length: int,
        runner: StepRunner,
    ) -> None:
        adapter = prompts.adapter
        self._stack = prompts.stack
        self._first = prompt_width - 1
        self._read = torch.from_numpy(prompts.lengths[rows] - 1).to(adapter.model.device)
        shared = int(prompts.lengths[rows].max()) - 1
        steps = max_length - prompt_width
        in_prompt = torch.arange(shared, device=self._read.device) < self._read.unsqueeze(1)
        self._cache = prompts.read(rows, lambda like: BeamCache(adapter, like, in_prompt, beams, steps, runner))
        self._rotations = adapter.rotations(shared + steps)
        self.held_tokens = len(rows) * shared
        self._groups = adapter.sizes.heads // adapter.sizes.key_heads

    def growth(self, index: int) -> int | None:
        return self._cache.growth(index - self._first)

    def prepare(self, index: int) -> None:
        self._cache.prepare(index - self._first)

    def step(self, history: Tensor, position: Tensor) -> Tensor:
        own = position - self._first
        places, bias = self._cache.begin_step(own)
        if history.shape[1] > 1 and self._groups > 1:
            bias = bias.repeat(1, 1, self._groups, 1)

        def attend(layer: int, scale: float, queries: Tensor, keys_and_values: Tensor) -> Tensor:
            keys, values = self._cache.write(layer, places, keys_and_values)
            # The heads that share keys are queries of one call, like the beams, so the keys are never repeated.
            grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[3])
            mixed = scaled_dot_product_attention(grouped, keys, values, attn_mask=bias, scale=scale)
            return mixed.reshape(queries.shape)

        embedded = self._stack.adapter.embed(history.index_select(2, position).squeeze(2), None)
        rotation = self._rotations.index_select(0, self._read + own).unsqueeze(1)
        return self._stack.logits(self._stack(embedded, attend, rotation=rotation))

    def follow(self, parents: Tensor) -> None:
        self._cache.follow(parents)

    def compact(self, compaction: Compaction) -> None:
        self._cache.compact(compaction)
        self._read = compaction(self._read)
