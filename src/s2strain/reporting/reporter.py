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
from ..runs.history import closing_line, is_closing
from ..state import TrainerState
from ..training.run import TrainingRun
from ..training.throughput import ThroughputMeter, padding_ratio
from ..types import LogLine, TextRecord
from .console import Console
from .files import RunFiles
from .records import FLOS_SERIES, evaluation_prefix, is_new_best, rounded
from .trackers import TensorBoard, Wandb

_REPLACED = {
    ProgressCallback: Console,
    PrinterCallback: Console,
    WandbCallback: Wandb,
    TensorBoardCallback: TensorBoard,
}
_TOKEN_KEYS = ("tokens_seen", "tokens_per_second", "padding_ratio")
_PADDING_WORTH_A_HINT = 0.3
_STEPS_BEFORE_HINT = 10


def replace_callbacks(callbacks: list[TrainerCallback], users: list[TrainerCallback]) -> None:
    """Put ours in the place of those that upstream added by itself."""
    for place, callback in enumerate(callbacks):
        if type(callback) in _REPLACED and not any(callback is own or type(callback) is own for own in users):
            callbacks[place] = _REPLACED[type(callback)]()


def _opening_line(args: Arguments, run: TrainingRun) -> str:
    state, (rows, max_tokens), steps_per_epoch = run.state, run.limits, run.steps_per_epoch
    batches = args.world_size * args.gradient_accumulation_steps
    size = f"up to {max_tokens * batches:,} tokens" if max_tokens else f"{rows * batches:,} rows"
    parts = (
        f"{max_tokens or rows:,} a batch x {args.world_size} rank(s) x {args.gradient_accumulation_steps} accumulated"
    )
    line = f"One optimizer step is {size} ({parts})"
    line += f"; {steps_per_epoch:,} steps per epoch" if steps_per_epoch else ""
    line += f"; {state.max_steps:,} steps in all"
    every = {"steps": state.eval_steps, "epoch": steps_per_epoch}.get(IntervalStrategy(args.eval_strategy).value)
    if every:
        delay = args.eval_delay * (every if IntervalStrategy(args.eval_strategy).value == "epoch" else 1)
        first = int(math.ceil(max(state.global_step + 1, delay) / every) * every)
        line += f"; first evaluation at step {min(first, state.max_steps):,}"
    return f"{line}. logging_steps and eval_steps count optimizer steps."


