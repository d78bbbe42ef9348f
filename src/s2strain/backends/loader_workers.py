"""Loader workers that live through a job's SIGTERM, so that its rank can finish the step and save, and no longer."""

import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing.context import BaseContext

from torch.utils.data import DataLoader

from ..types import Inputs, Options

_SECONDS_TO_END = 1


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


def end_workers() -> None:
    """What Python does at exit, for a rank that is about to die of a signal.

    An orphan takes seconds to notice. Until then it holds the rank's files and sockets, such as the port that the
    job needs to start again.
    """
    _needs_workers(os.getpid())[0] = 0
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        # torch's handler raises when a worker is killed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    workers = [child for child in multiprocessing.active_children() if child.daemon]
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + _SECONDS_TO_END
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()
        worker.join(_SECONDS_TO_END)


def _end_unless_needed(*_: object) -> None:
    if not _needs_workers(os.getppid())[0]:
        os._exit(0)


@dataclass(frozen=True)
class _WorkerStart:
    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if sys.platform != "win32":
            # torchrun signals a rank's process group.
            os.setpgrp()
            # Slurm signals every process. Elsewhere torch's handler stays, which also ends a worker that is stuck in C.
            if "SLURM_JOB_ID" in os.environ:
                signal.signal(signal.SIGTERM, _end_unless_needed)
            if signal.SIGTERM in signal.sigpending():
                signal.sigwait({signal.SIGTERM})
                _end_unless_needed()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        if self.then is not None:
            self.then(worker)


if sys.platform != "win32":

    class _Worker(multiprocessing.context.ForkProcess):
        """Is born with SIGTERM blocked, since torch makes that signal fatal before it calls ``_WorkerStart``."""

        def __init__(self, target: Callable[..., None], args: tuple[object, ...]) -> None:
            super().__init__(target=target, args=args)
            # A loader that took over the context alone would never unblock the signal.
            self._blocks = any(isinstance(arg, _WorkerStart) for arg in args)

        def start(self) -> None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM} if self._blocks else set())
            try:
                super().start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    class _WorkerContext(multiprocessing.context.ForkContext):
        Process = _Worker


def _start_method(context: BaseContext | str | None) -> str:
    if isinstance(context, BaseContext):
        return context.get_start_method()
    # Without allow_none, asking would fix the method for the whole program.
    chosen = context or multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def lasting_worker_options(then: Callable[[int], None] | None, context: BaseContext | str | None) -> Options:
    """A loader's options, given its own ``worker_init_fn`` and ``multiprocessing_context``."""
    # Persistent workers may be forked before training begins.
    _needs_workers(os.getpid())
    if _start_method(context) == "fork":
        context = _WorkerContext()
    return {"worker_init_fn": _WorkerStart(then), "multiprocessing_context": context}


def with_lasting_workers(loader: DataLoader[Inputs]) -> DataLoader[Inputs]:
    """For a loader that upstream has built. accelerate wraps it once, and on XLA twice."""
    on_host = getattr(loader, "dataloader", loader)
    plain = getattr(on_host, "base_dataloader", on_host)
    if plain.num_workers:
        for name, value in lasting_worker_options(plain.worker_init_fn, plain.multiprocessing_context).items():
            setattr(plain, name, value)
    return loader
