"""SIGTERM as a request: finish the step, save, and only then die of it."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        self.agreed = False
        """All ranks know of the signal, and stop at the end of this step."""
        self.listening = False
        self._previous: Callable[[int, FrameType | None], object] | int | None = None

    @contextmanager
    def listen(self, wanted: bool, clean_up: Callable[[], None]) -> Iterator[None]:
        """``clean_up`` is called before the process dies, since no ``finally`` will be."""
        self.received, self.agreed, self._clean_up = False, False, clean_up
        if not wanted or threading.current_thread() is not threading.main_thread():
            yield
            return
        owner = os.getpid()

        def note(*_: object) -> None:
            self.received = True
            # A forked worker inherits this handler, and must still die when told to.
            if os.getpid() != owner:
                self._die()

        self._previous, self.listening = signal.signal(signal.SIGTERM, note), True
        try:
            yield
        finally:
            self.listening = False
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
        if self.received:
            self.exit()

    def exit(self) -> NoReturn:
        """End as terminated, so that a scheduler requeues the job and the script does not go on."""
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)
        self._clean_up()
        sys.stdout.flush()
        sys.stderr.flush()
        self._die()

    @staticmethod
    def _die() -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # A container's first process ignores the default action.
        os._exit(128 + signal.SIGTERM)
