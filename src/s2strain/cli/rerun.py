"""What ``s2strain train`` is to do, given what its folder holds. Refusals are raised here, before any file changes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ..errors import InputError
from ..logs import get_logger, warn
from ..runs import layout
from ..runs.layout import find, list_checkpoints, step_of
from ..runs.records import MODEL_INPUT, InputRecord, RunRecord
from ..runs.run_folder import RunFolder
from ..state import TrainerState
from . import keys
from .changes import AFRESH, check_changes, describe, real_changes, training_changes
from .config import load_config
from .earlier import EarlierRun, stored_config
from .keys import Effect, changed_keys, value_of, with_effect
from .setup import Setup
from .values import Values


@dataclass
class Plan:
    """
    Args:
        earlier: The run that this command continues or scores; ``None`` for a new one.
        checkpoint: Where training goes on from.
        chooses_again: Whether a finished run's model is to be chosen again.
    """

    trains: bool
    earlier: EarlierRun | None = None
    checkpoint: Path | None = None
    chooses_again: bool = False


def load_run_config(path: str, flags: list[str]) -> Values:
    """A run's own resolved config means the folder that it lies in, wherever that has been moved or copied to."""
    values, folder = load_config(path, flags), Path(path).parent
    if Path(path).name == layout.CONFIG and find(folder, layout.RUN_RECORD, layout.HISTORY):
        record, written = RunRecord.read(folder), load_config(path, []).get("output_dir")
        overridden = any(flag.replace("-", "_").split("=")[0] == "__output_dir" for flag in flags)
        if not overridden and (record is None or written in (None, record.config.get("output_dir"))):
            values["output_dir"] = str(folder)
            # Release 0.1.0 stored this flag too, which would start the run afresh at each use.
            if not any("resume_from_checkpoint" in flag.replace("-", "_") for flag in flags):
                values.pop("resume_from_checkpoint", None)
    return values


def with_settings_of_run(values: Values) -> Values:
    """Without training, the keys that say how to load the run's model and how it generates default to the run's."""
    trains = values.get("do_train") is not False and any(
        map(values.get, ("train_file", "train_sets", "dataset_name", "demo_data"))
    )
    folder = Path(values.get("output_dir") or "trainer_output")
    stored = None if trains else stored_config(folder)
    if not (trains or stored) and (scripts := InputRecord.read(folder)) is not None:
        stored = dict(scripts.keys)
    inherited = {
        *keys.MODEL_IDENTITY,
        *MODEL_INPUT,
        *keys.GENERATION,
        *keys.with_effect(keys.EFFECTS, Effect.SELECTION),
    }
    inherited |= {"forced_bos_token", "label_smoothing_factor", "val_max_target_length"}
    inherited |= {"metrics", "use_stemmer", "confidence", "whisper_normalizer"}

    # A length limit in one key would hide a new one in another.
    if {"generation_config", "val_max_target_length"} & set(values):
        inherited -= {"generation_config", "generation_max_length"}
    if "metrics" in values:
        inherited -= {"metric_for_best_model", "greater_is_better"}
    if "metric_for_best_model" in values:
        inherited -= {"load_best_model_at_end", "greater_is_better"}
    # They say how the model is to be asked.
    corpora = {"train_sets": stored["train_sets"], "do_train": False} if stored and stored.get("train_sets") else {}
    own = {key: value for key, value in (stored or {}).items() if key in inherited}
    return {**own, **({} if values.get("train_file") else corpora), **values}


def stand_in_for_base(values: Values) -> Path | None:
    """A fully fine-tuned run has all that it needs, if the folder that its model came from is gone."""
    folder = Path(values.get("output_dir") or "trainer_output")
    if values.get("resume_from_checkpoint") is False or (record := RunRecord.read(folder)) is None:
        return None
    name = record.config["model_name_or_path"]
    if record.base_checksum is None or values.get("model_name_or_path") != name or Path(name).exists():
        return None
    return next((path for path in (folder, *reversed(list_checkpoints(folder))) if find(path, "config.json")), None)


