"""Which changes between a folder's run and today's config matter, and whether a resume can follow them."""

from collections.abc import Collection
from pathlib import Path

from ..config.keys import Effect, Trait
from ..config.training import OPTIMIZER_KEYS, SCHEDULE_KEYS
from ..errors import InputError
from ..key_table import with_effect, with_trait
from .snapshot import JobRequest, RunSnapshot

AFRESH = "Choose another output_dir, or pass --resume_from_checkpoint false to move that run aside and start again."
_SCHEDULES_WITH_STATE = ("reduce_lr_on_plateau", "greedy")


def changed_keys(run: RunSnapshot, request: JobRequest) -> list[str]:
    return [] if run.settings is None else run.settings.changed_keys(request.settings)


def real_changes(run: RunSnapshot, request: JobRequest, own_weights: Collection[Path]) -> list[str]:
    """The keys that differ. The model does not, if it is the same weights elsewhere or one of ``own_weights``."""
    if run.settings is None:
        return []
    changed = set(changed_keys(run, request)) - run.settings.config.keys_for_other_data
    model = request.settings.config.model
    base = run.record.base_checksum
    if base and model.lora_r is not None and request.base_checksum != base:
        raise InputError(
            f"The adapter in {run.path} was trained on other weights than {model.model_name_or_path} holds "
            f"now. Name the folder with the original ones as model_name_or_path. {AFRESH}"
        )
    if request.settings.folders.get("model_name_or_path") in own_weights or (base and request.base_checksum == base):
        changed.discard("model_name_or_path")
    if run.record.teacher_checksum and request.teacher_checksum:
        changed.discard("teacher")
        if request.teacher_checksum != run.record.teacher_checksum:
            changed.add("teacher")
    return sorted(changed)


def training_changes(run: RunSnapshot, request: JobRequest, consent: bool) -> list[str]:
    own_weights = [run.occupied[0]] if consent else []
    if request.named is not None:
        own_weights.append(request.named.real_path)
    changed = real_changes(run, request, own_weights)
    found = with_effect(changed, Effect.FIXED, Effect.BATCHES, Effect.TUNING)
    reading = with_effect(changed, Effect.READING)
    if run.record.train_checksum is None or request.train_checksum is None:
        return found + reading
    # Another prefix or length is the cause, if the rows differ too.
    explained = set(with_effect(found, Effect.BATCHES)) & set(with_trait(Trait.OF_MODEL))
    if run.record.train_checksum == request.train_checksum or explained:
        return found
    return found + (reading or ["train_file"])


def _fixed_keys(run: RunSnapshot, request: JobRequest, changed: list[str]) -> set[str]:
    fixed = set(with_effect(changed, Effect.FIXED))
    # These restore their own settings with their state.
    if request.engine_restores_optimizer:
        fixed |= {*OPTIMIZER_KEYS, *SCHEDULE_KEYS, "warmup_steps", "warmup_ratio"}
    if any(own and own["lr_scheduler_type"] in _SCHEDULES_WITH_STATE for own in (run.settings, request.settings)):
        fixed |= {*SCHEDULE_KEYS}
    if request.settings["data_seed"] is not None:
        fixed.add("seed")
    return fixed


def check_changes(run: RunSnapshot, request: JobRequest, consent: bool) -> None:
    changed = training_changes(run, request, consent)
    refused = [key for key in changed if key in _fixed_keys(run, request, changed)]
    if refused:
        raise InputError(
            f"{run.path} holds a run with {describe(refused, run, request)}, which a resume cannot change. {AFRESH}"
        )
    moves_data = _moves_data(changed)
    if not changed or (consent and (request.settings["ignore_data_skip"] or not moves_data)):
        return
    extra = ", which starts the epoch again," if moves_data else ""
    raise InputError(
        f"{run.path} holds a run with {describe(changed, run, request)}. Pass {consent_flags(changed)}"
        f"{extra} to go on with that change. Or {AFRESH[0].lower()}{AFRESH[1:]}"
    )


def _moves_data(changed: list[str]) -> bool:
    return bool(with_effect(changed, Effect.BATCHES, Effect.READING))


def consent_flags(changed: list[str]) -> str:
    return "--resume_from_checkpoint true" + (" --ignore_data_skip" if _moves_data(changed) else "")


def describe(changed: list[str], run: RunSnapshot, request: JobRequest) -> str:
    def one(key: str) -> str:
        old = run.settings and run.settings[key]
        new = request.settings[key]
        if old == new and key == "teacher":
            return f"other weights in its teacher, {new}"
        if old != new and key != "train_sets":
            return f"another {key} ({old!r}, now {new!r})"
        if "leaked" in (request.settings.config.files.filters or ()):
            return "other training rows (with filters: [leaked], they also follow the validation and test data)"
        return "other training rows"

    return " and ".join(map(one, changed))
