"""The device and the ranks of a job that has no training arguments to set them up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from ..errors import InputError
from .base import Autocast, Backend, SingleDevice
from .distributed import Distributed

# The other ranks wait for as long as rank 0 waits for its input.
_TIMEOUT = 24 * 60 * 60


def choose_device(given: str | torch.device | None) -> torch.device:
    """By default the accelerator, and under a launcher this process's own. XLA is left to the trainer."""
    if given is None:
        kind = next((name for name in ("cuda", "xpu", "mps") if getattr(torch, name).is_available()), "cpu")
        device = torch.device(kind)
    else:
        try:
            device = torch.empty(0, device=given).device
            # Without an index, so that each rank takes its own.
            if str(given) == "cuda":
                device = torch.device("cuda")
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"The device {given!r} cannot be used: {str(error).splitlines()[0]}") from error
    if device.type == "xla":
        raise InputError("On XLA, predict with the trainer. Otherwise set device to cpu.")
    if device.type in ("cuda", "xpu"):
        if device.index is None:
            own = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
            device = torch.device(device.type, own)
        torch.accelerator.set_device_index(device)
    return device


@contextmanager
def _output_as_errors() -> Iterator[None]:
    """Gloo announces its connections on standard output, where results go."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def inference_backend(device: torch.device, autocast: torch.dtype | None, distributed: bool) -> Backend:
    precision = partial(torch.autocast, device.type, autocast, enabled=autocast is not None)
    backend = _joined(device, precision, distributed)
    backend.owns_precision = True
    return backend


def _joined(device: torch.device, precision: Autocast, distributed: bool) -> Backend:
    launched = dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1)
    if not (distributed and launched):
        return SingleDevice(device, precision)
    with _output_as_errors():
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timedelta(seconds=_TIMEOUT))
        backend = Distributed(device, precision, _TIMEOUT)
        backend.gather(None)
    return backend
