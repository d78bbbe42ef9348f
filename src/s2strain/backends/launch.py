"""``torch_xla.launch`` runs each rank on a pool's thread, passes on no signal, and shows errors once all have ended."""

import multiprocessing
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from weakref import WeakSet

from ..errors import MissingLibraryError
from ..logs import current_rank
from ..upstream.xla import launched_rank
from .base import Backend

_watched: WeakSet[Future[object]] = WeakSet()
_other_processes: set[int] = set()


def end_job_if_rank_fails(world_size: int) -> None:
    """Otherwise the other ranks wait for it in their next collective. An error that the script catches ends nothing."""
    if world_size == 1 or (future := launched_rank()) is None or future in _watched:
        return
    rank = current_rank()

    def end(finished: Future[object]) -> None:
        error = finished.exception()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return
        text = f"{error.code}\n" if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
        sys.stdout.flush()
        print(f"[rank {rank}] {text}", end="", file=sys.stderr, flush=True)
        for process in _other_processes:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        os._exit(1)

    _watched.add(future)
    future.add_done_callback(end)


def meet_other_processes(backend: Backend) -> None:
    """Every rank must call this before it traps SIGTERM, with which the launcher would end it after a failure."""
    host, own = socket.gethostname(), os.getpid()
    ranks = backend.gather((host, os.getppid(), own))
    _other_processes.update(pid for *launcher, pid in ranks if launcher == [host, os.getppid()] and pid != own)


def launch(function: Callable[..., None], *args: object) -> None:
    """``torch_xla.launch``, with SIGTERM passed on to the ranks. This process then ends after them, as terminated."""
    try:
        import torch_xla
    except ImportError as error:
        raise MissingLibraryError("xla_launch needs torch-xla: install the build that matches your torch.") from error
    received = []

    def pass_on(*_: object) -> None:
        received.append(True)
        for child in multiprocessing.active_children():
            child.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        torch_xla.launch(function, args=args)
    except BrokenProcessPool:
        if not received:
            raise ChildProcessError("A rank has failed or was stopped, which ends the job.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        signal.raise_signal(signal.SIGTERM)
        sys.exit(128 + signal.SIGTERM)
