"""What differs by device, behind one small protocol."""

import pickle
from collections.abc import Callable
from typing import TypeVar, cast

from transformers import TrainingArguments
from transformers.utils import is_torch_xla_available

from ..errors import InputError
from .base import Autocast, Backend, SingleDevice
from .distributed import Distributed

__all__ = ["Backend", "SingleDevice", "choose_backend", "decided_by_rank_zero", "enable_spmd"]

T = TypeVar("T")


def choose_backend(args: TrainingArguments, autocast: Autocast) -> Backend:
    if args.device.type == "xla":
        from .xla import Xla

        return Xla(args)
    if args.world_size > 1:
        return Distributed(args.device, autocast, args.ddp_timeout)
    return SingleDevice(args.device, autocast)


def enable_spmd() -> None:
    """Must run before the first XLA device is set up."""
    if not is_torch_xla_available():
        raise InputError("xla_spmd needs torch-xla: install the build that matches your torch, or drop the option.")
    import torch_xla.runtime

    if not torch_xla.runtime.is_spmd():
        torch_xla.runtime.use_spmd()


def decided_by_rank_zero(backend: Backend, decide: Callable[[], T]) -> T:
    """Every rank gets rank 0's answer, or raises its error."""
    if backend.rank != 0:
        answer, failure = backend.gather((None, None))[0]
        if failure is not None:
            raise failure
        return cast(T, answer)
    try:
        decided = decide()
    except Exception as error:
        backend.gather((None, _sendable(error)))
        raise
    backend.gather((decided, None))
    return decided


def _sendable(error: Exception) -> Exception:
    """Not every error survives pickling, and the other ranks must not be left waiting for it."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"Rank 0 failed with {error!r}")
