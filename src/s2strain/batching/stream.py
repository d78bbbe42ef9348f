"""Sortish batches from a data set that can only be iterated."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from ..errors import InputError
from ..types import Row
from .lengths import Lengths
from .plan import FILLER, plan_by_rows, plan_by_tokens

T = TypeVar("T")
_KEPT_INFOS = 1024


class BatchInfo(NamedTuple):
    filler: bool
    step_weight: float
    checksum: int
    """Of the lengths of all rows read so far in this pass."""


def windows(rows: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(rows)
    while window := list(islice(iterator, size)):
        yield window


@dataclass(eq=False, repr=False)
class SortishStream(IterableDataset[list[Row]]):
    """Yields one rank's batches as lists of rows.

    Every rank reads the whole stream and plans each buffer alike, so no row travels between ranks.
    """

    rows: Iterable[Row]
    measure: Callable[[list[Row]], Lengths]
    batch_size: int
    max_tokens: int | None
    buffer_size: int
    rank: int
    ranks: int
    seed: int
    drop_last: bool

    def __post_init__(self) -> None:
        # A whole number of steps, so that only the last buffer has short batches.
        per_step = self.ranks if self.max_tokens else self.ranks * self.batch_size
        self.buffer_size = max(self.buffer_size // per_step, 1) * per_step
        self._epoch = 0
        # The loader reads ahead of training, so what is known of its last few batches waits here.
        self._infos: dict[int, BatchInfo] = {}
        self._expected: tuple[int, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def expect(self, batches: int, checksum: int) -> None:
        """Have the next pass fail unless it begins with the data that a checkpoint was trained on."""
        self._expected = (batches, checksum)

    def info(self, step: int) -> BatchInfo:
        return self._infos[step]

    def __iter__(self) -> Iterator[list[Row]]:
        expected = self._expected
        self._expected = None
        for step, (rows, info) in enumerate(self._batches()):
            if expected and step + 1 == expected[0]:
                if info.checksum != expected[1]:
                    break
                expected = None
            self._infos[step] = info
            self._infos.pop(step - _KEPT_INFOS, None)
            yield rows
        if expected:
            raise InputError(
                "The stream does not begin with the rows that this checkpoint was trained on, so its place in the "
                "data is unknown. Restore the data, or set ignore_data_skip=True to start the pass again."
            )

    def _batches(self) -> Iterator[tuple[list[Row], BatchInfo]]:
        source = getattr(self.rows, "dataset", self.rows)
        if hasattr(source, "set_epoch"):
            source.set_epoch(self._epoch)
        checksum = 0
        for number, buffer in enumerate(windows(self.rows, self.buffer_size)):
            lengths = self.measure(buffer)
            checksum = lengths.checksum(checksum)
            rng = np.random.default_rng([self.seed, self._epoch, number])
            if self.max_tokens is not None:
                lengths.check_budget(self.max_tokens, first_row=number * self.buffer_size)
                plan = plan_by_tokens(lengths.source, lengths.target, rng, self.max_tokens, self.ranks, None)
            elif self.drop_last and len(buffer) < self.batch_size * self.ranks:
                return
            else:
                plan = plan_by_rows(lengths.source, lengths.target, rng, self.batch_size, self.ranks, self.drop_last)
            for step, batch in enumerate(plan.steps[:, self.rank]):
                info = BatchInfo(bool(batch == FILLER), plan.step_weight[step, self.rank], checksum)
                yield [buffer[row] for row in plan.rows(step, self.rank)], info
