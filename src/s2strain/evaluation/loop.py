"""Runs ``prediction_step`` over one rank's batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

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
                if size:
                    yield result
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
            part = EvalBatch(inputs, self.counter.count(inputs), batch.rows[rows])
            if batch.languages:
                part = part._replace(languages=batch.languages[rows])
            if batch.texts:
                part = part._replace(texts=batch.texts[rows])
            yield from self.run(part)

    def _evaluate(self, batch: EvalBatch) -> Result:
        kept = None
        if self.input_name and isinstance(batch.inputs, Mapping):
            kept = batch.inputs.get(self.input_name)
        outcome = self.step(batch)
        self.backend.flush()
        size = len(batch.rows)
        padded = count_rows(batch.inputs)

        def real_rows(array: np.ndarray) -> np.ndarray:
            if padded > size and len(array) % padded == 0:
                return array[: len(array) // padded * size]
            return array

        terms = batch.stats.loss_terms
        result = Result(batch.rows, outcome.predictions, outcome.labels, kept, loss_terms=terms, texts=batch.texts)
        if outcome.loss is not None:
            loss = float(to_numpy(outcome.loss).mean())
            losses = np.full(padded, loss if terms else 0, dtype=np.float32)
            result = replace(result, losses=losses, loss_sum=loss * terms)
        if outcome.unsmoothed is not None:
            result = replace(result, unsmoothed_sum=float(to_numpy(outcome.unsmoothed).mean()) * terms)
        return self.finish(result.map(to_numpy), outcome, batch.inputs).map(real_rows)
