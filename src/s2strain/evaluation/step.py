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

from ..batching.collate import count_rows
from ..generation.encoder import EncoderMemory
from ..generation.generator import Generated, Generator
from ..generation.prompts import first_answers
from ..generation.recordings import Recordings, with_long_labels
from ..logs import LogOnce
from ..loss.lean import loss_of_states
from ..loss.objective import Loss, Objective, smoothing_of
from ..models import Language, adapter_for
from ..models.llama import Llama
from ..models.wrappers import unwrap
from ..types import Inputs, Nested
from .loss_pass import loss_from_encoded, loss_in_parts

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
class BatchScorer:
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
        unsmoothed = None

        def observed(compute_loss: LossFunction, *args: object, **kwargs: object) -> tuple[Tensor, Nested]:
            nonlocal unsmoothed
            returned = compute_loss(*args, **kwargs)
            # Many overrides ignore `return_outputs`.
            loss, outputs = returned if isinstance(returned, tuple | list) else (returned, {})
            if adapter_for(self.model).can_generate:
                unsmoothed = self.objective.unsmoothed(outputs, labels)
            return loss, outputs

        output = self.upstream(loss_only, lambda compute_loss: partial(observed, compute_loss))
        return Outcome(*output, unsmoothed)

    def _models_own(self, inputs: Inputs) -> Outcome:
        loss = self._mean_loss(self.model, inputs)
        if not adapter_for(self.model).can_generate:
            return Outcome(loss.mean.mean())
        return Outcome(loss.mean.mean(), unsmoothed=loss.unsmoothed)

    def _loss_beside_generation(self, inputs: Inputs) -> Outcome:
        """Stock never calls the user's loss here, so it may have been written for training alone."""
        try:
            return self.teacher_forced(inputs, loss_only=True)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.log_once.warn(
                f"Your loss fails on an evaluation batch ({error!r}), so the model's own loss is reported there.",
                topic="loss for training alone",
            )
        return self._models_own(inputs)

    def generating(
        self,
        inputs: Inputs,
        generator: Generator,
        languages: list[Language] | None,
        fixed_shapes: bool,
        recordings: Recordings | None,
    ) -> Outcome:
        labels = inputs.get("labels")
        adapter = generator.adapter
        encoder = EncoderMemory(adapter)
        shareable = not (generator.sharded or fixed_shapes or isinstance(self.model, nn.DataParallel))
        for_loss = isinstance(adapter, Llama) and self.stock_loss and shareable and labels is not None
        for_loss = for_loss and self.objective.lean_adapter(self.model, inputs, self.smoother) is not None
        with encoder.remembering(self.log_once) if shareable else nullcontext():
            generated = generator.generate(inputs, languages, for_loss, recordings)
            if labels is None or not generated.answers_in_inputs:
                outcome = Outcome(None)
            elif not self.stock_loss:
                outcome = self._loss_beside_generation(inputs)
            else:
                with generator.fast_matmul():
                    loss = self._stock_loss(inputs, generator, generated, encoder, fixed_shapes)
                outcome = Outcome(loss.mean.mean(), unsmoothed=loss.unsmoothed)
        if labels is not None and adapter.decoder_only and generated.answers_in_inputs:
            labels = first_answers(labels.cpu(), generator.settings.eos_tokens).to(labels.device)
        if labels is not None and recordings is not None:
            labels = with_long_labels(labels, recordings)
        return outcome._replace(predictions=generated.sequences, labels=labels, generated=generated)

    def _stock_loss(
        self, inputs: Inputs, generator: Generator, generated: Generated, encoder: EncoderMemory, fixed_shapes: bool
    ) -> Loss:
        """From whatever generating has left of a pass over the batch."""
        if generated.states is not None:
            with self.objective.trying_lean(), torch.no_grad(), generator.autocast():
                return Loss(*loss_of_states(generator.adapter, generated.states, smoothing_of(self.smoother)))
        if generated.encoded is not None:
            rows = None if fixed_shapes else generator.batch_size
            return loss_from_encoded(partial(self._mean_loss, unwrap(self.model)), inputs, generated.encoded, rows)
        rows = generator.batch_size if generator.memory else count_rows(inputs)
        shift = int(generator.adapter.decoder_only)
        return loss_in_parts(partial(self._mean_loss, self.model), inputs, encoder, rows, shift)

    def _mean_loss(self, model: nn.Module, inputs: Inputs, targets: int | None = None) -> Loss:
        with torch.no_grad(), self.loss_context():
            return self.objective.mean_loss(model, inputs, self.smoother, False, targets)


def is_out_of_memory(error: Exception) -> bool:
    return should_reduce_batch_size(error) or type(error).__name__ == "OutOfMemoryError"
