"""Weights & Biases and TensorBoard: upstream's callbacks, with resumed runs and sample predictions."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from transformers import TrainerCallback, TrainerControl
from transformers.integrations import TensorBoardCallback, WandbCallback
from transformers.integrations.integration_utils import default_logdir

from ..arguments import Seq2SeqTrainingArguments as Arguments
from ..backends.launch import launched_rank
from ..escaping import printable
from ..logs import current_rank
from ..runs.uploads import SAMPLES_SUFFIX
from ..state import TrainerState
from ..types import LogLine, TextRecord
from ..upstream.hooks import Feature, require_hooks
from ..upstream.patches import without_default_run_name

if TYPE_CHECKING:
    import wandb
    from torch.utils.tensorboard import SummaryWriter

Samples = Sequence[TextRecord]
_SAMPLES_FOR_CALLBACKS = 5


def samples_wanted(callback: TrainerCallback, args: Arguments) -> int:
    """A tracker sends rows to other people's machines, and so gets only as many as were asked for."""
    on_samples = getattr(type(callback), "on_samples", None)
    if on_samples in (Wandb.on_samples, TensorBoard.on_samples):
        return args.log_samples
    return _SAMPLES_FOR_CALLBACKS if hasattr(callback, "on_samples") else 0


class _NoRun(dict[str, object]):
    """Takes whatever a script does with a run, or with its config and summary."""

    def __getattr__(self, name: str) -> "_NoRun":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_NoRun":
        return self

    __enter__ = __call__

    def __exit__(self, *error: object) -> None:
        pass


def init_wandb(**options: Any) -> "wandb.Run":
    """``wandb.init`` for a job of many processes: world rank 0 gets the run, and the others one that does nothing.

    Call it on every rank, before or after the arguments are made, with the arguments of ``wandb.init``.
    """
    import wandb

    # wandb keeps one run for each process, and a disabled one would take the place of rank 0's.
    if current_rank() != 0 and launched_rank() is not None and sys.modules["torch_xla.runtime"].process_index() == 0:
        return cast("wandb.Run", _NoRun())
    return wandb.init(**(options if current_rank() == 0 else {**options, "mode": "disabled"}))


def _cells(sample: TextRecord) -> dict[str, str]:
    return {name: "\n".join(text) if isinstance(text, list) else text or "" for name, text in sample.items()}


class Wandb(WandbCallback):
    def __init__(self) -> None:
        require_hooks(Feature.WANDB)
        super().__init__()

    def setup(self, args: Arguments, state: TrainerState, model: nn.Module, **kwargs: object) -> None:
        if not state.is_world_process_zero or state.is_hyper_param_search:
            super().setup(args, state, model, **kwargs)
            return
        wandb = self._wandb
        if wandb.run is None:
            earlier = {"id": state.wandb_run_id, "resume": "allow"} if state.wandb_run_id else {}
            wandb.init(project=os.getenv("WANDB_PROJECT", "huggingface"), name=args.run_name, **earlier)
        with without_default_run_name(args):
            super().setup(args, state, model, **kwargs)
        wandb.config.update({"run_name": args.run_name}, allow_val_change=True)

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        if state.is_world_process_zero and self._wandb.run is not None:
            state.wandb_run_id = self._wandb.run.id

    def on_samples(self, args: Arguments, state: TrainerState, model: nn.Module, prefix: str, samples: Samples) -> None:
        if not self._initialized:
            self.setup(args, state, model)
        rows = [_cells(sample) for sample in samples]
        table = self._wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        axes = {"train/global_step": state.global_step, "train/tokens_seen": state.tokens_seen}
        self._wandb.log({f"samples/{prefix}": table, **axes})


def _verbatim(text: str) -> str:
    """An indented block, which no content can close, so that TensorBoard renders no Markdown or HTML from it."""
    return "\n".join(f"    {printable(line)}" for line in text.split("\n"))


class TensorBoard(TensorBoardCallback):
    logging_dir: str | None
    may_use_folder: Callable[[], bool] = staticmethod(lambda: True)
    _sample_writer: "SummaryWriter | None" = None

    def __init__(self, tb_writer: "SummaryWriter | None" = None) -> None:
        require_hooks(Feature.TENSORBOARD)
        super().__init__(tb_writer)

    def _init_summary_writer(self, args: Arguments) -> None:
        # Without training, upstream writes to ./runs.
        if self.logging_dir is None and self.may_use_folder():
            self.logging_dir = os.path.join(args.output_dir, default_logdir())
        super()._init_summary_writer(args)

    def on_train_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        super().on_train_end(args, state, control, **kwargs)
        if self._sample_writer is not None:
            self._sample_writer.close()
            self._sample_writer = None

    def on_log(
        self,
        args: Arguments,
        state: TrainerState,
        control: TrainerControl,
        logs: LogLine | None = None,
        **kwargs: object,
    ) -> None:
        safe = {key: _verbatim(value) if isinstance(value, str) else value for key, value in (logs or {}).items()}
        super().on_log(args, state, control, logs=safe, **kwargs)

    def on_samples(self, args: Arguments, state: TrainerState, model: nn.Module, prefix: str, samples: Samples) -> None:
        if self.tb_writer is None:
            self._init_summary_writer(args)
        blocks = ("\n".join(f"{name + ':':<12}{text}" for name, text in _cells(row).items()) for row in samples)
        if self._sample_writer is None:
            # In a file of their own, which is not pushed to the Hub with the curves.
            writer = type(self.tb_writer)
            self._sample_writer = writer(self.logging_dir, filename_suffix=SAMPLES_SUFFIX)
        self._sample_writer.add_text(f"samples/{prefix}", _verbatim("\n\n".join(blocks)), state.global_step)
        self._sample_writer.flush()
