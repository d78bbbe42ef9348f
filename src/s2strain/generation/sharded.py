"""``generate`` calls the encoder directly, past the hook in which FSDP gathers the root module's weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from torch import nn

from ..models.wrappers import is_sharded
from ..upstream.patches import replacing_forward

T = TypeVar("T")


def with_root_gathered(model: nn.Module, generate: Callable[[], T]) -> T:
    """Runs ``generate`` as the root's forward would. Each block still gathers its own weights when it is called."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method

    if isinstance(model, FSDPModule) and "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")
    if not isinstance(model, FullyShardedDataParallel):
        return generate()
    with ExitStack() as stack:

        def once() -> T:
            stack.close()
            return generate()

        stack.enter_context(replacing_forward(model.module, once))
        return model()


def reshard(model: nn.Module) -> None:
    """A forward without a backward leaves the root's weights gathered, and the optimizer holds their shards."""
    if is_sharded(model):
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
