"""Runs ``prediction_step`` over one rank's batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from accelerate.utils.memory import clear_device_cache

from ..backends import Backend
from ..batching.collate import TokenCounter, count_rows, take_rows
from ..logs import LogOnce, get_logger
from ..types import Inputs
from .results import Result, to_numpy
from .schedule import EvalBatch
from .step import Outcome, is_out_of_memory


@dataclass
class BatchRunner:
    """
    Args:
        step: Evaluates one batch.
        finish: Makes what is kept of a result, given what the generator made for its batch.
        input_name: The input to keep for each row, if any.
        can_split: False where ranks must make the same calls, so that one cannot retry alone.
    """

    step: Callable[[EvalBatch], Outcome]
    finish: Callable[[Result, Outcome, Inputs], Result]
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
                if not (self.can_split and size > 1 and is_out_of_memory(error)):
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
            languages, texts = batch.languages and batch.languages[rows], batch.texts and batch.texts[rows]
            yield from self.run(EvalBatch(inputs, self.counter.count(inputs), batch.rows[rows], languages, texts))

    def _evaluate(self, batch: EvalBatch) -> Result:
        kept = batch.inputs.get(self.input_name) if self.input_name and isinstance(batch.inputs, Mapping) else None
        outcome = self.step(batch)
        self.backend.flush()
        size, padded = len(batch.rows), count_rows(batch.inputs)

        def real_rows(array: np.ndarray) -> np.ndarray:
            return array[: len(array) // padded * size] if padded > size and len(array) % padded == 0 else array

        terms = batch.stats.loss_terms
        means = outcome.loss, outcome.unsmoothed
        loss, unsmoothed = (None if mean is None else float(to_numpy(mean).mean()) for mean in means)
        result = Result(
            batch.rows,
            outcome.predictions,
            outcome.labels,
            kept,
            None if loss is None else np.full(padded, loss if terms else 0, dtype=np.float32),
            terms,
            None if loss is None else loss * terms,
            None if unsmoothed is None else unsmoothed * terms,
            batch.texts,
        )
        return self.finish(result.map(to_numpy), outcome, batch.inputs).map(real_rows)
