"""Patches without which a model under FSDP or DeepSpeed is saved or loaded in part, mostly without a word."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
import transformers.trainer
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin, broadcast_object_list, is_peft_model
from torch import Tensor, nn
from transformers import Trainer

from ..types import Nested
from .engines import fsdp_of
from .patches import Patch, shadow
from .threads import PatchedFunction, shadow_in_thread


def saving_whole_weights(trainer: Trainer, model: nn.Module, sharded: bool) -> Patch:
    """Upstream saves no model with ``SHARDED_STATE_DICT``, under ZeRO-3 by default, or before an engine has begun."""
    fsdp = fsdp_of(trainer)
    if not (fsdp or trainer.is_deepspeed_enabled):
        return nullcontext()
    # An adapter's base may be quantised, or too large for one host.
    if sharded and is_peft_model(model) and fsdp and not saves_modules_under_fsdp1(trainer, model):
        return shadow(fsdp, state_dict_type=type(fsdp.state_dict_type).FULL_STATE_DICT)
    if sharded and is_peft_model(model) and trainer.deepspeed is not None:
        return nullcontext()
    if sharded:
        from .whole_copy import whole_copy

        model = whole_copy(model, torch.device("cpu" if trainer.args.should_save else "meta"), None)
    return shadow(trainer, model=model, is_fsdp_enabled=False, is_deepspeed_enabled=False)


def saves_modules_under_fsdp1(trainer: Trainer, model: nn.Module) -> bool:
    """PEFT then asks the other ranks for weights from the saving rank alone, which waits for ever."""
    configs = getattr(model, "peft_config", {}).values()
    is_fsdp1 = getattr(fsdp_of(trainer), "fsdp_version", None) == 1
    return is_fsdp1 and any(getattr(config, "modules_to_save", None) for config in configs)


@contextmanager
def loading_all_of_a_checkpoint(before_deepspeed_loads: Callable[[], None] = lambda: None) -> Iterator[None]:
    def announced(load: PatchedFunction, *args: object, **options: object) -> object:
        before_deepspeed_loads()
        return load(*args, **options)

    wrappers: dict[str, PatchedFunction] = {
        "load_fsdp_model": _load_model,
        "load_fsdp_optimizer": _load_optimizer,
        "deepspeed_load_checkpoint": announced,
    }
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            # A trainer without the engine does not need its function.
            if hasattr(transformers.trainer, name):
                stack.enter_context(_wrapping(name, wrapper))
        yield


def _wrapping(name: str, wrapper: PatchedFunction) -> Patch:
    return shadow_in_thread(transformers.trainer, name, lambda load: partial(wrapper, load))


def _load_model(
    load: PatchedFunction,
    fsdp: FullyShardedDataParallelPlugin,
    accelerator: Accelerator,
    model: nn.Module,
    *args: object,
    **options: object,
) -> object:
    """Under FSDP1, PEFT loads nothing: it is misled by a prefix in the weights' names, and by ranks that list none."""
    if fsdp.fsdp_version != 1 or not is_peft_model(model):
        return load(fsdp, accelerator, model, *args, **options)
    named_parameters = model.named_parameters
    state_dict = model.state_dict

    def plainly_named(*args: Nested, **options: Nested) -> Iterator[tuple[str, nn.Parameter]]:
        named = named_parameters(*args, **options)
        return ((name.removeprefix("_fsdp_wrapped_module."), weight) for name, weight in named)

    def with_all_names() -> Mapping[str, Tensor | None]:
        held = state_dict()
        names = broadcast_object_list([list(held)])[0]
        return held or dict.fromkeys(names)

    with shadow(model, named_parameters=plainly_named, state_dict=with_all_names):
        return load(fsdp, accelerator, model, *args, **options)


def _load_optimizer(
    load: PatchedFunction,
    fsdp: FullyShardedDataParallelPlugin,
    accelerator: Accelerator,
    optimizer: torch.optim.Optimizer,
    *args: object,
    **options: object,
) -> None:
    inner = getattr(optimizer, "optimizer", optimizer)
    # FSDP2 fails on an optimizer that has no state.
    if type(inner) is torch.optim.SGD and not any(group["momentum"] for group in inner.param_groups):
        return
    # From shards, FSDP1 loads only the state that the optimizer has already, which in a new one is none.
    if fsdp.fsdp_version == 1 and fsdp.state_dict_type.name != "FULL_STATE_DICT" and not inner.state:
        _take_empty_step(inner)
    load(fsdp, accelerator, optimizer, *args, **options)


def _take_empty_step(optimizer: torch.optim.Optimizer) -> None:
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for weight in group["params"]:
            weight.grad = None
            if weight.requires_grad and weight.numel():
                weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
