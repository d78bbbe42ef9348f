"""The keys that a config leaves to the run in its folder, or to the model that it starts from."""

from pathlib import Path

from ..config.choices import Inheritance, RunChoices
from ..config.data import PromptSettings
from ..config.job import JobConfig
from ..config.keys import Trait, Values
from ..errors import InputError
from ..escaping import printable
from ..key_table import key_types, with_trait
from ..logs import warn
from ..metrics.named import is_built_in
from ..models.loading import ModelSpec
from ..runs.layout import find, list_checkpoints
from ..runs.stored_run import StoredRun
from ..runs.usage import folder_with_record, handed_on, matching_record, not_displaced, warn_of_unknown_prefix

# Setting the first lets go of the run's values for the others, which would hide it or contradict it.
_RELEASES = {
    "generation_config": ("generation_max_length",),
    "val_max_target_length": ("generation_config", "generation_max_length"),
    "metrics": ("metric_for_best_model", "greater_is_better"),
    "metric_for_best_model": ("load_best_model_at_end", "greater_is_better"),
}


def output_dir(given: Values) -> Path:
    return Path(given.get("output_dir") or "trainer_output")


def trains(given: Values) -> bool:
    has_data = any(map(given.get, ("train_file", "train_sets", "dataset_name", "demo_data")))
    return has_data and given.get("do_train") is not False


def complete_config(given: Values, of_study: Inheritance | None = None) -> JobConfig:
    """A study that has begun goes on with what it began with."""
    run = _run_to_continue(given)
    names_metrics = bool(given.get("metrics"))
    inherited = of_study
    if run is not None and run.record is not None:
        inherited = Inheritance(run.record.handed_on, run.record.choices, _own_tokenizer(run, given))
    if run is not None and not trains(given):
        given = {**_settings_of(run, given), **given}
    if inherited is None:
        inherited = _from_starting_model(given)
    handed = not_displaced(inherited.handed_on, {key for key, value in given.items() if value is not None})
    values = {**handed, **given}
    config = JobConfig.parse(values, frozenset(key for key, value in handed.items() if values[key] == value), inherited)
    if not config.model.model_name_or_path:
        raise InputError("model_name_or_path is missing: name a model on the Hub, or a folder.")
    if not names_metrics:
        _refuse_stored_code(config)
    return config.with_shared_prompt()


def _refuse_stored_code(config: JobConfig) -> None:
    """A stored run may be anybody's. Other metrics are no way out, since they might choose another step."""
    others = [name for name in config.scoring.metrics or config.choices.metrics or () if not is_built_in(name)]
    if others:
        raise InputError(
            printable(
                f"The run's {', '.join(others)} would run code. Name that in metrics to allow it, or name others."
            )
        )


def _run_to_continue(given: Values) -> StoredRun | None:
    asked = given.get("resume_from_checkpoint")
    if asked is False and trains(given):
        return None
    is_named = isinstance(asked, str) and trains(given)
    run = StoredRun(Path(asked).absolute().parent if is_named else output_dir(given))  # type: ignore[arg-type]
    if run.values is None:
        return None
    return run if run.finished or list_checkpoints(run.path) or not trains(given) else None


def _own_tokenizer(run: StoredRun, given: Values) -> Path | None:
    if not run.config.choices.has_own_tokenizer:
        return None
    named = given.get("resume_from_checkpoint")
    folders = [*([Path(named)] if isinstance(named, str) else []), *reversed(run.checkpoints.values())]
    if run.finished is not None:
        folders.append(run.path)
    found = next((folder for folder in folders if find(folder, "tokenizer_config.json")), None)
    if found is None and folders:
        raise InputError(f"The run in {run.path} has a tokenizer of its own, whose files are gone. Restore them.")
    return found


def _settings_of(run: StoredRun, given: Values) -> Values:
    """Without training, the keys that say how to load the run's model and how it generates default to the run's."""
    released = {key for name in given for key in _RELEASES.get(name, ())}
    stored = run.config.values
    settings = {key: stored[key] for key in with_trait(Trait.OF_MODEL | Trait.OF_SCORING) if key in stored}
    settings = {key: value for key, value in settings.items() if key not in released}
    # They say how the model is to be asked.
    if stored.get("train_sets") and not given.get("train_file"):
        settings |= {"train_sets": stored["train_sets"], "do_train": False}
    # A script may have trained it on with another prefix.
    if run.finished is not None and run.finished.differences(run.config.usage):
        settings |= dict(run.finished.prompt)
    return settings


def _from_starting_model(given: Values) -> Inheritance:
    config = JobConfig.parse(given)
    spec = ModelSpec.of(given)
    name = spec.model_name_or_path
    folder = name and folder_with_record(name, {"revision": spec.model_revision, "cache_dir": spec.cache_dir})
    # What any training set has for itself is the config's business.
    own = {key: value for keys in config.files.sets("train").values() for key, value in keys.items()} | given
    prompt = PromptSettings.of(own)
    record = matching_record(folder, prompt) if folder else None
    if record is None:
        return Inheritance()
    corpora = record.corpora or {}
    for key in prompt.over(record.prompt).ambiguous_keys(corpora.values(), has_language_codes=False):
        message = (
            f"{name} was trained on corpora that differ in {key} ({', '.join(corpora)}), and the config sets none."
        )
        if not trains(given) and not config.files.validation_sets:
            raise InputError(f"{message} Set {key}.")
        warn(message)
    if record.source_prefix is None and prompt.source_prefix is None and not (corpora or record.language):
        warn_of_unknown_prefix(name)
    keys = handed_on(record, name, own, key_types().types, trains(given))
    return Inheritance(keys, None if trains(given) else RunChoices(row_rules=record.row_rules))


def stand_in_for_base(config: JobConfig) -> Path | None:
    """A fully fine-tuned run has all that it needs, if the folder that its model came from is gone."""
    name = config.model.model_name_or_path
    if config.values.get("resume_from_checkpoint") is False or Path(name).exists():
        return None
    run = StoredRun(output_dir(config.values))
    if run.record is None or run.record.base_checksum is None or run.config.model.model_name_or_path != name:
        return None
    return next((path for path in (run.path, *reversed(list_checkpoints(run.path))) if find(path, "config.json")), None)
