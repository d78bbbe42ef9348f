"""(1 - w) x cross-entropy + w x T^2 x KL(teacher || student), as a mean over the real target tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother

from ..errors import InputError
from ..models import NotApplicable, adapter_for
from ..models.wrappers import is_sharded
from ..packing.plan import BatchPlan
from ..types import IGNORED, Inputs, Nested
from ..upstream.patches import replacing_forward
from .chunked import SoftTargets, softened
from .lean import following, lean_adapter, lean_loss, real_positions, states_at, targets_of
from .objective import Loss, Objective, logits_of, smoothing_of


def check_teacher(teacher: nn.Module, student: nn.Module) -> None:
    if not isinstance(teacher, nn.Module):
        raise InputError(f"teacher must be a model, but is a {type(teacher).__name__}. Load it with from_pretrained.")
    theirs = adapter_for(teacher)
    ours = adapter_for(student)
    if not (theirs.can_generate and ours.can_generate) or theirs.decoder_only != ours.decoder_only:
        raise InputError("The teacher and the model must both be encoder-decoders, or both decoder-only models.")
    if is_sharded(teacher):
        raise InputError("The teacher's weights are sharded, as ZeRO-3 does on loading. Each rank needs them whole.")
    keys = ["vocab_size"]
    if theirs.is_encoder_decoder:
        keys.append("eos_token_id")
    for key in keys:
        own, other = (getattr(each.model.config.get_text_config(), key, None) for each in (theirs, ours))
        if own != other and None not in (own, other):
            raise InputError(
                f"The teacher has another vocabulary than the model: its {key} is {own}, not {other}. "
                "Distil from its predictions instead."
            )
    trained = {id(weight) for weight in student.parameters() if weight.requires_grad}
    if any(id(weight) in trained for weight in teacher.parameters()):
        raise InputError("The teacher shares weights that the model trains. Give it a copy of its own.")


@dataclass
class Distillation:
    """
    Args:
        precision: The run's mixed precision, which the engines apply to the student alone.
    """

    teacher: nn.Module
    objective: Objective
    weight: float
    temperature: float
    precision: Callable[[], AbstractContextManager[object]]

    def mean_loss(
        self, model: nn.Module, inputs: Inputs, smoother: LabelSmoother | None, need_outputs: bool, targets: int | None
    ) -> tuple[Loss, dict[str, Tensor | float]]:
        """As ``Objective.mean_loss``, with the two terms to log."""
        if inputs.get("labels") is None:
            raise InputError("Distillation needs labels, which say where the teacher and the model are compared.")
        own = adapter_for(model)
        labels = targets_of(own, inputs["labels"])
        given = own.for_loss(inputs)
        adapter = None if need_outputs else self.objective.lean_adapter(model, given, smoother)
        if adapter is not None:
            with self.objective.trying_lean():
                plan = self.objective.packer.plan(model, adapter, given)
                real = plan.labelled if plan else real_positions(labels, targets)
                soft = SoftTargets(self._logits_at(inputs, real, plan), self.weight, self.temperature)
                loss = Loss(*lean_loss(model, adapter, given, smoothing_of(smoother), len(real), soft, plan))
                count = max(len(real), 1)
                return loss, {"ce_loss": soft.cross_entropy / count, "kl_loss": soft.divergence / count}
        plain = self.objective.mean_loss(model, inputs, smoother, True)
        # Masked rather than selected, so that XLA sees no new shape.
        ours, theirs = (
            softened(_logits(outputs, inputs["labels"]).float(), self.temperature)
            for outputs in (plain.outputs, self._forward(inputs))
        )
        each = (theirs.exp() * (theirs - ours)).sum(-1).masked_fill(labels == IGNORED, 0)
        divergence = self.temperature**2 * each.sum() / (labels != IGNORED).sum().clamp(min=1)
        mean = (1 - self.weight) * plain.mean + self.weight * divergence
        return plain._replace(mean=mean), {"ce_loss": plain.mean, "kl_loss": divergence}

    def _forward(self, inputs: Inputs) -> Nested:
        adapter = adapter_for(self.teacher)
        given = adapter.without_labels(adapter.for_loss(inputs))
        with torch.no_grad(), self.precision():
            return self.teacher(**{**given, "use_cache": False})

    def _logits_at(
        self, inputs: Inputs, real: Tensor, plan: BatchPlan | None
    ) -> Callable[[slice, torch.dtype], Tensor]:
        """Where it can, from the teacher's last hidden states, so that its logits too exist a chunk at a time."""
        with suppress(NotApplicable):
            adapter = lean_adapter(self.teacher, adapter_for(self.teacher).in_own_precision(inputs))
            weight = adapter.head.weight.detach()
            bias = adapter.logits_bias
            own = plan if plan and self.objective.packer.can_pack(self.teacher, adapter, plan) else None
            states = []

            def head(hidden: Tensor) -> Tensor:
                states.append(states_at(hidden, real, own))
                return hidden.new_empty(len(hidden), 0, len(weight))

            def product(rows: slice, dtype: torch.dtype) -> Tensor:
                logits = states[0][rows].to(dtype) @ weight.to(dtype).T
                return logits if bias is None else logits + bias

            with replacing_forward(adapter.head, head), following(adapter, own):
                self._forward(inputs)
            return product
        logits = _logits(self._forward(inputs), inputs["labels"])
        return lambda rows, dtype: logits[real[rows]]


def _logits(outputs: Nested, labels: Tensor) -> Tensor:
    """One row for each label. Learnt prompts come before those."""
    return logits_of(outputs)[:, -labels.shape[1] :].flatten(0, 1)
