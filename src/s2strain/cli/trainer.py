"""The trainer as the command line sets it up."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, TrainerCallback

from ..errors import DivergenceError, InputError
from ..evaluation.means import mean_scores
from ..generation.settings import GenerationSettings, config_to_save
from ..models.kinds import Kind
from ..models.loading import load_model
from ..models.whisper_prompt import replace_prompt
from ..models.wrappers import base_model
from ..reporting.trackers import Samples
from ..runs.layout import WEIGHTS, find
from ..state import TrainerState
from ..trainer import Seq2SeqTrainer
from ..training.divergence import DivergenceWatch
from ..training.patience import Patience
from ..types import LogLine
from .setup import Setup


class _Listener(TrainerCallback):
    def __init__(self) -> None:
        self.samples: dict[int, dict[str, Samples]] = {}
        self.evaluated: set[int] = set()
        self.on_begin: Callable[[], None] = lambda: None

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.on_begin()

    def on_evaluate(self, args: object, state: TrainerState, *rest: object, **kwargs: object) -> None:
        self.evaluated.add(state.global_step)

    def on_samples(self, args: object, state: TrainerState, model: nn.Module, prefix: str, samples: Samples) -> None:
        if prefix.startswith("eval"):
            self.samples.setdefault(state.global_step, {})[prefix] = samples


class JobTrainer(Seq2SeqTrainer):
    """Stops when training diverges, where stock goes on.

    Args:
        trained: A checkpoint or a saved model to load instead of the job's initial one.
        generation_defaults: What ``trained`` had as its generation config before the run's options were saved over it.
    """

    def __init__(
        self, setup: Setup, trained: Path | None = None, generation_defaults: Mapping[str, object] | None = None
    ) -> None:
        if trained is not None and not find(trained, *WEIGHTS):
            raise InputError(
                f"{trained} holds its weights in shards alone, which only a resume can load. Go on training, or merge "
                "them into that folder with `accelerate merge-weights` or DeepSpeed's zero_to_fp32.py."
            )
        model = load_model(setup.spec, setup.config, setup.processor, trained)
        if generation_defaults is not None:
            base_model(model).generation_config = GenerationConfig(**generation_defaults)
        self.listener = _Listener()
        trains, patience = trained is None and "train" in setup.sources, setup.job.early_stopping_patience
        if trains and setup.kind is Kind.SPEECH:
            replace_prompt(base_model(model).generation_config, setup.spec.language, setup.spec.task)
        self.patience = Patience(patience) if trains and patience else None
        callbacks = [self.listener, *filter(None, [self.patience])]
        teacher = setup.load_teacher() if trains else None
        super().__init__(model, callbacks=callbacks, teacher=teacher, **setup.trainer_options())
        self._run.folder = setup.folder
        self._watch: DivergenceWatch | None = None
        # A limit derived from each data set could not be saved with the model.
        if (
            self.args.predict_with_generate
            and GenerationSettings.resolve(model, *self._generation_layers()).limit is None
        ):
            self.args.generation_max_length = setup.generation_limit

    @property
    def base(self) -> PreTrainedModel:
        return base_model(self.model)

    def generation_config_to_save(self) -> GenerationConfig | None:
        return config_to_save(self.base, None, *self._generation_layers())

    def with_scoring(self, metrics: LogLine) -> LogLine:
        """A job scores each prefix in one way, so this also serves for a line of the history."""
        scoring = self._evaluator.scoring
        return metrics | {f"{prefix}_scoring": scoring[prefix] for prefix in scoring if f"{prefix}_runtime" in metrics}

    def validate(self, step: int, as_in_training: bool = False) -> LogLine:
        """Score the weights of ``step`` without adding to the run's log, whose curves are training's."""
        self.state.global_step = step

        def scores(name: str | None) -> LogLine:
            prefix = f"eval_{name}" if name else "eval"
            return self._timed_loop(self.get_eval_dataloader(name), "Evaluation", None, None, prefix, {})[1]

        with self._evaluator.with_purpose(scheduled=as_in_training):
            if not isinstance(self.eval_dataset, dict):
                return scores(None)
            by_set = {name: scores(name) for name in self.eval_dataset}
        return {key: value for own in (*by_set.values(), mean_scores(by_set, "eval")) for key, value in own.items()}

    def _wants_mean(self) -> bool:
        return True

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Tensor | float | None, *rest: Any, **named: Any
    ) -> None:
        step, control = self.state.global_step, self.control
        self._watch = self._watch or DivergenceWatch(step - 1, self._backend)
        # In fp16 a norm that is not finite only makes the scaler skip the step.
        suspect = not self.args.fp16 and self._watch.add_step(step, grad_norm)
        due = control.should_log or control.should_evaluate or control.should_save or control.should_training_stop
        if (suspect or due) and (when := self._watch.when_diverged(self.model, step)):
            self._reporter.close_console(self.callback_handler.callbacks)
            raise DivergenceError(self._describe_divergence(when))
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *rest, **named)

    def _describe_divergence(self, when: str) -> str:
        good = self._run.folder.good_checkpoints(self.state.log_history, self.state.global_step)
        cure = (
            f"The last good checkpoint is {good[max(good)]}: go on from it with a lower learning_rate and "
            "--resume_from_checkpoint true."
            if good
            else "There is no checkpoint from before that. Lower learning_rate, or check the data."
        )
        return f"Training diverged {when}: the weights are NaN or have overflowed, and were not saved. {cure}"
