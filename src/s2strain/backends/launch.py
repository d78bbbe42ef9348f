"""All that ranks under ``torch_xla.launch`` need because they are threads.

It runs each rank on a thread of a pool, and on TPU v2 and v3 two of them in one process. So:

- A rank's error waits in the pool's future until all ranks have ended, while they wait for it in a collective.
  torch-xla hands that future to nobody, so ``launched_rank`` finds it on the stack.
- A rank cannot set a signal handler, and the launcher passes no signal on: ``SIGTERM_TRAP`` and ``launch``.
- ``from_pretrained`` stops all tying of weights in the process while it runs. A script calls it before it calls any
  code of ours, so only a patch can make the threads take turns: ``ready_launched_process``.
- accelerate empties the process's environment for a moment: ``find_defaults_once``.
"""

import faulthandler
import inspect
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import wraps
from importlib import import_module
from typing import IO

from transformers import PreTrainedModel

from ..errors import MissingLibraryError, UserError
from ..logs import current_rank
from ..upstream.handlers import find_defaults_once
from .base import Backend

LOADING = threading.RLock()
"""Held where upstream changes the whole process for a while."""
_other_processes: set[int] = set()


class RankFailedError(UserError, ChildProcessError):
    """The rank has printed its own error, so this one needs no traceback."""


def ready_launched_process() -> None:
    """For a process that has imported the script, and is about to start its ranks."""
    load = vars(PreTrainedModel)["from_pretrained"].__func__

    @wraps(load)
    def from_pretrained(cls: type, *args: object, **kwargs: object) -> object:
        with LOADING:
            return load(cls, *args, **kwargs)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment]
    find_defaults_once()
    # transformers' lazy imports can fail when two threads make them at once.
    import_module("s2strain.trainer")


def launched_rank() -> Future[object] | None:
    """If ``torch_xla.launch`` runs this thread, the future that will hold the rank's result or error."""
    frame = inspect.currentframe()
    launched = False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "torch_xla._internal.pjrt":
            launched = True
        elif launched and module == "concurrent.futures.thread":
            return getattr(frame.f_locals.get("self"), "future", None)
        frame = frame.f_back
    return None


def end_job_if_rank_fails(world_size: int) -> None:
    """An error that the script catches ends nothing."""
    future = launched_rank()
    if world_size == 1 or future is None:
        return
    rank = current_rank()

    def end(finished: Future[object]) -> None:
        error = finished.exception()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return
        text = "".join(traceback.format_exception(error))
        if isinstance(error, SystemExit):
            text = f"{error.code}\n"
        sys.stdout.flush()
        print(f"[rank {rank}] {text}", end="", file=sys.stderr, flush=True)
        for process in _other_processes:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        os._exit(1)

    future.add_done_callback(end)


class _SigtermTrap:
    """Only the main thread may set a Python handler. Any thread may set faulthandler's, which writes to a file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ranks = 0
        self._file: IO[bytes] | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.lift)

    @contextmanager
    def set(self, backend: Backend) -> Iterator[None]:
        """Every rank must call this."""
        # After a failure the launcher ends the others with SIGTERM, which they now trap. So a rank must end them.
        launcher = socket.gethostname(), os.getppid()
        for other_launcher, process in backend.gather((launcher, os.getpid())):
            if other_launcher == launcher and process != os.getpid():
                _other_processes.add(process)
        with self._lock:
            if not self._ranks:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                faulthandler.register(signal.SIGTERM, self._file, all_threads=False)
            self._ranks += 1
        try:
            yield
        finally:
            with self._lock:
                if self._ranks == 1:
                    self.lift()
                self._ranks -= 1

    def lift(self) -> None:
        if self._ranks:
            faulthandler.unregister(signal.SIGTERM)

    @property
    def sprung(self) -> bool:
        # A script's launcher dies of the signal, and passes nothing on.
        launcher = multiprocessing.parent_process()
        if launcher is not None and not launcher.is_alive():
            return True
        return self._file is not None and os.fstat(self._file.fileno()).st_size > 0


SIGTERM_TRAP = _SigtermTrap()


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
            raise RankFailedError("A rank has failed or was stopped, which ends the job.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        signal.raise_signal(signal.SIGTERM)
        sys.exit(128 + signal.SIGTERM)
