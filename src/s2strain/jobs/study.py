"""A sweep's Optuna study, in its folder's study.db."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import optuna
import sqlalchemy

from ..config.choices import Inheritance
from ..config.job import JobConfig
from ..config.keys import Values
from ..errors import InputError, StorageError
from ..files import sync
from ..runs import migrate

FORMAT = 1
NAME = "s2strain"
_FILE = "study.db"
_MAY_CHANGE = ("output_dir", "sweep_trials", "sweep_space", "hub_token", "cache_dir", "disable_tqdm")


@contextmanager
def study_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = _database_error(error)
        if cause is None:
            raise
        raise StorageError(
            f"Could not use {folder / _FILE}: {cause}. Check the disk's free space and permissions. The finished "
            "trials are kept: run the sweep again."
        ) from error


def _database_error(error: BaseException | None) -> sqlite3.Error | None:
    """Optuna and SQLAlchemy wrap it, and may fail again while they handle it."""
    while error is not None and not isinstance(error, sqlite3.Error):
        error = error.__cause__ or error.__context__
    return error


def storage(folder: Path, has_locks: bool) -> optuna.storages.RDBStorage:
    # Not through the URL, in which SQLAlchemy would read a path's "?" and "%25".
    path = (folder / _FILE).resolve()
    uri = path.as_uri() + ("" if has_locks else "?nolock=1")

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(uri, uri=True)
        if not can_sync():
            connection.execute("PRAGMA synchronous = OFF")
        return connection

    # Once, and before any transaction: closing a descriptor of the file drops this process's locks on it.
    can_sync = cache(lambda: sync(path))
    options = {"creator": connect, "poolclass": sqlalchemy.NullPool}
    return optuna.storages.RDBStorage("sqlite://", engine_kwargs=options)


def inheritance_of_study(folder: Path) -> Inheritance | None:
    """What the study that is there began with, if one has. Its tokenizer and its choices follow from the data again."""
    if not (folder / _FILE).exists():
        return None
    stored = storage(folder, has_locks=False)
    for study in stored.get_all_studies():
        if study.study_name == NAME and stored.get_n_trials(stored.get_study_id_from_name(NAME)):
            return migrate.study_inheritance(study.user_attrs)
    return None


def open_study(study: optuna.Study, config: JobConfig, space: Values, folder: Path) -> int:
    """Returns the number of trials still to run."""
    identity = {key: value for key, value in config.values.items() if key not in (*space, *_MAY_CHANGE)}
    identity["space"] = space
    found = study.user_attrs.get("format", FORMAT)
    if found != FORMAT:
        raise InputError(f"The study in {folder} has format {found}, not {FORMAT}: upgrade s2strain.")
    earlier = study.user_attrs.get("config", identity) if study.trials else identity
    earlier = {**{key: identity[key] for key in config.handed_on if key in identity}, **earlier}
    changed = sorted(key for key in {*earlier, *identity} if earlier.get(key) != identity.get(key))
    if changed:
        raise InputError(f"{folder} holds a study with another {', '.join(changed)}. Choose another output_dir.")
    study.set_user_attr("format", FORMAT)
    study.set_user_attr("config", identity)
    study.set_user_attr("row_rules", config.row_rules)
    study.set_user_attr("handed_on", {key: config.values[key] for key in config.handed_on})
    states = optuna.trial.TrialState
    for trial in study.get_trials(states=[states.RUNNING]):
        study.tell(trial.number, state=states.FAIL)
        study.enqueue_trial(trial.params)
    return max(config.run.sweep_trials - len(study.get_trials(states=[states.COMPLETE, states.PRUNED])), 0)
