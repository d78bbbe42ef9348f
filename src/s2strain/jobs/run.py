"""``run_job``: from a config to a finished folder."""

import copy
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from transformers import set_seed
from transformers.trainer_utils import SaveStrategy

from ..backends import decided_by_rank_zero
from ..backends.launch import launch
from ..config.keys import Effect, Values
from ..errors import InputError, UserError
from ..key_table import key_types, storable, with_effect
from ..logs import get_logger, warn, without_bars_in_logs
from ..models.kinds import Kind
from ..models.token_rows import trained_tokens
from ..runs import layout
from ..runs.lock import check_not_in_use
from ..runs.model_files import foreign_config
from ..runs.records import JobRecord, ModelRecord
from ..runs.resuming import choose_checkpoint
from ..runs.stored_run import StoredRun
from ..runs.trained_rows import write_trained_rows
from ..training.patience import should_stop
from ..types import LogLine
from ..upstream.internals import explicit_generation_options
from .config_file import Config, load_config, save_config
from .inheritance import complete_config, output_dir, stand_in_for_base
from .plan import RerunPlan, plan_rerun
from .reopening import keys_changed_since, open_finished, open_unfinished
from .results import save_results, score
from .setup import JobSetup, set_up_job
from .snapshot import take_snapshots
from .summary import show_first_rows, show_model
from .trainer import JobTrainer


@dataclass(frozen=True)
class JobResult:
    """What ``run_job`` left.

    Attributes:
        folder: The run's ``output_dir``, which ``Predictor.from_pretrained`` and ``export_model`` take.
        scores: The model's on the validation and test data, as in ``eval_bleu`` and ``test_bleu``.
        step: Whose weights were scored; ``None`` if they are no run's.
    """

    folder: Path
    scores: LogLine
    step: int | None


def run_job(config: Config, /, **overrides: object) -> JobResult:
    """Does all that ``s2strain train`` does: trains or resumes, saves the best model, and scores it.

    Under ``torchrun``, every rank calls it and gets the same result.

    Args:
        config: A YAML or JSON file, or a mapping of its keys.
        overrides: Keys that win over the config's. ``None`` unsets one.

    Raises:
        UserError: The config, the data or the folder cannot be used. It is also a ``ValueError`` or an ``OSError``.
    """
    return run_config(load_config(config, key_types().read_mapping(overrides, "run_job")))


def run_config(given: Values) -> JobResult:
    if not given.get("xla_launch"):
        return _run(given)
    # So that a mistake is named once, and not by every rank.
    complete_config(given)
    launch(_run_as_rank, given)
    results = StoredRun(output_dir(given)).results("all")
    scores = {key: value for key, value in results.items() if key.startswith(("eval_", "test_"))}
    numbers = {key: value for key, value in scores.items() if not isinstance(value, dict)}
    return JobResult(output_dir(given), numbers, results.get("step"))


def _run_as_rank(index: int, given: Values) -> None:
    try:
        # Ranks may be threads, which get the same object.
        _run(copy.deepcopy(given))
    except UserError as error:
        sys.exit(f"s2strain: {error}")


def _run(given: Values) -> JobResult:
    with without_bars_in_logs():
        config = complete_config(given)
        # Of several ranks, a slow one could meet its own job's lock.
        if os.environ.get("WORLD_SIZE", "1") == "1" and not config.run.xla_launch:
            check_not_in_use(output_dir(given))
        setup = set_up_job(config, stand_in_for_base(config))
        with setup.folder.lock.held():
            return _carry_out(setup, _plan(setup, given))


def _plan(setup: JobSetup, given: Values) -> RerunPlan:
    # On every rank before any waits for rank 0, and so that a bad row ends the job before any work is spent.
    setup.datasets  # noqa: B018
    named = given.get("resume_from_checkpoint")
    if isinstance(named, str) and setup.has_training_data:
        choose_checkpoint(setup.folder.path, named, setup.backend)
    plan = decided_by_rank_zero(setup.backend, lambda: plan_rerun(*take_snapshots(setup, given)))
    in_the_way = foreign_config(setup.folder.path)
    if plan.trains and in_the_way and not setup.spec.is_adapter:
        raise InputError(f"{in_the_way} is no model's, and the model needs that name. Rename it, or move it away.")
    if plan.warning:
        warn(plan.warning)
    if plan.note:
        get_logger().info(plan.note)
    return plan


