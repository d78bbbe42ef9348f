"""What a person sees of a run: one bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator, Sized

from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerControl
from transformers.trainer_utils import has_length

from ..arguments import Seq2SeqTrainingArguments as Arguments
from ..escaping import printable
from ..logs import fitted, say
from ..metrics.outputs import EMPTY, LENGTH, OF_OUTPUTS
from ..runs.history import KIND, LineKind, guess_kind
from ..state import TrainerState
from ..training.throughput import CORPUS_TOKENS, THROUGHPUT_KEYS
from ..types import LogLine
from .records import FLOS_SERIES, deciding_key, interval_of, is_end_of_interval, rounded

_NEVER_SHOWN = {"total_flos", FLOS_SERIES, "epoch", "step"}
_ROUTINE = {"loss", "learning_rate", "grad_norm", "xla_compilations", *THROUGHPUT_KEYS, *_NEVER_SHOWN}
_USUAL_LENGTH = 0.8
_LEFT_TO_THE_FILES = ("_runtime", "_per_second", "_preparation_time", "_perplexity", "tokens_seen")


def show(value: object, digits: int) -> str:
    value = rounded(value, digits)
    if isinstance(value, float):
        return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def metrics_table(split: str, metrics: LogLine, digits: int) -> str:
    cells = {
        key: show(value, digits) for key, value in sorted(metrics.items()) if key not in ("total_flos", FLOS_SERIES)
    }
    cells |= {key: f"{value >> 20}MB" for key, value in metrics.items() if "_mem_" in key}
    left = max(map(len, cells), default=0)
    right = max(map(len, cells.values()), default=0)
    rows = (f"  {printable(key):<{left}} = {cell:>{right}}" for key, cell in cells.items())
    return "\n".join([f"***** {split} metrics *****", *rows])


class Console(ProgressCallback, PrinterCallback):
    """Replaces both of upstream's callbacks, and is removed by ``remove_callback`` of either."""

    training_bar: tqdm | None
    prediction_bar: tqdm | None

    def __init__(self) -> None:
        super().__init__()
        self._began: tuple[float, int] | None = None
        self._epoch = 0
        self._name_width = 0

    @staticmethod
    def _draws(args: Arguments, state: TrainerState) -> bool:
        return state.is_world_process_zero and not args.disable_tqdm and sys.stderr.isatty()

    def _label(self, state: TrainerState) -> str:
        # Upstream gives a stream an endless number of epochs.
        epochs = "" if state.num_train_epochs == sys.maxsize else f"/{state.num_train_epochs}"
        return f"Epoch {self._epoch}{epochs}"

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.close()
        self._began = None
        self._epoch = 1

    def on_step_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._epoch = state.data_position["epoch"] + 1 if state.data_position else self._epoch
        # Started here, so that neither an opening evaluation nor the skipping of a resume enters the ETA.
        if self._began is None:
            self._began = time.monotonic(), state.global_step
            if self._draws(args, state):
                self.training_bar = tqdm(
                    desc=self._label(state),
                    total=state.max_steps,
                    initial=state.global_step,
                    dynamic_ncols=True,
                    smoothing=0,
                    bar_format="{desc} |{bar}| {n}/{total} ETA {remaining}{postfix}",
                )

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        if self.training_bar is not None:
            self.training_bar.set_description_str(self._label(state), refresh=False)
            self.training_bar.update(state.global_step - self.training_bar.n)

    def on_prediction_step(
        self, args: Arguments, state: TrainerState, control: TrainerControl, eval_dataloader: Sized = (), **_: object
    ) -> None:
        if self.prediction_bar is None and self._draws(args, state):
            total = len(eval_dataloader) if has_length(eval_dataloader) else None
            self.prediction_bar = tqdm(desc="Evaluating", total=total, unit="batch", leave=False, dynamic_ncols=True)
        if self.prediction_bar is not None:
            self.prediction_bar.update()

    def on_log(
        self,
        args: Arguments,
        state: TrainerState,
        control: TrainerControl,
        logs: LogLine | None = None,
        **kwargs: object,
    ) -> None:
        if not state.is_world_process_zero or not logs:
            return
        digits = args.metric_digits
        kind, prefix = getattr(state, "line_being_logged", None) or guess_kind(logs)
        if kind is LineKind.EVALUATION:
            self.on_evaluate(args, state, control)
            say(fitted(self._evaluation_line(prefix, logs, args, state), sys.stdout))
        elif kind is LineKind.CLOSING:
            self.close()
            say(_closing_line(logs, state, digits))
        else:
            self._report_training(logs, state, digits)

    def on_train_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self.close()

    def close(self) -> None:
        for bar in (self.prediction_bar, self.training_bar):
            if bar is not None:
                bar.close()
        self.prediction_bar = self.training_bar = None

    def _report_training(self, logs: LogLine, state: TrainerState, digits: int) -> None:
        shown = {"loss": "loss", "learning_rate": "lr"}
        parts = [f"{name} {show(logs[key], digits)}" for key, name in shown.items() if key in logs]
        if "tokens_per_second" in logs:
            parts.append(f"{rounded(logs['tokens_per_second'], digits):,.0f} tok/s")
        unusual = (key for key in logs if key not in _ROUTINE and not key.startswith(CORPUS_TOKENS))
        extras = [f"{printable(key)} {show(logs[key], digits)}" for key in unusual]
        if self.training_bar is not None:
            if parts:
                self.training_bar.set_postfix_str(", ".join(parts))
            if not extras:
                return
        elif self._began is not None and state.global_step > self._began[1]:
            pace = (time.monotonic() - self._began[0]) / (state.global_step - self._began[1])
            extras.append(f"ETA {tqdm.format_interval(pace * max(state.max_steps - state.global_step, 0))}")
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        say("  ".join([self._label(state), step, *parts, *extras]))

    def _evaluation_line(self, prefix: str, logs: LogLine, args: Arguments, state: TrainerState) -> str:
        digits = args.metric_digits
        deciding = deciding_key(args.metric_for_best_model, prefix)
        self._name_width = max(self._name_width, len(prefix))
        cells = [f"{printable(prefix):<{self._name_width}}", f"step {state.global_step:>{len(str(state.max_steps))}}"]
        # The loss comes last: it widens as it falls, and would push the other columns along.
        for key, value in sorted(logs.items(), key=lambda item: item[0] == f"{prefix}_loss"):
            dull = key in _NEVER_SHOWN or key.endswith((*_LEFT_TO_THE_FILES, *OF_OUTPUTS))
            dull = dull or (key == f"{prefix}_seen_rows" and not value)
            dull = dull or (key == f"{prefix}_rows" and args.eval_subset_size is None)
            if key == deciding or not (dull or is_end_of_interval(key, logs)):
                cells.append(f"{printable(key.removeprefix(f'{prefix}_'))} {show(value, digits):<{digits + 2}}")
                ends = interval_of(key, logs)
                if ends:
                    cells.append(f"({ends[0]:.1f} to {ends[1]:.1f}) ")
        line = f"{cells[0]} {cells[1]}  {' '.join(cells[2:])}"
        if getattr(state, "best_evaluation", None) == {**logs, "step": state.global_step, KIND: LineKind.EVALUATION}:
            line += " * best"
        faults = ", ".join(_faults_of_outputs(prefix, logs))
        return f"{line} ({faults})" if faults else line.rstrip()


