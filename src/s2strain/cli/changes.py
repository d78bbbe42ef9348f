"""Which changes between a folder's run and today's config matter, and whether a resume can follow them."""

from pathlib import Path

from ..data.sets import for_other_data
from ..errors import InputError
from ..runs.records import MODEL_INPUT
from . import keys
from .earlier import EarlierRun
from .keys import Effect, changed_keys, value_of, with_effect
from .setup import Setup
from .values import Values

AFRESH = "Choose another output_dir, or pass --resume_from_checkpoint false to move that run aside and start again."
_SCHEDULES_WITH_STATE = {"reduce_lr_on_plateau", "greedy"}


def real_changes(setup: Setup, earlier: EarlierRun, own_weights: list[Path]) -> list[str]:
    """The keys that differ. The model does not, if it is the same weights elsewhere or one of ``own_weights``."""
    config = earlier.config or {}
    changed = [key for key in changed_keys(config, setup.values) if key not in for_other_data(config)]
    stored = earlier.record and earlier.record.base_checksum
    is_own = Path(setup.job.model_name_or_path).resolve() in (path.resolve() for path in own_weights)
    if stored and setup.job.lora_r is not None and setup.base_checksum != stored:
        raise InputError(
            f"The adapter in {earlier.path} was trained on other weights than {setup.job.model_name_or_path} holds "
            f"now. Name the folder with the original ones as model_name_or_path. {AFRESH}"
        )
    if "model_name_or_path" in changed and (is_own or (stored and setup.base_checksum == stored)):
        changed.remove("model_name_or_path")
    if earlier.record and earlier.record.teacher_checksum and setup.teacher_checksum:
        others = [key for key in changed if key != "teacher"]
        return others if setup.teacher_checksum == earlier.record.teacher_checksum else [*others, "teacher"]
    return changed


def training_changes(setup: Setup, earlier: EarlierRun, checkpoint: Path | None, consent: bool) -> list[str]:
    if earlier.config is None:
        return []
    changed = real_changes(setup, earlier, [earlier.path, *filter(None, [checkpoint])] if consent else [])
    found = with_effect(changed, Effect.FIXED, Effect.BATCHES, Effect.TUNING)
    if earlier.record is None or earlier.record.train_checksum is None:
        return found + with_effect(changed, Effect.READING)
    if earlier.record.train_checksum == setup.checksum("train") or set(found) & set(MODEL_INPUT):
        return found
    return found + (with_effect(changed, Effect.READING) or ["train_file"])


def check_changes(setup: Setup, earlier: EarlierRun, checkpoint: Path | None, consent: bool) -> None:
    changed, before, now = training_changes(setup, earlier, checkpoint, consent), earlier.config or {}, setup.values
    fixed = set(with_effect(changed, Effect.FIXED))
    # These restore their own settings with their state.
    if {"optimizer", "scheduler"} & {*getattr(setup.args.deepspeed_plugin, "deepspeed_config", ())}:
        fixed |= {*keys.OPTIMIZER, "warmup_steps", "warmup_ratio", "lr_scheduler_type", "lr_scheduler_kwargs"}
    if {value_of(values, "lr_scheduler_type") for values in (before, now)} & _SCHEDULES_WITH_STATE:
        fixed |= {"lr_scheduler_type", "lr_scheduler_kwargs"}
    if now.get("data_seed") is not None:
        fixed.add("seed")
    if refused := [key for key in changed if key in fixed]:
        raise InputError(
            f"{earlier.path} holds a run with {describe(refused, before, now)}, which a resume cannot change. " + AFRESH
        )
    moves_data = with_effect(changed, Effect.BATCHES, Effect.READING)
    if changed and not (consent and (setup.args.ignore_data_skip or not moves_data)):
        extra = " --ignore_data_skip, which starts the epoch again," if moves_data else ""
        raise InputError(
            f"{earlier.path} holds a run with {describe(changed, before, now)}. Pass --resume_from_checkpoint true"
            f"{extra} to go on with that change. Or {AFRESH[0].lower()}{AFRESH[1:]}"
        )


def describe(changed: list[str], before: Values, now: Values) -> str:
    def one(key: str) -> str:
        old, new = value_of(before, key), value_of(now, key)
        if old == new and key == "teacher":
            return f"other weights in its teacher, {new}"
        return "other training rows" if old == new or key == "train_sets" else f"another {key} ({old!r}, now {new!r})"

    return " and ".join(map(one, changed))