def plan_run(setup: Setup, given: Values) -> Plan:
    """``given`` is the config without the command line's defaults."""
    folder, asked = setup.folder, given.get("resume_from_checkpoint")
    if "train" not in setup.sources:
        return _plan_scoring(setup, given, EarlierRun.read(folder))
    if asked is False:
        return _plan_new_run(setup)
    earlier, checkpoint = EarlierRun.read(folder), None
    if isinstance(asked, str) and not _is_repeated(setup, earlier, asked):
        checkpoint = Path(asked)
        if not folder.holds(checkpoint):
            source = EarlierRun.read(RunFolder(checkpoint.absolute().parent, setup.args, setup.backend))
            check_changes(setup, source, checkpoint, consent=True)
            return Plan(True, source, checkpoint)
    if checkpoint is None and earlier.finished is not None and earlier.config and not _is_longer(setup, earlier):
        return _plan_finished(setup, given, earlier, consent=bool(asked))
    if not asked and earlier.finished is None and not list_checkpoints(folder.path):
        return _plan_new_run(setup)
    if earlier.config is None and not asked:
        raise InputError(
            f"{folder.path} holds a run with no saved config. Choose another output_dir, or pass "
            "--resume_from_checkpoint true to continue that run, or false to move it aside and start again."
        )
    check_changes(setup, earlier, checkpoint, consent=bool(asked))
    return Plan(True, earlier, checkpoint or _checkpoint_to_continue(setup, earlier))


def _is_repeated(setup: Setup, earlier: EarlierRun, checkpoint: str) -> bool:
    """Whether the run has gone on from this checkpoint already, with these keys."""
    if earlier.record is None or earlier.record.started_from != str(Path(checkpoint).resolve()):
        return False
    changed = changed_keys(earlier.record.config, setup.values)
    return bool(earlier.checkpoints) and not with_effect(changed, Effect.TUNING, Effect.BATCHES, Effect.READING)


def _plan_new_run(setup: Setup) -> Plan:
    spec = setup.spec
    moved = list_checkpoints(setup.folder.path)
    # An adapter needs its base model for good.
    moved += [setup.folder.path] if spec.lora_r is not None or spec.lora_folder else []
    if Path(spec.base_name).resolve() in (path.resolve() for path in moved):
        raise InputError(
            f"The model to start from lies in {setup.folder.path}, and a new run there would move it aside. "
            "Choose another output_dir."
        )
    if (teacher := setup.job.teacher) and Path(teacher).resolve() in (
        path.resolve() for path in (*moved, setup.folder.path)
    ):
        raise InputError(
            f"The teacher lies in {setup.folder.path}, and a new run there would move it aside. "
            "Choose another output_dir."
        )
    return Plan(trains=True)


def _plan_scoring(setup: Setup, given: Values, earlier: EarlierRun) -> Plan:
    path = earlier.path
    names_folder = Path(setup.job.model_name_or_path).resolve() == path.resolve()
    if earlier.config is None:
        if not names_folder and (find(path, *layout.WEIGHTS) or earlier.checkpoints):
            raise InputError(
                f"{path} holds another model than {setup.job.model_name_or_path}, and the scores would be taken for "
                f"that one's. Choose another output_dir, or pass --model_name_or_path {path}."
            )
        return Plan(trains=False)
    if isinstance(named := given.get("resume_from_checkpoint"), str) and not _is_repeated(setup, earlier, named):
        raise InputError(
            f"Without training, resume_from_checkpoint has no use. To score {named}, pass it as model_name_or_path, "
            "with another output_dir."
        )
    scored_with = {*keys.MODEL_IDENTITY, *MODEL_INPUT, "forced_bos_token", "label_smoothing_factor"}
    if changed := [key for key in real_changes(setup, earlier, [path]) if key in given and key in scored_with]:
        raise InputError(
            f"{path} holds a run with {describe(changed, earlier.config, setup.values)}. To score with that change, "
            "choose another output_dir, and name the model with model_name_or_path."
        )
    if earlier.finished is None and not earlier.checkpoints:
        raise InputError(f"The run in {path} stopped before it saved any weights, so there is nothing to score.")
    if earlier.finished is not None:
        _check_saved_model(earlier)
    if _selection_changed(given, earlier):
        get_logger().info("Scoring the saved model. To choose another step's, run without do_train: false.")
    return Plan(False, earlier)


