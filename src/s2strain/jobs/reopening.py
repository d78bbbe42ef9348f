"""The model of a run that is not to be trained, brought in line with today's keys."""

from pathlib import Path

from ..config.job import JobConfig
from ..config.keys import Effect, Trait, Values
from ..errors import InputError
from ..files import replace_file
from ..key_table import storable, with_effect, with_trait
from ..logs import get_logger, warn
from ..reporting.files import RunFiles
from ..reporting.records import rounded
from ..runs import layout, migrate
from ..runs.archive import RunArchive
from ..runs.criterion import Criterion
from ..runs.history import KIND, LineKind, evaluations_by_step
from ..runs.records import ModelRecord, RunRecord
from ..runs.stored_run import asked_alike
from ..upstream.internals import explicit_generation_options
from .config_file import save_config
from .plan import RerunPlan
from .setup import JobSetup
from .snapshot import ComparableConfig, RunSnapshot
from .trainer import JobTrainer


def keys_changed_since(earlier: RunSnapshot, setup: JobSetup) -> list[str]:
    return earlier.settings.changed_keys(ComparableConfig.of(setup.config)) if earlier.settings else []


def open_unfinished(setup: JobSetup, earlier: RunSnapshot) -> tuple[JobTrainer, int]:
    weights = asked_alike(earlier.checkpoints, setup.config.usage) or earlier.checkpoints
    step, _ = _choose_step(earlier.record, setup, earlier, weights)
    warn(f"The run in {earlier.path} has not finished and has saved no model. Scoring {weights[step]}.")
    return JobTrainer(setup, weights[step], earlier.record.generation_defaults), step


def open_finished(setup: JobSetup, plan: RerunPlan, earlier: RunSnapshot, saved: ModelRecord) -> JobTrainer:
    record = earlier.record
    weights = dict(earlier.checkpoints)
    if earlier.intact:
        weights[saved.step] = earlier.path
    trainer = JobTrainer(setup, weights[saved.step], record.generation_defaults)
    if plan.chooses_again:
        record, saved = _choose_again(trainer, setup, earlier, saved, asked_alike(weights, saved))
    trainer.outcome = saved.updated(dict(setup.usage))
    defaults = explicit_generation_options(trainer.base.generation_config)
    config = storable(_config_after_scoring(setup, plan, earlier))
    setup.folder.record = record.updated({"config": config, "generation_defaults": defaults})
    lost = [name for name in saved.files or ["tokenizer_config.json"] if not (earlier.path / name).exists()]
    if lost:
        warn(f"{earlier.path} has lost {', '.join(lost)}. The model is saved again.")
    if setup.backend.gather(lost)[0] or weights[saved.step] != earlier.path:
        trainer.publish()
    elif setup.args.should_save:
        _update_model_files(trainer, setup, earlier)
    if setup.args.should_save:
        if plan.chooses_again and saved.chosen_by:
            best = record.comparable_evaluations(setup.folder.stored().history)[saved.step]
            RunFiles(earlier.path).set_best(
                rounded({**best, KIND: LineKind.EVALUATION.value}, setup.args.metric_digits)
            )
        setup.folder.record.write(earlier.path)
        save_config(config, earlier.path / layout.CONFIG)
    return trainer


def _choose_again(
    trainer: JobTrainer, setup: JobSetup, earlier: RunSnapshot, saved: ModelRecord, weights: dict[int, Path]
) -> tuple[RunRecord, ModelRecord]:
    """Leaves the chosen weights in the trainer."""
    record = earlier.record
    if setup.keeps_best and "validation" in setup.splits:
        history = setup.folder.stored().history
        evaluated = {step: path for step, path in weights.items() if step in evaluations_by_step(history)}
        trainer.scoring_keys_changed = bool(with_effect(keys_changed_since(earlier, setup), Effect.SCORING))
        record = trainer.with_comparable_scores(record, history, evaluated)
    step, chosen_by = _choose_step(record, setup, earlier, weights)
    trainer.load_weights(weights[step])
    return record, saved.updated({"step": step, "chosen_by": chosen_by})


def _choose_step(
    record: RunRecord, setup: JobSetup, earlier: RunSnapshot, weights: dict[int, Path]
) -> tuple[int, str | None]:
    """The step to save among ``weights``, and the metric by which it is best."""
    criterion = Criterion.of(setup.args)
    if criterion is not None and setup.keeps_best:
        best = criterion.best_step(record.comparable_evaluations(setup.folder.stored().history), weights)
        if best is not None:
            return best, criterion.name
    last = max(weights) if earlier.finished is None else earlier.finished.last_step
    if last not in weights:
        raise InputError(
            f"The model in {earlier.path} cannot become the last step's: step {last} has no whole checkpoint."
        )
    return last, None


def _config_after_scoring(setup: JobSetup, plan: RerunPlan, earlier: RunSnapshot) -> Values:
    """Training's keys stay as they were used, and scoring's become today's."""
    config = dict(earlier.record.config or {})
    today = setup.config.values
    effects = [Effect.SCORING]
    if plan.chooses_again:
        effects.append(Effect.SELECTION)
    if setup.has_training_data:
        effects += [Effect.HARMLESS, Effect.READING]
        for key in with_effect(config, *effects):
            del config[key]
        if not layout.is_same_place(today["model_name_or_path"], earlier.path):
            config["model_name_or_path"] = today["model_name_or_path"]
    config |= {key: today[key] for key in with_effect(today, *effects)}
    for key in JobConfig.parse(config).keys_for_other_data:
        config.pop(key, None)
        if key in today:
            config[key] = today[key]
    if plan.chooses_again:
        config["load_best_model_at_end"] = setup.keeps_best
    return {**config, "output_dir": setup.args.output_dir}


def _update_model_files(trainer: JobTrainer, setup: JobSetup, earlier: RunSnapshot) -> None:
    """The saved model generates as it was last scored. Scores that were made in another way are set aside."""
    folder = earlier.path
    if set(keys_changed_since(earlier, setup)) & set(with_trait(Trait.OF_GENERATION)):
        archive = RunArchive(folder)
        archive.move(layout.find(folder, *layout.SCORES, layout.ALL_RESULTS))
        archive.copy(layout.find(folder, "generation_config.json", layout.CONFIG))
        get_logger().info(
            f"The generation options have changed. The earlier ones and their scores are in {archive.path}."
        )
    config = trainer.generation_config_to_save()
    if setup.args.predict_with_generate and config is not None:
        replace_file(folder / "generation_config.json", [config.to_json_string()])
    migrate.write_model_record(trainer.described_outcome(), folder)
