"""Runs ``prediction_step`` over one rank's batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers.trainer_pt_utils import find_batch_size

from ..backends import Backend
from ..batching.collate import TokenCounter, take_rows
from ..logs import LogOnce, get_logger
from ..types import Nested
from .results import Result, to_numpy
from .schedule import EvalBatch
from .step import Outcome


@dataclass
class BatchRunner:
    """
    Args:
        step: Evaluates one batch.
        input_name: The input to keep for each row, if any.
        can_split: False where ranks must make the same calls, so that one cannot retry alone.
    """

    step: Callable[[EvalBatch], Outcome]
    counter: TokenCounter
    backend: Backend
    log_once: LogOnce
    input_name: str | None
    can_split: bool
    _most_rows: int | None = None

    def run(self, batch: EvalBatch) -> Iterator[Result]:
        """One result, or several if the batch had to be split, or none for a filler."""
        size = len(batch.rows)
        if self._most_rows is None or size <= self._most_rows:
            try:
                result = self._evaluate(batch)
            except RuntimeError as error:
                if not (self.can_split and size > 1 and _is_out_of_memory(error)):
                    raise
            else:
                yield from [result] if size else []
                return
            # Outside the handler, whose traceback holds the tensors that filled the memory.
            clear_device_cache(garbage_collection=True)
            self._most_rows = (size + 1) // 2
            if self.log_once.is_new("out of memory"):
                get_logger().warning(
                    f"Evaluation ran out of memory at {size} rows, and goes on with batches halved until they fit. "
                    "A lower per_device_eval_batch_size avoids the retries."
                )
        for rows in (slice((size + 1) // 2), slice((size + 1) // 2, size)):
            inputs = take_rows(batch.inputs, rows, size)
            languages = batch.languages and batch.languages[rows]
            yield from self.run(EvalBatch(inputs, self.counter.count(inputs), batch.rows[rows], languages))

    def _evaluate(self, batch: EvalBatch) -> Result:
        kept = batch.inputs.get(self.input_name) if self.input_name else None
        outcome = self.step(batch)
        self.backend.flush()
        size, padded = len(batch.rows), find_batch_size(batch.inputs) or 0

        def real_rows(array: Nested) -> np.ndarray:
            array = to_numpy(array)
            return array[: len(array) // padded * size] if padded > size and len(array) % padded == 0 else array

        terms = batch.stats.loss_terms
        means = outcome.loss, outcome.unsmoothed
        loss, unsmoothed = (None if mean is None else float(to_numpy(mean).mean()) for mean in means)
        return Result(
            batch.rows,
            outcome.predictions,
            outcome.labels,
            kept,
            None if loss is None else np.full(padded, loss if terms else 0, dtype=np.float32),
            terms,
            None if loss is None else loss * terms,
            None if unsmoothed is None else unsmoothed * terms,
        ).map(real_rows)


def _is_out_of_memory(error: RuntimeError) -> bool:
    return should_reduce_batch_size(error) or type(error).__name__ == "OutOfMemoryError"
