"""What ``prediction_step`` does with one batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother

from ..generation.cpu_matmul import fast_cpu_matmul
from ..generation.encoder import remembering_encoder
from ..generation.generator import Generated, Generator
from ..logs import LogOnce
from ..loss.objective import Loss, Objective
from ..models import Language, adapter_for
from ..models.wrappers import unwrap
from ..types import Inputs, Nested
from .loss_pass import loss_from_encoded

StepOutput = tuple[Tensor | None, Nested, Nested]
"""What ``prediction_step`` returns: the loss, the predictions and the labels."""
LossFunction = Callable[..., Nested]


class Outcome(NamedTuple):
    loss: Tensor | None
    predictions: Nested = None
    labels: Nested = None
    unsmoothed: Tensor | None = None
    generated: Generated | None = None


@dataclass
class Scorer:
    """
    Args:
        stock_loss: The user has no loss of their own, so ``compute_loss`` need not be called.
        upstream: Upstream's step on the batch, given ``loss_only`` and a wrapper for ``compute_loss``.
    """

    model: nn.Module
    objective: Objective
    smoother: LabelSmoother | None
    loss_context: Callable[[], AbstractContextManager[object]]
    stock_loss: bool
    upstream: Callable[[bool, Callable[[LossFunction], LossFunction]], StepOutput]
    log_once: LogOnce

    def teacher_forced(self, inputs: Inputs, loss_only: bool) -> Outcome:
        labels = inputs.get("labels")
        if loss_only and labels is not None and self.stock_loss:
            return self._models_own(inputs)
        unsmoothed: list[Tensor | None] = [None]

        def observed(compute_loss: LossFunction, *args: object, **kwargs: object) -> tuple[Tensor, Nested]:
            # Many overrides ignore `return_outputs`.
            loss, outputs = found if isinstance(found := compute_loss(*args, **kwargs), tuple | list) else (found, {})
            if adapter_for(self.model).can_generate:
                unsmoothed[0] = self.objective.unsmoothed(outputs, labels)
            return loss, outputs

        output = self.upstream(loss_only, lambda compute_loss: partial(observed, compute_loss))
        return Outcome(*output, unsmoothed[0])

    def _models_own(self, inputs: Inputs) -> Outcome:
        loss = self._mean_loss(self.model, inputs)
        return Outcome(loss.mean.mean(), unsmoothed=loss.unsmoothed if adapter_for(self.model).can_generate else None)

    def _loss_beside_generation(self, inputs: Inputs) -> Outcome:
        """Stock never calls the user's loss here, so it may have been written for training alone."""
        try:
            return self.teacher_forced(inputs, loss_only=True)
        except Exception as error:
            if self.stock_loss or is_out_of_memory(error):
                raise
            self.log_once.warn(
                f"Your loss fails on an evaluation batch ({error!r}), so the model's own loss is reported there.",
                topic="loss for training alone",
            )
        return self._models_own(inputs)

    def generating(
        self, inputs: Inputs, generator: Generator, languages: list[Language] | None, fixed_shapes: bool
    ) -> Outcome:
        labels = inputs.get("labels")
        shareable = not (generator.sharded or fixed_shapes or isinstance(self.model, nn.DataParallel))
        with remembering_encoder(generator.adapter) if shareable else nullcontext():
            generated = generator.generate(inputs, languages)
            sequences, encoded = generated.sequences, generated.encoded
            if labels is None or not generated.answers_in_inputs:
                return Outcome(None, sequences, labels, None, generated)
            if encoded is None or not self.stock_loss:
                return self._loss_beside_generation(inputs)._replace(
                    predictions=sequences, labels=labels, generated=generated
                )
        rows = None if fixed_shapes else generator.batch_size
        with fast_cpu_matmul(generator.adapter.model.get_decoder()):
            loss = loss_from_encoded(partial(self._mean_loss, unwrap(self.model)), inputs, encoded, rows)
        return Outcome(loss.mean, sequences, labels, loss.unsmoothed, generated)

    def _mean_loss(self, model: nn.Module, inputs: Inputs, targets: int | None = None) -> Loss:
        with torch.no_grad(), self.loss_context():
            return self.objective.mean_loss(model, inputs, self.smoother, False, targets)


def is_out_of_memory(error: Exception) -> bool:
    return should_reduce_batch_size(error) or type(error).__name__ == "OutOfMemoryError"
