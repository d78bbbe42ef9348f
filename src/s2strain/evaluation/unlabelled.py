"""Generates for rows of token ids, without a trainer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..backends import Backend
from ..batching.collate import TokenCounter
from ..batching.lengths import Lengths
from ..generation.generator import Generator
from ..logs import LogOnce
from .loop import BatchRunner
from .results import Result, join
from .schedule import EvalBatch, EvalSharder
from .sequences import with_sequences
from .step import Outcome


@dataclass
class UnlabelledRows:
    """Sorts, shares among the ranks, and halves batches that do not fit, as an evaluation does."""

    generator: Generator
    backend: Backend
    log_once: LogOnce

    def __post_init__(self) -> None:
        self._runner = BatchRunner(
            self._step,
            lambda result, outcome, inputs: with_sequences(result, outcome, inputs, self.generator, False),
            TokenCounter(),
            self.backend,
            self.log_once,
            input_name=None,
            can_split=True,
        )

    def generate(self, rows: list[list[int]], after_batch: Callable[[int], object]) -> Result:
        """Every rank passes the same rows, and gets them all in order. ``after_batch`` is told how many it had."""
        generator, backend = self.generator, self.backend
        lengths = Lengths.of(list(map(len, rows)))
        own: list[Result] = []
        generator.expect(lengths)
        sharder = EvalSharder(
            backend.rank, backend.world_size, generator.batch_size, generator.rows_in_batch, False, False
        )
        for group in sharder.batches(len(rows), lengths, None):
            mask = np.arange(lengths.source[group].max()) < lengths.source[group, None]
            ids = np.full(mask.shape, generator.pad_token_id)
            ids[mask] = [token for row in group.tolist() for token in rows[row]]
            inputs = {"input_ids": torch.from_numpy(ids).long(), "attention_mask": torch.from_numpy(mask).long()}
            own += self._runner.run(EvalBatch(inputs, self._runner.counter.count(inputs), group))
            after_batch(len(group))
        return join([result for share in backend.gather(own) for result in share], generator.pad_token_id)

    def _step(self, batch: EvalBatch) -> Outcome:
        generated = self.generator.generate({name: ids.to(self.backend.device) for name, ids in batch.inputs.items()})
        return Outcome(None, generated.sequences, generated=generated)
