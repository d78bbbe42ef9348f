"""Patches that one thread alone sees, since ranks may be threads that share every module."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

PatchedFunction = Callable[..., object]
_PATCHING = threading.Lock()


@dataclass(eq=False)
class _PerThread:
    original: PatchedFunction
    is_own: bool
    """The owner had it in its own ``vars``, and not from its class."""
    users: int = 0
    local: threading.local = field(default_factory=threading.local)

    @property
    def here(self) -> PatchedFunction:
        return getattr(self.local, "function", self.original)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.here(*args, **kwargs)


@contextmanager
def shadow_in_thread(owner: object, name: str, wrap: Callable[[PatchedFunction], PatchedFunction]) -> Iterator[None]:
    """As ``shadow``, for a function that other threads may call or patch meanwhile. They do not see this patch."""
    with _PATCHING:
        switch = getattr(owner, name)
        if not isinstance(switch, _PerThread):
            switch = vars(owner)[name] = _PerThread(switch, name in vars(owner))
        switch.users += 1
    before = switch.here
    switch.local.function = wrap(before)
    try:
        yield
    finally:
        switch.local.function = before
        with _PATCHING:
            switch.users -= 1
            if not switch.users and switch.is_own:
                vars(owner)[name] = switch.original
            elif not switch.users:
                del vars(owner)[name]
