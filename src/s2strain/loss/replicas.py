"""``DataParallel`` that gives the loss of one device."""

from collections.abc import MutableMapping

import torch
from torch import Tensor, nn

from ..batching.collate import count_rows
from ..models import adapter_for
from ..types import IGNORED, Inputs, Nested


class ExactDataParallel(nn.DataParallel[nn.Module]):
    """torch's returns a loss for each replica, and their mean depends on how the batch was cut."""

    def forward(self, *args: Nested, **inputs: Nested) -> Nested:
        if self.training:
            self._share_random_state()
        if args:
            return super().forward(*args, **inputs)
        shares = self._shares(inputs)
        count = inputs.get("num_items_in_batch")
        if count is not None:
            # With its share of the count, a model that divides by it and one that ignores it can be weighed alike.
            whole = torch.as_tensor(count, device=shares.device).float().mean()
            inputs["num_items_in_batch"] = (whole * shares).where(shares > 0, 1)
        outputs = super().forward(**inputs)
        if isinstance(outputs, MutableMapping) and outputs.get("loss") is not None:
            outputs["loss"] = _weighed(outputs["loss"], shares)
        elif type(outputs) is tuple and inputs.get("labels") is not None:
            outputs = (_weighed(outputs[0], shares), *outputs[1:])
        return outputs

    def _share_random_state(self) -> None:
        """All devices start from one seed, but a checkpoint holds only the state of the first."""
        if self.src_device_obj.type != "cuda":
            return
        state = torch.cuda.get_rng_state(self.src_device_obj)
        for device in self.device_ids[1:]:
            torch.cuda.set_rng_state(state, device)

    def _shares(self, inputs: Inputs) -> Tensor:
        """Each replica's share of the terms that the loss is a mean over."""
        adapter = adapter_for(self.module)
        labels = inputs.get("labels")
        if not isinstance(labels, Tensor) or adapter.loss_per_row:
            terms = torch.ones(count_rows(inputs), device=self.src_device_obj)
        elif adapter.decoder_only:
            terms = labels[..., 1:] != IGNORED
        else:
            terms = labels != IGNORED
        counts = torch.stack([part.sum() for part in terms.chunk(len(self.device_ids))])
        return (counts / counts.sum().clamp(min=1)).to(self.src_device_obj)


def _weighed(losses: Tensor, shares: Tensor) -> Tensor:
    if losses.shape != shares.shape:
        return losses
    # The mean of a replica without labels is NaN.
    return (losses.where(shares > 0, 0) * shares).sum()


def with_exact_loss(wrapped: nn.Module, given: nn.Module) -> nn.Module:
    """``wrapped`` is what upstream has made of ``given``."""
    if wrapped is not given and isinstance(wrapped, nn.DataParallel):
        return ExactDataParallel(wrapped.module)
    return wrapped
