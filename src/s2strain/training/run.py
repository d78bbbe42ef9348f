"""The state of one call of ``train``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl
from transformers.trainer_utils import has_length

from ..arguments import Seq2SeqTrainingArguments
from ..backends import Backend
from ..batching.batcher import Batcher, BatchLimits
from ..config.keys import Values
from ..config.model import ModelUsage
from ..errors import DivergenceError
from ..logs import get_logger, warn
from ..models.wrappers import base_model
from ..runs import migrate
from ..runs.archive import RunArchive
from ..runs.criterion import Criterion
from ..runs.history import evaluations_by_step
from ..runs.layout import step_of
from ..runs.resuming import choose_checkpoint
from ..runs.run_folder import RunFolder
from ..runs.signals import StopSignal
from ..state import TrainerState
from ..types import Inputs, Loader, LogLine, Nested, Options, Rows
from . import resume
from .divergence import DivergenceWatch, diverged
from .patience import restore_patience
from .skipping import SkippedSteps
from .step import ItemCount, OptimizerStep, with_item_count
from .step_loader import Order, StepLoader, describe_batches, find_order
from .throughput import ThroughputMeter
from .validation import rescored


class TrainingRun:
    """Owns the step, its weights, the position in the data, the meter and the stop. The trainer's hooks drive it."""

    state: TrainerState
    loader: StepLoader
    limits: BatchLimits
    meter: ThroughputMeter

    def __init__(self, args: Seq2SeqTrainingArguments, backend: Backend, folder: RunFolder) -> None:
        self._args = args
        self._backend = backend
        self.folder = folder
        self.usage = ModelUsage()
        """How the training rows would have the model used."""
        self._rivals: dict[int, Path] = {}
        self.stop = StopSignal(backend)
        self.order: Order = None
        self.step: OptimizerStep | None = None
        """From when its batches are taken until its last backward pass."""
        self.resumed_from: Path | None = None
        self.trains = True
        """False for a resumed run that has no step left."""
        self.optimizer_settings: list[Options] = []
        """Today's, noted before a checkpoint's are loaded over them."""
        self.steps_per_epoch: int | None = None
        self.hides_nonfinite = args.logging_nan_inf_filter
        self.flops_per_input: int | None = None
        self._batches_in_epoch = 0
        self._last_step_weight: Tensor | None = None
        self._just_stepped = False
        self._watch = DivergenceWatch(-1, backend)
        self._skipped = SkippedSteps(0)
        self._has_diverged = False

    # Before the first step

    @contextmanager
    def running(self, request: str | Path | bool | None, usage: ModelUsage) -> Iterator[str | None]:
        """Holds the folder and listens for SIGTERM. Yields the checkpoint that ``resume_from_checkpoint`` asks for."""
        self.usage = usage
        listens = self._args.save_strategy != "no" or self._args.enable_jit_checkpoint
        with self.folder.lock.held(), self.stop.listen(listens, self.folder.lock.remove_file):
            if request:
                self.resumed_from = choose_checkpoint(self.folder.path, request, self._backend)
                self._rivals = self.folder.rivals(self.resumed_from, usage)
            self.folder.open(self.resumed_from)
            try:
                yield str(self.resumed_from) if request else None
            finally:
                self.step = None

    def evaluated_rivals(self) -> dict[int, Path]:
        """The checkpoints that compete for the best with the steps to come."""
        if self.resumed_from is None or Criterion.of(self._args) is None:
            return {}
        evaluated = evaluations_by_step(migrate.read_state(self.resumed_from).log_history)
        return {step: path for step, path in self._rivals.items() if step in evaluated}

    def validate_with(self, today: Values, is_stale: bool, score: Callable[[int, Path], LogLine]) -> None:
        """``is_stale`` if the scores so far do not compare with today's. Sharded weights cannot be scored again."""
        record = self.folder.record
        if self.resumed_from is None or not is_stale:
            self.folder.record = record.updated({"validation": today})
            return
        weights = {} if self._args.fsdp or self._args.deepspeed else self.evaluated_rivals()
        self.folder.record = rescored(record, today, step_of(self.resumed_from), weights, score)

    def plan(self, dataset: Rows | None, loader: Loader, batcher: Batcher, batch_size: int) -> None:
        order = self.order or find_order(loader)
        self.limits = batcher.limits(batch_size, in_training=True)
        settings = describe_batches(dataset, order, self._args, self.limits)
        self.loader = StepLoader(order, settings, batcher.counter, self._backend, self._args, has_length(loader))

    def restore(
        self,
        state: TrainerState,
        steps_per_epoch: int,
        checkpoint: str | None,
        start: tuple[int, int],
        callbacks: list[TrainerCallback],
    ) -> tuple[int, int]:
        """The epoch and batch to begin with, given upstream's. Changes no file."""
        self.state = state
        self.step = self.flops_per_input = None
        self.steps_per_epoch = steps_per_epoch if self.loader.sized else None
        if checkpoint is None:
            state.packs_batches = self._args.pack_batches
            return start
        state.load_counters(checkpoint)
        if self._args.pack_batches and not state.packs_batches:
            get_logger().info("Batches keep their padding: the run began so.")
        state.packs_batches = state.packs_batches and self._args.pack_batches
        state.log_history = migrate.with_kinds(state.log_history)
        start = self.loader.resume(state.data_position, start)
        resume.apply_intervals(state, self._args)
        chosen_again = self.folder.restore_best(state, self._rivals)
        stopped = restore_patience(state, callbacks, chosen_again)
        self.trains = state.global_step < state.max_steps and not stopped
        # Resumed at its last step, upstream would take one more.
        return start if self.trains else (state.num_train_epochs, 0)

    def begin(self, model: nn.Module) -> RunArchive:
        """Only now, when nothing is left that could refuse the run, do files change."""
        self.meter = ThroughputMeter(self.state, self._backend, self.loader.mix.names if self.loader.mix else ())
        self._watch = DivergenceWatch(self.state.global_step, self._backend)
        self._skipped = SkippedSteps(self.state.global_step)
        return self.folder.begin(self.state, self.trains, getattr(base_model(model), "name_or_path", ""))

    def start_epoch(self, loader: Loader, epoch: int, batches_done: int, batches_in_epoch: int) -> None:
        self.loader.start_epoch(epoch, batches_done)
        self.state.data_position = self.loader.position
        self._batches_in_epoch = batches_in_epoch
        self.hides_nonfinite = self._args.logging_nan_inf_filter
        # Before upstream wraps the loader to skip batches, which hides the sampler from its own call.
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)

    # A step

    def next_step(self, batches: Iterator[Inputs], wanted: int) -> OptimizerStep | None:
        self.meter.run()
        self.step = self.loader.take(batches, wanted, self.stop.received)
        self.state.data_position = self.loader.position
        return self.step

    @contextmanager
    def weighing(
        self, compute_loss: Callable[..., Tensor], step_count: ItemCount, divides_by_step: bool, is_ours: bool
    ) -> Iterator[tuple[Callable[..., Tensor], ItemCount]]:
        """Yields a ``compute_loss`` that returns the micro-batch's share of the step, and the count to pass it.

        ``is_ours`` if it is the trainer's own, which has no use for a count.
        """
        step = self.step
        assert step is not None
        weight = step.rank_scale if divides_by_step else step.share
        count = step_count
        if not (divides_by_step or is_ours):
            # Told the batch's own count, a loss is the batch's mean whether or not it divides by that count.
            count = self._backend.scalar(max(step.current.stats.loss_terms, 1))
        step.trainer_weighs = True
        try:
            yield lambda *args, **kwargs: with_item_count(compute_loss)(*args, **kwargs) * weight, count
        finally:
            step.trainer_weighs = False

    def step_weight(self) -> float:
        return 1.0 if self.step is None or self.step.step_weight is None else float(self.step.step_weight)

    def end_micro_batch(self, model: nn.Module, weighed: bool) -> None:
        """``weighed`` if the backward passes have applied ``step_weight`` already."""
        step = self.step
        assert step is not None
        self._backend.flush()
        step.index += 1
        if step.index == len(step.batches):
            self.step = None
            self._last_step_weight = step.step_weight
            self._just_stepped = True
            if step.step_weight is not None and not weighed:
                self._backend.scale_gradients(model, step.step_weight)
            self.meter.add_step(step.totals)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For an evaluation in the middle of a step, whose batches are not the step's."""
        step = self.step
        self.step = None
        try:
            yield
        finally:
            self.step = step

    def unweighted(self, grad_norm: Tensor | float | None) -> Tensor | float | None:
        """The norm that belongs to the logged loss."""
        if grad_norm is None or self._last_step_weight is None:
            return grad_norm
        return float(grad_norm) / (float(self._last_step_weight) or 1)

    def as_share(self, loss: Tensor, count: ItemCount, is_mean: bool) -> Tensor:
        """A ``training_step`` written from scratch passes the whole step's count, and expects its share of the step."""
        if self.step is None or self.step.trainer_weighs or count is None:
            return loss
        return loss * (self.step.share_of(count) if is_mean else self.step.rank_scale)

    def flops(self, model: nn.Module, inputs: dict[str, Nested], count: Callable[[dict[str, Nested]], int]) -> int:
        """Upstream's ``count`` adds up the model's parameters anew for every micro-batch."""
        if self.step is not None and self.step.current.is_filler:
            return 0
        main_input = inputs.get(getattr(model, "main_input_name", "input_ids")) if isinstance(inputs, Mapping) else None
        if not isinstance(main_input, Tensor) or not main_input.numel():
            return count(inputs)
        if self.flops_per_input is None:
            self.flops_per_input = count(inputs) // main_input.numel()
        return self.flops_per_input * main_input.numel()

    # After a step

    @property
    def epoch_is_over(self) -> bool:
        return self.loader.position["batches"] >= self._batches_in_epoch

    def watch(
        self, model: nn.Module, grad_norm: Tensor | float | None, control: TrainerControl, is_trial: bool
    ) -> None:
        """Ends a run that can take no step in fp16, or that would go on to save weights that are not finite."""
        is_due = control.should_log or control.should_evaluate or control.should_save
        if is_due:
            self.folder.lock.check_in_place()
        if self._has_diverged:
            control.should_save = False
            return
        try:
            step = self.state.global_step
            if self._args.fp16 and self._skipped.add_step(step, grad_norm, control.should_training_stop):
                # Weights that are not finite would be the cause.
                self.check_finite(model, step)
                raise self._skipped.error()
            self._check_weights(model, grad_norm, is_due or control.should_training_stop)
        except DivergenceError as error:
            if not is_trial:
                raise
            # The search goes on, and scores this trial as it is.
            warn(str(error))
            control.should_training_stop = True
            control.should_save = False
            self._has_diverged = True

    def _check_weights(self, model: nn.Module, grad_norm: Tensor | float | None, is_due: bool) -> None:
        if self._args.save_strategy == "no" and self.folder.job is None:
            return
        # In fp16 a norm that is not finite only makes the scaler skip the step.
        is_suspect = not self._args.fp16 and self._watch.add_step(self.state.global_step, grad_norm)
        if is_suspect or is_due:
            self.check_finite(model, self.state.global_step)

    def check_finite(self, model: nn.Module, step: int) -> None:
        """Every rank must call this."""
        when = self._watch.when_diverged(model, step)
        if when is not None:
            good = self.folder.stored().checkpoints
            raise diverged(when, good.get(max(good, default=0)))

    def postpone_save(self, control: TrainerControl) -> bool:
        """Take back a save that would come just before its epoch's evaluation, and so resume without that one."""
        after_step = self._just_stepped
        self._just_stepped = False
        matters = self._args.eval_strategy == "epoch" and self._args.metric_for_best_model is not None
        if after_step and matters and control.should_save and (self.epoch_is_over or control.should_training_stop):
            control.should_save = False
            return True
        return False
