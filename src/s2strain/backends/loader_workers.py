"""Loader workers that live through a job's SIGTERM, so that its rank can finish the step and save."""

import mmap
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from torch.utils.data import DataLoader

from ..types import Inputs

WorkerStart = Callable[[int], None]


@cache
def _needs_workers(rank_pid: int) -> mmap.mmap:
    """One byte that a rank shares with the processes that it forks from now on."""
    return mmap.mmap(-1, 1)


@contextmanager
def keeping_workers() -> Iterator[None]:
    """Outside it they obey SIGTERM, with which Python ends them at exit."""
    needed = _needs_workers(os.getpid())
    needed[0] = 1
    try:
        yield
    finally:
        needed[0] = 0


def _end_unless_needed(*_: object) -> None:
    if not _needs_workers(os.getppid())[0]:
        os._exit(0)


def _start_worker(then: WorkerStart | None, worker: int) -> None:
    # torchrun signals a rank's process group.
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    # Slurm signals every process. Elsewhere torch's handler stays, which also ends a worker that is stuck in C.
    if "SLURM_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, _end_unless_needed)
    if then is not None:
        then(worker)


def lasting_worker_start(then: WorkerStart | None) -> WorkerStart:
    # Persistent workers may be forked before training begins.
    _needs_workers(os.getpid())
    return partial(_start_worker, then)


def with_lasting_workers(loader: DataLoader[Inputs]) -> DataLoader[Inputs]:
    """For a loader that upstream has built. accelerate wraps it once, and on XLA twice."""
    on_host = getattr(loader, "dataloader", loader)
    plain = getattr(on_host, "base_dataloader", on_host)
    plain.worker_init_fn = lasting_worker_start(plain.worker_init_fn)
    return loader
