"""The subclass: short overrides that hand over to the packages."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput, has_length, speed_metrics

from . import _compat, introspection, preflight
from ._compat import shadow
from .arguments import Seq2SeqTrainingArguments, complete_arguments
from .backends import choose_backend
from .batching.batcher import Batcher
from .batching.checks import check_data, missing_column
from .batching.feed import Feed, Order, describe, find_order
from .batching.lengths import is_arrow
from .checkpoints.history import closing_line, same_run
from .checkpoints.integrity import mark_diverged
from .checkpoints.layout import EARLIER_RUNS, TRAINER_STATE
from .checkpoints.run_folder import RunFolder
from .checkpoints.signals import StopSignal
from .evaluation.evaluation import Evaluation
from .evaluation.schedule import EvalSet
from .evaluation.scoring import search_objective
from .evaluation.settings import config_to_save
from .evaluation.sharded import reshard
from .evaluation.step import Scorer
from .logs import Notices, get_logger, set_up_logging, warn
from .loss.objective import Objective
from .loss.step import Step, with_item_count
from .metrics import TextMetrics
from .reporting.console import metrics_table, say
from .reporting.records import rounded
from .reporting.reporter import Reporter, opening_line, replace_callbacks
from .state import TrainerState
from .training import resume
from .training.divergence import weights_are_finite


class _Pruned(Exception):
    """Rank 0 has ended this trial."""


class Seq2SeqTrainer(transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer`` with exact losses, sortish batches and fast generation.

    Takes upstream's arguments, and:

    Args:
        generation_kwargs: Options for ``generate`` at every evaluation, such as ``prefix_allowed_tokens_fn``.
        train_lengths: One length, or one (source, target) pair, for each training row. Saves measuring a data set
            that builds its rows on the fly.
    """

    state: TrainerState
    control: Any
    compute_metrics: Any
    label_smoother: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        generation_kwargs: Mapping[str, Any] | None = None,
        train_lengths: Any = None,
        tokenizer: Any = None,
    ) -> None:
        args = Seq2SeqTrainingArguments(output_dir="tmp_trainer") if args is None else args
        set_up_logging(args.log_level)
        complete_arguments(args)
        if tokenizer is not None:
            warn("tokenizer= is an old spelling: write processing_class=.")
            processing_class = tokenizer if processing_class is None else processing_class
        if hasattr(compute_metrics, "compute") and not callable(compute_metrics):
            compute_metrics = TextMetrics(compute_metrics)
        self.generation_kwargs, self.train_lengths = dict(generation_kwargs or {}), train_lengths
        self._backend = choose_backend(args, lambda: self.accelerator.autocast())
        self._reporter = Reporter(args, self._backend)
        self._notices, self._stop = Notices(), StopSignal()
        self._order: Order = None
        self._step: Step | None = None
        self._heft: Tensor | None = None
        self._evaluation: Evaluation | None = None
        self._gen_kwargs: dict[str, Any] = {}
        self._added_keys: set[str] = set()
        self._scheduled = self._stepped = False
        self._saved_step: int | None = None
        self._flops_per_input: int | None = None
        self._folder = RunFolder(args.output_dir, args, self._backend)
        self._saved_as_best: list[int] = []
        self._derived_limit: int | None = None
        # Upstream would replace the model's generation config, and listen for SIGTERM on each rank alone.
        with shadow(args, generation_config=None, enable_jit_checkpoint=False):
            super().__init__(
                model=model,
                args=args,
                data_collator=data_collator,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                model_init=model_init,
                compute_loss_func=compute_loss_func,
                compute_metrics=compute_metrics,
                callbacks=callbacks,
                optimizers=optimizers,
                preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            )
        self.state = TrainerState.from_stock(self.state)
        self._generation_config = args.generation_config and self.load_generation_config(args.generation_config)
        if data_collator is None and preflight.needs_seq2seq_collator(self.model, processing_class):
            self.data_collator = transformers.DataCollatorForSeq2Seq(processing_class)
        replace_callbacks(self.callback_handler.callbacks, callbacks or [])
        preflight.check_set_up(args, self.model, self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        self._objective = self._make_objective()

    @property
    def tokenizer(self) -> Any:
        """The old name of ``processing_class``."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        self.processing_class = value

    def log_scalars(self, **values: float | Tensor) -> None:
        """Call from ``compute_loss``: each value's mean over the window and the ranks joins the next training log."""
        if self._step is not None and self._step.counts and self._reporter.meter is not None:
            for name, value in values.items():
                self._reporter.meter.add_scalar(name, value)

    def _overrides(self, *methods: str) -> bool:
        bound = ((name, getattr(self, name)) for name in methods)
        return any(getattr(method, "__func__", None) is not getattr(Seq2SeqTrainer, name) for name, method in bound)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        return super()._build_accelerator_args(
            **kwargs, **({"mixed_precision": "no"} if self._backend.owns_precision else {})
        )

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager[Any]:
        return (
            self._backend.autocast()
            if self._backend.owns_precision
            else super().autocast_smart_context_manager(cache_enabled)
        )

    # Loaders

    def _batcher(self) -> Batcher:
        tokenizer = introspection.find_tokenizer(self.processing_class, self.data_collator, self.compute_metrics)
        return Batcher(self.args, self._backend, self.model, tokenizer, self.data_collator, self.train_lengths)

    def _model_columns(self, dataset: Any, description: str) -> tuple[Any, Callable[..., Any]]:
        """The data set and collator between which upstream drops the columns that the model does not take."""
        if is_arrow(dataset):
            return self._remove_unused_columns(dataset, description=description), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description=description)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        needs_labels = is_training and self._has_stock_loss() and "labels" in self.label_names
        check_data(dataset, description.lower(), self.data_collator, ["labels"] if needs_labels else [])
        trimmed, collate = self._model_columns(dataset, description)
        if not is_training:
            # Every row, in order. No key, since upstream's cache of loaders hands back another set's.
            with shadow(self.args, dataloader_drop_last=False, train_sampling_strategy="random"):
                loader = super()._get_dataloader(dataset, description, batch_size, sampler_fn)
            if not self._overrides("_get_eval_sampler"):
                loader.s2strain_set = EvalSet(dataset, trimmed, collate)
            return loader
        batcher, (rows, max_tokens) = self._batcher(), self._batch_limits(batch_size)
        if self.args.sortish_sampler and not self._overrides("_get_train_sampler"):
            loader, self._order = batcher.sortish_loader(dataset, trimmed, collate, rows, max_tokens)
            return loader
        with shadow(self, data_collator=batcher.stock_collate(dataset, collate, rows)):
            return super()._get_dataloader(dataset, description, rows, sampler_fn, is_training)

    def _batch_limits(self, batch_size: int) -> tuple[int, int | None]:
        """Rows in this process's batch, and tokens in one device's."""
        max_tokens = self.args.max_tokens_per_batch
        if max_tokens is not None and self.args.auto_find_batch_size and self.is_in_train:
            max_tokens = batch_size
        return batch_size * self._backend.devices_per_process, max_tokens and max_tokens * max(self.args.n_gpu, 1)

    def _hp_search_setup(self, trial: Any) -> None:
        super()._hp_search_setup(trial)
        if trial is not None and (self.label_smoother is None or type(self.label_smoother) is LabelSmoother):
            # Upstream keeps the smoother that it made at the start, whatever factor a trial chose.
            factor = self.args.label_smoothing_factor
            self.label_smoother = LabelSmoother(epsilon=factor) if factor else None
        if self.args.max_tokens_per_batch is not None and self.args.auto_find_batch_size:
            # Upstream's search lowers this number, and its checkpoints remember it.
            self._train_batch_size: int = self.args.max_tokens_per_batch

    # Training

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: list[str] | None = None
    ) -> TrainOutput:
        args = self.args
        if (path := Path(self._get_output_dir(trial))) != self._folder.path:
            self._folder = RunFolder(path, args, self._backend)
        try:
            with self._folder.lock():
                checkpoint = (
                    str(self._folder.choose_checkpoint(resume_from_checkpoint)) if resume_from_checkpoint else None
                )
                if args.eval_strategy != "no" or args.eval_on_start:
                    self._rehearse_evaluation()
                with self._stop.listen(
                    args.save_strategy != "no" or args.enable_jit_checkpoint, self._folder.remove_lock_file
                ):
                    return super().train(checkpoint, trial, ignore_keys_for_eval)
        except _Pruned:
            return TrainOutput(self.state.global_step, float("nan"), {})
        finally:
            self._step, self._order, self.is_in_train = None, None, False

    def _rehearse_evaluation(self) -> None:
        """Find the faults that would otherwise show at the first evaluation, perhaps hours in."""
        if self._overrides("evaluate", "get_eval_dataloader") or self.model is None:
            return
        for prefix, dataset in preflight.evaluation_sets(self.eval_dataset, self.data_collator).items():
            data = EvalSet(dataset, dataset, self.data_collator)
            self._new_evaluation(data, self.args.prediction_loss_only, prefix).check(self.compute_metrics, {})

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        batcher, (rows, max_tokens) = self._batcher(), self._batch_limits(self._train_batch_size)
        order = self._order or find_order(dataloader)
        settings = describe(self.train_dataset, order, args, rows, max_tokens)
        self._feed, self._sized = Feed(order, settings, batcher.counter, self._backend, args), has_length(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: Any,
        trial: Any,
    ) -> tuple[int, int]:
        start = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        state = self.state = TrainerState.from_stock(self.state)
        self._trains = True
        if resume_from_checkpoint is not None:
            state.load_counters(resume_from_checkpoint)
            start = self._feed.resume(state.data_position, start, self._sized)
            resume.apply_intervals(state, self.args, max_steps)
            chosen_again = self._folder.restore_best(state, Path(resume_from_checkpoint))
            stopped = resume.restore_patience(state, self.callback_handler.callbacks, keep=not chosen_again)
            self._trains = state.global_step < max_steps and not stopped
        self._objective, self._flops_per_input, self._saved_step = self._make_objective(), None, None
        self._saved_as_best, self._steps_per_epoch = [], num_update_steps_per_epoch if self._sized else None
        # Resumed at its last step, upstream would take one more.
        return start if self._trains else (num_train_epochs, 0)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        if not self.is_deepspeed_enabled:
            self.model_wrapped: Any = self._backend.model_to_wrap(self.model, self.model_wrapped)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        resume.note_initial_rates(self.optimizer, self.lr_scheduler)
        # Only now, when nothing is left that could refuse the run, do files change.
        state, folder = self.state, self._folder
        checkpoint = None if resume_from_checkpoint is None else Path(resume_from_checkpoint)
        source = getattr(introspection.base_model(self.model), "name_or_path", "")
        shelf = folder.begin(state, checkpoint, self._trains, source)
        if not self._trains:
            logged = self._backend.gather(folder.history())[0]
            closing = closing_line(logged)
            if closing and closing["step"] == state.global_step and same_run(logged, state.log_history) is not False:
                state.log_history = logged
        self._meter = self._reporter.start(state, folder.path, checkpoint is not None, shelf)
        if self._trains:
            limits = self._batch_limits(self._train_batch_size)
            get_logger().info(opening_line(self.args, state, *limits, self._steps_per_epoch))
        return prepared

    def _run_epoch(self, **options: Any) -> None:
        epoch, loader = options["epoch"], options["train_dataloader"]
        first = options["steps_trained_in_current_epoch"] if epoch == options["epochs_trained"] else 0
        self._feed.start_epoch(epoch, first)
        self.state.data_position = self._feed.position
        # Before upstream wraps the loader to skip batches, which hides the sampler from its own call.
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        self._epoch_evaluation_due = self.args.eval_strategy == "epoch" and self.args.metric_for_best_model is not None
        self._steps_in_epoch, self._hide_nonfinite = options["steps_in_epoch"], self.args.logging_nan_inf_filter
        # Upstream's filter reads each micro-batch's loss back from the device; ours is in `training_step`.
        with shadow(self.args, logging_nan_inf_filter=False):
            super()._run_epoch(**options)
        self._stop_if_agreed(options["model"], options["trial"])

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        self._meter.run()
        taken = self._feed.take(epoch_iterator, num_batches, self._stop.received)
        self.state.data_position = self._feed.position
        if taken is None:
            return [], None
        self._step, self._totals = taken
        first = self._step.batches[0].inputs
        if self._has_stock_loss() and self.label_names == ["labels"] and "labels" not in first:
            raise missing_column("labels", "training", list(first))
        return [batch.inputs for batch in self._step.batches], self._step.num_items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if (step := self._step) is None:
            return super().training_step(model, inputs, num_items_in_batch)
        compute_loss = with_item_count(self.compute_loss)
        self._unchanged_labels = not self._overrides(
            "compute_loss", "training_step", "_prepare_inputs", "get_batch_samples"
        )
        weight: float | Tensor
        if self.compute_loss_func is not None and getattr(self, "loss_is_scaled_for_ga", None) is not False:
            count, weight = num_items_in_batch, float(step.ranks * step.counts)
        else:
            # Told the batch's own count, a loss is the batch's mean whether or not it divides by that count.
            count, weight = self._backend.scalar(max(step.current.tally.loss_terms, 1)), step.weight

        def weighted(*args: Any, **kwargs: Any) -> Tensor:
            return compute_loss(*args, **kwargs) * weight

        with shadow(self, compute_loss=weighted, current_gradient_accumulation_steps=1):
            loss = super().training_step(model, inputs, count)
        return self._meter.screen(loss, step.weight, self._hide_nonfinite)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Upstream calls this after each micro-batch, whoever's ``training_step`` ran it."""
        assert self._step is not None
        super()._track_num_input_tokens(inputs)
        self._backend.flush()
        self._step.index += 1
        if self._step.index == len(self._step.batches):
            self._heft, self._step = self._step.heft, None
            if self._heft is not None:
                self._backend.scale_gradients(self.model, self._heft)
            self._meter.add_step(self._totals)
            self._stepped = True

    def floating_point_ops(self, inputs: Any) -> int:
        if self._step is not None and not self._step.current.counts:
            return 0
        main = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if not isinstance(main, Tensor) or not main.numel():
            return super().floating_point_ops(inputs)
        # Upstream counts the model's parameters anew for every micro-batch.
        if self._flops_per_input is None:
            self._flops_per_input = super().floating_point_ops(inputs) // main.numel()
        return self._flops_per_input * main.numel()

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: Any, trial: Any, *rest: Any, **named: Any
    ) -> None:
        self._backend.flush()
        if logs := self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._reporter.close_window(self.state)
            if grad_norm is not None and self._heft is not None:
                # Of the loss that is logged beside it.
                grad_norm = float(grad_norm) / (float(self._heft) or 1)
        self._reporter.hint_at_padding(self.state)
        ends_epoch = self._feed.position["batches"] >= self._steps_in_epoch or self.control.should_training_stop
        # A checkpoint from before its epoch's evaluation would resume without that evaluation.
        if postponed := self._epoch_evaluation_due and ends_epoch and self.control.should_save and self._stepped:
            self.control.should_save = False
        self._stepped = False
        with shadow(self.args, logging_nan_inf_filter=self._hide_nonfinite):
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *rest, **named)
            self.control.should_save = self.control.should_save or postponed
            if logs:
                # Upstream subtracts the sum from itself, which keeps a NaN for the rest of the run.
                tr_loss.zero_()
            self._stop.agreed = self._meter.stop_requested
            # At an epoch's end the stop waits for that epoch's evaluation, which a resumed run would not repeat.
            if self._feed.position["batches"] < self._steps_in_epoch:
                self._stop_if_agreed(model, trial)

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: float) -> TrainOutput:
        self._stop.agreed = any(self._backend.gather(self._stop.received))
        self._stop_if_agreed(self.model_wrapped, trial)
        self._reporter.close_window(self.state)
        # Upstream would delete every checkpoint but the best, if it found them.
        with shadow(self, _get_output_dir=lambda trial: str(self._folder.staging.root)):
            output = super()._finalize_training(trial, num_train_samples, start_time)
        self._folder.finish(self.state)
        return output._replace(training_loss=output.metrics["train_loss"])

    # Loss

    def _make_objective(self) -> Objective:
        obstacle = preflight.lean_loss_obstacle(
            self.args, self.model, self.is_fsdp_enabled or self.is_deepspeed_enabled
        )
        self._unchanged_labels = False
        return Objective(
            introspection.is_decoder_only(self.model),
            self.args.lean_loss and not self._backend.fixed_shapes,
            obstacle,
            self._notices,
        )

    def _has_stock_loss(self) -> bool:
        return self.compute_loss_func is None and not self._overrides("compute_loss")

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's mean loss over its real target tokens, or whatever ``compute_loss_func`` returns."""
        step = self._step
        if self.compute_loss_func is not None:
            loss = self._objective.user_loss(self.compute_loss_func, model, inputs, num_items_in_batch)
        else:
            known = step.current.tally.target_tokens if step and self._unchanged_labels else None
            loss = self._objective.mean_loss(model, inputs, self.label_smoother, return_outputs, known or None)
        mean = loss.mean
        # A `training_step` written from scratch passes the whole step's count, and expects its share of the step.
        if step is not None and num_items_in_batch is step.num_items and "compute_loss" not in vars(self):
            mean = mean * (step.weight if self.compute_loss_func is None else float(step.ranks * step.counts))
        return (mean, loss.outputs) if return_outputs else mean

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """Only evaluation asks, where the ranks do not run in step and so cannot add their counts."""
        labels = [batch["labels"] for batch in batch_samples if isinstance(batch.get("labels"), Tensor)]
        return self._objective.count_targets(labels) if labels else None

    # Evaluation

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        if skip_scheduler and self._reporter.has_evaluated(self.state):
            return {}
        with ExitStack() as stack:
            stack.enter_context(shadow(self, _scheduled=True))
            if self.args.sortish_sampler:
                # So that a run is the same however often it evaluates, and wherever it is resumed.
                stack.enter_context(self._backend.keeping_random_state())
            return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        sets = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(sets, dict):
            metrics: dict[str, float] = {}
            for name, data in sets.items():
                given = name if eval_dataset is None else data
                metrics |= self.evaluate(given, ignore_keys, f"{metric_key_prefix}_{name}", **gen_kwargs)
            return metrics
        self._memory_tracker.start()
        loss_only = True if self.compute_metrics is None and not self.args.predict_with_generate else None
        loader = self.get_eval_dataloader(eval_dataset)
        output = self._timed_loop(loader, "Evaluation", loss_only, ignore_keys, metric_key_prefix, gen_kwargs)
        self.log(output.metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, output.metrics)
        self._memory_tracker.stop_and_update_metrics(output.metrics)
        return output.metrics

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> PredictionOutput:
        self._memory_tracker.start()
        loader = self.get_test_dataloader(test_dataset)
        output = self._timed_loop(loader, "Prediction", None, ignore_keys, metric_key_prefix, gen_kwargs)
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, output.metrics)
        self._memory_tracker.stop_and_update_metrics(output.metrics)
        return PredictionOutput(output.predictions, output.label_ids, output.metrics)

    def _timed_loop(
        self,
        loader: Any,
        description: str,
        loss_only: bool | None,
        ignore_keys: Any,
        prefix: str,
        options: dict[str, Any],
    ) -> EvalLoopOutput:
        self._gen_kwargs, began = options, time.time()
        output = self.evaluation_loop(
            loader,
            description=description,
            prediction_loss_only=loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=prefix,
        )
        steps = -(-output.num_samples // (self.args.eval_batch_size * self.args.world_size))
        # Rank 0's timing for all, so that every rank's callbacks see the same numbers.
        output.metrics.update(self._backend.gather(speed_metrics(prefix, began, output.num_samples, steps))[0])
        return output

    def _generation_layers(self) -> tuple[Mapping[str, Any], ...]:
        limits = {"max_length": self.args.generation_max_length, "num_beams": self.args.generation_num_beams}
        return {"generation_config": self._generation_config, **limits}, self.generation_kwargs

    def _new_evaluation(self, data: EvalSet | None = None, loss_only: bool = False, prefix: str = "eval") -> Evaluation:
        args = self.args
        return Evaluation(
            self.model,
            args,
            self._backend,
            self._batcher(),
            self._notices,
            data=data,
            layers=self._generation_layers(),
            generates=args.predict_with_generate and not loss_only,
            loss_only=loss_only,
            subset=args.eval_subset_size if self._scheduled else None,
            own_step=self._overrides("prediction_step") or not self._has_stock_loss(),
            prefix=prefix,
        )

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        args, handler = self.args, self.callback_handler
        loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        with self._reporter.evaluating():
            prepared = super().evaluation_loop(
                _compat.NoBatches(dataloader), description, loss_only, None, metric_key_prefix
            )
            model = self._wrap_model(self.model, training=False)
            evaluation = self._new_evaluation(EvalSet.behind(dataloader), loss_only, metric_key_prefix)
            evaluation.check(self.compute_metrics, self._gen_kwargs)
            reduces_logits = self.preprocess_logits_for_metrics is not None or args.batch_eval_metrics
            if self.compute_metrics is not None and not (evaluation.generates or loss_only or reduces_logits):
                evaluation.warn_of_large_logits()

            def step(inputs: Any) -> tuple[Any, Any, Any]:
                inputs = self._prepare_input(inputs)
                self._backend.shard(inputs)
                loss, logits, labels = self.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
                if logits is not None and self.preprocess_logits_for_metrics is not None:
                    logits = self.preprocess_logits_for_metrics(logits, labels)
                return loss, logits, labels

            def after_batch() -> None:
                self.control = handler.on_prediction_step(args, self.state, self.control)

            keep_texts = evaluation.generates and self._reporter.wants_texts(
                handler.callbacks, evaluation.batcher.tokenizer
            )
            schedule = evaluation.schedule(dataloader, self._gen_kwargs)
            with shadow(self, _evaluation=evaluation, _step=None), shadow(handler, eval_dataloader=schedule):
                output = evaluation.run(
                    schedule, step, after_batch, self.compute_metrics, keep_texts, description == "Prediction"
                )
            handler.eval_dataloader = dataloader
            reshard(self.model)
            self._added_keys |= evaluation.added_keys
            self._derived_limit = evaluation.derived_limit or self._derived_limit
            if keep_texts:
                self._reporter.report_texts(
                    evaluation.records, metric_key_prefix, self.state, self.model, handler.callbacks
                )
            output.metrics.update(self._backend.gather(prepared.metrics)[0])
        return output

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        evaluation = self._evaluation or self._new_evaluation(loss_only=prediction_loss_only)
        inputs = {name: value for name, value in self._prepare_inputs(inputs).items() if value is not None}

        def upstream(loss_only: bool, wrap: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
            with shadow(self, compute_loss=wrap(with_item_count(self.compute_loss))):
                return transformers.Trainer.prediction_step(self, model, inputs, loss_only, ignore_keys=ignore_keys)

        scorer = Scorer(
            model,
            self._objective,
            self.label_smoother,
            self.compute_loss_context_manager,
            self._has_stock_loss(),
            upstream,
        )
        if prediction_loss_only or not self.args.predict_with_generate:
            outcome = scorer.teacher_forced(inputs, prediction_loss_only)
        else:
            generator = evaluation.generator({**self._gen_kwargs, **gen_kwargs})
            outcome = scorer.generating(inputs, generator, evaluation.languages(inputs), self._backend.fixed_shapes)
        evaluation.unsmoothed_loss = outcome.unsmoothed
        return outcome.loss, outcome.predictions, outcome.labels

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Any = None,
        n_trials: int = 20,
        direction: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        """As upstream's. With ``TextMetrics`` and no objective, the first metric decides, in its own direction."""
        ready = compute_objective is None and isinstance(self.compute_metrics, TextMetrics)
        direction = direction or ("maximize" if ready and self.compute_metrics.greater_is_better else "minimize")
        objective = compute_objective or self._default_objective
        return super().hyperparameter_search(hp_space, objective, n_trials, direction, *rest, **named)

    def _report_to_hp_search(self, trial: Any, step: int, metrics: dict[str, float]) -> None:
        if trial is None:
            return
        pruned = True
        try:
            super()._report_to_hp_search(trial, step, metrics)
            pruned = False
        finally:
            # Only rank 0 has the study. Left alone, the others would wait for it in the next step.
            if self._backend.gather(pruned)[0] and not pruned:
                raise _Pruned

    def _default_objective(self, metrics: dict[str, float]) -> float:
        return search_objective(metrics, self._added_keys, self.compute_metrics)

    # Reporting

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(self._reporter.complete(logs, self.state, self._scheduled), start_time)
        self._reporter.record(self.state)

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        if self.is_world_process_zero():
            say(metrics_table(split, metrics, self.args.metric_digits))

    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        super().save_metrics(split, rounded(metrics, self.args.metric_digits), combined)

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the run's generation options with the model, so that a plain ``generate`` does as evaluation did."""
        base = introspection.base_model(self.model)
        with ExitStack() as stack:
            stack.enter_context(_compat.saving(base, self.args.save_on_each_node))
            if generates := introspection.can_generate(base):
                # Upstream turns it off for training.
                stack.enter_context(shadow(base.config, use_cache=True))
            evaluated = self.args.predict_with_generate or self._generation_config is not None
            if evaluated and generates:
                config = config_to_save(base, self._derived_limit, *self._generation_layers())
                stack.enter_context(shadow(base, generation_config=config))
                if self.args.should_save and hasattr(base, "peft_config"):
                    config.save_pretrained(output_dir or self.args.output_dir)
            super().save_model(output_dir, _internal_call)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with _compat.not_uploading(f"{EARLIER_RUNS}/*"):
            return super().push_to_hub(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with ExitStack() as stack:
            stack.enter_context(_compat.restorable_device(self.args))
            # DeepSpeed has loaded its optimizer by now.
            if checkpoint is not None and not self.is_deepspeed_enabled:
                resume.note_initial_rates(self.optimizer, self.lr_scheduler)
                step = self.state.global_step
                stack.enter_context(resume.keeping_settings(self.optimizer, self.lr_scheduler, Path(checkpoint), step))
            super()._load_optimizer_and_scheduler(checkpoint)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        # A tied weight is stored under one of its names, and upstream reports the others as missing.
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        loaded = {id(weight) for name, weight in weights.items() if name not in load_result.missing_keys}
        missing = [name for name in load_result.missing_keys if id(weights.get(name)) not in loaded]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self.args.load_best_model_at_end and self.args.save_strategy in ("steps", "epoch"):
            # Upstream saves only on its schedule, and then loads other weights as the best.
            if not self.control.should_save and self.state.global_step != self._saved_step:
                self._saved_as_best.append(self.state.global_step)
            self.control.should_save = True
        return is_best

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, state, folder = self.args, self.state, self._folder
        if (path := Path(self._get_output_dir(trial))) != folder.path:
            folder = RunFolder(path, args, self._backend)
        self._reporter.pause()
        final, earlier_best = path / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        best = final if state.best_global_step == state.global_step else folder.checkpoint_at(state.best_global_step)
        finite = weights_are_finite(self.model, self._backend)
        with folder.staging.checkpoint(final) as staged:
            with shadow(self, _get_output_dir=lambda trial: str(staged.parent), _push_from_checkpoint=lambda _: None):
                super()._save_checkpoint(model, trial)
            state.best_model_checkpoint = str(best) if best else earlier_best
            if args.should_save:
                state.save_to_json(str(staged / TRAINER_STATE))
                if not finite:
                    mark_diverged(staged)
        if args.push_to_hub:
            with _compat.not_uploading(f"{EARLIER_RUNS}/*"):
                self._push_from_checkpoint(str(final))
        if self._saved_step == state.global_step in self._saved_as_best:
            self._saved_as_best.pop()
        beaten = self._saved_as_best and self._saved_as_best[0] != state.best_global_step
        folder.rotate(
            final, state.best_model_checkpoint, folder.checkpoint_at(self._saved_as_best.pop(0)) if beaten else None
        )
        self._saved_step = state.global_step

    def _stop_if_agreed(self, model: nn.Module, trial: Any) -> None:
        if not self._stop.agreed:
            return
        if self._saved_step != self.state.global_step:
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self._reporter.close_console(self.callback_handler.callbacks)
        warn(f"Stopping on SIGTERM, with a checkpoint at step {self.state.global_step}.")
        self._finish_current_push()
        self._backend.gather(None)
        self._stop.exit()
