"""Whether a resumed run's earlier scores can compete with today's, and making them again if not."""

import zlib
from collections.abc import Callable, Mapping, Sized
from pathlib import Path

import numpy as np
from torch import Tensor

from ..arguments import Seq2SeqTrainingArguments
from ..batching.lengths import is_stored
from ..config.keys import Values
from ..logs import get_logger
from ..runs.records import RunRecord
from ..types import LogLine, Options, Row, Rows

_TOKENS = ("input_ids", "labels")


def describe_validation(
    eval_dataset: Rows | dict[str, Rows] | None, args: Seq2SeqTrainingArguments, generation: Options
) -> Values:
    """What a script's scores depend on, as far as it can be seen from outside its ``compute_metrics``."""
    sets = eval_dataset if isinstance(eval_dataset, dict) else {"eval": eval_dataset}
    return {
        "rows": {str(name): _checksum(rows) for name, rows in sets.items()},
        "generation": generation if args.predict_with_generate else None,
        "eval_subset_size": args.eval_subset_size,
        "label_smoothing_factor": args.label_smoothing_factor,
    }


def _checksum(rows: Rows | None) -> int | None:
    """Rows that are built on demand are only counted, and streams not even that."""
    if is_stored(rows):
        return _checksum_of_table(rows)
    if not isinstance(rows, list | tuple):
        return len(rows) if isinstance(rows, Sized) else None
    checksum = len(rows)
    for row in rows:
        checksum = _add_row(checksum, row)
    return checksum


def _checksum_of_table(rows: Rows) -> int:
    assert is_stored(rows)
    # Sound and images would take long to read, and their labels tell as much.
    names = [name for name, feature in rows.features.items() if name in _TOKENS or "string" in str(feature)]
    checksum = len(rows)
    for batch in rows.with_format("arrow", columns=names).iter(1024):
        for row in batch.select(names).to_pylist():
            checksum = _add_row(checksum, row)
    return checksum


def _add_row(checksum: int, row: Row) -> int:
    if not isinstance(row, Mapping):
        return checksum
    for name in sorted(row):
        value = row[name]
        if name in _TOKENS and isinstance(value, Tensor | np.ndarray):
            value = value.tolist()
        is_text = isinstance(value[0] if isinstance(value, list) and value else value, str)
        # Where a clip lies may change.
        if name in _TOKENS or (is_text and name not in ("path", "where")):
            checksum = zlib.crc32(ascii(value).encode(), checksum)
    return checksum


def rescored(
    record: RunRecord, today: Values, up_to: int, weights: Mapping[int, Path], score: Callable[[int, Path], LogLine]
) -> RunRecord:
    """With today's scores of ``weights`` in the place of all that were logged up to step ``up_to``."""
    lines = []
    for step, path in sorted(weights.items()):
        get_logger().info(f"Scoring step {step} again, since the validation or its metric has changed.")
        lines.append({**score(step, path), "step": step})
    return record.updated({"validation": today, "rescored_at": up_to, "rescored": lines})
