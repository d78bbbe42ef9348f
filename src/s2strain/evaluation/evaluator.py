"""What a trainer remembers from one evaluation to the next, and which one is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.data import DataLoader
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ..arguments import Seq2SeqTrainingArguments
from ..logs import LogOnce
from ..types import Inputs, Loader, LogLine, Options, Rows
from .checks import check_evaluation, check_references
from .evaluation import EvalSetup, Evaluation
from .schedule import CountedLoader, EvalSet
from .step import StepOutput
from .workers import Workers


@dataclass(frozen=True)
class Purpose:
    """Why an evaluation runs, which upstream's signatures have no place for.

    Args:
        scheduled: Training asked for it, so it takes ``eval_subset_size`` rows and competes for the best.
        needs_predictions: They are returned, and so must be kept even with ``batch_eval_metrics``.
    """

    scheduled: bool = False
    needs_predictions: bool = True


class ScoredPredictions(PredictionOutput):
    """Upstream's three fields, and as an attribute one score for each sequence."""

    sequences_scores: np.ndarray


class _Finished(NamedTuple):
    """``runtime`` is the very object in the evaluation's metrics, which any copy or merge of them still holds."""

    prefix: str
    runtime: float
    scoring: LogLine


class Evaluator:
    def __init__(self, args: Seq2SeqTrainingArguments, log_once: LogOnce) -> None:
        self._args = args
        self._log_once = log_once
        self._loaders: dict[str, tuple[Rows, DataLoader[Inputs]]] = {}
        self._workers: dict[str, Workers] = {}
        self.scoring: dict[str, LogLine] = {}
        """For each prefix, what its last evaluation's scores depend on."""
        self._finished: list[_Finished] = []
        self.purpose = Purpose()
        self.current: Evaluation | None = None
        self.added_keys: set[str] = set()
        """The keys that s2strain reports besides the user's."""
        self.derived_limit: int | None = None
        """The last length limit that had to be derived from the data."""
        self.scores: np.ndarray | None = None
        """Of the last evaluation's sequences."""
        self._sets: WeakKeyDictionary[Loader, EvalSet] = WeakKeyDictionary()

    def new(self, setup: EvalSetup, loader: Loader | None, loss_only: bool, prefix: str = "eval") -> Evaluation:
        data = next((data for known, data in self._sets.items() if known is loader), None)
        return self._evaluation(setup, data, loss_only, prefix)

    def _evaluation(self, setup: EvalSetup, data: EvalSet | None, loss_only: bool, prefix: str) -> Evaluation:
        subset = self._args.eval_subset_size if self.purpose.scheduled else None
        workers = self._workers.setdefault(prefix, Workers(self._args, persistent=prefix.startswith("eval")))
        return Evaluation(setup, self._log_once, workers, data, loss_only, subset, prefix)

    def rehearse(self, setup: EvalSetup, sets: dict[str, Rows]) -> None:
        """Find the faults that would otherwise show at the first evaluation, perhaps hours in."""
        collator = setup.batcher.collator
        for prefix, rows in sets.items():
            data = EvalSet(rows, rows, collator, collator)
            evaluation = self._evaluation(setup, data, self._args.prediction_loss_only, prefix)
            check_evaluation(evaluation, {})
            check_references(evaluation)

    def run(
        self,
        evaluation: Evaluation,
        loader: Loader,
        options: Options,
        step: Callable[[Inputs], StepOutput],
        after_batch: Callable[[], None],
        handler: CallbackHandler,
        keep_texts: bool,
    ) -> EvalLoopOutput:
        schedule = evaluation.schedule(loader, options)
        handler.eval_dataloader = loader if schedule.size is None else CountedLoader(loader, schedule.size)
        before = self.current
        self.current = evaluation
        try:
            output = evaluation.run(schedule, step, after_batch, keep_texts, self.purpose.needs_predictions)
        finally:
            self.current = before
            handler.eval_dataloader = loader
        if not evaluation.scoring:
            self.scoring.pop(evaluation.prefix, None)
        elif evaluation.scoring != self.scoring.get(evaluation.prefix):
            # Only on a change, so that evaluations with the same settings share one record.
            self.scoring[evaluation.prefix] = evaluation.scoring
        self.added_keys |= evaluation.added_keys
        self.scores = evaluation.scores
        self.derived_limit = evaluation.derived_limit or self.derived_limit
        return output

    def prediction(self, output: EvalLoopOutput, metrics: LogLine) -> PredictionOutput:
        scores = self.scores
        self.scores = None
        if scores is None:
            return PredictionOutput(output.predictions, output.label_ids, metrics)
        scored = ScoredPredictions(output.predictions, output.label_ids, metrics)
        scored.sequences_scores = scores
        return scored

    def finish(self, output: EvalLoopOutput, prefix: str, timings: LogLine) -> LogLine:
        if prefix in self.scoring:
            self._finished.append(_Finished(prefix, timings[f"{prefix}_runtime"], self.scoring[prefix]))
        return {**(output.metrics or {}), **timings}

    def with_scoring(self, metrics: LogLine) -> LogLine:
        """For a result file: ``metrics``, and what those of each evaluation among them depend on."""
        among = [own for own in self._finished if metrics.get(f"{own.prefix}_runtime") is own.runtime]
        return {**metrics, **{f"{own.prefix}_scoring": own.scoring for own in among}}

    def loader(
        self, key: str | None, data: EvalSet, build: Callable[[], DataLoader[Inputs]], may_sort: bool
    ) -> DataLoader[Inputs]:
        """With persistent workers, the last loader under ``key`` if it was for the same rows.

        Args:
            may_sort: An evaluation that gets this very loader may sort and batch ``data`` in its own way.
        """
        if key is None or not self._args.dataloader_persistent_workers:
            loader = build()
        elif key in self._loaders and self._loaders[key][0] is data.raw:
            loader = self._loaders[key][1]
        else:
            loader = build()
            self._loaders[key] = data.raw, loader
        if may_sort:
            self._sets[loader] = data
        return loader

    @contextmanager
    def with_purpose(self, **changes: bool) -> Iterator[None]:
        before = self.purpose
        self.purpose = replace(before, **changes)
        try:
            yield
        finally:
            self.purpose = before
