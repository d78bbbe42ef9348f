"""Whether a batch is packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn

from ..logs import LogOnce
from ..models import LayeredAdapter, ModelAdapter, NotApplicable
from ..models.eligibility import check_plain_attention
from ..models.whisper import Whisper
from ..models.wrappers import adapts_each_row, has_user_hooks, is_overridden, is_patched
from ..types import IGNORED, Inputs
from ..upstream.internals import has_backward_hooks
from ..upstream.patches import is_intercepted
from .extents import Extents, KnownExtents, extents_of, has_plain_shapes
from .plan import BatchPlan, plan_batch
from .stack import packed

_PLAIN_INPUTS = {"input_ids", "attention_mask", "labels", "decoder_input_ids"}
# Gathering tokens for attention costs a GPU more, beside its fast products.
_LEAST_PADDING = {"cpu": 0.03}
_LEAST_PADDING_ELSEWHERE = 0.15


@dataclass
class Packer:
    """``known`` is about the training batch in hand."""

    enabled: bool = False
    log_once: LogOnce = field(default_factory=LogOnce)
    known: KnownExtents | None = None
    has_packed: bool = False
    _faults: dict[nn.Module, str | None] = field(default_factory=dict)

    def plan(self, model: nn.Module, adapter: ModelAdapter, inputs: Inputs) -> BatchPlan | None:
        """``None`` for a batch that stays as it is."""
        # Whisper's clips all have one length, and an evaluation may have run the encoder already.
        if not self.enabled or isinstance(adapter, Whisper) or "encoder_outputs" in inputs:
            return None
        try:
            _check_adapters(model)
            return self._plan(adapter, inputs)
        except NotApplicable as reason:
            self.fall_back(str(reason))
            return None

    def fall_back(self, reason: str) -> None:
        if self.enabled:
            self.log_once.info(f"Batches keep their padding: {reason}.")

    def _plan(self, adapter: ModelAdapter, inputs: Inputs) -> BatchPlan | None:
        layered = _layered(adapter)
        others = sorted(name for name, value in inputs.items() if value is not None and name not in _PLAIN_INPUTS)
        if others or not has_plain_shapes(inputs, adapter.decoder_only):
            raise NotApplicable(f"they have {others[0] if others else 'a mask or labels of your own'}")
        device = inputs["labels"].device
        extents = self._extents(adapter, inputs)
        if extents is None or extents.padding < _LEAST_PADDING.get(device.type, _LEAST_PADDING_ELSEWHERE):
            return None
        if extents.target.lengths.max() > layered.window or _shares_encoder(layered):
            return None
        self._check_model(layered)
        self.has_packed = self.has_packed or adapter.model.training
        return plan_batch(extents, device)

    def can_pack(self, teacher: nn.Module, adapter: ModelAdapter, plan: BatchPlan) -> bool:
        """By the plan that was made for its student."""
        try:
            _check_adapters(teacher)
            layered = _layered(adapter)
            self._check_model(layered)
        except NotApplicable:
            return False
        return max(group.keys for group in plan.target.attention.groups) <= layered.window

    def _extents(self, adapter: ModelAdapter, inputs: Inputs) -> Extents | None:
        # An evaluation waits for the device at every batch anyway.
        if inputs["labels"].device.type == "cpu" or not adapter.model.training:
            return extents_of(inputs, adapter.decoder_only)
        if self.known is None:
            raise NotApplicable("they come from a loader of your own, or your code has changed them")
        return self.known.extents

    def _check_model(self, adapter: LayeredAdapter) -> None:
        _check_modules(adapter)
        check_plain_attention(adapter)
        if adapter.model not in self._faults:
            self._faults[adapter.model] = _find_fault(adapter)
        fault = self._faults[adapter.model]
        if fault is not None:
            raise NotApplicable(fault)


def _layered(adapter: ModelAdapter) -> LayeredAdapter:
    if not (isinstance(adapter, LayeredAdapter) and adapter.knows_layers):
        raise NotApplicable(f"the layers of {type(adapter.model).__name__} are not known")
    return adapter


def _check_adapters(model: nn.Module) -> None:
    if adapts_each_row(model):
        raise NotApplicable("the adapter treats each row in its own way")


def _shares_encoder(adapter: LayeredAdapter) -> bool:
    """With the generation before this pass."""
    return not adapter.decoder_only and not adapter.model.training and is_intercepted(adapter.model.get_encoder())


def _check_modules(adapter: LayeredAdapter) -> None:
    """At every batch, since a callback may add a hook at any time."""
    model = adapter.model
    for name, module in model.named_modules():
        if has_user_hooks(module):
            raise NotApplicable(f"{name} has a forward hook")
        if has_backward_hooks(module):
            raise NotApplicable(f"{name or type(model).__name__} has a backward hook")
        # The others are called as they are.
        is_bypassed = isinstance(module, nn.Dropout) or next(module.children(), None) is not None
        if is_bypassed and (is_patched(type(module).forward) or is_overridden(module, "forward")):
            raise NotApplicable(f"{name or type(model).__name__} is wrapped, or its forward is overridden")


def _made_up_batch(adapter: LayeredAdapter) -> dict[str, Tensor]:
    # Marian may have two vocabularies.
    size = min(adapter.head.weight.shape[0], adapter.model.config.vocab_size)
    ids = torch.randint(size, (2, 5), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORED)}
    return batch if adapter.decoder_only else {**batch, "decoder_input_ids": ids.flip(1)}


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def _find_fault(adapter: LayeredAdapter) -> str | None:
    """Upstream may change a model's arithmetic in any release, so compare the logits of a made-up batch."""
    model = adapter.model
    name = type(model).__name__
    batch = _made_up_batch(adapter)
    extents = extents_of(batch, adapter.decoder_only)
    assert extents is not None
    inputs = {key: value.to(model.device) for key, value in batch.items() if key != "labels"}
    try:
        plan = plan_batch(extents, model.device)
        # M2M100 draws numbers even without dropout, and a resumed run must draw the same as a whole one.
        with _without_dropout(model), torch.random.fork_rng([]):
            wanted = model(**inputs, use_cache=False, return_dict=True).logits.flatten(0, 1)[plan.labelled].float()
            with packed(adapter, plan):
                found = model(**inputs, use_cache=False, return_dict=True).logits[0].float()
    except Exception as error:
        if should_reduce_batch_size(error):
            raise
        return str(error) if isinstance(error, NotApplicable) else f"{name} is not laid out as expected ({error!r})"
    # Half precision and TF32 round differently in another layout.
    is_exact = model.device.type == "cpu" and model.dtype == torch.float32 and "forward" not in vars(model)
    tolerance = 1e-3 if is_exact and not torch.is_autocast_enabled("cpu") else 0.05
    if (found - wanted).norm() <= tolerance * (wanted - wanted.mean()).norm():
        return None
    return f"packed, {name} would give other logits"