def _faults_of_outputs(prefix: str, logs: LogLine) -> Iterator[str]:
    for key, word in (("gen_limit_ratio", "cut"), (EMPTY, "empty")):
        share = logs.get(f"{prefix}_{key}")
        if share:
            yield f"{100 * share:.2g}% {word}" if share < 0.995 else f"all {word}"
    ratio = logs.get(f"{prefix}_{LENGTH}")
    if ratio and not _USUAL_LENGTH <= ratio <= 1 / _USUAL_LENGTH:
        yield f"{ratio:.2f}x the references' length"


def _closing_line(logs: LogLine, state: TrainerState, digits: int) -> str:
    line = f"Trained to step {state.global_step:,} in {tqdm.format_interval(logs['train_runtime'])}"
    line += f": mean loss {show(logs.get('train_loss'), digits)}"
    if "tokens_per_second" in logs:
        line += f", {logs['tokens_seen']:,} tokens, {rounded(logs['tokens_per_second'], digits):,.0f} tok/s"
    corpora = [
        f"{printable(key.removeprefix(CORPUS_TOKENS))} {tokens:,}"
        for key, tokens in logs.items()
        if key.startswith(CORPUS_TOKENS)
    ]
    if corpora:
        line += f"\nTokens by corpus: {', '.join(corpora)}"
    return line
