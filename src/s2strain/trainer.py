"""The subclass: upstream's hooks, each a few lines that hand over to the packages."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import BestRun, EvalLoopOutput, PredictionOutput, TrainOutput
from transformers.training_args import ParallelMode

from .arguments import Seq2SeqTrainingArguments, complete_arguments
from .backends import choose_backend
from .backends.launch import LOADING
from .backends.loader_workers import with_lasting_workers
from .batching.batcher import Batcher
from .batching.checks import check_data, missing_column, warn_of_unknown_labels
from .batching.lengths import GivenLengths, is_arrow
from .batching.mixture import is_mixture
from .config.keys import Values
from .config.model import ModelUsage
from .data.formats.recognition import has_clips
from .errors import InputError
from .evaluation.checks import check_evaluation, warn_of_large_logits
from .evaluation.evaluation import EvalSetup
from .evaluation.evaluator import Evaluator
from .evaluation.gathering import model_to_evaluate
from .evaluation.means import MEAN, mean_scores, names_a_mean
from .evaluation.schedule import EvalSet
from .evaluation.scoring import ComputeMetrics, search_objective, timings
from .evaluation.seen import SeenTokens
from .evaluation.step import BatchScorer, LossFunction, StepOutput
from .generation import fitting
from .generation.settings import config_to_save, generation_config_over_models, merged_options, storable_options
from .logs import LogOnce, say, set_up_logging, warn
from .loss.distillation import Distillation, check_teacher
from .loss.objective import Objective
from .loss.precision import float32_logits
from .loss.replicas import with_exact_loss
from .metrics import TextMetrics
from .metrics.external import EvaluateModule
from .models import adapter_for
from .models.renamed_weights import load_renamed
from .models.saving import ready_to_save, without_tied_keys
from .models.token_layers import without_token_layers
from .models.wrappers import Processor, find_tokenizer, is_sharded, unwrap
from .packing.packer import Packer
from .reporting.console import metrics_table
from .reporting.model_card import history_for_card
from .reporting.records import rounded
from .reporting.reporter import Reporter
from .runs.history import LineKind
from .runs.run_folder import RunFolder
from .runs.uploads import Uploads
from .state import TrainerState
from .training import preflight, prepared, resume, search
from .training.patience import is_best_step
from .training.run import TrainingRun
from .training.search import Trial
from .training.step import ItemCount, with_item_count
from .training.validation import describe_validation
from .training.weights import HeldWeights
from .types import Collator, Inputs, Loader, LogLine, Options, Rows
from .upstream import engines, patches
from .upstream.engine_checkpoints import loading_all_of_a_checkpoint, saves_modules_under_fsdp1, saving_whole_weights
from .upstream.hooks import Feature, check_hooks, require_hooks
from .upstream.internals import NoBatches


class Seq2SeqTrainer(transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer`` with exact losses, sortish batches and fast generation.

    It takes upstream's arguments, in upstream's order, and is subclassed in the same way. The manual's page
    "Differences from stock" lists where its results differ.

    Args:
        args: s2strain's arguments or upstream's, which then gain the added options with their defaults.
        train_dataset: As upstream's, or a dict of corpora by name, which are mixed by ``dataset_weights`` or
            ``sampling_temperature``.
        compute_metrics: As upstream's; or a ``TextMetrics``, or a metric from ``evaluate.load``. Its argument also has
            ``row_numbers``, the places in the data set of the rows that it holds.
        generation_kwargs: Options for ``generate`` at every evaluation, such as ``prefix_allowed_tokens_fn``.
        train_lengths: One length, or one (source, target) pair, for each training row. Saves measuring a data set
            that builds its rows on the fly. For a mixture, a dict of them.
        teacher: A model with the same vocabulary to distil. It moves to the training device, is put in evaluation
            mode, and is neither trained nor saved.
        tokenizer: The old name of ``processing_class``.

    Raises:
        ImportError: The installed transformers lacks a hook that s2strain relies on.
    """

    args: Seq2SeqTrainingArguments
    state: TrainerState
    model: nn.Module
    data_collator: Collator
    train_dataset: Rows | None
    eval_dataset: Rows | dict[str, Rows] | None
    compute_metrics: ComputeMetrics | None

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Collator | None = None,
        train_dataset: Rows | Mapping[str, Rows] | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: Processor | None = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        generation_kwargs: Options | None = None,
        train_lengths: GivenLengths | Mapping[str, GivenLengths] | None = None,
        teacher: nn.Module | None = None,
        tokenizer: Processor | None = None,
    ) -> None:
        check_hooks()
        args = args or Seq2SeqTrainingArguments(output_dir="tmp_trainer")
        set_up_logging(args.log_level)
        args = complete_arguments(args)
        if tokenizer is not None:
            warn("tokenizer= is an old spelling: write processing_class=.")
            processing_class = tokenizer if processing_class is None else processing_class
        if hasattr(compute_metrics, "compute") and not callable(compute_metrics):
            compute_metrics = TextMetrics(cast(EvaluateModule, compute_metrics))
        self.generation_kwargs = dict(generation_kwargs or {})
        self.train_lengths = train_lengths
        if teacher is not None and compute_loss_func is not None:
            raise InputError("teacher and compute_loss_func both decide the loss. Drop one of them.")
        # Not `teacher`, which subclasses from distillation tutorials set for a loss of their own.
        self._teacher = teacher
        self._backend = choose_backend(args, lambda: self.accelerator.autocast())
        self._log_once = LogOnce()
        self._run = TrainingRun(args, self._backend, RunFolder(args.output_dir, args, self._backend))
        self._reporter = Reporter(args, self._backend, self._run.folder)
        self._evaluator = Evaluator(args, self._log_once)
        self._weights = HeldWeights(args, self._backend)
        self._uploads = Uploads()
        self._gen_kwargs = {}
        inherited: Options = {
            "model": model, "args": args, "data_collator": data_collator, "train_dataset": train_dataset,
            "eval_dataset": eval_dataset, "processing_class": processing_class, "model_init": model_init,
            "compute_loss_func": compute_loss_func, "compute_metrics": compute_metrics, "callbacks": callbacks,
            "optimizers": optimizers, "preprocess_logits_for_metrics": preprocess_logits_for_metrics,
        }  # fmt: skip
        with patches.without_options_that_we_handle(args):
            super().__init__(**inherited)
        engines.leave_outputs_unrounded(self)
        preflight.check_not_wrapped_inside(self.model)
        self.state = TrainerState.from_stock(self.state)
        given = cast(str | transformers.GenerationConfig | None, args.generation_config)
        self._generation_config = self.load_generation_config(given) if given else None
        clips = has_clips(train_dataset, eval_dataset)
        if data_collator is None:
            self.data_collator = preflight.default_collator(self.model, processing_class, clips) or self.data_collator
        prepared.adapt_to_speech(args, self.model, self.data_collator, clips)
        self._set_up_model()
        self._reporter.has_tokens = adapter_for(self.model).can_generate
        self._reporter.replace_callbacks(self.callback_handler.callbacks, callbacks or [])
        preflight.check_set_up(args, self.model, self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        if teacher is not None:
            check_teacher(teacher, self.model)
            if len(getattr(teacher, "hf_device_map", ())) < 2:
                self._move_model_to_device(teacher, args.device)
        self._objective = self._new_objective()
        self._loading_from: Path | None = None
        self._seen = SeenTokens()

    @property
    def tokenizer(self) -> Processor | None:
        """The old name of ``processing_class``."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, value: Processor | None) -> None:
        self.processing_class = value  # type: ignore[assignment]

    def log_scalars(self, **values: float | Tensor) -> None:
        """Call from ``compute_loss``: each value's mean over the window and the ranks joins the next training log.

        Tensors stay on the device until then. Calls during evaluation are ignored.
        """
        if self._run.step is not None and self._run.step.has_targets:
            self._run.meter.add_scalars(values)

    def _set_up_model(self) -> None:
        tokenizer = find_tokenizer(self.processing_class, self.data_collator)
        prepared.set_up_model(self.model, tokenizer, self.train_dataset, self.eval_dataset)

    def _overrides(self, *methods: str) -> bool:
        bound = ((name, getattr(self, name)) for name in methods)
        return any(getattr(method, "__func__", None) is not getattr(Seq2SeqTrainer, name) for name, method in bound)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        # Upstream ties the weights again after a move to XLA, which does nothing while another thread loads a model.
        with LOADING:
            super()._move_model_to_device(model, device)

    def _wrap_model(
        self, model: nn.Module, training: bool = True, dataloader: DataLoader[Inputs] | None = None
    ) -> nn.Module:
        return with_exact_loss(super()._wrap_model(model, training, dataloader), model)

    def _build_accelerator_args(self, **kwargs: object) -> dict[str, object]:
        precision = {"mixed_precision": "no"} if self._backend.owns_precision else {}
        return super()._build_accelerator_args(**kwargs, **precision)

    @contextmanager
    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Iterator[None]:
        own = self._backend.owns_precision
        autocast = self._backend.autocast() if own else super().autocast_smart_context_manager(cache_enabled)
        with autocast, float32_logits(self.model, engines.forward_dtype(self)):
            yield

    # Loaders

    def _batcher(self) -> Batcher:
        tokenizer = find_tokenizer(self.processing_class, self.data_collator, self.compute_metrics)
        return Batcher(self.args, self._backend, self.model, tokenizer, self.data_collator, self.train_lengths)

    def _get_dataloader(
        self,
        dataset: torch.utils.data.Dataset[Inputs],
        description: str,
        batch_size: int,
        sampler_fn: Callable[..., torch.utils.data.Sampler[int]] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[Inputs]:
        rows = cast(Rows, dataset)
        if not is_training:
            trimmed, collate = self._for_model(rows, description)
            # Upstream's own cache of loaders hands back another set's, so it gets no key.
            build = partial(super()._get_dataloader, dataset, description, batch_size, sampler_fn)
            data = EvalSet(rows, trimmed, collate, self.data_collator)
            with patches.every_row_in_order(self.args):
                return self._evaluator.loader(dataloader_key, data, build, not self._overrides("_get_eval_sampler"))
        batcher = self._batcher()
        own_sampler = self._overrides("_get_train_sampler")
        limits = batcher.limits(batch_size, self.is_in_train)
        preflight.check_mixture(rows, self.args, own_sampler)
        if is_mixture(rows):
            corpora = {name: self._for_model(own, name, batcher)[0] for name, own in rows.items()}
            collate = self.data_collator
            if not all(map(is_arrow, rows.values())):
                collate = self._get_collator_with_removed_columns(collate, description)
            loader, self._run.order = batcher.mixture_loader(rows, corpora, collate, limits)
            return loader
        trimmed, collate = self._for_model(rows, description, batcher)
        if self.args.sortish_sampler and not own_sampler:
            loader, self._run.order = batcher.sortish_loader(rows, trimmed, collate, limits)
            return loader
        with patches.collating_with(self, batcher.stock_collate(rows, collate, limits.rows)):
            loader = super()._get_dataloader(dataset, description, limits.rows, sampler_fn, is_training)
        return with_lasting_workers(loader)

    def _for_model(self, rows: Rows, description: str, training: Batcher | None = None) -> tuple[Rows, Collator]:
        """The checked rows and their collator. One of them drops the columns that the model does not take."""
        needs_labels = training is not None and self._has_stock_loss() and "labels" in self.label_names
        check_data(rows, description.lower(), self.data_collator, ["labels"] if needs_labels else [])
        if training is not None:
            warn_of_unknown_labels(rows, description.lower(), training.tokenizer, self._log_once)
        elif self.args.predict_with_generate:
            tokenizer = find_tokenizer(self.processing_class, self.data_collator)
            prepared.adapt_to_evaluation(self.args, rows, self.model, tokenizer, self._log_once)
        if training is None:
            prepared.compare_prefixes(self.train_dataset, rows, self._log_once)
        if is_arrow(rows):
            return self._remove_unused_columns(rows, description=description), self.data_collator
        return rows, self._get_collator_with_removed_columns(self.data_collator, description)

    # Training

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Trial = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train, holding the lock on ``output_dir``. An earlier run there moves to ``earlier-runs``, unless resumed.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or ``True`` for the newest whole one in ``output_dir``.
            trial, ignore_keys_for_eval: As upstream's.
        """
        self._run = TrainingRun(self.args, self._backend, self._run.folder.at(self._get_output_dir(trial)))
        try:
            with self._run.running(resume_from_checkpoint, self._usage()) as checkpoint:
                self._prepare_validation()
                return super().train(checkpoint, trial, ignore_keys_for_eval)
        except search.Pruned:
            return TrainOutput(self.state.global_step, float("nan"), {})
        finally:
            self.is_in_train = self._reporter.is_training = False
            self._reporter.close_console(self.callback_handler.callbacks)

    def _usage(self) -> ModelUsage:
        return prepared.usage_of_rows(self.train_dataset)

    def _prepare_validation(self) -> None:
        # A search drops the model between its trials.
        if self.model is None or (self.args.eval_strategy == "no" and not self.args.eval_on_start):
            return
        if not self._overrides("evaluate", "get_eval_dataloader"):
            sets = preflight.evaluation_sets(self.eval_dataset, self.data_collator)
            self._evaluator.rehearse(self._eval_setup(), sets)
        self._run.validate_with(*self._validation(), self._score_again)

    def _validation(self) -> tuple[Values, bool]:
        """What today's scores depend on, and whether the run's earlier ones depended on something else."""
        today = describe_validation(self.eval_dataset, self.args, self._generation_options())
        return today, self._run.folder.record.validation not in (None, today)

    def _score_again(self, step: int, weights: Path) -> LogLine:
        self._load_from_checkpoint(str(weights))
        # Outside training, upstream would cast the model for `fp16_full_eval`.
        with patches.shadow(self, is_in_train=True), self._evaluator.with_purpose(scheduled=True):
            return rounded(self._evaluate_unlogged(step), 17)

    def _evaluate_unlogged(self, step: int) -> LogLine:
        with patches.without_logging(self), patches.shadow(self.state, global_step=step):
            return self.evaluate()

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader[Inputs]
    ) -> tuple[object, ...]:
        self._run.plan(self.train_dataset, dataloader, self._batcher(), self._train_batch_size)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Trial,
    ) -> tuple[int, int]:
        per_epoch = num_update_steps_per_epoch
        checkpoint = resume_from_checkpoint
        start = super()._init_training_state(max_steps, per_epoch, num_train_epochs, checkpoint, trial)
        self.state = TrainerState.from_stock(self.state)
        return self._run.restore(self.state, per_epoch, checkpoint, start, self.callback_handler.callbacks)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Loader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Loader]:
        preflight.check_fsdp(self.args, engines.fsdp_of(self), saves_modules_under_fsdp1(self, self.model))
        if self.model_init is not None:
            self._set_up_model()
        self._fit_generation()
        self._backend.adopt(self.model)
        if self._teacher is not None:
            self._backend.adopt(self._teacher.eval())
        # Upstream has destroyed the DeepSpeed engine of any earlier evaluation or training, and would use it again.
        wrapped = self.model if self.is_deepspeed_enabled else self.model_wrapped
        self.model_wrapped: nn.Module = self._backend.model_to_wrap(self.model, wrapped)
        with engines.sharding_embeddings_with_root(self, self.model), loading_all_of_a_checkpoint(self._note_settings):
            ready = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._objective = self._new_objective()
        resume.note_initial_rates(self.optimizer, self.lr_scheduler)
        self._reporter.start(self._run, self._run.begin(self.model))
        self._weights.begin(self._run, self.model)
        return ready

    def _has_our_rows(self) -> bool:
        return prepared.are_all_prepared(self.train_dataset)

    def _inherited_options(self) -> list[str]:
        return fitting.inherited_options(self.model)

    def _fit_generation(self) -> None:
        tokenizer = find_tokenizer(self.processing_class, self.data_collator)
        self._reporter.breaks_ties = self._has_our_rows()
        if self._has_our_rows():
            given = self._generation_options()
            self._weights.has_own_generation |= fitting.fit(
                self.model, self.train_dataset, self._inherited_options(), given
            )
            prepared.warn_of_frozen_tokens(self.model, self._log_once)
        elif self.args.predict_with_generate and tokenizer is not None:
            fitting.name_conflicts(self.model, self.train_dataset, self._generation_layers(), tokenizer, self._log_once)

    def _run_epoch(self, **options: Any) -> None:
        epoch = options["epoch"]
        done = options["steps_trained_in_current_epoch"] if epoch == options["epochs_trained"] else 0
        self._run.start_epoch(options["train_dataloader"], epoch, done, options["steps_in_epoch"])
        weighing = engines.scaling_backward(self, self._run.step_weight) if self.is_deepspeed_enabled else nullcontext()
        with (
            patches.nonfinite_filter(self.args, enabled=False),
            engines.recomputing_exactly(self, self.model),
            self._backend.reading_batches(),
            weighing,
        ):
            super()._run_epoch(**options)
        self._stop_if_agreed(options["model"], options["trial"])

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | None]:
        step = self._run.next_step(epoch_iterator, num_batches)
        if step is None:
            return [], None
        if self._has_stock_loss() and self.label_names == ["labels"] and "labels" not in step.current.inputs:
            raise missing_column("labels", "training", list(step.current.inputs))
        may_change_labels = "compute_loss", "training_step", "_prepare_inputs", "get_batch_samples"
        step.labels_as_counted = not self._overrides(*may_change_labels)
        return [batch.inputs for batch in step.batches], step.num_items

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: ItemCount = None) -> Tensor:
        """Forward and backward for one micro-batch. Returns its share of the step's loss."""
        step = self._run.step
        if step is None:
            return super().training_step(model, inputs, num_items_in_batch)
        divides = self.compute_loss_func is not None and getattr(self, "loss_is_scaled_for_ga", None) is not False
        is_ours = self._has_stock_loss()
        with (
            self._run.weighing(self.compute_loss, num_items_in_batch, divides, is_ours) as (weighted, count),
            patches.computing_loss_with(self, weighted),
            patches.without_division_by_accumulation(self, is_ours),
        ):
            loss = super().training_step(model, inputs, count)
        return self._run.meter.nonfinite.screen(loss, step.share, self._run.hides_nonfinite)

    def _track_num_input_tokens(self, inputs: Inputs) -> None:
        """Upstream calls this after each micro-batch, whoever's ``training_step`` ran it."""
        super()._track_num_input_tokens(inputs)
        self._run.end_micro_batch(self.model, weighed=self.is_deepspeed_enabled)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return self._run.flops(self.model, inputs, super().floating_point_ops)

    def store_flos(self) -> None:
        # Upstream adds up the ranks of torch.distributed alone.
        if self.args.parallel_mode != ParallelMode.DISTRIBUTED:
            self.current_flos = sum(self._backend.gather(self.current_flos))
        super().store_flos()

    def _maybe_log_save_evaluate(
        self,
        tr_loss: Tensor,
        grad_norm: Tensor | float | None,
        model: nn.Module,
        trial: Trial,
        *rest: Any,
        **named: Any,
    ) -> None:
        run = self._run
        self._backend.flush()
        run.watch(self.model, grad_norm, self.control, is_trial=self.hp_search_backend is not None)
        self._reporter.packs_batches = self._objective.packer.has_packed
        logs = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        if logs:
            self._reporter.close_window(self.state)
            grad_norm = run.unweighted(grad_norm)
        self._reporter.hint_at_padding(self.state)
        postponed = run.postpone_save(self.control)
        with patches.nonfinite_filter(self.args, run.hides_nonfinite):
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *rest, **named)
            self.control.should_save = self.control.should_save or postponed
            if logs:
                # Upstream subtracts the sum from itself, which keeps a NaN for the rest of the run.
                tr_loss.zero_()
            run.stop.agreed = run.meter.stop_requested
            # At an epoch's end the stop waits for that epoch's evaluation, which a resumed run would not repeat.
            if not run.epoch_is_over:
                self._stop_if_agreed(model, trial)

    def _finalize_training(self, trial: Trial, num_train_samples: int, start_time: float) -> TrainOutput:
        self._run.stop.agreed = any(self._backend.gather(self._run.stop.received))
        self._stop_if_agreed(self.model_wrapped, trial)
        self._reporter.close_window(self.state)
        # Upstream averages the ranks at each log, and adds the steps since the last one as this rank saw them.
        self._tr_loss.fill_(fmean(self._backend.gather(self._tr_loss.item())))
        folder = self._run.folder
        folder.confirm_best(self.state, self._run.usage)
        with (
            patches.checkpoints_under(self, folder.staging.root),
            loading_all_of_a_checkpoint(),
            self._reporter.expecting(LineKind.CLOSING),
        ):
            output = super()._finalize_training(trial, num_train_samples, start_time)
        folder.saver.finish(self.state)
        self._weights.finish(self.state)
        return output._replace(training_loss=output.metrics["train_loss"])

    def _stop_if_agreed(self, model: nn.Module, trial: Trial) -> None:
        if not self._run.stop.agreed:
            return
        if self._run.folder.saver.saved_step != self.state.global_step:
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self._reporter.close_console(self.callback_handler.callbacks)
        warn(f"Stopping on SIGTERM, with a checkpoint at step {self.state.global_step}.")
        if self.args.push_to_hub:
            self._finish_current_push()
        self._backend.gather(None)
        self._run.stop.exit()

    # Loss

    def _new_objective(self) -> Objective:
        obstacle = preflight.lean_loss_obstacle(self.args, self.model)
        lean = self.args.lean_loss and not self._backend.fixed_shapes
        packs = self.state.packs_batches if self.is_in_train else self.args.pack_batches
        # DeepSpeed adds the ranks' gradients in the order in which they arrive, and a packed batch has its own order.
        packer = Packer(packs and lean and not self.is_deepspeed_enabled, self._log_once)
        return Objective(adapter_for(self.model).decoder_only, lean, obstacle, self._log_once, packer)

    def _has_stock_loss(self) -> bool:
        return self.compute_loss_func is None and not self._overrides("compute_loss")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: ItemCount = None,
    ) -> Any:
        """The batch's mean loss over its real target tokens, or whatever ``compute_loss_func`` returns.

        An override returns such a mean too, and the trainer weighs it across micro-batches and ranks. With
        ``return_outputs``, the result is the pair of the loss and the model's outputs, which have full logits.
        """
        step = self._run.step
        function = self.compute_loss_func
        targets = step.known_target_tokens if step else None
        self._objective.packer.known = step.known_extents(inputs) if step else None
        if return_outputs and model.training:
            self._objective.packer.fall_back("your code asks for the model's outputs")
        if function is not None:
            loss = self._objective.user_loss(function, model, inputs, num_items_in_batch)
        elif self._teacher is not None and model.training:
            mix = self.args.distill_weight, self.args.distill_temperature
            distillation = Distillation(self._teacher, self._objective, *mix, self._backend.autocast)
            loss, terms = distillation.mean_loss(model, inputs, self.label_smoother, return_outputs, targets)
            if step is not None and step.has_targets:
                self._run.meter.add_scalars(terms, step.share)
        else:
            loss = self._objective.mean_loss(model, inputs, self.label_smoother, return_outputs, targets)
        mean = self._run.as_share(loss.mean, num_items_in_batch, is_mean=function is None)
        return (mean, loss.outputs) if return_outputs else mean

    def _get_num_items_in_batch(self, batch_samples: list[Inputs], device: torch.device) -> Tensor | None:
        """Only evaluation asks, where the ranks do not run in step and so cannot add their counts."""
        return self._objective.count_targets(batch_samples)

    # Evaluation

    def _evaluate(self, trial: Trial, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False) -> LogLine:
        if skip_scheduler and self._reporter.has_evaluated(self.state):
            return {}
        # So that a sortish run is the same however often it evaluates, and wherever it is resumed.
        random_state = self._backend.keeping_random_state() if self.args.sortish_sampler else nullcontext()
        with self._evaluator.with_purpose(scheduled=True), random_state:
            return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def evaluate(
        self,
        eval_dataset: Rows | dict[str, Rows] | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: object,
    ) -> LogLine:
        """Score a data set, or each of a dict of them, and log the result. Every rank gets the same metrics.

        Args:
            eval_dataset: By default the trainer's; a string names one of its sets.
            gen_kwargs: Options for ``generate``, which win over all others.
        """
        sets = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(sets, dict):
            by_set = {}
            for name, data in sets.items():
                given = name if eval_dataset is None else data
                by_set[name] = self.evaluate(given, ignore_keys, f"{metric_key_prefix}_{name}", **gen_kwargs)
            mean = self._report_mean(by_set, metric_key_prefix) if by_set and MEAN not in sets else {}
            return {key: value for own in (*by_set.values(), mean) for key, value in own.items()}
        self._memory_tracker.start()
        loss_only = True if self.compute_metrics is None and not self.args.predict_with_generate else None
        loader = self.get_eval_dataloader(eval_dataset)  # type: ignore[arg-type]
        with self._evaluator.with_purpose(needs_predictions=False):
            _, metrics = self._timed_loop(loader, "Evaluation", loss_only, ignore_keys, metric_key_prefix, gen_kwargs)
        with self._reporter.expecting(LineKind.EVALUATION, metric_key_prefix):
            self.log(metrics)
        with self._evaluator.with_purpose(scheduled=False):
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        self._memory_tracker.stop_and_update_metrics(metrics)
        return metrics

    def _wants_mean(self) -> bool:
        """Not for every dict of sets, whose log lines and keys stay stock's."""
        mixes = is_mixture(self.train_dataset) and not self._overrides("get_train_dataloader")
        return mixes or names_a_mean(self.args.metric_for_best_model)

    def _report_mean(self, by_set: dict[str, LogLine], prefix: str) -> LogLine:
        if not self._wants_mean():
            return {}
        mean = mean_scores(by_set, prefix)
        self._evaluator.added_keys |= {*mean}
        with self._reporter.expecting(LineKind.EVALUATION, f"{prefix}_{MEAN}"):
            self.log(mean)
        if names_a_mean(self.args.metric_for_best_model):
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, mean)
        return mean

    def predict(
        self,
        test_dataset: Rows,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: object,
    ) -> PredictionOutput:
        """Predictions for every row, in the data set's order and the same on every rank, with labels and metrics.

        With ``predict_with_generate`` they are token ids, ready for ``batch_decode``. ``gen_kwargs`` are options for
        ``generate``, which win over all others. With ``output_scores=True`` the result has ``sequences_scores`` too,
        and ``seed=`` takes the place of the run's for sampling.
        """
        self._memory_tracker.start()
        loader = self.get_test_dataloader(test_dataset)  # type: ignore[arg-type]
        with self._evaluator.with_purpose(scheduled=False, needs_predictions=True):
            output, metrics = self._timed_loop(loader, "Prediction", None, ignore_keys, metric_key_prefix, gen_kwargs)
        prediction = self._evaluator.prediction(output, metrics)
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        self._memory_tracker.stop_and_update_metrics(metrics)
        return prediction

    def _timed_loop(
        self,
        loader: Loader,
        description: str,
        loss_only: bool | None,
        ignore_keys: list[str] | None,
        prefix: str,
        options: Options,
    ) -> tuple[EvalLoopOutput, LogLine]:
        # Subclasses that generate by themselves read the options from these two places.
        self._gen_kwargs = merged_options(*self._generation_layers()[1:], options)
        began = time.time()
        # By name, as upstream passes them.
        named: Options = {
            "description": description, "prediction_loss_only": loss_only, "ignore_keys": ignore_keys,
            "metric_key_prefix": prefix,
        }  # fmt: skip
        with generation_config_over_models(self.model, self._generation_config):
            output = self.evaluation_loop(loader, **named)
        speed = timings(prefix, began, output.num_samples or 0, self.args, self._backend)
        return output, self._evaluator.finish(output, prefix, speed)

    def _generation_layers(self) -> tuple[Options, ...]:
        limits = {"max_length": self.args.generation_max_length, "num_beams": self.args.generation_num_beams}
        return {"generation_config": self._generation_config}, limits, self.generation_kwargs

    def _generation_options(self) -> Options:
        return storable_options(*self._generation_layers())

    def _eval_setup(self, gathered: bool = False) -> EvalSetup:
        how = self._overrides("prediction_step"), not self._has_stock_loss(), gathered
        return EvalSetup(
            self._batcher(), self._generation_layers(), self.compute_metrics, self.eval_dataset, self._seen_rows, *how
        )

    def _seen_rows(self, rows: Rows) -> np.ndarray | None:
        """For each of them, whether it is trained on, if that can be known."""
        batcher = self._batcher()
        counter = batcher.counter
        return self._seen.among(self.train_dataset, rows, batcher.tokenizer, counter.pad_token_id, counter.decoder_only)

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Runs ``prediction_step`` on every row once. A loader that you built yourself is used batch for batch."""
        args = self.args
        handler = self.callback_handler
        prefix = metric_key_prefix
        loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only

        def step(inputs: Inputs) -> StepOutput:
            inputs = send_to_device(inputs, args.device)
            self._backend.shard(inputs)
            loss, logits, labels = self.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
            if logits is not None and self.preprocess_logits_for_metrics is not None:
                logits = self.preprocess_logits_for_metrics(logits, labels)
            return loss, logits, labels

        def after_batch() -> None:
            self.control = handler.on_prediction_step(args, self.state, self.control)

        with self._reporter.evaluating(), self._run.suspended(), ExitStack() as stack:
            stack.enter_context(self._backend.reading_batches())
            self._backend.adopt(self.model)
            nothing = cast(DataLoader[Inputs], NoBatches(dataloader))
            with engines.preparing_for_evaluation(self, self.model):
                preparation = super().evaluation_loop(nothing, description, loss_only, None, prefix).metrics
            dtype = engines.forward_dtype(self)
            whole = model_to_evaluate(self.model, args.gather_for_eval, dtype, self._backend, self._log_once)
            gathered = whole is not self.model
            if gathered:
                stack.enter_context(patches.with_model(self, whole))
            stack.enter_context(without_token_layers(self.model))
            stack.enter_context(patches.shadow(self, _objective=self._new_objective()))
            model = self._wrap_model(self.model, training=False)
            evaluation = self._evaluator.new(self._eval_setup(gathered), dataloader, loss_only, prefix)
            check_evaluation(evaluation, self._gen_kwargs)
            if self.compute_metrics is not None and self.preprocess_logits_for_metrics is None:
                warn_of_large_logits(evaluation)
            texts = evaluation.generates and self._reporter.wants_texts(handler.callbacks, evaluation.batcher.tokenizer)
            output = self._evaluator.run(evaluation, dataloader, self._gen_kwargs, step, after_batch, handler, texts)
            self._reporter.scoring = self._evaluator.scoring
            if texts:
                self._reporter.report_texts(evaluation.records, prefix, self.state, self.model, handler.callbacks)
        return output._replace(metrics={**(output.metrics or {}), **(self._backend.gather(preparation)[0] or {})})

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: object,
    ) -> StepOutput:
        """One batch's mean loss, its generated ids or logits, and its labels. Must not wait for other ranks."""
        evaluation = self._evaluator.current or self._evaluator.new(self._eval_setup(), None, prediction_loss_only)
        on_device = self._prepare_inputs(cast(dict[str, Any], inputs))
        batch = {name: value for name, value in on_device.items() if value is not None}

        def upstream(loss_only: bool, wrap: Callable[[LossFunction], LossFunction]) -> StepOutput:
            compute_loss = wrap(with_item_count(self.compute_loss))
            with patches.computing_loss_with(self, compute_loss), patches.inputs_already_prepared(self):
                return transformers.Trainer.prediction_step(self, model, batch, loss_only, ignore_keys=ignore_keys)

        context = self.compute_loss_context_manager
        stock_loss = self._has_stock_loss()
        scorer = BatchScorer(model, self._objective, self.label_smoother, context, stock_loss, upstream, self._log_once)
        return evaluation.step(scorer, batch, prediction_loss_only, merged_options(self._gen_kwargs, gen_kwargs))

    # Hyperparameter search

    def hyperparameter_search(
        self,
        hp_space: Callable[..., Options] | None = None,
        compute_objective: Callable[[LogLine], float] | None = None,
        n_trials: int = 20,
        direction: str | list[str] | None = None,
        *rest: Any,
        **named: Any,
    ) -> BestRun | list[BestRun]:
        """As upstream's. With ``TextMetrics`` and no objective, the first metric decides, in its own direction."""
        require_hooks(Feature.SEARCH)
        rises = compute_objective is None and getattr(self.compute_metrics, "greater_is_better", False)
        objective = compute_objective or self._default_objective
        direction = direction or ("maximize" if rises and isinstance(self.compute_metrics, TextMetrics) else "minimize")
        return super().hyperparameter_search(cast(Any, hp_space), objective, n_trials, direction, *rest, **named)

    def _default_objective(self, metrics: LogLine) -> float:
        return search_objective(metrics, self._evaluator.added_keys, self.compute_metrics)

    def _hp_search_setup(self, trial: Trial) -> None:
        super()._hp_search_setup(trial)
        if trial is not None:
            self.label_smoother: LabelSmoother | None = search.smoother_for_trial(self.label_smoother, self.args)
        if self.args.max_tokens_per_batch is not None and self.args.auto_find_batch_size:
            # Upstream's search for a batch size lowers this number, and its checkpoints remember it.
            self._train_batch_size = self.args.max_tokens_per_batch

    def _report_to_hp_search(self, trial: Trial, step: int, metrics: LogLine) -> None:
        if trial is not None:
            with search.pruning_all_ranks(self._backend):
                super()._report_to_hp_search(trial, step, metrics)

    # Reporting

    def log(self, logs: LogLine, start_time: float | None = None) -> None:
        """Add the counters to ``logs`` and pass it to the callbacks. The history and the files get it rounded."""
        with self._reporter.logging(logs, self.state, self._evaluator.purpose.scheduled) as line:
            super().log(line, start_time)

    def log_metrics(self, split: str, metrics: LogLine) -> None:
        if self.is_world_process_zero():
            say(metrics_table(split, metrics, self.args.metric_digits))

    def save_metrics(self, split: str, metrics: LogLine, combined: bool = True) -> None:
        with self._folder().lock.for_writing():
            super().save_metrics(
                split, rounded(self._evaluator.with_scoring(metrics), self.args.metric_digits), combined
            )
        self._uploads.also.add(f"{split}_results.json")

    def save_state(self) -> None:
        with self._folder().lock.for_writing():
            super().save_state()

    # Checkpoints

    def _folder(self) -> RunFolder:
        return self._run.folder.at(self.args.output_dir)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with the run's generation options, so that a plain ``generate`` does as evaluation did."""
        target = Path(output_dir or self.args.output_dir)
        config = None
        if self.args.predict_with_generate or self._generation_config is not None or self._weights.has_own_generation:
            config = config_to_save(self.model, self._evaluator.derived_limit, *self._generation_layers())
        folder = self._run.folder
        record = self._weights.describe(self.model, self.state, self._usage, self._generation_options())
        with (
            self._weights.saving(self.model, record, target, folder),
            nullcontext() if folder.saver.is_saving else saving_whole_weights(self, self.model, is_sharded(self.model)),
            ready_to_save(self.model, config, target, self.args),
        ):
            super().save_model(output_dir, _internal_call=True)
            if self.args.should_save:
                prepared.save_processor(target, self.processing_class, self.data_collator)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        data = self.train_dataset if self.eval_dataset is None else self.eval_dataset
        if not args and getattr(data, "builder_name", "") is None and not kwargs.get("dataset_tags"):
            # Upstream would name it "the None dataset".
            kwargs["dataset_tags"] = []
        history = history_for_card(self.state, self.args.load_best_model_at_end)
        with self._folder().lock.for_writing(), patches.shadow(self.state, log_history=history):
            super().create_model_card(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its card and its scores. No other file in ``output_dir`` is sent."""
        with self._uploads.limited(Path(self.args.output_dir)):
            return super().push_to_hub(*args, **kwargs)

    def _determine_best_metric(self, metrics: LogLine, trial: Trial) -> bool:
        if self._reporter.breaks_ties and is_best_step(self.state):
            # Upstream would keep the earlier of two equal scores.
            self.state.best_metric = None
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self._run.folder.saver.wants_best(self.state.global_step, self.control.should_save):
            self.control.should_save = True
        return is_best

    def _save_checkpoint(self, model: nn.Module, trial: Trial) -> None:
        saver = self._run.folder.at(self._get_output_dir(trial)).before_checkpoint()
        self._reporter.pause()
        self._run.check_finite(self.model, self.state.global_step)
        with saver.saving(self.state) as staging, patches.checkpoints_under(self, staging):
            super()._save_checkpoint(model, trial)
        if self.args.push_to_hub:
            checkpoint = saver.path_for(self.state.global_step)
            with self._uploads.limited(Path(self.args.output_dir), checkpoint, saver.saved_files):
                self._push_from_checkpoint(str(checkpoint))
        saver.rotate(self.state)

    def _note_settings(self) -> None:
        self._run.optimizer_settings = resume.settings_of(self.optimizer, self.lr_scheduler)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # DeepSpeed has loaded its optimizer by now.
        if not self.is_deepspeed_enabled:
            self._note_settings()
        wanted = self._run.optimizer_settings
        step = self.state.global_step
        settings = resume.keeping_settings(self.optimizer, self.lr_scheduler, wanted, checkpoint, step)
        with patches.restorable_device(self.args), settings:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # The list of what torch may unpickle is the process's, and upstream lengthens it for this call alone.
        with LOADING:
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._loading_from = Path(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._loading_from = Path(self.state.best_model_checkpoint or "")
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: _IncompatibleKeys) -> None:
        missing = without_tied_keys(self.model, load_result.missing_keys)
        unexpected = load_result.unexpected_keys
        if missing and unexpected and self._loading_from is not None:
            renamed = set(load_renamed(unwrap(self.model), self._loading_from, missing))
            missing = [name for name in missing if name not in renamed]
            unexpected = [] if renamed else unexpected
        super()._issue_warnings_after_load(_IncompatibleKeys(missing, unexpected))
