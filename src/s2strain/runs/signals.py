"""SIGTERM as a request: finish the step, save, and only then die of it."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from ..backends import Backend
from ..backends.launch import SIGTERM_TRAP, launched_rank
from ..backends.loader_workers import end_workers, keeping_workers


class StopSignal:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._noted = False
        self._trapped = False
        self.agreed = False
        """All ranks know of the signal, and stop at the end of this step."""
        self._previous: Callable[[int, FrameType | None], object] | int | None = None

    @property
    def received(self) -> bool:
        return self._noted or (self._trapped and SIGTERM_TRAP.sprung)

    @contextmanager
    def listen(self, wanted: bool, clean_up: Callable[[], None]) -> Iterator[None]:
        """``clean_up`` is called before the process dies, since no ``finally`` will be."""
        self._noted = False
        self.agreed = False
        self._clean_up = clean_up
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._trapped = wanted and not on_main_thread and launched_rank() is not None
        if self._trapped:
            with SIGTERM_TRAP.set(self._backend):
                yield
                if any(self._backend.gather(self.received)):
                    self.exit()
        elif wanted and on_main_thread:
            with self._handling(), keeping_workers():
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
        end_workers()
        sys.stdout.flush()
        sys.stderr.flush()
        if self._trapped:
            # The first rank to die takes the others with it.
            self._backend.gather(None)
        self._die()

    def _die(self) -> NoReturn:
        if self._trapped:
            SIGTERM_TRAP.lift()
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # A container's first process ignores the default action.
        os._exit(128 + signal.SIGTERM)
