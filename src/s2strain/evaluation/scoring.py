"""From gathered results to metrics."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from transformers import EvalPrediction, TrainingArguments
from transformers.trainer_utils import denumpify_detensorize, speed_metrics

from ..backends import Backend
from ..generation.sequences import generated_lengths
from ..generation.settings import GenerationSettings
from ..metrics.text import TextMetrics
from ..types import IGNORED, LogLine, Nested
from .results import ARRAY_FIELDS, Result, join
from .texts import EvalTexts

ComputeMetrics = Callable[..., LogLine]
# Upstream's bookkeeping, which says nothing about a model's quality.
_BOOKKEEPING = ("epoch", "tokens_seen", "_runtime", "_per_second", "_model_preparation_time", "_delta")


def as_prediction(result: Result, include: list[str], texts: EvalTexts | None) -> EvalPrediction:
    prediction = EvalPrediction(
        predictions=result.predictions,
        label_ids=result.labels,
        inputs=result.inputs if "inputs" in include else None,
        losses=result.losses if "loss" in include else None,
    )
    vars(prediction)["texts"] = texts
    return prediction


def as_batches(results: list[Result], fill: int | None) -> Result:
    """For ``eval_do_concat_batches=False``: each field is a list with one entry for each batch."""
    batches = [join([result], IGNORED) for result in sorted(results, key=lambda result: result.rows[0])]
    if fill is not None:
        batches = [batch.map(lambda ids: np.where(ids == IGNORED, fill, ids)) for batch in batches]
    fields: dict[str, Nested] = {name: [getattr(batch, name) for batch in batches] for name in ARRAY_FIELDS}
    return Result(np.zeros(0), **{name: values for name, values in fields.items() if values[0] is not None})


def score_in_rounds(
    batches: Iterator[list[Result]],
    compute_metrics: ComputeMetrics,
    finish: Callable[[list[Result]], Result],
    include: list[str],
    backend: Backend,
    keep: bool,
) -> tuple[list[Result], LogLine | None]:
    """For ``batch_eval_metrics``: score one batch of every rank at a time.

    Returns this rank's results, with their arrays only if ``keep``, and the metrics.
    """
    own: list[Result] = []
    metrics, waiting = None, None
    while True:
        results = next(batches, None)
        own += [result if keep else result.map(lambda _: None) for result in results or []]
        shares = backend.gather(results)
        finished = all(share is None for share in shares)
        arrived = [result for share in shares for result in share or []]
        # One round behind, as only the next round shows which was the last.
        if waiting is not None and (arrived or finished):
            on_device = finish(waiting).map(lambda array: torch.from_numpy(array).to(backend.device))
            metrics = compute_metrics(as_prediction(on_device, include, None), compute_result=finished)
        waiting = arrived or waiting
        if finished:
            return own, metrics


def own_metrics(result: Result, lengths: np.ndarray | None, settings: GenerationSettings | None) -> dict[str, float]:
    """What s2strain reports besides the loss."""
    metrics = {}
    if result.unsmoothed_sum is not None:
        mean = result.unsmoothed_sum / result.loss_terms
        metrics["perplexity"] = math.inf if mean > 700 else math.exp(mean)
    if lengths is not None and settings is not None:
        metrics["gen_len"] = float(lengths.mean())
        metrics["gen_limit_ratio"] = float((lengths >= (settings.limit or math.inf)).mean())
    return metrics


def lengths_of(predictions: Nested, settings: GenerationSettings, pad_token_id: int) -> np.ndarray | None:
    """``None`` if an overridden step or a preprocessing made something other than sequences."""
    if not (isinstance(predictions, np.ndarray) and predictions.ndim == 2 and predictions.dtype.kind == "i"):
        return None
    return generated_lengths(np.where(predictions == IGNORED, pad_token_id, predictions), settings, pad_token_id)


def prefixed(metrics: LogLine | None, prefix: str) -> LogLine:
    plain = denumpify_detensorize(dict(metrics or {}))
    return {key if key.startswith(f"{prefix}_") else f"{prefix}_{key}": value for key, value in plain.items()}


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
