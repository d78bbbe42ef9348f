"""What ``s2strain train`` is to do, given what its folder holds. Refusals are raised here, before any file changes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ..checkpoints import layout
from ..checkpoints.layout import find, list_checkpoints, step_of
from ..checkpoints.records import RunRecord
from ..checkpoints.run_folder import RunFolder
from ..logs import get_logger, warn
from ..state import TrainerState
from . import keys
from .config import Values, load_config
from .earlier import EarlierRun, stored_config
from .keys import Effect, changed_keys, value_of, with_effect
from .setup import Setup

_AFRESH = "Choose another output_dir, or pass --resume_from_checkpoint false to move that run aside and start again."
_SCHEDULES_WITH_STATE = {"reduce_lr_on_plateau", "greedy"}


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
        if not overridden and (record is None or written in (None, record.output_dir)):
            values["output_dir"] = str(folder)
            # Release 0.1.0 stored this flag too, which would start the run afresh at each use.
            if not any("resume_from_checkpoint" in flag.replace("-", "_") for flag in flags):
                values.pop("resume_from_checkpoint", None)
    return values


def with_settings_of_run(values: Values) -> Values:
    """Without training, the keys that say how to load the run's model and how it generates default to the run's."""
    trains = values.get("do_train") is not False and any(map(values.get, ("train_file", "dataset_name", "demo_data")))
    stored = None if trains else stored_config(Path(values.get("output_dir") or "trainer_output"))
    inherited = {
        *("model_name_or_path", "tokenizer_name", "model_revision", "lora_r", "lora_alpha", "lora_target_modules"),
        *(
            "forced_bos_token",
            "metrics",
            "metric_for_best_model",
            "greater_is_better",
            "load_best_model_at_end",
            "use_stemmer",
            "val_max_target_length",
            *keys.MODEL_INPUT,
        ),
        # A length limit in one key would hide a new one in another.
        *(
            ("generation_num_beams",)
            if {"generation_config", "val_max_target_length"} & set(values)
            else keys.GENERATION
        ),
    }
    if "metrics" in values:
        inherited -= {"metric_for_best_model", "greater_is_better"}
    if "metric_for_best_model" in values:
        inherited -= {"load_best_model_at_end", "greater_is_better"}
    return {**{key: value for key, value in (stored or {}).items() if key in inherited}, **values}


def plan_run(setup: Setup, given: Values) -> Plan:
    """``given`` is the config without the command line's defaults."""
    folder, asked = setup.folder, given.get("resume_from_checkpoint")
    if "train" not in setup.sources:
        return _plan_scoring(setup, given, EarlierRun.read(folder))
    if asked is False:
        return _plan_new_run(setup)
    earlier, checkpoint = EarlierRun.read(folder), None
    if isinstance(asked, str) and not (earlier.checkpoints and _started_from(earlier, asked)):
        checkpoint = Path(asked)
        if not folder.holds(checkpoint):
            source = EarlierRun.read(RunFolder(checkpoint.absolute().parent, setup.args, setup.backend))
            _check_changes(setup, source, checkpoint, consent=True)
            return Plan(True, source, checkpoint)
    if checkpoint is None and earlier.finished is not None and not _is_longer(setup, earlier):
        return _plan_finished(setup, given, earlier, consent=bool(asked))
    if not asked and earlier.finished is None and not list_checkpoints(folder.path):
        return _plan_new_run(setup)
    if earlier.config is None and not asked:
        raise ValueError(
            f"{folder.path} holds checkpoints of a run with no saved config. Choose another output_dir, or pass "
            "--resume_from_checkpoint true to continue that run, or false to move it aside and start again."
        )
    _check_changes(setup, earlier, checkpoint, consent=bool(asked))
    return Plan(True, earlier, checkpoint or _checkpoint_to_continue(setup, earlier))


def _started_from(earlier: EarlierRun, checkpoint: str) -> bool:
    return earlier.record is not None and earlier.record.started_from == str(Path(checkpoint).resolve())


def _plan_new_run(setup: Setup) -> Plan:
    model = Path(setup.job.model_name_or_path).resolve()
    if model in (path.resolve() for path in list_checkpoints(setup.folder.path)):
        raise ValueError(
            f"model_name_or_path is a checkpoint in {setup.folder.path}, which a new run there would move aside. "
            "Choose another output_dir."
        )
    return Plan(trains=True)


def _plan_scoring(setup: Setup, given: Values, earlier: EarlierRun) -> Plan:
    path = earlier.path
    names_folder = Path(setup.job.model_name_or_path).resolve() == path.resolve()
    if earlier.config is None:
        if not names_folder and (find(path, *layout.WEIGHTS) or earlier.checkpoints):
            raise ValueError(
                f"{path} holds another model than {setup.job.model_name_or_path}, and the scores would be taken for "
                f"that one's. Choose another output_dir, or pass --model_name_or_path {path}."
            )
        return Plan(trains=False)
    changed = [key for key in changed_keys(earlier.config, setup.values) if key in given]
    changed = with_effect(changed, Effect.FIXED, Effect.BATCHES, Effect.TUNING)
    # These say where scoring runs, as well as where training did.
    placement = {"fsdp", "fsdp_config", "deepspeed", "bf16", "fp16", "tf32", "xla_spmd", "xla_buckets"}
    if changed := [
        key for key in changed if key not in placement and not (names_folder and key == "model_name_or_path")
    ]:
        raise ValueError(
            f"{path} holds a run with {_describe(changed, earlier.config, setup.values)}. To score with that change, "
            "choose another output_dir, and name the model with model_name_or_path."
        )
    if earlier.finished is None and not earlier.checkpoints:
        raise ValueError(f"The run in {path} stopped before it saved any weights, so there is nothing to score.")
    if earlier.finished is not None:
        _check_saved_model(earlier)
    return Plan(False, earlier, chooses_again=_selection_changed(given, earlier))


