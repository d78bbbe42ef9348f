"""Completes each log line and passes it to the files; says what is worth saying about a run."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from transformers import (
    IntervalStrategy,
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
)
from transformers.integrations import TensorBoardCallback, WandbCallback

from ..arguments import Seq2SeqTrainingArguments as Arguments
from ..backends import Backend
from ..errors import InputError
from ..escaping import printable
from ..logs import LogOnce, get_logger, warn
from ..runs.archive import RunArchive
from ..runs.history import KIND, LineKind, closing_line, guess_kind, lines_of
from ..runs.run_folder import RunFolder
from ..state import TrainerState
from ..training.run import TrainingRun
from ..training.throughput import ThroughputMeter, padding_ratio
from ..types import LogLine, TextRecord
from ..upstream.patches import shadow
from .console import Console
from .files import RunFiles
from .records import FLOS_SERIES, is_new_best, rounded
from .trackers import TensorBoard, Wandb, samples_wanted

_REPLACED = {
    ProgressCallback: Console,
    PrinterCallback: Console,
    WandbCallback: Wandb,
    TensorBoardCallback: TensorBoard,
}
_TOKEN_KEYS = ("tokens_seen", "tokens_per_second", "padding_ratio")
_PADDING_WORTH_A_HINT = 0.3
_STEPS_BEFORE_HINT = 10


def _opening_line(args: Arguments, run: TrainingRun) -> str:
    state = run.state
    rows = run.limits.rows
    max_tokens = run.limits.budget
    batches = args.world_size * args.gradient_accumulation_steps
    size = f"up to {max_tokens * batches:,} tokens" if max_tokens else f"{rows * batches:,} rows"
    parts = (
        f"{max_tokens or rows:,} a batch x {args.world_size} rank(s) x {args.gradient_accumulation_steps} accumulated"
    )
    line = f"One optimizer step is {size} ({parts})"
    if run.steps_per_epoch:
        line += f"; {run.steps_per_epoch:,} steps per epoch"
    line += f"; {state.max_steps:,} steps in all"
    strategy = IntervalStrategy(args.eval_strategy).value
    every = {"steps": state.eval_steps, "epoch": run.steps_per_epoch}.get(strategy)
    if every:
        delay = args.eval_delay * every if strategy == "epoch" else args.eval_delay
        first = int(math.ceil(max(state.global_step + 1, delay) / every) * every)
        line += f"; first evaluation at step {min(first, state.max_steps):,}"
    return f"{line}. logging_steps and eval_steps count optimizer steps."


class Reporter:
    def __init__(self, args: Arguments, backend: Backend, folder: RunFolder) -> None:
        self._args = args
        self._backend = backend
        self.folder = folder
        self.files = RunFiles(folder.path)
        self.is_training = False
        self.packs_batches = False
        self._expected: tuple[LineKind, str] | None = None
        self.meter: ThroughputMeter | None = None
        self._window: tuple[LogLine, float] | None = None
        self._log_once = LogOnce()
        self.has_tokens = True
        """False for a model that may read and write no text."""
        self.breaks_ties = False
        """Of equal scores, that with the lower loss is the best. Stock keeps the earlier."""
        self.scoring: dict[str, LogLine] = {}
        self._first_step = 0
        self._not_from_training = 0
        self._earlier_closing: LogLine | None = None

    def replace_callbacks(self, callbacks: list[TrainerCallback], users: list[TrainerCallback]) -> None:
        """Put ours in the place of those that upstream added by itself."""
        for place, callback in enumerate(callbacks):
            if type(callback) in _REPLACED and not any(callback is own or type(callback) is own for own in users):
                callbacks[place] = ours = _REPLACED[type(callback)]()
                if isinstance(ours, TensorBoard):
                    ours.may_use_folder = lambda: self._write(lambda: None)

    def start(self, run: TrainingRun, archive: RunArchive) -> None:
        state = run.state
        if self.files.folder != run.folder.path:
            self.files = RunFiles(run.folder.path)
        self.folder = run.folder
        self.is_training = True
        self.meter = run.meter
        self._first_step = state.global_step
        self._not_from_training = self._backend.compilations() or 0
        digits = self._args.metric_digits
        state.log_history = rounded(state.log_history, digits)
        if self._args.should_save:
            self.files.start(state, rounded(state.best_evaluation, digits), run.resumed_from is not None, archive)
        self._earlier_closing = closing_line(state.log_history)
        if not run.trains:
            return
        get_logger().info(_opening_line(self._args, run))
        mix = run.loader.mix
        if mix and run.steps_per_epoch:
            lines = map(printable, mix.describe(state.max_steps / run.steps_per_epoch))
            get_logger().info("\n".join([f"An epoch is {mix.quotas.sum():,} rows:", *lines]))

    def _write(self, write: Callable[[], None]) -> bool:
        """Outside training, scores are worth having also where the folder is read-only or another job's."""
        try:
            if self._args.should_save:
                with self.folder.lock.for_writing():
                    write()
        except OSError as error:
            if self.is_training:
                raise
            self._log_once.warn(f"{error} This trainer's evaluations are not logged there.", topic="not logged")
            return False
        return True

    def pause(self) -> None:
        if self.meter is not None:
            self.meter.pause()

    def close_window(self, state: TrainerState) -> None:
        """Every rank must call this. It is apart from ``complete``, as an overridden ``log`` may run on one only."""
        assert self.meter is not None
        self._window = self.meter.close_window()
        count = self._window[0].get("nonfinite_losses")
        if count:
            warn(
                f"Non-finite losses: {count} micro-batch(es) since the last log, up to step {state.global_step}. "
                "Check the data, lower the learning rate, or use bf16 rather than fp16."
            )
        self.hint_at_padding(state, now=True)

    def hint_at_padding(self, state: TrainerState, now: bool = False) -> None:
        due = now or state.global_step == self._first_step + _STEPS_BEFORE_HINT
        if due and self.meter is not None and not (self._args.sortish_sampler or self.packs_batches):
            share = padding_ratio(self.meter.total)
            if share > _PADDING_WORTH_A_HINT:
                self._log_once.warn(
                    f"{share:.0%} of the tokens are padding. sortish_sampler=True groups rows of like length, "
                    "which trains faster.",
                    topic="padding",
                )

    @contextmanager
    def expecting(self, kind: LineKind, prefix: str = "") -> Iterator[None]:
        """The block's first line is of this kind. It may pass through an overridden ``log`` on its way."""
        self._expected = kind, prefix
        try:
            yield
        finally:
            self._expected = None

    def _kind_of(self, logs: LogLine) -> tuple[LineKind, str]:
        expected = self._expected
        self._expected = None
        if expected is not None:
            return expected
        if self._window is not None and "loss" in logs:
            return LineKind.TRAINING, ""
        return guess_kind(logs)

    @contextmanager
    def logging(self, logs: LogLine, state: TrainerState, scheduled: bool) -> Iterator[LogLine]:
        """Yields the line for upstream to log, and then stores it. Only an evaluation's is not completed in place."""
        kind, prefix = self._kind_of(logs)
        # A finished run that is resumed reports its training as it was.
        earlier = self._earlier_closing or {}
        repeats = kind is LineKind.CLOSING and earlier.get("step") == state.global_step
        if repeats:
            logs.update({key: value for key, value in earlier.items() if key not in ("step", KIND)})
        elif kind is LineKind.EVALUATION:
            logs = self._evaluation_line(logs, prefix, state, scheduled)
        elif kind is LineKind.CLOSING:
            self._complete_closing(logs, state)
        elif kind is LineKind.TRAINING:
            self._complete_training(logs, state)
        place = len(state.log_history)
        with shadow(state, line_being_logged=(kind, prefix)):
            yield logs
        if repeats:
            del state.log_history[place : place + 1]
        elif len(state.log_history) > place:
            self._store(state, place, kind)

    def _evaluation_line(self, metrics: LogLine, prefix: str, state: TrainerState, scheduled: bool) -> LogLine:
        # The caller's dict is what `evaluate` returns and a search sums, so it gets no counter.
        if state.epoch is not None:
            metrics["epoch"] = state.epoch
        if self._args.include_num_input_tokens_seen != "no":
            metrics["num_input_tokens_seen"] = state.num_input_tokens_seen
        logs = {**metrics, **self._without_unknown_counts({"tokens_seen": state.tokens_seen}, state)}
        # As upstream does, leave out the evaluation before the first step: it has no checkpoint.
        contends = scheduled and state.global_step > self._first_step
        if contends and is_new_best(logs, prefix, state.best_evaluation, self._args, self.breaks_ties):
            state.best_evaluation = {**rounded(logs, 17), "step": state.global_step, KIND: LineKind.EVALUATION.value}
            self.files.best_scoring = self.scoring.get(prefix)
        return logs

    def _complete_closing(self, logs: LogLine, state: TrainerState) -> None:
        if self.meter is not None and "train_runtime" in logs:
            logs.update(self._without_unknown_counts(self.meter.summary(), state))
            # Upstream multiplies steps by a batch size, which short batches and token budgets make untrue.
            logs["train_samples_per_second"] = self.meter.total.rows / max(logs["train_runtime"], 1e-9)

    def _complete_training(self, logs: LogLine, state: TrainerState) -> None:
        if self._window is None:
            return
        window, finite_share = self._window
        self._window = None
        logs["loss"] = logs["loss"] / finite_share if finite_share > 1e-6 else math.nan
        logs.update(self._without_unknown_counts(window, state), **{FLOS_SERIES: state.total_flos})
        compilations = self._backend.compilations()
        if compilations is not None:
            logs["xla_compilations"] = compilations
            self._watch_compilations(compilations)

    def _without_unknown_counts(self, figures: LogLine, state: TrainerState) -> LogLine:
        counted = self.has_tokens or state.tokens_seen
        return {key: value for key, value in figures.items() if counted or key not in _TOKEN_KEYS}

    def _store(self, state: TrainerState, place: int, kind: LineKind) -> None:
        digits = self._args.metric_digits
        line = {**rounded(state.log_history[place], digits), KIND: kind.value}
        state.log_history[place] = line
        self.files.scoring.update(self.scoring)
        self._write(lambda: self.files.add(line, rounded(state.best_evaluation, digits)))

    def has_evaluated(self, state: TrainerState) -> bool:
        """Whether a resumed history holds an evaluation of the current step."""
        return any(line.get("step") == state.global_step for line in lines_of(state.log_history, LineKind.EVALUATION))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Keeps an evaluation's time and compilations out of training's."""
        self.pause()
        before = self._backend.compilations() or 0
        yield
        self._not_from_training += (self._backend.compilations() or 0) - before

    def wants_texts(self, callbacks: list[TrainerCallback], tokenizer: PreTrainedTokenizerBase | None) -> bool:
        if self._args.save_predictions and tokenizer is None:
            raise InputError("save_predictions needs a tokenizer to write text: pass processing_class to the trainer.")
        tracked = any(samples_wanted(callback, self._args) for callback in callbacks)
        return tokenizer is not None and (self._args.save_predictions or tracked)

    def report_texts(
        self,
        records: Callable[[int | None], Iterator[TextRecord]],
        prefix: str,
        state: TrainerState,
        model: nn.Module,
        callbacks: list[TrainerCallback],
    ) -> None:
        """``records`` gives the texts of that many rows, or of all."""
        if self._args.save_predictions:
            self._write(lambda: self.files.write_predictions(prefix, state.global_step, records(None)))
        if not state.is_world_process_zero:
            return
        for callback in callbacks:
            count = samples_wanted(callback, self._args)
            if count:
                callback.on_samples(self._args, state, model, prefix, list(records(count)))  # type: ignore[attr-defined]

    @staticmethod
    def close_console(callbacks: list[TrainerCallback]) -> None:
        for callback in callbacks:
            if isinstance(callback, Console):
                callback.close()

    def _watch_compilations(self, compilations: int) -> None:
        # Each bucket has a graph for a step's first micro-batch and one for the others; the rest is the optimizer,
        # start-up, logging and saving.
        warm_up = 4 * self._args.xla_buckets + 16
        if compilations - self._not_from_training > warm_up:
            self._log_once.warn(
                f"XLA has compiled {compilations} graphs and is past warm-up, so some step keeps changing its graph. "
                "Look for tensor shapes that vary, host reads and layer drop in the model or the loss.",
                topic="compilations",
            )
