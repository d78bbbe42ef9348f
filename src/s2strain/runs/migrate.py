"""Reads a folder's records and its log in today's form, whichever release wrote them. No other file knows the rest.

Release 0.1.0 kept no records, only a config and a log. In format 1, of release 0.2.0, runs had no ids, checkpoints
had no records, and a script's prefix lay in a file of its own. Log lines had no kinds. Stock's checkpoints are like
these. What they do not say is inferred here.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..config.choices import Inheritance, RunChoices
from ..config.data import END
from ..config.keys import Settings, Values
from ..config.model import ModelUsage
from ..config.text import read_entries
from ..config.values import guess
from ..errors import InputError
from ..metrics.direction import lower_is_better
from ..types import LogLine
from . import layout
from .criterion import Criterion
from .history import KIND, LineKind, closing_line, evaluations_by_step, guess_kind, is_finite, lines_of
from .integrity import is_good
from .layout import find, list_checkpoints, step_of
from .records import FORMAT, ModelRecord, RunRecord, weights_checksum

if TYPE_CHECKING:
    from ..state import TrainerState

Record = TypeVar("Record", bound=Settings)
_INPUT_RECORD = "s2strain_input.json"


def _read_numbered(path: Path) -> Values | None:
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        is_newer = values["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error
    if is_newer:
        raise InputError(f"{path} has format {values['format']}, and this is format {FORMAT}: upgrade s2strain.")
    return values


def _parsed(record: type[Record], values: Values, path: Path) -> Record:
    try:
        return record.of(values)
    except InputError as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({error!r}). Restore it or delete it.")


# The log


def with_kinds(history: list[LogLine]) -> list[LogLine]:
    return [line if KIND in line else {**line, KIND: guess_kind(line)[0].value} for line in history]


def read_history(folder: str | Path) -> list[LogLine]:
    """The lines of a run's log_history.jsonl. A last line that is still being written is left out."""
    path = Path(folder, layout.HISTORY)
    if not path.exists():
        return []
    history = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            if line.strip():
                history.append(dict(json.loads(line)))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}, line {number}: not JSON ({error}). Mend or delete the line.") from error
    return with_kinds(history)


def read_state(checkpoint: Path) -> "TrainerState":
    # It brings torch with it, which `compare` does without.
    from ..state import TrainerState

    state = TrainerState.load_from_json(str(checkpoint / layout.TRAINER_STATE))
    state.log_history = with_kinds(state.log_history)
    return state


def _equal_but_for_rounding(first: float, second: float) -> bool:
    pairs = ((first, second), (second, first))
    return first == second or any(float(f"{a:.{digits}g}") == b for a, b in pairs for digits in range(1, 17))


def _figures(history: list[LogLine]) -> dict[tuple[int, str], float]:
    lines = (*lines_of(history, LineKind.TRAINING), *evaluations_by_step(history).values())
    keys = ("loss", "learning_rate", "eval_loss")
    return {(line["step"], key): line[key] for line in lines for key in keys if is_finite(line.get(key))}


def logs_disagree(first: list[LogLine], second: list[LogLine]) -> bool:
    """Without ids, only the steps that both logged can tell two runs apart."""
    own = _figures(first)
    other = _figures(second)
    return not all(_equal_but_for_rounding(own[key], other[key]) for key in own.keys() & other.keys())


def best_criterion(
    state: "TrainerState", evaluations: Mapping[int, LogLine], likely: Criterion, rivals: Collection[int] = ()
) -> Criterion:
    """By what the state's best step was chosen. If it does not say, ``likely``, unless the log contradicts that."""
    if state.best_criterion is not None:
        return Criterion(*state.best_criterion)
    step = state.best_global_step or 0
    line = evaluations.get(step, {})
    scores = {key: value for key, value in line.items() if key.startswith("eval_") and is_finite(value)}
    keys = [key for key, score in scores.items() if _equal_but_for_rounding(score, state.best_metric or 0)]
    if not keys:
        return likely
    if likely.key not in keys:
        return Criterion(keys[0], not lower_is_better(keys[0]))
    winner = likely.best_step(evaluations, {*rivals, step}) or step
    if evaluations[winner][likely.key] != line[likely.key]:
        return likely._replace(greater_is_better=not likely.greater_is_better)
    return likely


# The run


def read_run_record(folder: Path) -> RunRecord | None:
    path = folder / layout.RUN_RECORD
    values = _read_numbered(path)
    if values is not None:
        return _with_choices(_parsed(RunRecord, values, path))
    found: Values = {}
    # Checkpoints may have been copied here, or the record lost.
    for state in (read_state(path) for path in list_checkpoints(folder) if is_good(path)):
        if state.run_id and not logs_disagree(state.log_history, history_if_whole(folder)):
            found = {"id": state.run_id, "lineage": state.lineage}
    if (folder / layout.CONFIG).is_file():
        found["config"] = _read_config(folder / layout.CONFIG)
    record = RunRecord.of(found) if found else None
    return record and _with_choices(record, _rules_of_checkpoints(folder))


def _rules_of_checkpoints(folder: Path) -> int:
    """Where a run's record is lost, those of its weights still say."""
    records = (_read_numbered(path / layout.MODEL_RECORD) for path in (folder, *list_checkpoints(folder)))
    return max((record.get("row_rules", 1) for record in records if record), default=1)


def _with_choices(record: RunRecord, row_rules: int = 1) -> RunRecord:
    """A job of release 0.2.0 or earlier goes on with that release's defaults."""
    if record.config is None or record.choices is not None:
        return record
    if row_rules > 1:
        return record.updated({"choices": RunChoices(row_rules=row_rules, has_own_tokenizer=True)})
    earliest = _earliest(record.config, record.handed_on, record.takes_audio)
    config = {**earliest.handed_on, **record.config}
    return record.updated({"config": config, "handed_on": earliest.handed_on, "choices": earliest.choices})


