"""The loss without a batch x length x vocabulary tensor."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import cast
from weakref import WeakKeyDictionary

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn

from ..batching.collate import count_rows, take_rows
from ..errors import InputError
from ..models import LayeredAdapter, ModelAdapter, NotApplicable, adapter_for
from ..models.eligibility import check_plain_forward
from ..models.token_layers import plain_layer
from ..models.wrappers import adds_to_loss, has_user_hooks, is_overridden, unwrap
from ..packing.plan import BatchPlan
from ..packing.stack import packed
from ..types import IGNORED, Inputs
from ..upstream.patches import replacing_forward
from .chunked import SoftTargets, summed_cross_entropy

_PLAIN_INPUTS = {"input_ids", "attention_mask", "labels", "position_ids"}
_faults: WeakKeyDictionary[nn.Module, dict[tuple[bool, frozenset[str]], str | None]] = WeakKeyDictionary()


def lean_adapter(model: nn.Module, inputs: Inputs) -> ModelAdapter:
    """Raises ``NotApplicable`` unless the model's loss is the cross-entropy of one plain product."""
    adapter = adapter_for(model)
    if not adapter.can_generate:
        raise NotApplicable(f"it does not know {type(adapter.model).__name__}")
    check_plain_forward(model)
    if adds_to_loss(model):
        raise NotApplicable("the adapter adds to the loss")
    head = plain_layer(adapter.head)
    if type(head) is not nn.Linear or head.bias is not None or is_overridden(head, "forward") or has_user_hooks(head):
        raise NotApplicable("lm_head is wrapped, hooked or has a bias")
    if adapter.logits_bias is not None and adapter.logits_bias.requires_grad:
        raise NotApplicable("final_logits_bias is trained")
    if isinstance(model, nn.DataParallel):
        raise NotApplicable("DataParallel copies the model for each batch")
    # Whisper says so only when it is given the labels.
    if inputs["labels"].shape[-1] > getattr(adapter.model, "max_target_positions", sys.maxsize):
        raise NotApplicable("the labels are longer than the model's positions")
    known = isinstance(adapter, LayeredAdapter) and adapter.knows_layers
    if not known or (adapter.decoder_only and not inputs.keys() <= _PLAIN_INPUTS):
        faults = _faults.setdefault(adapter.model, {})
        case = adapter.model.training, frozenset(inputs)
        if case not in faults:
            faults[case] = _find_fault(adapter, inputs)
        if faults[case] is not None:
            raise NotApplicable(faults[case])
    return adapter


@torch.no_grad()
def _find_fault(adapter: ModelAdapter, inputs: Inputs) -> str | None:
    """Try one row with a head that gives made-up logits, large enough to show any cap or scale that follows it."""
    model = adapter.model
    name = type(model).__name__
    device = adapter.head.weight.device
    row = take_rows(inputs, slice(1), count_rows(inputs))
    if not isinstance(row["labels"], Tensor) or row["labels"].ndim != 2:
        return "the labels are not one sequence for each row"
    row["labels"] = row["labels"].clamp(min=0)
    generator = torch.Generator().manual_seed(0)
    given = []

    def made_up(hidden: Tensor) -> Tensor:
        noise = torch.randn(len(adapter.head.weight), generator=generator) * 20
        given.append(noise.to(device).expand(*hidden.shape[:-1], -1).contiguous())
        return given[-1].clone()

    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            with replacing_forward(adapter.head, made_up):
                loss = model(**row, use_cache=False, return_dict=True).loss
            lean_loss(model, adapter, row, 0.0, None)
        logits = given[0][0]
        if adapter.logits_bias is not None:
            logits = logits + adapter.logits_bias
        plain = nn.functional.cross_entropy(logits, targets_of(adapter, row["labels"]))
    except Exception as error:
        if should_reduce_batch_size(error):
            raise
        return f"{name} does not compute its loss in the usual way ({type(error).__name__})"
    if len(given) == 1 and torch.isclose(loss.float(), plain.float(), rtol=1e-5).all():
        return None
    return f"the loss of {name} is more than the cross-entropy of its lm_head"


def targets_of(adapter: ModelAdapter, labels: Tensor) -> Tensor:
    """What each position predicts."""
    if adapter.decoder_only:
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels.reshape(-1)


def real_positions(labels: Tensor, count: int | None) -> Tensor:
    """Of flat labels. Knowing their ``count`` saves a host read."""
    ignored = labels == IGNORED
    if count is None:
        count = int((~ignored).sum())
    return ignored.to(torch.uint8).argsort(stable=True)[:count]


def following(adapter: ModelAdapter, plan: BatchPlan | None) -> AbstractContextManager[None]:
    return packed(cast(LayeredAdapter, adapter), plan) if plan else nullcontext()


def states_at(hidden: Tensor, real: Tensor, plan: BatchPlan | None) -> Tensor:
    """Of the head's input. A packed batch has no others."""
    return hidden[0] if plan else hidden.flatten(0, -2).index_select(0, real)


def lean_loss(
    model: nn.Module,
    adapter: ModelAdapter,
    inputs: Inputs,
    smoothing: float,
    targets: int | None,
    soft: SoftTargets | None = None,
    plan: BatchPlan | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean smoothed and unsmoothed loss. ``targets`` is the number of real labels, if that is known.

    The model's own forward runs, with ``lm_head`` standing in for the loss. That keeps the loss inside DDP's forward
    and inside mixed precision, and after whatever scaling the model applies.
    """
    labels = targets_of(adapter, inputs["labels"])
    real = plan.labelled if plan else real_positions(labels, targets)
    losses: list[Tensor] = []

    def head(hidden: Tensor) -> Tensor:
        if plan is None and hidden.shape[:-1] != inputs["labels"].shape:
            raise InputError(
                f"The labels have shape {tuple(inputs['labels'].shape)}, but the model predicts "
                f"{tuple(hidden.shape[:-1])} tokens. A decoder-only model needs one label for each input token."
            )
        # Looked up inside the forward, where a wrapper may have put another tensor in its place.
        weight = adapter.head.weight
        states = states_at(hidden, real, plan)
        losses.extend(summed_cross_entropy(states, weight, adapter.logits_bias, labels[real], smoothing, soft))
        return hidden.new_empty(len(hidden), 0, len(weight))

    # DDP looks for unused parameters from what the module returns.
    with (
        unwrap(model).register_forward_hook(lambda *_: losses[0]),
        replacing_forward(adapter.head, head),
        following(adapter, plan),
    ):
        loss = model(**{**adapter.without_labels(inputs), "use_cache": False})
    return loss / max(len(real), 1), losses[1] / max(len(real), 1)


def loss_of_states(
    adapter: ModelAdapter, states: list[tuple[Tensor, Tensor]], smoothing: float
) -> tuple[Tensor, Tensor]:
    """As ``lean_loss``, from the head's inputs at the labelled positions and their labels."""
    hidden, labels = map(torch.cat, zip(*states, strict=True))
    smoothed, plain = summed_cross_entropy(hidden, adapter.head.weight, adapter.logits_bias, labels, smoothing)
    return smoothed / max(len(labels), 1), plain / max(len(labels), 1)
