"""``generate`` calls the encoder directly, past the hook in which FSDP gathers the root module's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..models.wrappers import is_sharded


@contextmanager
def whole_parameters(model: nn.Module) -> Iterator[None]:
    if not is_sharded(model):
        yield
        return
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method

    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            yield
        return
    if isinstance(model, FSDPModule) and "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")
    yield


def reshard(model: nn.Module) -> None:
    """A forward without a backward leaves the root's weights gathered, and the optimizer holds their shards."""
    if is_sharded(model):
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
