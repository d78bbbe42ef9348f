"""What differs by device, behind one small protocol."""

from typing import Any

from transformers.utils import is_torch_xla_available

from .base import Backend, SingleDevice
from .distributed import Distributed

__all__ = ["Backend", "choose_backend", "enable_spmd"]


def choose_backend(args: Any, autocast: Any) -> Backend:
    if args.device.type == "xla":
        from .xla import Xla

        return Xla(args)
    if args.world_size > 1:
        return Distributed(args.device, autocast, args.ddp_timeout)
    return SingleDevice(args.device, autocast)


def enable_spmd() -> None:
    """Must run before the first XLA device is set up."""
    if not is_torch_xla_available():
        raise ValueError("xla_spmd needs torch-xla: install the build that matches your torch, or drop the option.")
    import torch_xla.runtime

    if not torch_xla.runtime.is_spmd():
        torch_xla.runtime.use_spmd()
