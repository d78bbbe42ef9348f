"""``s2strain train``."""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

from transformers import set_seed
from transformers.trainer_utils import SaveStrategy

from ..backends import decided_by_rank_zero
from ..backends.launch import launch
from ..data.formats.chat import with_trained_part_marked
from ..data.sets import for_other_data, ways_to_ask
from ..escaping import printable
from ..files import replace_file
from ..logs import get_logger, warn
from ..models.kinds import Kind
from ..models.saving import save_spellings
from ..reporting.console import say
from ..reporting.files import RunFiles
from ..reporting.records import rounded
from ..runs import layout
from ..runs.archive import RunArchive
from ..runs.best import Criterion
from ..runs.history import evaluations_by_step
from ..runs.layout import step_of
from ..runs.records import MODEL_INPUT, ModelRecord, RunRecord
from ..upstream.internals import explicit_generation_options
from . import errors_in_one_line, keys
from .config import save_config
from .earlier import EarlierRun
from .keys import Effect, with_effect
from .rerun import Plan, load_run_config, plan_run, stand_in_for_base, with_settings_of_run
from .results import save_results, score
from .selection import choose_step, new_record, record_of, with_comparable_scores
from .setup import Setup, make_job, prepare
from .trainer import JobTrainer
from .values import Values


def main(options: argparse.Namespace) -> None:
    values = load_run_config(options.config, options.flags)
    if values.get("xla_launch"):
        make_job(with_settings_of_run(values))
        launch(_run_as_rank, values)
    else:
        run(values)


def _run_as_rank(index: int, values: Values) -> None:
    with errors_in_one_line():
        # Ranks may be threads, which get the same object.
        run(copy.deepcopy(values))


def run(given: Values) -> None:
    values = with_settings_of_run(given)
    setup = prepare(values, stand_in_for_base(values))
    with setup.folder.lock.held():
        # On every rank, before any waits for rank 0's plan.
        setup.read_data()
        if isinstance(named := given.get("resume_from_checkpoint"), str) and "train" in setup.sources:
            setup.folder.choose_checkpoint(named)
        plan = decided_by_rank_zero(setup.backend, lambda: plan_run(setup, given))
        step: int | None
        saved: ModelRecord | None
        if plan.trains:
            trainer, step, saved = _train(setup, plan)
        elif plan.earlier is not None:
            trainer, step, saved = _open_model(setup, plan, plan.earlier)
        else:
            trainer, step, saved = JobTrainer(setup), None, None
        score(trainer, setup, step)
        if saved is not None and trainer.is_world_process_zero():
            say(f"\nThe model in {setup.folder.path} is that of step {saved.step} {_why_saved(setup, saved)}.")
            if saved.spent_patience:
                say(
                    f"The run stopped early, at step {saved.last_step}, after {saved.spent_patience} evaluation(s) "
                    "without a new best. To go on, raise early_stopping_patience."
                )
        if saved is not None and setup.args.push_to_hub:
            trainer.push_to_hub(commit_message="Model save")
        get_logger().info(f"Everything is in {setup.args.output_dir}.")
    trainer.accelerator.end_training()


def _why_saved(setup: Setup, saved: ModelRecord) -> str:
    if saved.chosen_by is None:
        return "(the last)"
    why, criterion, record = (
        f"of {saved.last_step}, the best by {saved.chosen_by}",
        Criterion.of(setup.args),
        setup.folder.record,
    )
    if criterion is not None and criterion.name == saved.chosen_by and record is not None:
        scores = record.comparable_evaluations(setup.folder.history())
        best = criterion.best_step(scores, scores)
        if best and scores[best][criterion.key] != scores.get(saved.step, scores[best]).get(criterion.key):
            return f"{why} of the steps that still have a checkpoint; step {best} scored better"
    return why


def _store(setup: Setup, values: Values, record: RunRecord) -> None:
    # How one command began is no setting of the run.
    record.config = {key: value for key, value in values.items() if key not in ("resume_from_checkpoint", "hub_token")}
    if setup.args.should_save:
        record.write(setup.folder.path)
        save_config(record.config, setup.folder.path / layout.CONFIG)