def _plan_finished(setup: Setup, given: Values, earlier: EarlierRun, consent: bool) -> Plan:
    assert earlier.finished is not None
    if changed := _training_changes(setup, earlier, None, consent):
        raise ValueError(
            f"{earlier.path} holds a run that finished at step {earlier.finished.last_step} with "
            f"{_describe(changed, earlier.config or {}, setup.values)}. {_AFRESH}"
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
        raise ValueError(f"The weights in {earlier.path} {fault}, and step {step} has no checkpoint. {_AFRESH}")
    warn(f"The weights in {earlier.path} {fault}. They will be saved again from {earlier.checkpoints[step]}.")


def _selection_changed(given: Values, earlier: EarlierRun) -> bool:
    """Only a key that is written out replaces a finished model: a default that follows another key does not."""
    return earlier.finished is not None and any(
        given[key] is not None and given[key] != value_of(earlier.config or {}, key)
        for key in with_effect(given, Effect.SELECTION)
    )


def _is_longer(setup: Setup, earlier: EarlierRun) -> bool:
    assert earlier.finished is not None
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
        raise ValueError(
            f"{key} is {getattr(args, key):g}, but the run in {setup.folder.path} has already done {done:g}. {_AFRESH}"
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
        raise ValueError(f"No valid checkpoint found in output directory ({earlier.path}). {_AFRESH}")
    state = TrainerState.load_from_json(str(earlier.checkpoints[max(earlier.checkpoints)] / layout.TRAINER_STATE))
    if with_effect(changed_keys(earlier.config or {}, setup.values), Effect.LENGTH):
        _steps_left(setup, state.global_step, state.epoch)
    return None


def _refuse_to_extend(earlier: EarlierRun, last: int) -> NoReturn:
    newest = earlier.checkpoints.get(max(earlier.checkpoints, default=0))
    raise ValueError(
        f"The run in {earlier.path} cannot go on from step {last}, where it finished: that step has no checkpoint. "
        f"Train its model further with --model_name_or_path {earlier.path} and another output_dir"
        + (f", or go back to step {step_of(newest)} with --resume_from_checkpoint {newest}." if newest else ".")
    )


def _training_changes(setup: Setup, earlier: EarlierRun, checkpoint: Path | None, consent: bool) -> list[str]:
    if earlier.config is None:
        return []
    changed = changed_keys(earlier.config, setup.values)
    if "model_name_or_path" in changed and consent:
        # The run's own weights are what is loaded, if it names them or if its base model has moved.
        model, before = Path(setup.job.model_name_or_path).resolve(), Path(earlier.config["model_name_or_path"])
        own = model in (earlier.path.resolve(), checkpoint and checkpoint.resolve())
        if own or (before.is_absolute() and not before.exists()):
            changed.remove("model_name_or_path")
    found = with_effect(changed, Effect.FIXED, Effect.BATCHES, Effect.TUNING)
    if earlier.record is None or earlier.record.train_checksum is None:
        return found + with_effect(changed, Effect.READING)
    if earlier.record.train_checksum == setup.checksum("train") or set(found) & set(keys.MODEL_INPUT):
        return found
    return found + (with_effect(changed, Effect.READING) or ["train_file"])


def _check_changes(setup: Setup, earlier: EarlierRun, checkpoint: Path | None, consent: bool) -> None:
    changed, before, now = _training_changes(setup, earlier, checkpoint, consent), earlier.config or {}, setup.values
    fixed = set(with_effect(changed, Effect.FIXED))
    # These restore their own settings with their state.
    if setup.args.deepspeed:
        fixed |= {*keys.OPTIMIZER, "warmup_steps", "warmup_ratio", "lr_scheduler_type", "lr_scheduler_kwargs"}
    if {value_of(values, "lr_scheduler_type") for values in (before, now)} & _SCHEDULES_WITH_STATE:
        fixed |= {"lr_scheduler_type", "lr_scheduler_kwargs"}
    if now.get("data_seed") is not None:
        fixed.add("seed")
    if refused := [key for key in changed if key in fixed]:
        raise ValueError(
            f"{earlier.path} holds a run with {_describe(refused, before, now)}, which a resume cannot change. "
            + _AFRESH
        )
    moves_data = with_effect(changed, Effect.BATCHES, Effect.READING)
    if changed and not (consent and (setup.args.ignore_data_skip or not moves_data)):
        extra = " --ignore_data_skip, which starts the epoch again," if moves_data else ""
        raise ValueError(
            f"{earlier.path} holds a run with {_describe(changed, before, now)}. Pass --resume_from_checkpoint true"
            f"{extra} to go on with that change. Or {_AFRESH[0].lower()}{_AFRESH[1:]}"
        )


def _describe(changed: list[str], before: Values, now: Values) -> str:
    def one(key: str) -> str:
        old, new = value_of(before, key), value_of(now, key)
        return "other training rows" if old == new else f"another {key} ({old!r}, now {new!r})"

    return " and ".join(map(one, changed))
