"""One evaluation of one data set, from its loader to its metrics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from transformers.trainer_utils import EvalLoopOutput

from ..backends import Backend
from ..batching.batcher import Batcher
from ..batching.collate import IGNORED
from ..batching.lengths import Lengths
from ..batching.loaders import pins_memory, worker_options
from ..introspection import base_model, is_sharded
from ..logs import Notices
from ..metrics.text import TextMetrics
from . import scoring
from .generator import Generator
from .languages import Language, Languages
from .loop import Loop
from .results import Result, join
from .schedule import EvalSet, Piece, Schedule, Sharing, foreign_schedule, indexed_schedule, streamed_schedule
from .sequences import without_spare_columns
from .settings import Settings
from .texts import Texts

_LARGE_LOGITS = 2**30


@dataclass
class Evaluation:
    """
    Args:
        data: ``None`` for a loader that the user built.
        layers: Generation options, from the weakest to the strongest.
        subset: Score only this many rows, the same ones each time.
        own_step: The user overrides what happens to a batch, so it must not be larger than they asked for.
    """

    model: Any
    args: Any
    backend: Backend
    batcher: Batcher
    notices: Notices
    data: EvalSet | None
    layers: tuple[Mapping[str, Any], ...]
    generates: bool
    loss_only: bool = False
    subset: int | None = None
    own_step: bool = True
    prefix: str = "eval"

    def __post_init__(self) -> None:
        self.batch_size: int = self.args.eval_batch_size * self.backend.devices_per_process
        self.pad_token_id = self.batcher.counter.pad_token_id or 0
        source = self.args.target_language_from if self.generates else None
        self._languages = source and Languages(source, base_model(self.model), self.batcher.tokenizer)
        self._piece: Piece | None = None
        self._generator: tuple[Mapping[str, Any], Generator] | None = None
        self.unsmoothed_loss: Any = None
        """Left here by ``prediction_step``, whose return value has no place for it."""
        self.result: Result | None = None
        self.texts: Texts | None = None
        self.derived_limit: int | None = None
        self.added_keys: set[str] = set()

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        if self.data is None or self.subset is None:
            return None
        if self.data.streamed:
            return np.arange(self.subset)
        return np.sort(np.random.default_rng(self.batcher.seed).permutation(len(self.data.raw))[: self.subset])

    @cached_property
    def _lengths(self) -> Lengths | None:
        """Of the whole set, so that a subset is generated with the same limit."""
        if self.data is None or self.data.streamed:
            return None
        lengths = self.batcher.ruler(self.data.collate).measure(self.data.raw, self.backend)
        return lengths.as_padded_by(self.batcher.collator)

    def generator(self, options: Mapping[str, Any]) -> Generator:
        """``options`` are the strongest layer, which a subclass may change from one batch to the next."""
        if self._generator is not None:
            known, generator = self._generator
            if known.keys() == options.keys() and all(known[name] is options[name] for name in known):
                return generator
        settings = Settings.resolve(self.model, *self.layers, options)
        if settings.limit is None:
            limit = self.derived_limit = settings.limit_for(self.model, self._lengths)
            settings = settings.with_options({"max_new_tokens": limit})
            self.notices.info(
                f"No generation length limit is set, so outputs may have up to {limit} tokens. "
                "generation_max_length sets one."
            )
        generator = Generator(
            self.model,
            settings,
            self.backend,
            self.notices,
            fast=self.args.fast_decoding,
            batch_size=self.batch_size,
            pad_token_id=self.pad_token_id,
            lengths=self._lengths,
        )
        self._generator = dict(options), generator
        return generator

    def languages(self, inputs: dict[str, Any]) -> list[Language] | None:
        """Of the rows of the batch in hand. Takes a language column out of ``inputs``, as no model accepts it."""
        if not self._languages:
            return None
        source = self._languages.source
        values = inputs.get(source) if source == "labels" else inputs.pop(source, None)
        if self._piece is not None and self._piece.languages is not None:
            known = self._piece.languages
            # Rows that pad a batch to its bucket are copies of the first.
            return known + known[:1] * (len(next(iter(inputs.values()))) - len(known))
        if values is None:
            raise ValueError(f"target_language_from={source!r}, but the batch has only {', '.join(inputs)}.")
        return [self._languages.of_value(value) for value in values]

    def schedule(self, loader: Any, options: Mapping[str, Any]) -> Schedule:
        args, batcher, in_step = self.args, self.batcher, is_sharded(self.model)
        generator = self.generator(options) if self.generates else None
        if (data := self.data) is None:
            return foreign_schedule(loader, batcher.counter, self.backend, in_step)
        # Logits, and whatever a user's preprocessing makes of them, need not have a row for each row to sort back.
        in_order = not (self.generates or self.loss_only) or args.batch_eval_metrics or not args.eval_do_concat_batches
        sizing = generator.rows_in_batch if generator and not self.own_step else lambda _: self.batch_size
        sharing = Sharing(self.backend.rank, self.backend.world_size, self.batch_size, sizing, in_order, in_step)
        if data.streamed:
            collate = batcher.collate(data.collate, batcher.buckets(None, self.batch_size))
            measure = batcher.ruler(data.collate).measure_rows
            return streamed_schedule(data, self.subset, measure, sharing, collate, self._languages or None)
        chosen = np.arange(len(data.raw)) if self._chosen is None else self._chosen
        assert self._lengths is not None
        lengths = self._lengths[chosen]
        collate = batcher.collate(data.collate, batcher.buckets(lengths, self.batch_size))
        workers = {**worker_options(args), "persistent_workers": False, "pin_memory": pins_memory(args)}
        return indexed_schedule(data, chosen, lengths, sharing, collate, self._languages or None, workers)

    def run(
        self,
        schedule: Schedule,
        step: Callable[[Any], tuple[Any, Any, Any]],
        after_batch: Callable[[], None],
        compute_metrics: Any,
        keep_texts: bool,
        keep_predictions: bool,
    ) -> EvalLoopOutput:
        """``step`` is ``prediction_step`` on a collated batch. Every rank gets the same output."""
        args, include = self.args, self.args.include_for_metrics
        self.texts = self._texts(compute_metrics)
        input_name = getattr(self.model, "main_input_name", "input_ids") if "inputs" in include else None
        input_name = input_name or ("input_ids" if keep_texts else None)
        can_split = not is_sharded(self.model) and not self.backend.fixed_shapes
        loop = Loop(
            lambda piece: self._step(step, piece),
            self.batcher.counter,
            self.backend,
            self.notices,
            input_name,
            can_split,
        )
        in_rounds = args.batch_eval_metrics and compute_metrics is not None and not self.loss_only
        lengths: list[np.ndarray] = []

        def batches() -> Iterator[list[Result]]:
            for piece in schedule:
                results = list(loop.run(piece))
                lengths.extend(found for result in results if (found := self._generated(result)) is not None)
                after_batch()
                yield results

        if in_rounds:
            keep = keep_predictions or keep_texts
            own, metrics = scoring.score_in_rounds(batches(), compute_metrics, self._join, include, self.backend, keep)
        else:
            own, metrics = [result for results in batches() for result in results], None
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

    def records(self, only_samples: bool) -> Iterator[dict[str, Any]]:
        assert self.texts is not None and self.result is not None
        return self.texts.records(self.result, only_samples)

    def _step(self, step: Callable[[Any], tuple[Any, Any, Any]], piece: Piece) -> tuple[Any, Any, Any, Any]:
        self._piece, self.unsmoothed_loss = piece, None
        loss, predictions, labels = step(piece.inputs)
        return loss, self.unsmoothed_loss, predictions, labels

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

    def _with_own_metrics(self, metrics: Any, result: Result, lengths: np.ndarray | None) -> dict[str, Any]:
        users = scoring.prefixed(metrics, self.prefix)
        loss = {} if result.loss_sum is None else {f"{self.prefix}_loss": result.loss_sum / result.loss_terms}
        settings = self._generator[1].settings if self._generator else None
        ours = scoring.prefixed(scoring.own_metrics(result, lengths, settings), self.prefix)
        ours = {key: value for key, value in ours.items() if key not in users}
        self.added_keys = set(ours)
        return {**loss, **users, **ours, **loss}

    def check(self, compute_metrics: Any, options: Mapping[str, Any]) -> None:
        """Raise what would otherwise go wrong only in or after the loop."""
        if self.generates:
            Settings.resolve(self.model, *self.layers, options).config.validate()
        if isinstance(compute_metrics, TextMetrics) and not self.loss_only:
            if not self.generates:
                raise ValueError("TextMetrics scores generated text: set predict_with_generate=True.")
            if compute_metrics.references is not None:
                self._texts(compute_metrics).raw_references()

    def _texts(self, compute_metrics: Any) -> Texts:
        references = compute_metrics.references if isinstance(compute_metrics, TextMetrics) else None
        return Texts(self.batcher.tokenizer, self.data, self._chosen, references, self.prefix)

    def warn_of_large_logits(self) -> None:
        vocabulary = getattr(getattr(base_model(self.model), "config", None), "vocab_size", None)
        if self._lengths is None or vocabulary is None:
            return
        width = int(self._lengths.target.max()) or int(self._lengths.source.max())
        if (size := 4 * min(len(self._lengths), self.subset or np.inf) * width * vocabulary) >= _LARGE_LOGITS:
            self.notices.warn(
                f"compute_metrics will get logits of about {size / 2**30:,.1f} GiB, held in memory on every rank. Set "
                "predict_with_generate=True to give it generated ids, or pass preprocess_logits_for_metrics."
            )
