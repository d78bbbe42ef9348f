"""One evaluation of one data set, from its loader to its metrics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from ..batching.batcher import Batcher
from ..batching.lengths import Lengths, is_arrow
from ..data.formats.sound_features import RECORDINGS
from ..errors import InputError
from ..generation.generator import Generated, Generator
from ..generation.languages import Languages
from ..generation.settings import GenerationSettings
from ..generation.sharded import reshard
from ..logs import LogOnce
from ..metrics.text import TextMetrics
from ..models import Language
from ..models.whisper import Whisper
from ..models.wrappers import is_sharded
from ..types import IGNORED, Inputs, Loader, LogLine, Nested, Options, Rows, TextRecord
from . import scoring
from .built_rows import BuiltRows
from .loop import BatchRunner
from .results import Result, join
from .schedule import EvalBatch, EvalSet, EvalSharder, Schedule, foreign_schedule, indexed_schedule, streamed_schedule
from .scoring import ComputeMetrics
from .sequences import with_sequences
from .step import BatchScorer, Outcome, StepOutput
from .texts import EvalTexts, name_among
from .workers import Workers

# Not the run's seed, so that the trials of a search score the same rows.
_SUBSET_SEED = 42


@lru_cache(maxsize=16)
def _subset(rows: int, size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(_SUBSET_SEED).permutation(rows)[:size])


@dataclass
class _BatchInProgress:
    """What the signature of ``prediction_step``, which a subclass may override, cannot carry in or out."""

    languages: list[Language] | None = None
    unsmoothed_loss: Tensor | None = None
    generated: Generated | None = None


@dataclass(frozen=True)
class EvalSetup:
    """What an evaluation takes from the trainer, as that stands when it begins.

    Args:
        layers: Generation options, from the weakest to the strongest.
        seen_rows: Which rows of a data set are trained on.
        own_step: The user overrides ``prediction_step``, so it gets stock's layout.
        own_loss: The user has a loss of their own. As with ``own_step``, batches are no larger than they asked for.
        gathered: The model is a whole copy of a sharded one, which the user's code may still reach.
    """

    batcher: Batcher
    layers: tuple[Options, ...]
    compute_metrics: ComputeMetrics | None
    eval_dataset: Rows | dict[str, Rows] | None
    seen_rows: Callable[[Rows], np.ndarray | None]
    own_step: bool
    own_loss: bool
    gathered: bool = False


@dataclass
class Evaluation:
    """
    Args:
        data: ``None`` for a loader that the user built.
        subset: Score only this many rows, the same ones each time.
    """

    setup: EvalSetup
    log_once: LogOnce
    workers: Workers
    data: EvalSet | None
    loss_only: bool
    subset: int | None
    prefix: str

    def __post_init__(self) -> None:
        self.batcher = self.setup.batcher
        self.model = self.batcher.model
        self.args = self.batcher.args
        self.backend = self.batcher.backend
        self.generates = self.args.predict_with_generate and not self.loss_only
        self.batch_size: int = self.args.eval_batch_size * self.backend.devices_per_process
        self.pad_token_id = self.batcher.counter.pad_token_id or 0
        self._languages = None
        if self.generates and self.args.target_language_from:
            self._languages = Languages(self.args.target_language_from, self.batcher.adapter, self.batcher.tokenizer)
        self._batch = _BatchInProgress()
        self._generator: Generator | None = None
        self._generator_options: Options = {}
        self._shows_prompts = self.setup.own_step and self.batcher.adapter.decoder_only
        has_own_code = self.setup.own_step or self.setup.own_loss
        self._in_step = is_sharded(self.model) or (self.setup.gathered and has_own_code)
        self.texts: EvalTexts | None = None
        self.scores: np.ndarray | None = None
        self.derived_limit: int | None = None
        self.added_keys: set[str] = set()
        self.scoring: LogLine = {}
        """What the scores depend on, besides the model and the rows."""

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        """The numbers of the rows to evaluate, unless they are streamed."""
        if self.data is None or self.data.streamed:
            return None
        if self.subset is None:
            return np.arange(len(self.data.indexed))
        return _subset(len(self.data.indexed), self.subset)

    @cached_property
    def set_name(self) -> str | None:
        if self.data is None:
            return None
        return name_among(self.setup.eval_dataset, self.data.raw)

    @property
    def sorts(self) -> bool:
        # Logits, and whatever a user's preprocessing makes of them, need not have a row for each row to sort back.
        if not (self.generates or self.loss_only):
            return False
        return self.args.eval_do_concat_batches and not self.args.batch_eval_metrics

    def _sharder(self, generator: Generator | None = None) -> EvalSharder:
        may_enlarge = not (self.setup.own_step or self.setup.own_loss)

        def sizing(lengths: Lengths) -> int:
            if generator is not None and may_enlarge:
                return generator.rows_in_batch(lengths)
            return self.batch_size

        in_order = not self.sorts
        return EvalSharder(self.backend.rank, self.backend.world_size, self.batch_size, sizing, in_order, self._in_step)

    @cached_property
    def _built_rows(self) -> BuiltRows | None:
        if self.data is None or self._chosen is None or not self.data.is_built_on_demand:
            return None
        reader = self.batcher.length_reader(self.data.collate)
        return BuiltRows(self.data, self._chosen, self._sharder(), reader, self.workers, self.backend)

    @cached_property
    def lengths(self) -> Lengths | None:
        if self.data is None or self._chosen is None:
            return None
        if self._built_rows is not None:
            return self._built_rows.lengths.as_padded_by(self.batcher.collator)
        rows = self.data.indexed
        if self.subset is not None and is_arrow(rows):
            rows = rows.select(self._chosen.tolist(), keep_in_memory=True)
        elif self.subset is not None:
            rows = [rows[row] for row in self._chosen.tolist()]
        lengths = self.batcher.length_reader(self.data.collate).measure(rows, self.backend)
        return lengths.as_padded_by(self.batcher.collator)

    def generator(self, options: Options) -> Generator:
        """``options`` are the strongest layer, which a subclass may change from one batch to the next."""
        known = self._generator_options
        unchanged = known.keys() == options.keys() and all(known[name] is options[name] for name in known)
        if self._generator is not None and unchanged:
            return self._generator
        settings = GenerationSettings.resolve(self.model, {"seed": self.args.seed}, *self.setup.layers, options)
        if settings.limit is None:
            limit = settings.limit_for(self.model, self.lengths)
            self.derived_limit = limit
            settings = settings.with_options({"max_new_tokens": limit})
            self.log_once.info(
                f"No generation length limit is set, so outputs may have up to {limit} tokens. "
                "generation_max_length sets one."
            )
        self._generator = Generator(
            self.model,
            settings,
            self.backend,
            self.log_once,
            fast=self.args.fast_decoding,
            cuda_graphs=self.args.cuda_graphs,
            batch_size=self.batch_size,
            pad_token_id=self.pad_token_id,
            lengths=self.lengths,
            labelled=self.batcher.adapter.decoder_only and self.data is not None and self.data.has_stored_labels,
        )
        self._generator_options = dict(options)
        return self._generator

    def step(self, scorer: BatchScorer, inputs: dict[str, Nested], loss_only: bool, options: Options) -> StepOutput:
        # No model accepts them.
        recordings = inputs.pop(RECORDINGS, None)
        if loss_only or not self.args.predict_with_generate:
            outcome = scorer.teacher_forced(inputs, loss_only)
        else:
            languages = self._languages_of(inputs)
            outcome = scorer.generating(
                inputs, self.generator(options), languages, self.backend.fixed_shapes, recordings
            )
        self._batch.unsmoothed_loss = outcome.unsmoothed
        self._batch.generated = outcome.generated
        if self._shows_prompts and outcome.generated is not None:
            prompts = inputs["input_ids"].to(outcome.predictions.device)
            prompts = prompts.repeat_interleave(len(outcome.predictions) // len(prompts), 0)
            return outcome.loss, torch.cat([prompts, outcome.predictions], 1), outcome.labels
        return outcome.loss, outcome.predictions, outcome.labels

    def _languages_of(self, inputs: dict[str, Nested]) -> list[Language] | None:
        """Of the rows of the batch in hand. Takes a language column out of ``inputs``, as no model accepts it."""
        if not self._languages:
            return None
        source = self._languages.source
        values = inputs.get(source) if source == "labels" else inputs.pop(source, None)
        known = self._batch.languages
        if known is not None:
            # Rows that pad a batch to its bucket are copies of the first.
            return known + known[:1] * (len(next(iter(inputs.values()))) - len(known))
        if values is None:
            raise InputError(f"target_language_from={source!r}, but the batch has only {', '.join(inputs)}.")
        return [self._languages.of_value(value) for value in values]

    def schedule(self, loader: Loader, options: Options) -> Schedule:
        batcher = self.batcher
        data = self.data
        sharder = self._sharder(self.generator(options) if self.generates else None)
        if data is None:
            return foreign_schedule(loader, batcher.counter, self.backend, sharder.in_step)
        buckets = batcher.buckets(self.lengths, self.batch_size)
        collate = replace(batcher.collate(data.collate, buckets), tracks_order=True)
        if self._chosen is None or self.lengths is None:
            measure = batcher.length_reader(data.collate).measure_rows
            return streamed_schedule(data, self.subset, measure, sharder, collate, self._languages)
        if self._built_rows is not None:
            return self._built_rows.schedule(sharder, collate, self._languages)
        load = partial(self.workers.loader, data, collate=collate, shapes=buckets.shapes if buckets else None)
        return indexed_schedule(data, self._chosen, self.lengths, sharder, collate, self._languages, load)

    def run(
        self,
        schedule: Schedule,
        step: Callable[[Inputs], StepOutput],
        after_batch: Callable[[], None],
        keep_texts: bool,
        keep_predictions: bool,
    ) -> EvalLoopOutput:
        """``step`` is ``prediction_step`` on a collated batch. Every rank gets the same output."""
        include = self.args.include_for_metrics
        compute_metrics = self.setup.compute_metrics
        batches = self._results(schedule, step, after_batch, keep_texts)
        in_rounds = self.args.batch_eval_metrics and not self.loss_only
        metrics = None
        if in_rounds and compute_metrics is not None:
            keep = keep_predictions or keep_texts
            own, metrics = scoring.score_in_rounds(
                batches, compute_metrics, self._join, self._row_numbers, include, self.backend, keep
            )
        else:
            own = [result for results in batches for result in results]
        reshard(self.model)
        results = [result for share in self.backend.gather(own) for result in share]
        if not results:
            raise InputError("The evaluation data gave no rows. Check its file and any filter applied to it.")

        whole = self._join(results)
        shown = whole
        if not self.args.eval_do_concat_batches:
            shown = scoring.as_batches([self._join([one]) for one in results])
        self.texts = self._texts(whole)
        self.scores = shown.scores
        scorable = shown.labels is not None or isinstance(compute_metrics, TextMetrics)
        if compute_metrics is not None and not in_rounds and shown.predictions is not None and scorable:
            metrics = scoring.score_whole(compute_metrics, shown, include, self.texts)
        metrics = self._with_own_metrics(metrics, whole)
        self.scoring = dict(self.texts.scoring)
        if self._generator is not None:
            self.scoring["generation"] = self._generator.settings.describe()
        return EvalLoopOutput(shown.predictions, shown.labels, self.backend.gather(metrics)[0], len(whole.rows))

    def _results(
        self,
        schedule: Schedule,
        step: Callable[[Inputs], StepOutput],
        after_batch: Callable[[], None],
        keep_texts: bool,
    ) -> Iterator[list[Result]]:
        """Of each of this rank's batches."""
        input_name = None
        if "inputs" in self.args.include_for_metrics:
            input_name = getattr(self.model, "main_input_name", "input_ids")
        elif keep_texts:
            input_name = "input_ids"
        can_split = not self._in_step and not self.backend.fixed_shapes
        run_batch = partial(self._run_batch, step)
        counter = self.batcher.counter
        runner = BatchRunner(run_batch, self._finish, counter, self.backend, self.log_once, input_name, can_split)
        for batch in schedule.batches:
            results = list(runner.run(batch))
            after_batch()
            yield results

    def records(self, samples: int | None) -> Iterator[TextRecord]:
        assert self.texts is not None
        return self.texts.records(samples)

    def _run_batch(self, step: Callable[[Inputs], StepOutput], batch: EvalBatch) -> Outcome:
        self._batch = _BatchInProgress(batch.languages)
        return Outcome(*step(batch.inputs), self._batch.unsmoothed_loss, self._batch.generated)

    def _finish(self, result: Result, outcome: Outcome, inputs: Inputs) -> Result:
        if self._generator is None:
            return replace(result, texts=None)
        return with_sequences(result, outcome, inputs, self._generator, self._shows_prompts)

    def _join(self, results: list[Result]) -> Result:
        return join(results, IGNORED if self._generator is None else self.pad_token_id)

    def _row_numbers(self, places: np.ndarray) -> np.ndarray:
        return places if self._chosen is None else self._chosen[places]

    def _texts(self, result: Result) -> EvalTexts:
        data = self.data
        count = len(result.rows)
        numbers = np.arange(count) if data is None else self._row_numbers(result.rows)
        size: int | None = count
        if data is not None and not data.streamed:
            size = len(data.indexed)
        elif count == self.subset:
            # The stream may go on.
            size = None
        seen = None if data is None else self.setup.seen_rows(data.raw)
        return EvalTexts(
            seen=None if seen is None else seen[numbers],
            decoder_only=self.batcher.adapter.decoder_only,
            tokenizer=self.batcher.tokenizer,
            data=data,
            result=result,
            row_numbers=numbers,
            set_size=size,
            eval_dataset=self.setup.eval_dataset,
            set_name=self.set_name,
            prefix=self.prefix,
            generation_config=self._generator.settings.config if self._generator else None,
            names_language=self._languages is not None and not isinstance(self.batcher.adapter, Whisper),
        )

    def _with_own_metrics(self, metrics: LogLine | None, result: Result) -> LogLine:
        users = scoring.prefixed(metrics, self.prefix)
        loss = {}
        if result.loss_sum is not None:
            loss[f"{self.prefix}_loss"] = result.loss_sum / result.loss_terms
        ours = scoring.prefixed({**scoring.own_metrics(result), **self._about_texts()}, self.prefix)
        ours = {key: value for key, value in ours.items() if key not in users}
        self.added_keys = set(ours)
        # The loss comes first, and wins over a key of the user's.
        return {**loss, **users, **ours, **loss}

    def _about_texts(self) -> LogLine:
        texts = self.texts
        assert texts is not None
        found: LogLine = texts.describe_outputs() if self._generator is not None else {}
        if texts.seen is None:
            return found
        seen = int(texts.seen.sum())
        if seen:
            line = f"{seen:,} of the {len(texts.seen):,} {self.prefix} rows are also training rows."
            if seen < len(texts.seen) and self.generates:
                line += (
                    " The _unseen scores leave them out."
                    if texts.references
                    else " TextMetrics would score the others too."
                )
            self.log_once.warn(line)
        return {**found, "seen_rows": seen}
