"""From gathered results to metrics."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from transformers import EvalPrediction, TrainingArguments
from transformers.trainer_utils import denumpify_detensorize, speed_metrics

from ..backends import Backend
from ..metrics.text import ROWS_BEING_SCORED, TextMetrics
from ..types import LogLine, Nested
from .results import ARRAY_FIELDS, Result
from .texts import EvalTexts

ComputeMetrics = Callable[..., LogLine]
# Upstream's bookkeeping, which says nothing about a model's quality.
_BOOKKEEPING = (
    "epoch",
    "tokens_seen",
    "_runtime",
    "_per_second",
    "_model_preparation_time",
    "_delta",
    "_unscored_rows",
    "_unseen",
)


def as_prediction(
    result: Result, include: list[str], texts: EvalTexts | None, row_numbers: np.ndarray
) -> EvalPrediction:
    prediction = EvalPrediction(
        predictions=result.predictions,
        label_ids=result.labels,
        inputs=result.inputs if "inputs" in include else None,
        losses=result.losses if "loss" in include else None,
    )
    vars(prediction).update(texts=texts, row_numbers=row_numbers, sequences_scores=result.scores)
    return prediction


def score_whole(compute_metrics: ComputeMetrics, result: Result, include: list[str], texts: EvalTexts) -> LogLine:
    before = ROWS_BEING_SCORED.set(texts)
    try:
        return compute_metrics(as_prediction(result, include, texts, texts.row_numbers))
    finally:
        ROWS_BEING_SCORED.reset(before)


def as_batches(results: list[Result]) -> Result:
    """For ``eval_do_concat_batches=False``: each field is a list with one entry for each batch."""
    batches = sorted(results, key=lambda result: result.rows[0])
    fields: dict[str, Nested] = {name: [getattr(batch, name) for batch in batches] for name in ARRAY_FIELDS}
    return Result(np.zeros(0), **{name: values for name, values in fields.items() if values[0] is not None})


def score_in_rounds(
    batches: Iterator[list[Result]],
    compute_metrics: ComputeMetrics,
    finish: Callable[[list[Result]], Result],
    numbered: Callable[[np.ndarray], np.ndarray],
    include: list[str],
    backend: Backend,
    keep: bool,
) -> tuple[list[Result], LogLine | None]:
    """For ``batch_eval_metrics``: score one batch of every rank at a time.

    Returns this rank's results, with their arrays only if ``keep``, and the metrics.
    """
    own: list[Result] = []
    metrics = None
    waiting: list[Result] = []
    while True:
        results = next(batches, None)
        own += [result if keep else _without_sequences(result) for result in results or []]
        shares = backend.gather(results)
        finished = all(share is None for share in shares)
        arrived = [result for share in shares for result in share or []]
        # One round behind, as only the next round shows which was the last.
        if waiting and (arrived or finished):
            on_device = finish(waiting).map(lambda array: torch.from_numpy(array).to(backend.device))
            metrics = compute_metrics(
                as_prediction(on_device, include, None, numbered(on_device.rows)), compute_result=finished
            )
        waiting = arrived or waiting
        if finished:
            return own, metrics


def _without_sequences(result: Result) -> Result:
    return replace(result.map(lambda _: None), lengths=result.lengths, cut=result.cut, texts=None)


def own_metrics(result: Result) -> dict[str, float]:
    """What s2strain reports besides the loss."""
    metrics = {}
    if result.unsmoothed_sum is not None:
        mean = result.unsmoothed_sum / result.loss_terms
        metrics["perplexity"] = math.inf if mean > 700 else math.exp(mean)
    if result.lengths is not None and result.cut is not None:
        metrics["gen_len"] = float(result.lengths.mean())
        metrics["gen_limit_ratio"] = float(result.cut.mean())
    return {**metrics, "rows": len(result.rows)}


def prefixed(metrics: LogLine | None, prefix: str) -> LogLine:
    plain = denumpify_detensorize(dict(metrics or {}))
    start = f"{prefix}_"
    return {start + key.removeprefix(start): value for key, value in plain.items()}


def timings(prefix: str, began: float, rows: int, args: TrainingArguments, backend: Backend) -> LogLine:
    """Rank 0's for all, so that every rank's callbacks see the same numbers."""
    steps = -(-rows // (args.eval_batch_size * args.world_size))
    return backend.gather(speed_metrics(prefix, began, rows, steps))[0]


def search_objective(metrics: dict[str, float], added: set[str], compute_metrics: ComputeMetrics | None) -> float:
    """Upstream's default, the sum of the user's metrics or else the loss, without the keys in ``added``.

    A ready ``compute_metrics`` gives its first metric alone, as a sum of BLEU and an error rate would mean nothing.
    """
    kept = {key: value for key, value in metrics.items() if key not in added and not key.endswith(_BOOKKEEPING)}
    if isinstance(compute_metrics, TextMetrics):
        main = [value for key, value in kept.items() if key.endswith(f"_{compute_metrics.main_key}")]
        if main:
            return sum(main)
    loss = kept.pop("eval_loss", math.nan)
    return sum(kept.values()) if kept else loss
