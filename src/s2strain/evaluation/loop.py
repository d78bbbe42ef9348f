"""Runs ``prediction_step`` over one rank's batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers.trainer_pt_utils import find_batch_size

from ..backends import Backend
from ..batching.collate import Counter, take_rows
from ..logs import Notices, get_logger
from .results import Result, to_numpy
from .schedule import Piece


@dataclass
class Loop:
    """
    Args:
        step: From a piece to its loss, unsmoothed loss, predictions and labels.
        input_name: The input to keep for each row, if any.
        can_split: False where ranks must make the same calls, so that one cannot retry alone.
    """

    step: Callable[[Piece], tuple[Any, Any, Any, Any]]
    counter: Counter
    backend: Backend
    notices: Notices
    input_name: str | None
    can_split: bool
    _most_rows: int | None = None

    def run(self, piece: Piece) -> Iterator[Result]:
        """One result, or several if the batch had to be split, or none for a filler."""
        size = len(piece.rows)
        if self._most_rows is None or size <= self._most_rows:
            try:
                result = self._evaluate(piece)
            except RuntimeError as error:
                if not (self.can_split and size > 1 and _is_out_of_memory(error)):
                    raise
            else:
                yield from [result] if size else []
                return
            # Outside the handler, whose traceback holds the tensors that filled the memory.
            clear_device_cache(garbage_collection=True)
            self._most_rows = (size + 1) // 2
            if self.notices.is_new("out of memory"):
                get_logger().warning(
                    f"Evaluation ran out of memory at {size} rows, and goes on with batches halved until they fit. "
                    "A lower per_device_eval_batch_size avoids the retries."
                )
        for rows in (slice((size + 1) // 2), slice((size + 1) // 2, size)):
            inputs = take_rows(piece.inputs, rows, size)
            languages = piece.languages and piece.languages[rows]
            yield from self.run(Piece(inputs, self.counter.count(inputs), piece.rows[rows], languages))

    def _evaluate(self, piece: Piece) -> Result:
        kept = piece.inputs.get(self.input_name) if self.input_name else None
        loss, unsmoothed, predictions, labels = self.step(piece)
        self.backend.flush()
        size, padded = len(piece.rows), find_batch_size(piece.inputs) or 0

        def real_rows(array: Any) -> np.ndarray:
            array = to_numpy(array)
            return array[: len(array) // padded * size] if padded > size and len(array) % padded == 0 else array

        terms = piece.tally.loss_terms
        loss, unsmoothed = (None if mean is None else float(to_numpy(mean).mean()) for mean in (loss, unsmoothed))
        return Result(
            piece.rows,
            predictions,
            labels,
            kept,
            None if loss is None else np.full(padded, loss if terms else 0, dtype=np.float32),
            terms,
            None if loss is None else loss * terms,
            None if unsmoothed is None else unsmoothed * terms,
        ).map(real_rows)


def _is_out_of_memory(error: RuntimeError) -> bool:
    return should_reduce_batch_size(error) or type(error).__name__ == "OutOfMemoryError"
