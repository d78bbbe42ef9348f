"""A model's encoder and decoder, run on packed tokens through the model's own modules."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as StackOutput

from ..models import LayeredAdapter
from ..models.layered import Attention, FeedForward, Layer, Stack
from ..upstream.patches import replacing_forward
from .attention import PackedAttention
from .dropout import dropout
from .plan import BatchPlan, Side


@contextmanager
def packed(adapter: LayeredAdapter, plan: BatchPlan) -> Iterator[None]:
    """Within the block, the model's head gets the states of ``plan.labelled`` alone, as one row.

    The model's own forward still runs, and with it DDP, mixed precision and any scaling before the head.
    """
    with ExitStack() as patches:
        if plan.source is not None:
            encoder = adapter.encoder_stack()
            patches.enter_context(replacing_forward(encoder.module, partial(_encode, adapter, encoder, plan.source)))
        decoder = adapter.decoder_stack()
        patches.enter_context(replacing_forward(decoder.module, partial(_decode, adapter, decoder, plan)))
        yield


def _encode(adapter: LayeredAdapter, stack: Stack, side: Side, *, input_ids: Tensor, **_: object) -> StackOutput:
    hidden = _embedded(adapter, stack, side, input_ids)
    attention = PackedAttention.of(side.attention, False, hidden, _bias(adapter, stack, side))
    hidden = _through_layers(adapter, stack, hidden, attention, None, None)
    return StackOutput(last_hidden_state=_finished(stack, hidden))


def _decode(
    adapter: LayeredAdapter,
    stack: Stack,
    plan: BatchPlan,
    *,
    input_ids: Tensor,
    encoder_hidden_states: Tensor | None = None,
    **_: object,
) -> StackOutput:
    side = plan.target
    hidden = _embedded(adapter, stack, side, input_ids)
    rotations = adapter.rotations(input_ids.shape[1])
    if rotations is not None:
        rotations = rotations.index_select(0, side.positions).to(hidden.dtype)
    attention = PackedAttention.of(side.attention, True, hidden, _bias(adapter, stack, side), rotations)
    cross = None if plan.cross is None else PackedAttention.of(plan.cross, False, hidden, None)
    memory = None if encoder_hidden_states is None else encoder_hidden_states[0]
    hidden = _through_layers(adapter, stack, hidden, attention, cross, memory)
    return StackOutput(last_hidden_state=_finished(stack, hidden.index_select(0, plan.predicting)))


def _embedded(adapter: LayeredAdapter, stack: Stack, side: Side, ids: Tensor) -> Tensor:
    return dropout(adapter.embed_packed(stack.module, ids, side.places), stack.first_dropout)


def _bias(adapter: LayeredAdapter, stack: Stack, side: Side) -> Tensor | None:
    return adapter.relative_bias(stack.module, max(group.keys for group in side.attention.groups))


def _finished(stack: Stack, hidden: Tensor) -> Tensor:
    if stack.final_norm is not None:
        hidden = stack.final_norm(hidden)
    return dropout(hidden, stack.last_dropout).unsqueeze(0)


def _through_layers(
    adapter: LayeredAdapter,
    stack: Stack,
    hidden: Tensor,
    own: PackedAttention,
    cross: PackedAttention | None,
    memory: Tensor | None,
) -> Tensor:
    for block, layer in zip(stack.blocks, stack.layers, strict=True):
        if stack.layerdrop and torch.rand(()) < stack.layerdrop:
            continue
        run = partial(_layer, adapter, layer, own, cross)
        if block.training and getattr(block, "gradient_checkpointing", False):
            hidden = checkpoint(run, hidden, memory, use_reentrant=False)
        else:
            hidden = run(hidden, memory)
    return hidden


def _layer(
    adapter: LayeredAdapter,
    layer: Layer,
    own: PackedAttention,
    cross: PackedAttention | None,
    hidden: Tensor,
    memory: Tensor | None,
) -> Tensor:
    hidden = _block(adapter, layer.self_attention, hidden, partial(own, layer.self_attention))
    if layer.cross_attention is not None and cross is not None:
        hidden = _block(adapter, layer.cross_attention, hidden, partial(cross, layer.cross_attention, memory=memory))
    return _block(adapter, layer.feed_forward, hidden, partial(_feed_forward, layer.feed_forward))


def _block(
    adapter: LayeredAdapter, parts: Attention | FeedForward, hidden: Tensor, work: Callable[[Tensor], Tensor]
) -> Tensor:
    change = work(parts.norm(hidden) if adapter.norm_first else hidden)
    hidden = hidden + dropout(change, parts.output_dropout)
    return adapter.after_block(hidden if adapter.norm_first else parts.norm(hidden))


def _feed_forward(parts: FeedForward, hidden: Tensor) -> Tensor:
    inner = parts.activation(parts.up[0](hidden))
    if len(parts.up) > 1:
        inner = inner * parts.up[1](hidden)
    inner = dropout(inner, parts.inner_dropout)
    # Autocast would cast it back.
    if parts.down_type is not None and not torch.is_autocast_enabled(inner.device.type):
        inner = inner.to(parts.down_type)
    return parts.down(inner)
