"""Whether to evaluate sharded weights through a whole copy, which frees the ranks from waiting for each other."""

import os
from types import MethodType

import psutil
import torch
from accelerate.utils.memory import clear_device_cache
from torch import nn

from ..backends import Backend
from ..logs import LogOnce
from ..models import NotApplicable
from ..models.eligibility import check_hooks_exist
from ..models.wrappers import base_model, is_sharded
from ..upstream.hooks import Feature

# The rest is for the batches.
_SHARE_OF_FREE_MEMORY = 0.5


def model_to_evaluate(
    model: nn.Module, wanted: bool | None, dtype: torch.dtype | None, backend: Backend, log_once: LogOnce
) -> nn.Module:
    """``model``, or its whole copy in ``dtype``. ``wanted`` is ``gather_for_eval``. Every rank must call this."""
    if wanted is False or not is_sharded(model):
        return model
    from ..upstream.whole_copy import whole_copy, whole_size

    try:
        _check_copyable(model)
        if wanted is None:
            size = whole_size(model, backend.world_size) * (dtype or next(model.parameters()).dtype).itemsize
            sizes, frees = zip(*backend.gather((size, free_memory(backend.device))), strict=True)
            size = max(sizes)
            free = min(frees)
            if size > free * _SHARE_OF_FREE_MEMORY:
                raise NotApplicable(
                    f"a whole copy takes {size / 2**30:,.2f} GiB, over half of the {free / 2**30:,.2f} that are free"
                )
    except NotApplicable as reason:
        log_once.info(f"Evaluation leaves the weights sharded, which is slower: {reason}.", topic="left sharded")
        return model
    return whole_copy(model, backend.device, dtype)


def _check_copyable(model: nn.Module) -> None:
    from ..upstream.whole_copy import only_wraps_method

    check_hooks_exist(Feature.WHOLE_COPY)
    if getattr(base_model(model), "is_quantized", False):
        raise NotApplicable("they are quantised")
    for module in model.modules():
        for name in ("forward", "generate"):
            own = vars(module).get(name)
            # It would go on calling the sharded module.
            if own and not isinstance(own, MethodType) and not only_wraps_method(module, name):
                raise NotApplicable(f"{type(module).__name__}.{name} was replaced by a plain function")


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    clear_device_cache()
    return torch.get_device_module(device).mem_get_info(device)[0]
