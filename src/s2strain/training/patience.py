"""Early stopping that counts from the log, so that it holds whichever checkpoint a run goes on from."""

from transformers import EarlyStoppingCallback, TrainerControl, TrainingArguments

from ..runs.history import eval_key, evaluations_by_step
from ..state import TrainerState
from ..types import LogLine


class Patience(EarlyStoppingCallback):
    """Ends training after ``early_stopping_patience`` evaluations that are no better than the best before them."""

    @property
    def should_stop(self) -> bool:
        return self.early_stopping_patience_counter >= self.early_stopping_patience

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Upstream would warn if the last step is kept, which a config has to ask for."""

    def on_evaluate(  # type: ignore[override]
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: LogLine, **_: object
    ) -> None:
        # Of several validation sets, only the one that decides can tell.
        if eval_key(args.metric_for_best_model or "loss") not in metrics:
            return
        best = state.best_evaluation["step"] if state.best_evaluation else state.global_step
        self.early_stopping_patience_counter = sum(step > best for step in evaluations_by_step(state.log_history))
        if self.should_stop:
            control.should_training_stop = True
            # As at a run's last step, so that it can go on with more patience.
            control.should_save = args.save_strategy != "no"
