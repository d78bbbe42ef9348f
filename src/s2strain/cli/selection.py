"""Choose among a run's checkpoints when its metric or its validation has changed since they were scored."""

from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..logs import get_logger
from ..models.kinds import Kind
from ..reporting.records import rounded
from ..runs.best import Criterion
from ..runs.history import evaluations_by_step
from ..runs.records import RunRecord
from . import keys
from .earlier import EarlierRun
from .setup import Setup
from .trainer import JobTrainer
from .values import Values


def _validation(values: Values, checksum: int | None) -> dict[str, object]:
    # Only if set, so that a record from before this key still compares as equal.
    normalized = {"whisper_normalizer": True} if values.get("whisper_normalizer") else {}
    return {"checksum": checksum, **{key: keys.value_of(values, key) for key in keys.VALIDATION}, **normalized}


def new_record(setup: Setup) -> RunRecord:
    validation = _validation(setup.values, setup.checksum("validation"))
    return RunRecord(
        setup.values, setup.base_checksum, setup.checksum("train"), validation, takes_audio=setup.kind is Kind.SPEECH
    )


def record_of(earlier: EarlierRun, setup: Setup) -> RunRecord:
    """Release 0.1.0 kept none, so there the config says whether the validation rows are today's."""
    if earlier.record is not None:
        return replace(earlier.record)
    config = earlier.config or setup.values
    rows = {"validation_file", "validation_target_file", "max_eval_samples", "val_max_target_length"}
    same_rows = not rows & set(keys.changed_keys(config, setup.values))
    validation = _validation(config, setup.checksum("validation") if same_rows else None)
    same_base = "model_name_or_path" not in keys.changed_keys(config, setup.values)
    return RunRecord(config, setup.base_checksum if same_base else None, setup.checksum("train"), validation)


def with_comparable_scores(record: RunRecord, setup: Setup, earlier: EarlierRun, weights: dict[int, Path]) -> RunRecord:
    """Score the evaluated steps among ``weights`` again, if their logged scores cannot compete with today's."""
    criterion, today = Criterion.of(setup.args), _validation(setup.values, setup.checksum("validation"))
    if criterion is None or not setup.keeps_best or "validation" not in setup.sources:
        return record
    steps = sorted(weights.keys() & evaluations_by_step(earlier.history).keys())
    logged = record.comparable_evaluations(earlier.history)
    if record.validation == today and all(criterion.key in logged.get(step, {}) for step in steps):
        return record
    if steps and (setup.args.fsdp or setup.args.deepspeed):
        raise InputError(
            f"The validation or its metric has changed, and the checkpoints in {earlier.path} cannot be scored again "
            "with sharded weights. Restore it, or set load_best_model_at_end: false."
        )
    rescored = []
    for step in steps:
        get_logger().info(f"Scoring step {step} again, since the validation or its metric has changed.")
        trainer = JobTrainer(setup, weights[step], record.generation_defaults)
        rescored.append({**rounded(trainer.validate(step, as_in_training=True), 17), "step": step})
    return replace(record, validation=today, rescored_at=max(weights, default=0), rescored=rescored)


def choose_step(
    record: RunRecord, setup: Setup, earlier: EarlierRun, weights: dict[int, Path]
) -> tuple[int, str | None]:
    """The step to save among ``weights``, and the metric by which it is best."""
    criterion = Criterion.of(setup.args) if setup.keeps_best else None
    if criterion and (best := criterion.best_step(record.comparable_evaluations(earlier.history), weights)):
        return best, criterion.name
    last = max(weights) if earlier.finished is None else earlier.finished.last_step
    if last not in weights:
        raise InputError(
            f"The model in {earlier.path} cannot become the last step's: step {last} has no whole checkpoint."
        )
    return last, None
