"""On CUDA a step is captured once for each set of buffers and then replayed, at the cost of one launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch

from ..logs import LogOnce
from ..upstream.internals import close_capture_pool
from .step_runner import StepRunner

_FIRST_CAPACITY = 32


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot capture. Each new one would keep a workspace of cuBLAS's for good."""
    return torch.cuda.Stream(device)


class GraphRunner(StepRunner):
    """A capture costs about three plain steps, so the cache doubles and the batch halves: few shapes come up."""

    fixed_shapes = True
    steps_between_reads = 8
    idle_share = 0.5

    def __init__(self, device: torch.device, log_once: LogOnce) -> None:
        self._device = device
        self._log_once = log_once
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stale = False
        self.failed = False

    def capacity_after(self, capacity: int) -> int:
        return max(2 * capacity, _FIRST_CAPACITY)

    def held(self, lengths: np.ndarray) -> np.ndarray:
        return 2 ** np.ceil(np.log2(np.maximum(lengths, _FIRST_CAPACITY))).astype(np.int64)

    def run(self, step: Callable[[], None], reshaped: bool) -> None:
        if reshaped and not self.failed:
            # As it is, since no kernel may be loaded and no workspace made during a capture.
            self._stale = True
            with self._aside():
                step()
            return
        if self._stale:
            self._stale = False
            with self._aside():
                self._capture(step)
        if self._graph is None:
            step()
        else:
            self._graph.replay()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        side = _side_stream(self._device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)

    def _capture(self, step: Callable[[], None]) -> None:
        if self._graph is None:
            # The memory of earlier evaluations' graphs cannot be given back during a capture.
            torch.cuda.empty_cache()
        try:
            self._graph = _captured(step, self._device, self._graph)
        except RuntimeError as error:
            self._graph = None
            self.failed = True
            cause = str(error).strip().partition("\n")[0]
            self._log_once.info(
                f"The fast decoder runs without CUDA graphs: capture failed ({cause}).", topic="capture"
            )
            # A failed capture can leave the random generator believing that it goes on, until another one ends.
            with suppress(RuntimeError):
                _captured(lambda: torch.zeros(1, device=self._device), self._device, None)


def _captured(
    work: Callable[[], object], device: torch.device, last: torch.cuda.CUDAGraph | None
) -> torch.cuda.CUDAGraph:
    """In the memory of the ``last`` graph. Not through ``torch.cuda.graph``, which empties every cache each time."""
    graph = torch.cuda.CUDAGraph()
    # Named beforehand, since a graph that has failed does not tell its pool.
    pool = torch.cuda.graph_pool_handle() if last is None else last.pool()
    try:
        # Other threads, such as the one that pins batches, may go on using CUDA.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
    except BaseException:
        with suppress(RuntimeError):
            graph.capture_end()
        close_capture_pool(device, pool)
        raise
    return graph
