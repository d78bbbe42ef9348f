"""The trainer as a job sets it up."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedModel, TrainerCallback

from ..config.keys import Values
from ..config.model import ModelUsage
from ..errors import InputError
from ..generation.settings import config_to_save
from ..models.kinds import Kind
from ..models.saving import save_spellings
from ..models.whisper_prompt import replace_prompt
from ..models.wrappers import base_model
from ..reporting.trackers import Samples
from ..runs import migrate
from ..runs.criterion import Criterion
from ..runs.final_model import publish_model
from ..runs.layout import WEIGHTS, find
from ..runs.records import ModelRecord, RunRecord
from ..state import TrainerState
from ..training.patience import Patience
from ..training.validation import rescored
from ..types import LogLine
from .config_trainer import ConfigTrainer
from .setup import JobSetup


class _Listener(TrainerCallback):
    def __init__(self) -> None:
        self.samples: dict[int, dict[str, Samples]] = {}
        self.on_begin: Callable[[], None] = lambda: None

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.on_begin()

    def on_samples(self, args: object, state: TrainerState, model: nn.Module, prefix: str, samples: Samples) -> None:
        if prefix.startswith("eval"):
            self.samples.setdefault(state.global_step, {})[prefix] = samples


def check_loadable(weights: Path) -> None:
    if not find(weights, *WEIGHTS):
        raise InputError(
            f"{weights} holds its weights in shards alone, which only a resume can load. Go on training, or merge "
            "them into that folder with `accelerate merge-weights` or DeepSpeed's zero_to_fp32.py."
        )


class JobTrainer(ConfigTrainer):
    """
    Args:
        trained: A checkpoint or a saved model to load instead of the job's initial one.
        generation_defaults: What ``trained`` had as its generation config before the run's options were saved over it.
    """

    def __init__(
        self, setup: JobSetup, trained: Path | None = None, generation_defaults: Mapping[str, object] | None = None
    ) -> None:
        if trained is not None:
            check_loadable(trained)
        model = setup.load_model(trained)
        if generation_defaults is not None:
            base_model(model).generation_config = GenerationConfig(**generation_defaults)
        self.listener = _Listener()
        self.patience: Patience | None = None
        self.scores_by_step: dict[int, LogLine] = {}
        """Of the evaluations on all rows that this process has made."""
        self.scoring_keys_changed = False
        teacher = None
        if trained is None and setup.has_training_data:
            teacher = setup.load_teacher()
            if setup.config.run.early_stopping_patience:
                self.patience = Patience(setup.config.run.early_stopping_patience)
            if setup.kind is Kind.SPEECH:
                replace_prompt(base_model(model).generation_config, setup.spec.language, setup.spec.task)
        callbacks = [self.listener, *filter(None, [self.patience])]
        super().__init__(setup, model=model, callbacks=callbacks, teacher=teacher)
        self._run.folder = self._reporter.folder = setup.folder

    @property
    def base(self) -> PreTrainedModel:
        return base_model(self.model)

    def _usage(self) -> ModelUsage:
        return self._setup.usage

    def _wants_mean(self) -> bool:
        return True

    # Scores

    def evaluate(self, eval_dataset: Any = None, *rest: Any, **named: Any) -> LogLine:
        metrics = super().evaluate(eval_dataset, *rest, **named)
        if eval_dataset is None and not (self._evaluator.purpose.scheduled and self.args.eval_subset_size):
            self.scores_by_step[self.state.global_step] = metrics
        return metrics

    def validation_scores(self, step: int | None) -> LogLine:
        """Of the weights that it holds. Only those of the current step are logged, as the curves are training's."""
        if step is None or (step == self.state.global_step and step not in self.scores_by_step):
            return self.evaluate()
        return self.scores_by_step.get(step) or self._evaluate_unlogged(step)

    def with_scoring(self, metrics: LogLine) -> LogLine:
        return self._evaluator.with_scoring(metrics)

    def _validation(self) -> tuple[Values, bool]:
        history = migrate.read_state(self._run.resumed_from).log_history if self._run.resumed_from else []
        is_stale = self._is_stale(self._run.folder.record, history, self._run.evaluated_rivals())
        return self._setup.validation, is_stale

    def _is_stale(self, record: RunRecord, history: list[LogLine], weights: dict[int, Path]) -> bool:
        """Whether the logged scores of ``weights`` cannot compete with today's."""
        today = self._setup.validation
        if record.validation is None:
            has_changed = self.scoring_keys_changed
        else:
            # A record lacks the keys that were added since, which were off.
            has_changed = any((record.validation.get(key) or False) != (value or False) for key, value in today.items())
        criterion = Criterion.of(self.args)
        logged = record.comparable_evaluations(history)
        lacks_metric = criterion is not None and any(criterion.key not in logged.get(step, {}) for step in weights)
        is_stale = has_changed or lacks_metric
        if is_stale and weights and self._setup.keeps_best and (self.args.fsdp or self.args.deepspeed):
            raise InputError(
                f"The validation or its metric has changed, and the checkpoints in {self._setup.folder.path} cannot be "
                "scored again with sharded weights. Restore it, or set load_best_model_at_end: false."
            )
        return is_stale

    def with_comparable_scores(self, record: RunRecord, history: list[LogLine], weights: dict[int, Path]) -> RunRecord:
        """For a finished run. Afterwards this trainer may hold any of ``weights``."""
        if not self._is_stale(record, history, weights):
            return record
        last = max(line.get("step", 0) for line in history) if history else 0
        return rescored(record, self._setup.validation, last, weights, self._score_again)

    def load_weights(self, weights: Path) -> None:
        check_loadable(weights)
        self._load_from_checkpoint(str(weights))

    # The saved model

    @property
    def outcome(self) -> ModelRecord:
        """Which weights it holds, once they are trained or chosen."""
        assert self._weights.record is not None
        return self._weights.record

    @outcome.setter
    def outcome(self, record: ModelRecord) -> None:
        self._weights.record = record

    def generation_config_to_save(self) -> GenerationConfig | None:
        return config_to_save(self.base, None, *self._generation_layers())

    def described_outcome(self) -> ModelRecord:
        return self.outcome.updated({"generation": self._generation_options()})

    def publish(self) -> None:
        """Save the model into the run's folder, all at once."""

        def save(draft: Path) -> None:
            if self.args.should_save:
                save_spellings(self._setup.tokenizer, draft)
            self.save_model(str(draft), _internal_call=True)

        publish_model(self._setup.folder, save)
