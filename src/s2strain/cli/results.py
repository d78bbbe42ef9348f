"""Score a run's model, write the result files, and print the summary."""

import json
import textwrap
from pathlib import Path

from ..data.columns import Example, checksums
from ..data.sets import UNNAMED
from ..errors import InputError
from ..escaping import one_line, printable
from ..evaluation.means import MEAN
from ..files import replace_file
from ..logs import get_logger
from ..metrics.from_config import SCORING_KEYS
from ..metrics.text import decode
from ..models.kinds import Kind
from ..models.saving import save_spellings
from ..reporting.console import say, show
from ..reporting.records import rounded
from ..reporting.trackers import Samples
from ..runs import layout
from ..runs.archive import RunArchive
from ..runs.history import evaluations_by_step
from ..types import LogLine
from .setup import Setup
from .trainer import JobTrainer

_SHOWN_SAMPLES = 3


def save_results(setup: Setup, split: str, metrics: LogLine) -> None:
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


def score(trainer: JobTrainer, setup: Setup, step: int | None) -> None:
    """``step`` is whose weights the trainer holds, or ``None`` if they are no run's."""
    named = {} if step is None else {"step": step}
    if "validation" in setup.sources:
        metrics = _validation_scores(trainer, setup, step)
        save_results(setup, "eval", trainer.with_scoring({**metrics, **named}))
        if trainer.is_world_process_zero():
            _show_samples(list(trainer.listener.samples.get(step or 0, {}).values()))
            _show_scores(trainer.state.log_history, setup, metrics, step)
    if "test" in setup.sources:
        trainer.state.global_step = step or 0
        save_results(setup, "test", {**_test(trainer, setup), **named})
    if setup.backend.rank == 0:
        _combine_results(setup.folder.path)


def _test(trainer: JobTrainer, setup: Setup) -> LogLine:
    data = setup.sources["test"][UNNAMED].dataset
    sources = data["source"][:]
    references = data["references"][:] if "references" in data.column_names else [None] * len(data)
    if setup.kind is Kind.CHAT and all(own == [""] for own in references):
        data, references = data.remove_columns(["labels", "references"]), [None] * len(data)
    sounds = data["sound"][:] if "sound" in data.column_names else [0] * len(data)
    if not (heard := [row for row, sound in enumerate(sounds) if sound is not None]):
        raise InputError("No clip of the test data is short enough for the model. Split them.")
    output = trainer.predict(data if len(heard) == len(data) else data.select(heard, keep_in_memory=True))
    metrics, best = (
        dict(output.metrics or {}),
        decode(setup.tokenizer, output.predictions[:: len(output.predictions) // len(heard)]),
    )
    # One line for each source, so that the files pair. As in `s2strain predict`, an empty one gives an empty one.
    found = {row: text if sources[row].strip() else "" for row, text in zip(heard, best, strict=True)}
    texts = [found.get(row, "") for row in range(len(data))]
    if list(found.values()) != best and setup.metrics is not None and any(references):
        metrics |= {f"test_{key}": value for key, value in setup.metrics.score(texts, references).items()}
    trainer.log_metrics("test", metrics)
    if setup.args.should_save:
        text = "".join(f"{one_line(text)}\n" for text in texts)
        _keep_other_test_results(setup.folder.path, text)
        replace_file(setup.folder.path / layout.TEST_PREDICTIONS, [text])
        if setup.job.whisper_normalizer:
            save_spellings(setup.tokenizer, setup.folder.path)
    # For `compare`, as a run that only scores stores no config.
    keys = {key: setup.values[key] for key in SCORING_KEYS if key in setup.values}
    results, rows = trainer.with_scoring(metrics), checksums(map(Example, sources, references))
    skipped = (
        {"skipped_rows": [row + 1 for row in range(len(data)) if row not in found]} if len(found) < len(data) else {}
    )
    return {**results, "test_scoring": {**results.get("test_scoring", {}), "checksums": rows, "keys": keys, **skipped}}


def _keep_other_test_results(folder: Path, predictions: str) -> None:
    if (path := folder / layout.TEST_PREDICTIONS).exists() and path.read_bytes() != predictions.encode():
        archive = RunArchive(folder)
        archive.move(layout.find(folder, layout.TEST_PREDICTIONS, "test_results.json"))
        get_logger().info(f"The earlier test predictions and their scores are now in {archive.path}.")


def _validation_scores(trainer: JobTrainer, setup: Setup, step: int | None) -> LogLine:
    # Training's own evaluation serves if it ran in this process, and so with today's settings.
    if step in trainer.listener.evaluated and setup.args.eval_subset_size is None:
        return evaluations_by_step(trainer.state.log_history)[step]
    if step is None or step == trainer.state.global_step:
        return trainer.evaluate()
    return trainer.validate(step)


def _show_samples(sets: list[Samples]) -> None:
    for sample in (sample for own in sets for sample in own[: 1 if sets[1:] else _SHOWN_SAMPLES]):
        say("")
        for name, texts in sample.items():
            text = printable(texts if isinstance(texts, str) else (texts or [""])[0])
            say(f"{name:<11}{textwrap.shorten(text, 300, placeholder=' ...') or text[:300]}")


def _show_scores(history: list[LogLine], setup: Setup, metrics: LogLine, step: int | None) -> None:
    first = {key: value for line in reversed(history) if line.get("step") == 0 for key, value in line.items()}
    compare, digits = step and setup.args.eval_subset_size is None, setup.args.metric_digits
    names = setup.metrics.keys if setup.metrics and not setup.args.prediction_loss_only else ["loss"]
    if UNNAMED not in (sets := setup.sources["validation"]):
        names = [f"{own}_{name}" for name in names for own in (*sets, MEAN)]
    width = max(11, *(len(name) + 2 for name in names))
    say("")
    for name in names:
        before = f"{show(first[f'eval_{name}'], digits)} -> " if compare and f"eval_{name}" in first else ""
        say(f"{name:<{width}}{before}{show(metrics[f'eval_{name}'], digits)}")