def _carry_out(setup: JobSetup, plan: RerunPlan) -> JobResult:
    saved: ModelRecord | None = None
    step: int | None = None
    if plan.trains:
        trainer = _train(setup, plan)
        saved = trainer.outcome
    elif plan.earlier is None:
        trainer = JobTrainer(setup)
    elif plan.earlier.finished is None:
        trainer, step = open_unfinished(setup, plan.earlier)
    else:
        trainer = open_finished(setup, plan, plan.earlier, plan.earlier.finished)
        saved = trainer.outcome
    if saved is not None:
        step = saved.step
    scores = score(trainer, setup, step)
    if saved is not None and trainer.is_world_process_zero():
        show_model(setup, saved)
    if saved is not None and setup.args.push_to_hub:
        trainer.push_to_hub(commit_message="Model save")
    get_logger().info(f"Everything is in {setup.args.output_dir}.")
    return JobResult(setup.folder.path, scores, step)


def _train(setup: JobSetup, plan: RerunPlan) -> JobTrainer:
    args = setup.args
    earlier = plan.earlier.record if plan.earlier else JobRecord()
    changed = keys_changed_since(plan.earlier, setup) if plan.earlier else []
    # Without checkpoints the best weights would be gone by the end, so they get one until then.
    is_temporary = False
    if args.load_best_model_at_end and args.save_strategy == "no":
        is_temporary = plan.earlier is None or (earlier.config or {}).get("save_strategy") == "no"
        args.save_strategy = SaveStrategy.BEST
        args.save_total_limit = 1 if is_temporary else None
    setup.findings.report()
    # Before a fresh start moves the folder's own aside.
    setup.trained_rows  # noqa: B018
    if setup.kind is Kind.CHAT:
        show_first_rows(setup)
    set_seed(args.seed)
    trainer = JobTrainer(setup, None, None if "forced_bos_token" in changed else earlier.generation_defaults)
    trainer.scoring_keys_changed = bool(with_effect(changed, Effect.SCORING))
    setup.folder.job = _job_record(setup, plan, earlier, trainer)
    trainer.listener.on_begin = lambda: _store(setup, trainer)
    checkpoint = None
    if plan.resume:
        checkpoint = choose_checkpoint(setup.folder.path, plan.resume, setup.backend)
        get_logger().info(f"Resuming from {checkpoint}.")
    save_results(setup, "train", trainer.train(checkpoint).metrics)
    patience = trainer.patience
    if patience is not None and should_stop(patience) and trainer.state.global_step < trainer.state.max_steps:
        trainer.outcome = trainer.outcome.updated({"spent_patience": patience.early_stopping_patience_counter})
    trainer.publish()
    if is_temporary:
        setup.folder.saver.remove_all()
    return trainer


def _job_record(setup: JobSetup, plan: RerunPlan, earlier: JobRecord, trainer: JobTrainer) -> JobRecord:
    values = setup.config.values
    named = values.get("resume_from_checkpoint")
    has_begun = earlier.train_checksum or earlier.base_checksum
    return JobRecord(
        config=storable(values),
        handed_on={key: values[key] for key in sorted(setup.config.handed_on)},
        # Once there is a checkpoint, the run's own weights may stand in for the base.
        base_checksum=earlier.base_checksum if has_begun else setup.base_checksum,
        teacher_checksum=setup.teacher_checksum,
        train_checksum=setup.checksum("train"),
        started_from=str(Path(named).resolve()) if plan.resume and isinstance(named, str) else earlier.started_from,
        choices=setup.choices(trained_tokens(trainer.model)),
        takes_audio=setup.kind is Kind.SPEECH,
    )


def _store(setup: JobSetup, trainer: JobTrainer) -> None:
    """Only once training has begun has upstream brought the generation config in line with the tokenizer."""
    folder = setup.folder
    defaults = explicit_generation_options(trainer.base.generation_config)
    folder.record = folder.record.updated({"generation_defaults": defaults})
    if setup.args.should_save:
        folder.record.write(folder.path)
        save_config(storable(setup.config.values), folder.path / layout.CONFIG)
        setup.findings.save_dropped(folder.path)
        if setup.trained_rows is not None:
            write_trained_rows(folder.path, setup.trained_rows)
