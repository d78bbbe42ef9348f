"""What a job is to do, given what its folder holds. Nothing here reads, writes or prints."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ..config.keys import Effect, Trait
from ..errors import InputError
from ..key_table import with_effect, with_trait
from ..runs.records import ModelRecord
from .changes import AFRESH, changed_keys, check_changes, consent_flags, describe, real_changes, training_changes
from .snapshot import JobRequest, RunSnapshot


@dataclass(frozen=True)
class RerunPlan:
    """
    Args:
        earlier: The run that this job continues or scores; ``None`` for a new one, and for a model that is no run's.
        resume: The checkpoint that training goes on from, or ``True`` for the newest whole one.
        chooses_again: Whether a finished run's model is to be chosen again.
    """

    trains: bool
    earlier: RunSnapshot | None = None
    resume: Path | bool = False
    chooses_again: bool = False
    note: str | None = None
    warning: str | None = None


def plan_rerun(run: RunSnapshot, request: JobRequest) -> RerunPlan:
    """Raises if the job must be refused."""
    asked = request.given.get("resume_from_checkpoint")
    if not request.has_training_data:
        return _scoring(run, request)
    if asked is False:
        return _new_run(run, request)
    named = None if _is_repeated(run, request) else request.named
    if named is not None and named.source is not None:
        check_changes(named.source, request, consent=True)
        return RerunPlan(True, named.source, named.path)
    if named is None and run.finished is not None and not _is_longer(run, run.finished, request):
        return _finished(run, run.finished, request, consent=bool(asked))
    if not asked and run.finished is None and len(run.occupied) == 1:
        return _new_run(run, request)
    if run.settings is None and not asked:
        raise InputError(
            f"{run.path} holds a run with no saved config. Choose another output_dir, or pass "
            "--resume_from_checkpoint true to continue that run, or false to move it aside and start again."
        )
    check_changes(run, request, consent=bool(asked))
    return RerunPlan(True, run, named.path if named else _checkpoint_to_continue(run, request))


def _is_repeated(run: RunSnapshot, request: JobRequest) -> bool:
    """Whether the run has gone on from the named checkpoint already, with these keys."""
    if request.named is None or run.record.started_from != str(request.named.real_path):
        return False
    changed = with_effect(changed_keys(run, request), Effect.TUNING, Effect.BATCHES, Effect.READING)
    return bool(run.checkpoints) and not changed


def _new_run(run: RunSnapshot, request: JobRequest) -> RerunPlan:
    # An adapter needs its base model for good.
    moved = run.occupied if request.is_adapter else run.occupied[1:]
    for name, is_moved in (
        ("model to start from", request.base_folder in moved),
        ("teacher", request.settings.folders.get("teacher") in run.occupied),
    ):
        if is_moved:
            raise InputError(
                f"The {name} lies in {run.path}, and a new run there would move it aside. Choose another output_dir."
            )
    return RerunPlan(trains=True)


def _scoring(run: RunSnapshot, request: JobRequest) -> RerunPlan:
    if run.settings is None:
        names_folder = request.settings.folders.get("model_name_or_path") == run.occupied[0]
        if not names_folder and (run.has_weights or run.checkpoints):
            raise InputError(
                f"{run.path} holds another model than {request.settings['model_name_or_path']}, and the scores would "
                f"be taken for that one's. Choose another output_dir, or pass --model_name_or_path {run.path}."
            )
        return RerunPlan(trains=False)
    if request.named is not None and not _is_repeated(run, request):
        raise InputError(
            f"Without training, resume_from_checkpoint has no use. To score {request.named.path}, pass it as "
            "model_name_or_path, with another output_dir."
        )
    binding = request.given.keys() & with_trait(Trait.OF_MODEL)
    changed = [key for key in real_changes(run, request, run.occupied[:1]) if key in binding]
    if run.finished is not None and not run.finished.differences(request.settings.config.usage):
        # A script has trained it on with the prefix that is given.
        changed = [key for key in changed if key not in run.finished.differences(run.settings.config.usage)]
    if changed:
        raise InputError(
            f"{run.path} holds a run with {describe(changed, run, request)}. To score with that change, "
            "choose another output_dir, and name the model with model_name_or_path."
        )
    _check_held_out(run, request)
    if run.finished is None:
        if not run.checkpoints:
            raise InputError(
                f"The run in {run.path} stopped before it saved any weights, so there is nothing to score."
            )
        return RerunPlan(False, run)
    note = None
    if _selection_changed(run, request):
        note = "Scoring the saved model. To choose another step's, run without do_train: false."
    return RerunPlan(False, run, note=note, warning=_check_saved_model(run, run.finished, request))


def _check_held_out(run: RunSnapshot, request: JobRequest) -> None:
    assert run.settings is not None
    wanted = request.settings.config.files.validation_size
    held = run.settings.config.files.validation_size
    is_part = wanted is not None and held is not None and wanted <= held and (wanted < 1) == (held < 1)
    if wanted is not None and not is_part:
        raise InputError(
            f"{run.path} holds a run with {describe(['validation_size'], run, request)}, so it may have trained on "
            "the rows that would be scored. Name other rows as validation_file."
        )


def _finished(run: RunSnapshot, model: ModelRecord, request: JobRequest, consent: bool) -> RerunPlan:
    changed = training_changes(run, request, consent)
    if changed:
        message = (
            f"{run.path} holds a run that finished at step {model.last_step} with "
            f"{describe(changed, run, request)}. {AFRESH}"
        )
        if not with_effect(changed, Effect.FIXED):
            flags = consent_flags(changed)
            message += f" To train on with that change, raise num_train_epochs or max_steps and pass {flags}."
        raise InputError(message)
    return RerunPlan(
        trains=False,
        earlier=run,
        chooses_again=_selection_changed(run, request),
        note=f"The run in {run.path} finished at step {model.last_step}; nothing is left to train.",
        warning=_check_saved_model(run, model, request),
    )


def _check_saved_model(run: RunSnapshot, model: ModelRecord, request: JobRequest) -> str | None:
    """Returns what to warn of."""
    assert run.settings is not None
    for key in model.differences(request.settings.config.usage):
        if key in model.differences(run.settings.config.usage):
            raise InputError(
                f"A script has trained the model in {run.path} on with another {key} ({getattr(model, key)!r}). "
                f"To score it, set that key and pass --do_train false. {AFRESH}"
            )
    if run.intact:
        return None
    fault = "are not the ones that the run saved" if run.has_weights else "are gone"
    if model.step not in run.checkpoints:
        raise InputError(f"The weights in {run.path} {fault}, and step {model.step} has no whole checkpoint. {AFRESH}")
    return f"The weights in {run.path} {fault}. They will be saved again from {run.checkpoints[model.step]}."


def _selection_changed(run: RunSnapshot, request: JobRequest) -> bool:
    """Only a key that is written out replaces a finished model: a default that follows another key does not."""
    assert run.settings is not None
    given = request.given
    return any(given[key] not in (None, run.settings[key]) for key in with_effect(given, Effect.SELECTION))


def _is_longer(run: RunSnapshot, model: ModelRecord, request: JobRequest) -> bool:
    patience = request.settings.config.run.early_stopping_patience
    if model.spent_patience and patience and patience <= model.spent_patience:
        return False
    if not with_effect(changed_keys(run, request), Effect.LENGTH):
        return False
    return _has_steps_left(run, request, model.last_step or 0, model.epoch)


def _has_steps_left(run: RunSnapshot, request: JobRequest, step: int, epoch: float) -> bool:
    """Refuses a length that the run has passed."""
    if cast(int, request.settings["max_steps"]) > 0:
        key = "max_steps"
        done: float = step
    else:
        key = "num_train_epochs"
        done = epoch
    wanted = cast(float, request.settings[key])
    # The log rounds the epoch.
    steps_left = (wanted - done) * step / done if done else 1
    if steps_left < -0.99:
        raise InputError(f"{key} is {wanted:g}, but the run in {run.path} has already done {done:g}. {AFRESH}")
    return steps_left > 0.01


def _checkpoint_to_continue(run: RunSnapshot, request: JobRequest) -> Path | bool:
    """``True`` leaves it to the trainer, which says what it passes over."""
    newest = max(run.checkpoints, default=None)
    if run.finished is None:
        if newest is None:
            raise InputError(f"No valid checkpoint found in output directory ({run.path}). {AFRESH}")
        if with_effect(changed_keys(run, request), Effect.LENGTH):
            _has_steps_left(run, request, newest, run.epoch)
        return True
    if run.finished.last_step in run.checkpoints:
        return run.checkpoints[run.finished.last_step]
    message = (
        f"The run in {run.path} cannot go on from step {run.finished.last_step}, its last: that step has no whole "
        f"checkpoint. Train its model further with --model_name_or_path {run.path} and another output_dir"
    )
    if newest is not None:
        message += f", or go back to step {newest} with --resume_from_checkpoint {run.checkpoints[newest]}"
    raise InputError(f"{message}.")