def _earliest(config: Values, handed_on: Values, takes_audio: bool) -> Inheritance:
    defaults: Values = {"truncation": END, "max_target_length": 128}
    if takes_audio:
        # These were written into the config.
        defaults |= {key: config[key] for key in ("max_target_length", "metrics") if key in config}
    return Inheritance({**defaults, **handed_on}, RunChoices(row_rules=1, metrics=["bleu", "chrf"]))


def study_inheritance(attributes: Values) -> Inheritance:
    handed_on = attributes.get("handed_on", {})
    if attributes.get("row_rules", 1) > 1:
        return Inheritance(handed_on)
    config = attributes.get("config", {})
    return _earliest(config, handed_on, takes_audio=config.get("metrics") == ["wer", "cer"])


def history_if_whole(folder: Path) -> list[LogLine]:
    try:
        return read_history(folder)
    except InputError:
        return []


def _read_config(path: Path) -> Values:
    # Every text in it is quoted, so the other values show their types.
    values = {key: guess(entry.value) for key, entry in read_entries(str(path))}
    # Release 0.1.0 stored this flag too, which would start the run afresh at each use.
    return {key: value for key, value in values.items() if key not in ("format", "resume_from_checkpoint")}


# The weights


def read_model_record(folder: Path) -> ModelRecord | None:
    """Of a saved model, an export or a checkpoint. It may be of other weights than those that are there now."""
    path = folder / layout.MODEL_RECORD
    values = _read_numbered(path)
    if values is not None and values["format"] == FORMAT:
        return _parsed(ModelRecord, values, path)
    run_folder = layout.run_folder_of(folder)
    run = read_run_record(run_folder)
    if run_folder != folder:
        values = {"step": step_of(folder)}
        trained_under = _record_at(run_folder, step_of(folder))
        if run is not None and trained_under is not None:
            run = trained_under.updated({"id": run.id})
    elif values is None and run is not None and not (folder / layout.RUN_RECORD).exists():
        values = _ending_in_log(folder, run)
    inputs = _read_numbered(folder / _INPUT_RECORD)
    usage = _usage(values, run, inputs)
    if usage is None:
        return None
    return _parsed(ModelRecord, {**(values or {}), **dict(usage), "run_id": run and run.id}, path)


def _record_at(folder: Path, step: int) -> RunRecord | None:
    """A job that was made longer left a copy of its record, with the model that it had ended with, but not its log."""
    found = None
    archives = [path for path in find(folder, f"{layout.EARLIER_RUNS}/*") if path.name.isdigit()]
    for archive in sorted(archives, key=lambda path: -int(path.name)):
        if (archive / layout.HISTORY).exists():
            break
        with suppress(InputError):
            ended = _read_numbered(archive / layout.MODEL_RECORD) or {}
            if (ended.get("last_step") or 0) >= step and (archive / layout.RUN_RECORD).exists():
                found = read_run_record(archive)
    return found


def _usage(model: Values | None, run: RunRecord | None, inputs: Values | None) -> ModelUsage | None:
    if inputs is not None:
        values = {**inputs.get("keys", {}), "corpora": inputs.get("corpora")}
    elif model is not None and run is not None and run.config is not None:
        return run.parsed_config().usage
    elif model is not None and "format" in model:
        values = model
    else:
        return None
    corpora = {name: {"source_prefix": "", **own} for name, own in (values.get("corpora") or {}).items()}
    # An empty prefix was not written down, and one that was open was written as empty.
    is_open = len({own["source_prefix"] for own in corpora.values()}) > 1
    prefix = values.get("source_prefix") or (None if is_open else "")
    # A default was written down like a length that the user had set.
    length = None if values.get("max_target_length") == 128 else values.get("max_target_length")
    earliest = {"truncation": END, "row_rules": 1, "max_target_length": length}
    return ModelUsage.of({**values, **earliest, "source_prefix": prefix, "corpora": corpora or None})


def _ending_in_log(folder: Path, run: RunRecord) -> Values | None:
    """Release 0.1.0's log ends with a closing line, and by default it saved the last step."""
    history = read_history(folder)
    closing = closing_line(history)
    if closing is None or run.config is None or not find(folder, *layout.WEIGHTS):
        return None
    last = closing["step"]
    ending = {"step": last, "last_step": last, "epoch": closing.get("epoch", 0)}
    ending["weights_checksum"] = weights_checksum(folder)
    states = [read_state(path) for path in list_checkpoints(folder) if step_of(path) <= last and is_good(path)]
    own = [state for state in states if not logs_disagree(state.log_history, history)]
    if run.config.get("load_best_model_at_end") and own and own[-1].best_model_checkpoint:
        metric = "loss"
        if run.config.get("predict_with_generate"):
            metric = (run.config.get("metrics") or ["bleu"])[0].replace("rouge", "rougeL")
        ending["step"] = step_of(Path(own[-1].best_model_checkpoint))
        ending["chosen_by"] = (run.config.get("metric_for_best_model") or metric).removeprefix("eval_")
    return ending


RECORD_FILES = (layout.MODEL_RECORD, _INPUT_RECORD)
"""Any of these may say how the weights beside it are used."""


def write_model_record(record: ModelRecord, folder: Path) -> None:
    record.write(folder)
    (folder / _INPUT_RECORD).unlink(missing_ok=True)


def give_record(checkpoint: Path) -> None:
    """Before its run's config changes, from which the checkpoint's prefix would otherwise be read."""
    record = None if (checkpoint / layout.MODEL_RECORD).exists() else read_model_record(checkpoint)
    if record is not None:
        write_model_record(record, checkpoint)