def _plan_finished(setup: Setup, given: Values, earlier: EarlierRun, consent: bool) -> Plan:
    assert earlier.finished is not None
    if changed := training_changes(setup, earlier, None, consent):
        raise InputError(
            f"{earlier.path} holds a run that finished at step {earlier.finished.last_step} with "
            f"{describe(changed, earlier.config or {}, setup.values)}. {AFRESH}"
            + (
                ""
                if with_effect(changed, Effect.FIXED)
                else " To train on with that change, make the run longer and pass --resume_from_checkpoint true."
            )
        )
    _check_saved_model(earlier)
    get_logger().info(
        f"The run in {earlier.path} finished at step {earlier.finished.last_step}; nothing is left to train."
    )
    return Plan(False, earlier, chooses_again=_selection_changed(given, earlier))


def _check_saved_model(earlier: EarlierRun) -> None:
    assert earlier.finished is not None
    if earlier.intact:
        return
    step = earlier.finished.step
    fault = "are not the ones that the run saved" if find(earlier.path, *layout.WEIGHTS) else "are gone"
    if step not in earlier.checkpoints:
        raise InputError(f"The weights in {earlier.path} {fault}, and step {step} has no whole checkpoint. {AFRESH}")
    warn(f"The weights in {earlier.path} {fault}. They will be saved again from {earlier.checkpoints[step]}.")


def _selection_changed(given: Values, earlier: EarlierRun) -> bool:
    """Only a key that is written out replaces a finished model: a default that follows another key does not."""
    return earlier.finished is not None and any(
        given[key] is not None and given[key] != value_of(earlier.config or {}, key)
        for key in with_effect(given, Effect.SELECTION)
    )


def _is_longer(setup: Setup, earlier: EarlierRun) -> bool:
    assert earlier.finished is not None
    spent, patience = earlier.finished.spent_patience, setup.job.early_stopping_patience
    if spent and patience and patience <= spent:
        return False
    if not with_effect(changed_keys(earlier.config or {}, setup.values), Effect.LENGTH):
        return False
    return _steps_left(setup, earlier.finished.last_step, earlier.finished.epoch)


def _steps_left(setup: Setup, step: int, epoch: float) -> bool:
    """Whether a run at ``step`` has steps left. Refuses a length that it has passed."""
    args = setup.args
    key, done, one_step = ("max_steps", step, 1) if args.max_steps > 0 else ("num_train_epochs", epoch, epoch / step)
    # The log rounds the epoch.
    left = (getattr(args, key) - done) / one_step
    if left < -0.99:
        raise InputError(
            f"{key} is {getattr(args, key):g}, but the run in {setup.folder.path} has already done {done:g}. {AFRESH}"
        )
    return left > 0.01


def _checkpoint_to_continue(setup: Setup, earlier: EarlierRun) -> Path | None:
    """``None`` leaves it to the folder, which says what it passes over."""
    if earlier.finished is not None:
        last = earlier.finished.last_step
        if last not in earlier.checkpoints:
            _refuse_to_extend(earlier, last)
        return earlier.checkpoints[last]
    if not earlier.checkpoints:
        raise InputError(f"No valid checkpoint found in output directory ({earlier.path}). {AFRESH}")
    state = TrainerState.load_from_json(str(earlier.checkpoints[max(earlier.checkpoints)] / layout.TRAINER_STATE))
    if with_effect(changed_keys(earlier.config or {}, setup.values), Effect.LENGTH):
        _steps_left(setup, state.global_step, state.epoch)
    return None


def _refuse_to_extend(earlier: EarlierRun, last: int) -> NoReturn:
    newest = earlier.checkpoints.get(max(earlier.checkpoints, default=0))
    raise InputError(
        f"The run in {earlier.path} cannot go on from step {last}, its last: that step has no whole checkpoint. "
        f"Train its model further with --model_name_or_path {earlier.path} and another output_dir"
        + (f", or go back to step {step_of(newest)} with --resume_from_checkpoint {newest}." if newest else ".")
    )
