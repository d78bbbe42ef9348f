"""A batch's mean loss over its real target tokens, by the lean path or the plain one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother

from ..errors import InputError
from ..logs import LogOnce
from ..models import ModelAdapter, NotApplicable, adapter_for
from ..models.wrappers import adds_to_loss, base_model, is_overridden
from ..packing.packer import Packer
from ..types import IGNORED, Inputs, Nested
from ..upstream.hooks import Feature, missing_hook
from .lean import lean_adapter, lean_loss


class Loss(NamedTuple):
    mean: Tensor
    unsmoothed: Tensor | None = None
    outputs: Nested = None


def smoothing_of(smoother: LabelSmoother | None) -> float:
    return smoother.epsilon if smoother else 0.0


def logits_of(outputs: Nested) -> Tensor:
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    has_loss = outputs[0].ndim == 0
    return outputs[1] if has_loss else outputs[0]


@dataclass
class Objective:
    """
    Args:
        lean: The user's ``lean_loss`` option.
        obstacle: Why the run's set-up rules the lean loss out, if it does.
    """

    decoder_only: bool
    lean: bool
    obstacle: str | None = None
    log_once: LogOnce = field(default_factory=LogOnce)
    packer: Packer = field(default_factory=Packer)

    def __post_init__(self) -> None:
        self.obstacle = self.obstacle or missing_hook(Feature.LEAN_LOSS)

    def mean_loss(
        self,
        model: nn.Module,
        inputs: Inputs,
        smoother: LabelSmoother | None,
        need_outputs: bool,
        targets: int | None = None,
    ) -> Loss:
        inputs = adapter_for(model).for_loss(inputs)
        labelled = inputs.get("labels") is not None
        if labelled and not need_outputs:
            adapter = self.lean_adapter(model, inputs, smoother)
            if adapter is not None:
                with self.trying_lean():
                    plan = self.packer.plan(model, adapter, inputs)
                    return Loss(*lean_loss(model, adapter, inputs, smoothing_of(smoother), targets, plan=plan))
        # The labels stay in even for smoothing: some models can make their decoder's input in no other way.
        outputs = model(**inputs)
        named = isinstance(outputs, Mapping)
        if labelled and smoother is not None:
            smoothed = smoother({"logits": logits_of(outputs)}, inputs["labels"], shift_labels=self.decoder_only)
            return Loss(smoothed, self._of_tokens(model, inputs, outputs), outputs)
        if named and outputs.get("loss") is None:
            raise InputError(
                f"The model returned no loss, only {', '.join(outputs)}. It was given {', '.join(inputs)}: "
                "add the targets as a 'labels' column."
            )
        loss = outputs["loss"] if named else outputs[0]
        return Loss(loss, self._of_tokens(model, inputs, outputs), outputs)

    def _of_tokens(self, model: nn.Module, inputs: Inputs, outputs: Nested) -> Tensor | None:
        """For perplexity: the model's loss, without what a router or a subclass adds to it."""
        if torch.is_grad_enabled() or not isinstance(outputs, Mapping):
            return None
        labels = inputs.get("labels")
        # Such as a spectrogram.
        if isinstance(labels, Tensor) and labels.is_floating_point():
            return None
        has_other_terms = any(name.endswith("_loss") for name in outputs) or adds_to_loss(model)
        if has_other_terms or is_overridden(base_model(model), "forward"):
            return self.unsmoothed(outputs, labels)
        return outputs.get("loss")

    def user_loss(
        self, function: Callable[..., Tensor], model: nn.Module, inputs: Inputs, count: Tensor | int | None
    ) -> Loss:
        """``compute_loss_func``, which gets the outputs of a forward without labels."""
        adapter = adapter_for(model)
        self.packer.fall_back("compute_loss_func gets the model's outputs")
        outputs = model(**adapter.without_labels(adapter.for_loss(inputs)))
        return Loss(function(outputs, inputs.get("labels"), num_items_in_batch=count), None, outputs)

    def count_targets(self, batches: list[Inputs]) -> Tensor | None:
        """At least 1, on the labels' device; ``None`` without labels."""
        labels = [batch["labels"] for batch in batches if isinstance(batch.get("labels"), Tensor)]
        counts = [(each[..., int(self.decoder_only) :] != IGNORED).sum() for each in labels]
        return torch.stack(counts).sum().clamp(min=1) if counts else None

    def unsmoothed(self, outputs: Nested, labels: Tensor | None) -> Tensor | None:
        """The plain cross-entropy behind a loss of the user's own, if its outputs allow it."""
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if logits is None or labels is None or logits.ndim != 3 or logits.shape[:2] != labels.shape:
            return None
        if self.decoder_only:
            logits = logits[:, :-1]
            labels = labels[:, 1:]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED)

    def lean_adapter(self, model: nn.Module, inputs: Inputs, smoother: LabelSmoother | None) -> ModelAdapter | None:
        if not self.lean:
            return None
        try:
            if self.obstacle is not None:
                raise NotApplicable(self.obstacle)
            if smoother is not None and (type(smoother) is not LabelSmoother or smoother.ignore_index != IGNORED):
                raise NotApplicable("the label smoother is the user's own")
            return lean_adapter(model, inputs)
        except NotApplicable as reason:
            self._report_fallback(str(reason))
            return None

    @contextmanager
    def trying_lean(self) -> Iterator[None]:
        """If the device lacks an operator, the block ends there, and the lean loss is not tried again."""
        try:
            yield
        except NotImplementedError as error:
            self.obstacle = str(error).partition("\n")[0].rstrip(".")
            self._report_fallback(self.obstacle)

    def _report_fallback(self, reason: str) -> None:
        padded = " Batches keep their padding." if self.packer.enabled else ""
        self.log_once.info(f"The lean loss falls back to full logits: {reason}.{padded}")
