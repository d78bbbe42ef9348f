"""On TPU v2 and v3 two ranks are threads of one process, and so share every module."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

Function = Callable[..., object]
LOADING = threading.RLock()
"""Held where upstream changes the whole process for a while: ``from_pretrained`` stops all tying of weights."""
_PATCHING = threading.Lock()


class _PerThread:
    def __init__(self, original: Function, is_own: bool) -> None:
        self.original, self.is_own, self.users, self.local = original, is_own, 0, threading.local()

    @property
    def here(self) -> Function:
        return getattr(self.local, "function", self.original)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.here(*args, **kwargs)


@contextmanager
def shadow_in_thread(owner: object, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """As ``shadow``, for a function that other threads may call or patch meanwhile. They do not see this patch."""
    with _PATCHING:
        if not isinstance(switch := getattr(owner, name), _PerThread):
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


def load_in_turns() -> None:
    """From now on, one thread at a time is in ``from_pretrained``. Two at once can leave weights untied for good."""
    from transformers import PreTrainedModel

    load = vars(PreTrainedModel)["from_pretrained"].__func__

    @wraps(load)
    def from_pretrained(cls: type, *args: object, **kwargs: object) -> object:
        with LOADING:
            return load(cls, *args, **kwargs)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment]
