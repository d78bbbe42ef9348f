"""What ``prediction_step`` does with one batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..decoding.products import quick_products
from ..introspection import base_model, can_generate, unwrap
from ..loss.objective import Loss, Objective
from .encoder import remembering_encoder
from .generator import Generator
from .languages import Language
from .loss_pass import loss_from_encoded


class Outcome(NamedTuple):
    loss: Any
    predictions: Any = None
    labels: Any = None
    unsmoothed: Any = None


@dataclass
class Scorer:
    """
    Args:
        stock_loss: The user has no loss of their own, so ``compute_loss`` need not be called.
        upstream: Upstream's step on the batch, given ``loss_only`` and a wrapper for ``compute_loss``.
    """

    model: Any
    objective: Objective
    smoother: Any
    loss_context: Callable[[], AbstractContextManager[Any]]
    stock_loss: bool
    upstream: Callable[[bool, Callable[[Any], Any]], tuple[Any, Any, Any]]

    def teacher_forced(self, inputs: Mapping[str, Any], loss_only: bool) -> Outcome:
        labels = inputs.get("labels")
        if loss_only and labels is not None and self.stock_loss:
            loss = self._mean_loss(self.model, inputs)
            return Outcome(loss.mean.mean(), unsmoothed=loss.unsmoothed if can_generate(self.model) else None)
        unsmoothed: list[Any] = [None]

        def observed(compute_loss: Any, *args: Any, **kwargs: Any) -> Any:
            loss, outputs = compute_loss(*args, **kwargs)
            unsmoothed[0] = self.objective.unsmoothed(outputs, labels)
            return loss, outputs

        loss, logits, labels = self.upstream(loss_only, lambda compute_loss: partial(observed, compute_loss))
        return Outcome(loss, logits, labels, unsmoothed[0])

    def generating(
        self, inputs: Mapping[str, Any], generator: Generator, languages: list[Language] | None, fixed_shapes: bool
    ) -> Outcome:
        labels = inputs.get("labels")
        shareable = not (generator.sharded or fixed_shapes or isinstance(self.model, nn.DataParallel))
        with remembering_encoder(base_model(self.model)) if shareable else nullcontext():
            sequences, encoded = generator.generate(inputs, languages)
            # A decoder-only model's labels may be just the answer, which gives text to score and no loss.
            if labels is None or (self.objective.decoder_only and labels.shape != inputs["input_ids"].shape):
                return Outcome(None, sequences, labels)
            if encoded is None or not self.stock_loss:
                return self.teacher_forced(inputs, loss_only=True)._replace(predictions=sequences, labels=labels)
        rows = None if fixed_shapes else generator.batch_size
        with quick_products(base_model(self.model).get_decoder()):
            loss = loss_from_encoded(partial(self._mean_loss, unwrap(self.model)), inputs, encoded, rows)
        return Outcome(loss.mean, sequences, labels, loss.unsmoothed)

    def _mean_loss(self, model: Any, inputs: Mapping[str, Any], targets: int | None = None) -> Loss:
        with torch.no_grad(), self.loss_context():
            return self.objective.mean_loss(model, inputs, self.smoother, False, targets)