def _train(setup: Setup, plan: Plan) -> tuple[JobTrainer, int, ModelRecord]:
    args, folder, earlier = setup.args, setup.folder, plan.earlier
    checkpoint = folder.choose_checkpoint(plan.checkpoint or True) if earlier else None
    record = folder.record = _training_record(setup, earlier, checkpoint)
    record.teacher_checksum = setup.teacher_checksum
    # Without checkpoints the best weights would be gone by the end, so they get one until then.
    lent = args.load_best_model_at_end and args.save_strategy == "no"
    temporary = lent and (earlier is None or (earlier.config or {}).get("save_strategy") == "no")
    if lent:
        args.save_strategy, args.save_total_limit = SaveStrategy.BEST, 1 if temporary else None
    if setup.kind is Kind.CHAT:
        _show_first_row(setup)
    set_seed(args.seed)
    trainer = JobTrainer(setup, None, record.generation_defaults)

    def begin() -> None:
        record.generation_defaults = explicit_generation_options(trainer.base.generation_config)
        _store(setup, setup.values, record)

    trainer.listener.on_begin = begin
    if checkpoint is not None:
        get_logger().info(f"Resuming from {checkpoint}.")
    save_results(setup, "train", trainer.train(checkpoint).metrics)
    state, criterion = trainer.state, Criterion.of(args)
    saved = ModelRecord(state.global_step, state.global_step, state.epoch)
    if trainer.patience is not None and trainer.patience.should_stop and state.global_step < state.max_steps:
        saved.spent_patience = trainer.patience.early_stopping_patience_counter
    if args.load_best_model_at_end and state.best_model_checkpoint is not None and criterion is not None:
        saved = replace(saved, step=step_of(Path(state.best_model_checkpoint)), chosen_by=criterion.name)
        scores = [line.get(criterion.key) for line in evaluations_by_step(state.log_history).values()]
        if len(scores) > 1 and len(set(scores)) == 1:
            warn(
                f"{criterion.name} was {scores[0]} at every evaluation, so the first one's weights count as the best. "
                "Run again with --metric_for_best_model loss or --load_best_model_at_end false for other ones."
            )
    _save_model(trainer, setup, saved)
    if temporary:
        folder.saver.remove_all()
    return trainer, saved.step, saved


def _training_record(setup: Setup, earlier: EarlierRun | None, checkpoint: Path | None) -> RunRecord:
    if earlier is None or checkpoint is None:
        return new_record(setup)
    step, record = step_of(checkpoint), replace(record_of(earlier, setup), train_checksum=setup.checksum("train"))
    record.rescored_at = min(record.rescored_at, step)
    record.rescored = [line for line in record.rescored if line["step"] <= step]
    if isinstance(named := setup.values.get("resume_from_checkpoint"), str):
        record.started_from = str(Path(named).resolve())
    if "forced_bos_token" in keys.changed_keys(earlier.config or {}, setup.values):
        record.generation_defaults = None
    weights = {**{at: path for at, path in earlier.checkpoints.items() if at < step}, step: checkpoint}
    return with_comparable_scores(record, setup, earlier, weights)


def _note_inputs(saved: ModelRecord, setup: Setup) -> None:
    vars(saved).update({key: getattr(setup.job, key) for key in MODEL_INPUT})
    saved.corpora = ways_to_ask(setup.values) or saved.corpora


def _show_first_row(setup: Setup) -> None:
    """Of the first corpus with each prefix."""
    by_prefix = {
        corpus.keys["source_prefix"]: (name, corpus) for name, corpus in reversed(setup.sources["train"].items())
    }
    for name, corpus in reversed(by_prefix.values()):
        text = with_trained_part_marked(corpus.dataset[0], setup.tokenizer)
        title = f"The first training row{f' of {name}' if name else ''}. The loss covers what is in [[ ]]:"
        get_logger().info("\n".join([title, *(f"  {printable(line)}" for line in text.split("\n"))]))


