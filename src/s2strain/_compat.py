"""Upstream's private names, and what differs between its versions."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import masking_utils
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import hf_api

_ABSENT = object()


@contextmanager
def shadow(owner: Any, **values: Any) -> Iterator[None]:
    """Give one object other attributes for the length of a block: a hook where upstream offers none."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


@contextmanager
def saving(model: nn.Module, on_each_node: bool) -> Iterator[None]:
    """``save_pretrained`` without its bar, which it draws also into a file, and on every node that should save."""
    # It writes weights on world rank 0 only, whatever the trainer tells it.
    anywhere = {"should_save_on_this_rank": bool} if on_each_node else {}
    with shadow(transformers_logging, _tqdm_active=False), shadow(model, **anywhere):
        yield


def masks_unread(device_type: str) -> AbstractContextManager[None]:
    """Upstream reads each attention mask to see whether it can drop it, unless it believes that it is being traced."""
    is_tracing = masking_utils.is_tracing

    def traced(mask: Any = None) -> bool:
        return (mask is not None and mask.device.type == device_type) or is_tracing(mask)

    return shadow(masking_utils, is_tracing=traced)


def restorable_device(args: Any) -> AbstractContextManager[None]:
    """5.17 loads a CPU rank's optimizer onto ``cpu:0``, which ``torch.load`` refuses."""
    return shadow(args, _setup_devices=torch.device("cpu") if args.device.type == "cpu" else args.device)


def forget_preparation(model: nn.Module) -> bool:
    """Let accelerate prepare ``model`` again. Returns whether it had."""
    # Wrappers such as PEFT's answer with the mark of the model inside them.
    marks = [vars(module).pop("_is_accelerate_prepared", False) for module in model.modules()]
    return any(marks)


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """What torch's compiler calls for a linear layer on a CPU."""
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous(), None, "none", [], "")


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def intercept_call(module: nn.Module, wrap: Callable[[Callable[..., Any]], Any]) -> AbstractContextManager[None]:
    """Wrap ``module(...)``, hooks included."""
    return shadow(module, _call_impl=wrap(module._call_impl))


def innermost_function(function: Any) -> Any:
    """The function under every decorator and binding, such as accelerate's mixed-precision wrappers."""
    while True:
        inner = getattr(function, "__func__", None) or inspect.unwrap(function)
        if inner is function:
            return function
        function = inner


def without_compile(model: Any) -> Any:
    return vars(model).get("_modules", {}).get("_orig_mod", model)


def arrow_row_numbers(dataset: Any) -> np.ndarray | None:
    """Which rows of its table a shuffled or filtered ``datasets.Dataset`` shows; ``None`` for all, in order."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def is_split_by_node(stream: Any) -> bool:
    """Whether ``datasets.distributed.split_dataset_by_node`` already gave this rank its own share."""
    return getattr(stream, "_distributed", None) is not None


def is_zero3_parameter(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def local_part(parameter: nn.Parameter) -> torch.Tensor:
    """This rank's shard of a weight under ZeRO-3 or FSDP2, or all of it."""
    if is_zero3_parameter(parameter):
        return vars(parameter)["ds_tensor"]
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


@contextmanager
def not_uploading(pattern: str) -> Iterator[None]:
    """Upstream pushes all of ``output_dir`` to the Hub, but for two patterns that it has no option for."""
    api = hf_api()
    upload = api.upload_folder

    def upload_folder(*, ignore_patterns: Any = (), **options: Any) -> Any:
        return upload(ignore_patterns=[*ignore_patterns, pattern], **options)

    with shadow(api, upload_folder=upload_folder):
        yield


def t5_distance_buckets(attention: Any, distances: Any) -> Any:
    return attention._relative_position_bucket(
        -distances,
        bidirectional=False,
        num_buckets=attention.relative_attention_num_buckets,
        max_distance=attention.relative_attention_max_distance,
    )


def set_generation_options(config: Any) -> dict[str, Any]:
    """The options that someone set on a ``GenerationConfig``; the others are ``None``."""
    return {
        name: value
        for name, value in vars(config).items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }


class NoBatches:
    """Stands in for a loader, so that upstream's evaluation loop prepares the model and evaluates nothing."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.dataset = getattr(loader, "dataset", None)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return len(self._loader)
