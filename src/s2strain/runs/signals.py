"""SIGTERM as a request: finish the step, save, and only then die of it."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import IO, NoReturn

from ..backends import Backend
from ..backends.launch import meet_other_processes
from ..upstream.xla import launched_rank


class _Trap:
    """Notices SIGTERM for the ranks that are this process's threads.

    Only the main thread may set a Python handler. Any thread may set faulthandler's, which writes to a file.
    """

    def __init__(self) -> None:
        self._lock, self._ranks = threading.Lock(), 0
        self._file: IO[bytes] | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.lift)

    @contextmanager
    def set(self) -> Iterator[None]:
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
        orphaned = launcher is not None and not launcher.is_alive()
        return orphaned or (self._file is not None and os.fstat(self._file.fileno()).st_size > 0)


_TRAP = _Trap()


class StopSignal:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._noted = self._trapped = False
        self.agreed = False
        """All ranks know of the signal, and stop at the end of this step."""
        self._previous: Callable[[int, FrameType | None], object] | int | None = None

    @property
    def received(self) -> bool:
        return self._noted or (self._trapped and _TRAP.sprung)

    @contextmanager
    def listen(self, wanted: bool, clean_up: Callable[[], None]) -> Iterator[None]:
        """``clean_up`` is called before the process dies, since no ``finally`` will be."""
        self._noted, self.agreed, self._clean_up = False, False, clean_up
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._trapped = wanted and not on_main_thread and launched_rank() is not None
        if self._trapped:
            meet_other_processes(self._backend)
            with _TRAP.set():
                yield
                if any(self._backend.gather(self.received)):
                    self.exit()
        elif wanted and on_main_thread:
            with self._handling():
                yield
            if self.received:
                self.exit()
        else:
            yield

    @contextmanager
    def _handling(self) -> Iterator[None]:
        owner = os.getpid()

        def note(*_: object) -> None:
            self._noted = True
            # A forked worker inherits this handler, and must still die when told to.
            if os.getpid() != owner:
                self._die()

        self._previous = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def exit(self) -> NoReturn:
        """End as terminated, so that a scheduler requeues the job and the script does not go on."""
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)
        self._clean_up()
        sys.stdout.flush()
        sys.stderr.flush()
        if self._trapped:
            # The first rank to die takes the others with it.
            self._backend.gather(None)
        self._die()

    def _die(self) -> NoReturn:
        if self._trapped:
            _TRAP.lift()
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # A container's first process ignores the default action.
        os._exit(128 + signal.SIGTERM)
