"""Score a run's model, and write the result files."""

import json
from pathlib import Path

from ..config.data import PromptSettings
from ..config.job import UNNAMED, ScoringSettings
from ..data.example import Example, checksums
from ..errors import InputError
from ..escaping import one_line
from ..files import copy_permissions, replace_file
from ..logs import get_logger
from ..metrics.from_config import with_chosen_metrics
from ..models.decoding import TextDecoder
from ..models.kinds import Kind
from ..models.saving import save_spellings
from ..reporting.records import rounded
from ..runs import layout
from ..runs.archive import RunArchive
from ..types import LogLine
from .setup import JobSetup
from .summary import show_validation
from .trainer import JobTrainer


def save_results(setup: JobSetup, split: str, metrics: LogLine) -> None:
    """As upstream's ``save_metrics``, but atomically."""
    if setup.backend.rank == 0:
        replace_file(setup.folder.path / f"{split}_results.json", [_dumps(rounded(metrics, setup.args.metric_digits))])


def _combine_results(folder: Path) -> None:
    """From the files that are there, so that no key of a replaced one stays."""
    combined: LogLine = {}
    for path in layout.find(folder, "train_results.json", "eval_results.json", "test_results.json"):
        combined |= json.loads(path.read_bytes())
    replace_file(folder / layout.ALL_RESULTS, [_dumps(combined)])


def _dumps(metrics: LogLine) -> str:
    return json.dumps(metrics, indent=4, sort_keys=True)


def score(trainer: JobTrainer, setup: JobSetup, step: int | None) -> LogLine:
    """``step`` is whose weights the trainer holds, or ``None`` if they are no run's."""
    named = {} if step is None else {"step": step}
    scores: LogLine = {}
    if "validation" in setup.splits:
        scores |= trainer.validation_scores(step)
        save_results(setup, "eval", {**trainer.with_scoring(scores), **named})
        if trainer.is_world_process_zero():
            show_validation(trainer, setup, scores, step)
    if "test" in setup.splits:
        trainer.state.global_step = step or 0
        metrics, scoring = _test(trainer, setup)
        save_results(setup, "test", {**metrics, "test_scoring": scoring, **named})
        scores |= metrics
    if setup.backend.rank == 0:
        _combine_results(setup.folder.path)
    return scores


def _test(trainer: JobTrainer, setup: JobSetup) -> tuple[LogLine, LogLine]:
    """The scores, and what they depend on."""
    data = setup.datasets["test"][UNNAMED]
    sources = data["source"][:]
    if setup.kind is Kind.CHAT and "references" in data.column_names and all(own == [""] for own in data["references"]):
        data = data.remove_columns(["labels", "references"])
    references = data["references"][:] if "references" in data.column_names else [None] * len(data)
    heard = list(range(len(data)))
    if "sound" in data.column_names:
        heard = [row for row, sound in enumerate(data["sound"][:]) if sound is not None]
    if not heard:
        raise InputError("No row of the test data names a clip.")
    output = trainer.predict(data if len(heard) == len(data) else data.select(heard, keep_in_memory=True))
    metrics = dict(output.metrics or {})
    decoder = TextDecoder(setup.tokenizer, trainer.base.generation_config)
    best = decoder.texts(output.predictions[:: len(output.predictions) // len(heard)])
    # One line for each source, so that the files pair. As in `s2strain predict`, an empty one gives an empty one.
    found = {row: text if sources[row].strip() else "" for row, text in zip(heard, best, strict=True)}
    texts = [found.get(row, "") for row in range(len(data))]
    if list(found.values()) != best and any(references):
        values, _ = setup.metrics.score_with_signatures(
            texts, references, sources, setup.seen_rows(setup.datasets["test"][UNNAMED])
        )
        metrics |= {f"test_{key}": value for key, value in values.items()}
    trainer.log_metrics("test", metrics)
    if setup.args.should_save:
        _save_predictions(setup, "".join(f"{one_line(text)}\n" for text in texts))
    scoring = dict(trainer.with_scoring(metrics).get("test_scoring", {}))
    scoring["checksums"] = checksums(map(Example, sources, references))
    # For `compare`, as a run that only scores stores no config.
    names = (*ScoringSettings.names(), *PromptSettings.names())
    scoring["keys"] = {key: value for key, value in setup.config.values.items() if key in names}
    scoring["keys"]["metrics"] = with_chosen_metrics(setup.config).metrics
    if len(found) < len(data):
        scoring["skipped_rows"] = [row + 1 for row in range(len(data)) if row not in found]
    return metrics, scoring


def _save_predictions(setup: JobSetup, text: str) -> None:
    folder = setup.folder.path
    path = folder / layout.TEST_PREDICTIONS
    if path.exists() and path.read_bytes() != text.encode():
        archive = RunArchive(folder)
        archive.move(layout.find(folder, layout.TEST_PREDICTIONS, "test_results.json"))
        get_logger().info(f"The earlier test predictions and their scores are now in {archive.path}.")
    earlier = sorted(folder.glob(f"{layout.EARLIER_RUNS}/*/{path.name}"), key=lambda own: own.stat().st_mtime_ns)
    if earlier and not path.exists():
        # Whoever could not read those cannot read these.
        path.touch(0o600)
        copy_permissions(earlier[-1], path)
    replace_file(path, [text])
    if setup.config.scoring.whisper_normalizer:
        save_spellings(setup.tokenizer, folder)
