"""How a device likes its decoding steps: run one by one, compiled lazily, or replayed (graphs.py)."""

import sys
from collections.abc import Callable

import numpy as np

BLOCK = 16
_LANES = 8


def aligned(width: int) -> int:
    """CUDA's attention copies a mask at every call, unless its rows start at such multiples."""
    return -(-width // BLOCK) * BLOCK


class StepRunner:
    """Each step attends to the tokens so far and no more, and a row leaves as soon as it is done."""

    fixed_shapes = False
    """Whether a step's operators stay the same until the cache grows or rows leave."""
    steps_between_reads = 1
    idle_share = 0.0
    """Finished rows stay in the batch until they are this share of it."""

    def capacity_after(self, capacity: int) -> int:
        """The length of a cache that has outgrown ``capacity``. Growing by a share keeps the copying linear."""
        return capacity + max(BLOCK, capacity // 4)

    def held(self, lengths: np.ndarray) -> np.ndarray:
        """About how many positions the cache has for outputs of these lengths."""
        return np.maximum(lengths, BLOCK)

    def rows_for(self, live: int, beams: int) -> int:
        """How many rows to go on with. Finished ones make up the number."""
        return live

    def run(self, step: Callable[[], None], reshaped: bool) -> None:
        """``reshaped`` says that the step has other buffers than the last one had."""
        step()


class VectorisedRunner(StepRunner):
    """A CPU's products take longer for 33 rows than for 40, which fill its vectors."""

    def rows_for(self, live: int, beams: int) -> int:
        multiple = max(_LANES // beams, 1)
        if live < multiple or _LANES % beams:
            return live
        return -(-live // multiple) * multiple


class LazyRunner(StepRunner):
    """Each new shape costs a compilation, so all steps of a batch are one graph, and all its rows stay to the end."""

    fixed_shapes = True
    steps_between_reads = 8
    idle_share = 1.0

    def __init__(self, flush: Callable[[], None]) -> None:
        self.flush = flush

    def capacity_after(self, capacity: int) -> int:
        return sys.maxsize

    def run(self, step: Callable[[], None], reshaped: bool) -> None:
        if reshaped:
            self.flush()
        step()
        self.flush()
