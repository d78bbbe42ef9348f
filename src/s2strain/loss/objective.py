"""A batch's mean loss over its real target tokens, by the lean path or the plain one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from ..batching.collate import IGNORED
from ..decoding.recipe import NotApplicable
from ..introspection import base_model, can_generate, in_precision_of
from ..logs import Notices
from .lean import check_lean, lean_loss, with_decoder_inputs


class Loss(NamedTuple):
    mean: Tensor
    unsmoothed: Tensor | None = None
    outputs: Any = None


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
    notices: Notices = field(default_factory=Notices)

    def mean_loss(
        self, model: Any, inputs: Mapping[str, Any], smoother: Any, need_outputs: bool, targets: int | None = None
    ) -> Loss:
        inputs = in_precision_of(model, inputs)
        labelled = inputs.get("labels") is not None
        if labelled and not need_outputs and self._can_be_lean(model, smoother):
            return Loss(*lean_loss(model, inputs, smoother.epsilon if smoother else 0.0, targets))
        # The labels stay in even for smoothing: some models can make their decoder's input in no other way.
        outputs = model(**inputs)
        named = isinstance(outputs, Mapping)
        if labelled and smoother is not None:
            logits = outputs["logits"] if named else outputs[1 if outputs[0].ndim == 0 else 0]
            smoothed = smoother({"logits": logits}, inputs["labels"], shift_labels=self.decoder_only)
            return Loss(smoothed, outputs.get("loss") if named else None, outputs)
        if named and outputs.get("loss") is None:
            raise ValueError(
                f"The model returned no loss, only {', '.join(outputs)}. It was given {', '.join(inputs)}: "
                "add the targets as a 'labels' column."
            )
        loss = outputs["loss"] if named else outputs[0]
        return Loss(loss, loss, outputs)

    def user_loss(self, function: Callable[..., Tensor], model: Any, inputs: Mapping[str, Any], count: Any) -> Loss:
        """``compute_loss_func``, which gets the outputs of a forward without labels."""
        inputs = in_precision_of(model, inputs)
        labels = inputs.get("labels")
        if labels is not None and can_generate(model) and base_model(model).config.is_encoder_decoder:
            rest = with_decoder_inputs(model, inputs)
        else:
            rest = {name: value for name, value in inputs.items() if name != "labels"}
        outputs = model(**rest)
        return Loss(function(outputs, labels, num_items_in_batch=count), None, outputs)

    def count_targets(self, labels: list[Tensor]) -> Tensor:
        """At least 1, on the labels' device."""
        first = 1 if self.decoder_only else 0
        return torch.stack([(each[..., first:] != IGNORED).sum() for each in labels]).sum().clamp(min=1)

    def unsmoothed(self, outputs: Any, labels: Tensor | None) -> Tensor | None:
        """The plain cross-entropy behind a loss of the user's own, if its outputs allow it."""
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if logits is None or labels is None or logits.ndim != 3 or logits.shape[:2] != labels.shape:
            return None
        if self.decoder_only:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED)

    def _can_be_lean(self, model: Any, smoother: Any) -> bool:
        if not self.lean:
            return False
        try:
            if self.obstacle is not None:
                raise NotApplicable(self.obstacle)
            if smoother is not None and (type(smoother) is not LabelSmoother or smoother.ignore_index != IGNORED):
                raise NotApplicable("the label smoother is the user's own")
            check_lean(model)
        except NotApplicable as reason:
            self.notices.info(f"The lean loss steps aside for full logits: {reason}.")
            return False
        return True
