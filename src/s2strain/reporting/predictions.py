"""A prediction, its line in a file, and what is said about many."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TextIO

from tqdm.auto import tqdm

from ..data.row_format import Tally
from ..escaping import one_line, printable, to_json
from ..logs import get_logger, warn
from ..transcripts import Segment, with_times
from .subtitles import subtitles

_SECONDS_BETWEEN_LINES = 60
OWN_KEYS = ("prediction", "score", "reasoning", "segments", "n_best", "truncated", "cut", "skipped")


@dataclass(frozen=True)
class Prediction:
    """What a ``Predictor`` made of one source.

    Attributes:
        source: The text, a conversation's last question, or a clip's name.
        text: The best output, or the first sample. Empty for an empty source.
        score: Its log-probability over its length, as in ``sequences_scores``. ``None`` if the source is empty, or
            is a recording that took several passes.
        n_best: Each of the ``num_return_sequences`` outputs, as a pair of its text and its score.
        truncated: The source was longer than ``max_source_length``.
        cut: The output reached the length limit.
        skipped: Always false, since a recording of any length is transcribed.
        reasoning: What a chat model thought before it gave ``text``.
        segments: With ``return_timestamps``, the parts of ``text``. Each has its ``start`` and ``end``, in seconds from
            the start of the file, and its ``text``.
        columns: The cells of its row that ``keep_columns`` names.
    """

    source: str
    text: str = ""
    score: float | None = None
    n_best: list[tuple[str, float | None]] = field(default_factory=list)
    truncated: bool = False
    cut: bool = False
    skipped: bool = False
    reasoning: str = ""
    segments: list[Segment] | None = None
    columns: dict[str, object] = field(default_factory=dict)


def as_text(prediction: Prediction) -> str:
    return prediction.text if prediction.segments is None else with_times(prediction.segments)


def as_line(prediction: Prediction, as_json: bool, with_n_best: bool) -> str:
    if not as_json:
        return one_line(as_text(prediction))
    row: dict[str, object] = {"source": prediction.source, "prediction": prediction.text, "score": prediction.score}
    if prediction.reasoning:
        row["reasoning"] = prediction.reasoning
    if prediction.segments is not None:
        row["segments"] = [segment._asdict() for segment in prediction.segments]
    if with_n_best:
        row["n_best"] = [{"prediction": text, "score": score} for text, score in prediction.n_best]
    row = prediction.columns | row
    return to_json(row | {name: True for name in ("truncated", "cut") if getattr(prediction, name)})


@dataclass
class _Rows:
    count: int = 0
    first: int = 0

    def add(self, row: int) -> None:
        self.count += 1
        self.first = self.first or row


class Progress:
    """A bar on a terminal, a line a minute elsewhere, and in the end what was truncated or cut."""

    def __init__(self, total: int | None, shown: bool) -> None:
        self._bar = tqdm(None, "Predicting", total, False, unit=" rows", delay=2, disable=None if shown else True)
        self._total = total
        self._logs = shown and self._bar.disable
        self.began = self._last_line = time.monotonic()
        self.rows = self._advanced = 0
        self._truncated = _Rows()
        self._cut = _Rows()
        self.tally = Tally()

    def advance(self, rows: int) -> None:
        self._advanced += rows
        self._bar.update(rows)
        now = time.monotonic()
        if self._logs and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            get_logger().info(f"{self._advanced:,}{f' of {self._total:,}' if self._total else ''} rows are done.")

    def add(self, predictions: list[Prediction]) -> None:
        for prediction in predictions:
            self.rows += 1
            if prediction.truncated:
                self._truncated.add(self.rows)
            if prediction.cut:
                self._cut.add(self.rows)
        # Empty rows were in no batch, and other ranks' batches are estimated.
        self.advance(self.rows - self._advanced)

    def clear(self) -> None:
        self._bar.clear()

    def close(self) -> None:
        self._bar.close()

    def warn_of_losses(self, max_source: int, max_output: int | None) -> None:
        for rows, what, key in (
            (self._truncated, f"source(s) were truncated to {max_source} tokens", "max_source_length"),
            (self._cut, f"output(s) reached the limit of {max_output} tokens", "max_new_tokens"),
        ):
            if rows.count:
                warn(f"{rows.count:,} of {self.rows:,} {what}, the first in row {rows.first:,}. {key} sets that.")
        warning = self.tally.unknown["source"].warning("The input", "source")
        if warning:
            warn(warning)


def write_lines(
    windows: Iterable[list[Prediction]], file: TextIO | None, progress: Progress, as_json: bool, with_n_best: bool
) -> None:
    """Ranks without a file take part in making the predictions."""
    shown = printable if file and file.isatty() else str
    for predictions in windows:
        if file is not None:
            progress.clear()
            file.writelines(shown(as_line(each, as_json, with_n_best)) + "\n" for each in predictions)
            file.flush()


def write_subtitles(windows: Iterable[list[Prediction]], file: TextIO | None, suffix: str) -> None:
    segments = [segment for predictions in windows for each in predictions for segment in each.segments or ()]
    if file is not None:
        file.writelines(subtitles(segments, suffix))