def _save_model(trainer: JobTrainer, setup: Setup, saved: ModelRecord) -> None:
    _note_inputs(saved, setup)
    with setup.folder.saving_model(saved) as staged:
        trainer.save_model(str(staged), _internal_call=True)
        if setup.args.should_save:
            save_spellings(setup.tokenizer, staged)


def _open_model(setup: Setup, plan: Plan, earlier: EarlierRun) -> tuple[JobTrainer, int, ModelRecord | None]:
    """The model of a run that is not to be trained, brought in line with today's keys."""
    record, finished, weights = record_of(earlier, setup), earlier.finished, dict(earlier.checkpoints)
    if finished is None:
        step, _ = choose_step(record, setup, earlier, weights)
        warn(f"The run in {earlier.path} has not finished and has saved no model. Scoring {weights[step]}.")
        return JobTrainer(setup, weights[step], record.generation_defaults), step, None
    saved = replace(finished)
    weights |= {saved.step: earlier.path} if earlier.intact else {}
    if plan.chooses_again:
        record = with_comparable_scores(record, setup, earlier, weights)
        saved.step, saved.chosen_by = choose_step(record, setup, earlier, weights)
    trainer = JobTrainer(setup, weights[saved.step], record.generation_defaults)
    setup.folder.record = record
    record.generation_defaults = explicit_generation_options(trainer.base.generation_config)
    config = _config_after_scoring(setup, plan, earlier)
    if lost := [name for name in saved.files or ["tokenizer_config.json"] if not (earlier.path / name).exists()]:
        warn(f"{earlier.path} has lost {', '.join(lost)}. The model is saved again.")
    if weights[saved.step] != earlier.path or setup.backend.gather(lost)[0]:
        _save_model(trainer, setup, saved)
    elif setup.args.should_save:
        _update_model_files(trainer, setup, earlier, saved)
    if plan.chooses_again and saved.chosen_by and setup.args.should_save:
        best = rounded(record.comparable_evaluations(earlier.history)[saved.step], setup.args.metric_digits)
        RunFiles(earlier.path).set_best(best)
    _store(setup, config, record)
    return trainer, saved.step, saved


def _config_after_scoring(setup: Setup, plan: Plan, earlier: EarlierRun) -> Values:
    """Training's keys stay as they were used, and scoring's become today's."""
    config, today = earlier.config or setup.values, setup.values
    effects = [Effect.SCORING, *([Effect.SELECTION] if plan.chooses_again else [])]
    if "train" in setup.sources:
        effects += [Effect.HARMLESS, Effect.READING]
        config = {key: value for key, value in config.items() if not with_effect([key], *effects)}
    config = {
        **config,
        **{key: today[key] for key in with_effect(today, *effects)},
        "output_dir": setup.args.output_dir,
    }
    own = for_other_data(config)
    config = {key: value for key, value in config.items() if key not in own} | {
        key: today[key] for key in own & {*today}
    }
    if "train" in setup.sources and setup.job.model_name_or_path != str(earlier.path):
        config["model_name_or_path"] = today["model_name_or_path"]
    if plan.chooses_again:
        config["load_best_model_at_end"] = setup.keeps_best
    return config


def _update_model_files(trainer: JobTrainer, setup: Setup, earlier: EarlierRun, saved: ModelRecord) -> None:
    """The saved model generates as it was last scored. Scores that were made in another way are set aside."""
    folder = earlier.path
    if set(keys.changed_keys(earlier.config or {}, setup.values)) & set(keys.GENERATION):
        archive = RunArchive(folder)
        archive.move(layout.find(folder, *layout.SCORES, layout.ALL_RESULTS))
        archive.copy(layout.find(folder, "generation_config.json", layout.CONFIG))
        get_logger().info(
            f"The generation options have changed. The earlier ones and their scores are in {archive.path}."
        )
    if setup.args.predict_with_generate and (config := trainer.generation_config_to_save()):
        replace_file(folder / "generation_config.json", [config.to_json_string()])
    _note_inputs(saved, setup)
    saved.write(folder)
