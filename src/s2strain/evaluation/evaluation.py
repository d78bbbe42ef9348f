"""One evaluation of one data set, from its loader to its metrics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from ..batching.batcher import Batcher
from ..batching.lengths import Lengths
from ..batching.loaders import pins_memory, worker_options
from ..generation.generator import Generator
from ..generation.languages import Languages
from ..generation.sequences import without_spare_columns
from ..generation.settings import GenerationSettings
from ..generation.sharded import reshard
from ..logs import LogOnce
from ..metrics.text import TextMetrics
from ..models import Language
from ..models.wrappers import is_sharded
from ..types import IGNORED, Inputs, Loader, LogLine, Nested, Options, TextRecord
from . import scoring
from .loop import BatchRunner
from .results import Result, join
from .schedule import EvalBatch, EvalSet, EvalSharder, Schedule, foreign_schedule, indexed_schedule, streamed_schedule
from .scoring import ComputeMetrics
from .step import Outcome, Scorer, StepOutput
from .texts import EvalTexts

_LARGE_LOGITS = 2**30


@dataclass
class _BatchInProgress:
    """What the signature of ``prediction_step``, which a subclass may override, cannot carry in or out."""

    languages: list[Language] | None = None
    unsmoothed_loss: Tensor | None = None


@dataclass
class Evaluation:
    """
    Args:
        data: ``None`` for a loader that the user built.
        layers: Generation options, from the weakest to the strongest.
        subset: Score only this many rows, the same ones each time.
        own_step: The user overrides what happens to a batch, so it must not be larger than they asked for.
    """

    batcher: Batcher
    log_once: LogOnce
    data: EvalSet | None
    layers: tuple[Options, ...]
    loss_only: bool = False
    subset: int | None = None
    own_step: bool = True
    prefix: str = "eval"

    def __post_init__(self) -> None:
        self.model, self.args, self.backend = self.batcher.model, self.batcher.args, self.batcher.backend
        self.generates = self.args.predict_with_generate and not self.loss_only
        self.batch_size: int = self.args.eval_batch_size * self.backend.devices_per_process
        self.pad_token_id = self.batcher.counter.pad_token_id or 0
        source = self.args.target_language_from if self.generates else None
        self._languages = Languages(source, self.batcher.adapter, self.batcher.tokenizer) if source else None
        self._batch = _BatchInProgress()
        self._generator: tuple[Options, Generator] | None = None
        self.result: Result | None = None
        self.texts: EvalTexts | None = None
        self.derived_limit: int | None = None
        self.added_keys: set[str] = set()

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        if self.data is None or self.subset is None:
            return None
        if self.data.streamed:
            return np.arange(self.subset)
        return np.sort(np.random.default_rng(self.batcher.seed).permutation(len(self.data.indexed))[: self.subset])

    @cached_property
    def _lengths(self) -> Lengths | None:
        """Of the whole set, so that a subset is generated with the same limit."""
        if self.data is None or self.data.streamed:
            return None
        lengths = self.batcher.length_reader(self.data.collate).measure(self.data.indexed, self.backend)
        return lengths.as_padded_by(self.batcher.collator)

    def generator(self, options: Options) -> Generator:
        """``options`` are the strongest layer, which a subclass may change from one batch to the next."""
        if self._generator is not None:
            known, generator = self._generator
            if known.keys() == options.keys() and all(known[name] is options[name] for name in known):
                return generator
        settings = GenerationSettings.resolve(self.model, *self.layers, options)
        if settings.limit is None:
            limit = self.derived_limit = settings.limit_for(self.model, self._lengths)
            settings = settings.with_options({"max_new_tokens": limit})
            self.log_once.info(
                f"No generation length limit is set, so outputs may have up to {limit} tokens. "
                "generation_max_length sets one."
            )
        generator = Generator(
            self.model,
            settings,
            self.backend,
            self.log_once,
            fast=self.args.fast_decoding,
            batch_size=self.batch_size,
            pad_token_id=self.pad_token_id,
            lengths=self._lengths,
        )
        self._generator = dict(options), generator
        return generator

    def step(self, scorer: Scorer, inputs: dict[str, Nested], loss_only: bool, options: Options) -> StepOutput:
        if loss_only or not self.args.predict_with_generate:
            outcome = scorer.teacher_forced(inputs, loss_only)
        else:
            languages = self._languages_of(inputs)
            outcome = scorer.generating(inputs, self.generator(options), languages, self.backend.fixed_shapes)
        self._batch.unsmoothed_loss = outcome.unsmoothed
        return outcome.loss, outcome.predictions, outcome.labels

    def _languages_of(self, inputs: dict[str, Nested]) -> list[Language] | None:
        """Of the rows of the batch in hand. Takes a language column out of ``inputs``, as no model accepts it."""
        if not self._languages:
            return None
        source = self._languages.source
        values = inputs.get(source) if source == "labels" else inputs.pop(source, None)
        if (known := self._batch.languages) is not None:
            # Rows that pad a batch to its bucket are copies of the first.
            return known + known[:1] * (len(next(iter(inputs.values()))) - len(known))
        if values is None:
            raise ValueError(f"target_language_from={source!r}, but the batch has only {', '.join(inputs)}.")
        return [self._languages.of_value(value) for value in values]

    def schedule(self, loader: Loader, options: Options) -> Schedule:
        args, batcher, in_step = self.args, self.batcher, is_sharded(self.model)
        generator = self.generator(options) if self.generates else None
        if (data := self.data) is None:
            return foreign_schedule(loader, batcher.counter, self.backend, in_step)
        # Logits, and whatever a user's preprocessing makes of them, need not have a row for each row to sort back.
        in_order = not (self.generates or self.loss_only) or args.batch_eval_metrics or not args.eval_do_concat_batches
        sizing = generator.rows_in_batch if generator and not self.own_step else lambda _: self.batch_size
        sharder = EvalSharder(self.backend.rank, self.backend.world_size, self.batch_size, sizing, in_order, in_step)
        if data.streamed:
            collate = batcher.collate(data.collate, batcher.buckets(None, self.batch_size))
            measure = batcher.length_reader(data.collate).measure_rows
            return streamed_schedule(data, self.subset, measure, sharder, collate, self._languages)
        chosen = np.arange(len(data.indexed)) if self._chosen is None else self._chosen
        assert self._lengths is not None
        lengths = self._lengths[chosen]
        collate = batcher.collate(data.collate, batcher.buckets(lengths, self.batch_size))
        workers = {**worker_options(args), "persistent_workers": False, "pin_memory": pins_memory(args)}
        return indexed_schedule(data, chosen, lengths, sharder, collate, self._languages, workers)

    def run(
        self,
        schedule: Schedule,
        step: Callable[[Inputs], StepOutput],
        after_batch: Callable[[], None],
        compute_metrics: ComputeMetrics | None,
        keep_texts: bool,
        keep_predictions: bool,
    ) -> EvalLoopOutput:
        """``step`` is ``prediction_step`` on a collated batch. Every rank gets the same output."""
        args, include = self.args, self.args.include_for_metrics
        self.texts = self._texts(compute_metrics)
        input_name = getattr(self.model, "main_input_name", "input_ids") if "inputs" in include else None
        input_name = input_name or ("input_ids" if keep_texts else None)
        can_split = not is_sharded(self.model) and not self.backend.fixed_shapes
        loop = BatchRunner(
            lambda batch: self._run_batch(step, batch),
            self.batcher.counter,
            self.backend,
            self.log_once,
            input_name,
            can_split,
        )
        in_rounds = args.batch_eval_metrics and not self.loss_only
        lengths: list[np.ndarray] = []

        def batches() -> Iterator[list[Result]]:
            for batch in schedule:
                results = list(loop.run(batch))
                lengths.extend(found for result in results if (found := self._generated(result)) is not None)
                after_batch()
                yield results

        if in_rounds and compute_metrics is not None:
            keep = keep_predictions or keep_texts
            own, metrics = scoring.score_in_rounds(batches(), compute_metrics, self._join, include, self.backend, keep)
        else:
            own, metrics = [result for results in batches() for result in results], None
        reshard(self.model)
        shares = self.backend.gather((own, lengths))
        results = [result for share, _ in shares for result in share]
        if not results:
            raise ValueError("The evaluation data gave no rows. Check its file and any filter applied to it.")
        self.result = shown = self._join(results)
        if not args.eval_do_concat_batches:
            shown = scoring.as_batches(results, self.pad_token_id if self.generates else None)
        scorable = shown.labels is not None or isinstance(compute_metrics, TextMetrics)
        if compute_metrics is not None and not in_rounds and shown.predictions is not None and scorable:
            metrics = compute_metrics(scoring.as_prediction(shown, include, self.texts))
        all_lengths = [part for _, parts in shares for part in parts]
        metrics = self._with_own_metrics(metrics, self.result, np.concatenate(all_lengths) if all_lengths else None)
        return EvalLoopOutput(shown.predictions, shown.labels, self.backend.gather(metrics)[0], len(self.result.rows))

    def records(self, only_samples: bool) -> Iterator[TextRecord]:
        assert self.texts is not None and self.result is not None
        return self.texts.records(self.result, only_samples)

    def _run_batch(self, step: Callable[[Inputs], StepOutput], batch: EvalBatch) -> Outcome:
        self._batch = _BatchInProgress(batch.languages)
        return Outcome(*step(batch.inputs), self._batch.unsmoothed_loss)

    def _generated(self, result: Result) -> np.ndarray | None:
        if self._generator is None:
            return None
        return scoring.lengths_of(result.predictions, self._generator[1].settings, self.pad_token_id)

    def _join(self, results: list[Result]) -> Result:
        joined = join(results, IGNORED)
        if self._generator is None:
            return joined
        pad, ends_with_pad = self.pad_token_id, self.pad_token_id in self._generator[1].settings.eos_tokens

        def decodable(ids: np.ndarray) -> np.ndarray:
            if ids.ndim != 2 or ids.dtype.kind != "i":
                return ids
            return without_spare_columns(np.where(ids == IGNORED, pad, ids), pad, ends_with_pad)

        return joined.map(decodable)

    def _with_own_metrics(self, metrics: LogLine | None, result: Result, lengths: np.ndarray | None) -> LogLine:
        users = scoring.prefixed(metrics, self.prefix)
        loss = {} if result.loss_sum is None else {f"{self.prefix}_loss": result.loss_sum / result.loss_terms}
        settings = self._generator[1].settings if self._generator else None
        ours = scoring.prefixed(scoring.own_metrics(result, lengths, settings), self.prefix)
        ours = {key: value for key, value in ours.items() if key not in users}
        self.added_keys = set(ours)
        return {**loss, **users, **ours, **loss}

    def check(self, compute_metrics: ComputeMetrics | None, options: Options) -> None:
        """Raise what would otherwise go wrong only in or after the loop."""
        if self.generates:
            GenerationSettings.resolve(self.model, *self.layers, options).config.validate()
        if isinstance(compute_metrics, TextMetrics) and not self.loss_only:
            if not self.generates:
                raise ValueError("TextMetrics scores generated text: set predict_with_generate=True.")
            if compute_metrics.references is not None:
                self._texts(compute_metrics).raw_references()

    def _texts(self, compute_metrics: ComputeMetrics | None) -> EvalTexts:
        references = compute_metrics.references if isinstance(compute_metrics, TextMetrics) else None
        return EvalTexts(self.batcher.tokenizer, self.data, self._chosen, references, self.prefix)

    def warn_of_large_logits(self) -> None:
        vocabulary = getattr(getattr(self.batcher.adapter.model, "config", None), "vocab_size", None)
        if self.generates or self.loss_only or self.args.batch_eval_metrics or not vocabulary or self._lengths is None:
            return
        width = int(self._lengths.target.max()) or int(self._lengths.source.max())
        if (size := 4 * min(len(self._lengths), self.subset or np.inf) * width * vocabulary) >= _LARGE_LOGITS:
            self.log_once.warn(
                f"compute_metrics will get logits of about {size / 2**30:,.1f} GiB, held in memory on every rank. Set "
                "predict_with_generate=True to give it generated ids, or pass preprocess_logits_for_metrics."
            )
