"""What torch-xla offers no way to ask or to change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .threads import shadow_in_thread

if TYPE_CHECKING:
    import torch


def raising_loader_errors() -> AbstractContextManager[None]:
    """``ParallelLoader`` reads in a thread of its own, and takes an error there for the end of the data."""
    from torch_xla.distributed import parallel_loader

    def wrap(make: Callable[..., object]) -> Callable[..., object]:
        def start(batches: Iterable[object], *args: object, **options: object) -> object:
            watched = _Watched(batches)
            loader: parallel_loader.ParallelLoader = make(watched, *args, **options)
            next_item = loader.next_item

            def next_or_error(device: "torch.device") -> object:
                item = next_item(device)
                if item is None and watched.error is not None:
                    raise watched.error
                return item

            loader.next_item = next_or_error
            return loader

        return start

    return shadow_in_thread(parallel_loader, "ParallelLoader", wrap)


class _Watched:
    def __init__(self, batches: Iterable[object]) -> None:
        self._batches = batches
        self.error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[object]:
        try:
            yield from self._batches
        except (Exception, SystemExit) as error:
            self.error = error