class Reporter:
    def __init__(self, args: Arguments, backend: Backend) -> None:
        self._args, self._backend = args, backend
        self.files = RunFiles(args.output_dir)
        self.meter: ThroughputMeter | None = None
        self._window: tuple[LogLine, float] | None = None
        self._log_once = LogOnce()
        self.has_tokens = True
        """False for a model that may read and write no text."""
        self.scoring: dict[str, LogLine] = {}
        self._first_step = 0
        self._not_from_training = 0
        self._earlier_closing: LogLine | None = None

    def start(self, run: TrainingRun, archive: RunArchive) -> None:
        state, resumed = run.state, run.resumed_from is not None
        if self.files.folder != run.folder.path:
            self.files = RunFiles(run.folder.path)
        self.meter, self._first_step = run.meter, state.global_step
        self._not_from_training = self._backend.compilations() or 0
        digits = self._args.metric_digits
        state.log_history = rounded(state.log_history, digits)
        if self._args.should_save:
            best = rounded(state.best_evaluation, digits)
            self.files.start(state.log_history, best, state.global_step, resumed, archive)
        self._earlier_closing = closing_line(state.log_history)
        if run.trains:
            get_logger().info(_opening_line(self._args, run))
        if run.trains and (mix := run.loader.mix) and run.steps_per_epoch:
            lines = map(printable, mix.describe(state.max_steps / run.steps_per_epoch))
            get_logger().info("\n".join([f"An epoch is {mix.quotas.sum():,} rows:", *lines]))

    def pause(self) -> None:
        if self.meter is not None:
            self.meter.pause()

    def close_window(self, state: TrainerState) -> None:
        """Every rank must call this. It is apart from ``complete``, as an overridden ``log`` may run on one only."""
        assert self.meter is not None
        self._window = self.meter.close_window()
        if count := self._window[0].get("nonfinite_losses"):
            warn(
                f"Non-finite losses: {count} micro-batch(es) since the last log, up to step {state.global_step}. "
                "Check the data, lower the learning rate, or use bf16 rather than fp16."
            )
        self.hint_at_padding(state, now=True)

    def hint_at_padding(self, state: TrainerState, now: bool = False) -> None:
        due = now or state.global_step == self._first_step + _STEPS_BEFORE_HINT
        if due and self.meter is not None and not self._args.sortish_sampler:
            share = padding_ratio(self.meter.total)
            if share > _PADDING_WORTH_A_HINT:
                self._log_once.warn(
                    f"{share:.0%} of the tokens are padding. sortish_sampler=True groups rows of like length, "
                    "which trains faster.",
                    topic="padding",
                )

    def complete(self, logs: LogLine, state: TrainerState, scheduled: bool) -> LogLine:
        """The line to log. A training line is completed in place, where an overridden ``log`` can see it."""
        if (prefix := evaluation_prefix(logs)) is not None:
            # The caller's dict is what `evaluate` returns and a search sums, so it gets no counter.
            if state.epoch is not None:
                logs["epoch"] = state.epoch
            if self._args.include_num_input_tokens_seen != "no":
                logs["num_input_tokens_seen"] = state.num_input_tokens_seen
            logs = {**logs, **self._without_unknown_counts({"tokens_seen": state.tokens_seen}, state)}
            # As upstream does, leave out the evaluation before the first step: it has no checkpoint.
            contends = scheduled and state.global_step > self._first_step
            if contends and is_new_best(logs, state.best_evaluation, self._args):
                state.best_evaluation = {**rounded(logs, 17), "step": state.global_step}
                self.files.best_scoring = self.scoring.get(prefix)
        elif self._repeats_closing(logs, state) and self._earlier_closing is not None:
            logs.update({key: value for key, value in self._earlier_closing.items() if key != "step"})
        elif is_closing(logs) and self.meter is not None:
            logs.update(self._without_unknown_counts(self.meter.summary(), state))
            # Upstream multiplies steps by a batch size, which short batches and token budgets make untrue.
            logs["train_samples_per_second"] = self.meter.total.rows / max(logs["train_runtime"], 1e-9)
        elif "loss" in logs and self._window is not None:
            (window, finite_share), self._window = self._window, None
            logs["loss"] = logs["loss"] / finite_share if finite_share > 1e-6 else math.nan
            logs.update(self._without_unknown_counts(window, state), **{FLOS_SERIES: state.total_flos})
            if (compilations := self._backend.compilations()) is not None:
                logs["xla_compilations"] = compilations
                self._watch_compilations(compilations)
        return logs

    def _without_unknown_counts(self, figures: LogLine, state: TrainerState) -> LogLine:
        counted = self.has_tokens or state.tokens_seen
        return {key: value for key, value in figures.items() if counted or key not in _TOKEN_KEYS}

    def record(self, state: TrainerState) -> None:
        """Round the line that upstream has just added to the history, and write it."""
        digits = self._args.metric_digits
        if not state.log_history:
            return
        if self._repeats_closing(state.log_history[-1], state):
            state.log_history.pop()
            return
        state.log_history[-1] = rounded(state.log_history[-1], digits)
        if self._args.should_save:
            self.files.scoring.update(self.scoring)
            self.files.add(state.log_history[-1], rounded(state.best_evaluation, digits))

    def _repeats_closing(self, logs: LogLine, state: TrainerState) -> bool:
        """A finished run that is resumed reports its training as it was."""
        earlier = self._earlier_closing
        return is_closing(logs) and earlier is not None and earlier["step"] == state.global_step

    def has_evaluated(self, state: TrainerState) -> bool:
        """Whether a resumed history holds an evaluation of the current step."""
        return any(line.get("step") == state.global_step and evaluation_prefix(line) for line in state.log_history)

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
        tracked = any(hasattr(callback, "on_samples") for callback in callbacks)
        return tokenizer is not None and (self._args.save_predictions or tracked)

    def report_texts(
        self,
        records: Callable[[bool], Iterator[TextRecord]],
        prefix: str,
        state: TrainerState,
        model: nn.Module,
        callbacks: list[TrainerCallback],
    ) -> None:
        """``records`` gives every row's texts, or if told so, the few samples."""
        if self._args.save_predictions and self._args.should_save:
            self.files.write_predictions(prefix, state.global_step, records(False))
        listeners = [callback for callback in callbacks if hasattr(callback, "on_samples")]
        if listeners and state.is_world_process_zero:
            samples = list(records(True))
            for callback in listeners:
                callback.on_samples(self._args, state, model, prefix, samples)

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
