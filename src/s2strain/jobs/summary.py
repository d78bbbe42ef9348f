"""What a job shows of its rows, its scores and its model."""

import textwrap

from ..config.job import UNNAMED
from ..data.formats.chat import with_trained_part_marked
from ..escaping import printable
from ..evaluation.means import MEAN
from ..logs import console_is_uploaded, from_data, get_logger, say
from ..metrics.scored import UNSEEN
from ..reporting.console import show
from ..reporting.records import rounded
from ..reporting.trackers import Samples
from ..runs.criterion import Criterion
from ..runs.history import LineKind, lines_of
from ..runs.records import ModelRecord
from ..types import LogLine
from .setup import JobSetup
from .trainer import JobTrainer

_SHOWN_SAMPLES = 3


def show_first_rows(setup: JobSetup) -> None:
    """Of a chat model's first corpus with each prefix."""
    seen = set()
    for name, corpus in setup.splits["train"].items():
        if corpus.settings.prompt.prefix in seen:
            continue
        seen.add(corpus.settings.prompt.prefix)
        text = with_trained_part_marked(corpus.rows.dataset[0], setup.tokenizer)
        title = f"The first training row of {name}" if name else "The first training row"
        lines = "\n".join(f"  {printable(line)}" for line in text.split("\n"))
        get_logger().info(f"{title}. The loss covers what is in [[ ]]:\n{from_data(lines)}")


def show_validation(trainer: JobTrainer, setup: JobSetup, metrics: LogLine, step: int | None) -> None:
    if setup.args.log_samples or not console_is_uploaded():
        _show_samples(list(trainer.listener.samples.get(step or 0, {}).values()))
    names = setup.metrics.keys if setup.args.predict_with_generate and not setup.args.prediction_loss_only else ["loss"]
    sets = setup.splits["validation"]
    if UNNAMED not in sets:
        names = [f"{own}_{name}" for name in names for own in (*sets, MEAN)]
    untrained: LogLine = {}
    if step and setup.args.eval_subset_size is None and not _validation_has_changed(setup):
        opening = (line for line in reversed(trainer.state.log_history) if line.get("step") == 0)
        untrained = {key: value for line in opening for key, value in line.items()}
    width = max(11, *(len(name) + 2 for name in names))
    say("")
    for name in names:
        scores = [own[f"eval_{name}"] for own in (untrained, metrics) if f"eval_{name}" in own]
        line = f"{name:<{width}}{' -> '.join(show(score, setup.args.metric_digits) for score in scores)}"
        if f"eval_{name}{UNSEEN}" in metrics:
            line += f"  ({show(metrics[f'eval_{name}{UNSEEN}'], setup.args.metric_digits)} on the unseen rows)"
        say(line)
    for name in sets:
        prefix = f"eval_{name}" if name else "eval"
        seen = metrics.get(f"{prefix}_seen_rows")
        if seen:
            say(
                printable(
                    f"{seen:,} of the {metrics[f'{prefix}_rows']:,} rows of {name or 'validation'} were trained on."
                )
            )


def _validation_has_changed(setup: JobSetup) -> bool:
    """The score of the untouched model is then of other rows."""
    record = setup.folder.stored().record
    return record is not None and (record.rescored_at > 0 or record.validation not in (None, setup.validation))


def _show_samples(sets: list[Samples]) -> None:
    each = _SHOWN_SAMPLES if len(sets) == 1 else 1
    for sample in (sample for own in sets for sample in own[:each]):
        say("")
        for name, texts in sample.items():
            text = printable(texts if isinstance(texts, str) else (texts or [""])[0])
            say(f"{name:<11}{textwrap.shorten(text, 300, placeholder=' ...') or text[:300]}")


def show_model(setup: JobSetup, saved: ModelRecord) -> None:
    say(f"\nThe model in {printable(str(setup.folder.path))} is that of step {saved.step} {_why_saved(setup, saved)}.")
    _compare_with_start(setup, saved)
    if saved.spent_patience:
        say(
            f"The run stopped early, at step {saved.last_step}, after {saved.spent_patience} evaluation(s) "
            "without a new best. To go on, raise early_stopping_patience."
        )


def _compare_with_start(setup: JobSetup, saved: ModelRecord) -> None:
    run = setup.folder.stored()
    criterion = Criterion.of(setup.args)
    if criterion is None or not saved.step or _validation_has_changed(setup):
        return
    logged = lines_of(run.history, LineKind.EVALUATION)
    scores = {line["step"]: line for line in logged if criterion.key in line and line["step"] in (0, saved.step)}
    before, after = (scores.get(step, {}).get(criterion.key) for step in (0, saved.step))
    if None not in (before, after) and before != after and criterion.best_step(scores, scores) == 0:
        digits = setup.args.metric_digits
        say(
            f"It scores worse than the untouched model: {criterion.name} {show(after, digits)} against "
            f"{show(before, digits)}. Try a lower learning_rate, and look at the data with `s2strain check`."
        )


def _why_saved(setup: JobSetup, saved: ModelRecord) -> str:
    if saved.chosen_by is None:
        return "(the last)"
    why = f"of {saved.last_step}, the best by {saved.chosen_by}"
    criterion = Criterion.of(setup.args)
    if criterion is None or criterion.name != saved.chosen_by:
        return why
    scores = setup.folder.stored().evaluations
    best = criterion.best_step(scores, scores)
    if not best or saved.step not in scores:
        return why
    # The log's scores are rounded, and those that were made again are not.
    theirs, ours = (rounded(scores[step].get(criterion.key), setup.args.metric_digits) for step in (best, saved.step))
    if theirs != ours:
        return f"{why} of the steps that still have a checkpoint; step {best} scored better"
    return why
