"""A prediction, its line in a file, and what is said about many."""

import time
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from ..data.row_format import Tally
from ..escaping import one_line, to_json
from ..logs import get_logger, warn

_SECONDS_BETWEEN_LINES = 60


@dataclass(frozen=True)
class Prediction:
    """What a ``Predictor`` made of one source.

    Attributes:
        source: The text, a conversation's last question, or a clip's name.
        text: The best output, or the first sample. Empty for an empty source.
        score: Its log-probability over its length, as in ``sequences_scores``. ``None`` if the source is empty.
        n_best: Each of the ``num_return_sequences`` outputs, as a pair of its text and its score.
        truncated: The source was longer than ``max_source_length``.
        cut: The output reached the length limit.
        skipped: The clip was longer than the model can hear, so it has no text.
        reasoning: What a chat model thought before it gave ``text``.
    """

    source: str
    text: str = ""
    score: float | None = None
    n_best: list[tuple[str, float | None]] = field(default_factory=list)
    truncated: bool = False
    cut: bool = False
    skipped: bool = False
    reasoning: str = ""


def as_line(prediction: Prediction, as_json: bool, with_n_best: bool) -> str:
    if not as_json:
        return one_line(prediction.text)
    row: dict[str, object] = {"source": prediction.source, "prediction": prediction.text, "score": prediction.score}
    if prediction.reasoning:
        row["reasoning"] = prediction.reasoning
    if with_n_best:
        row["n_best"] = [{"prediction": text, "score": score} for text, score in prediction.n_best]
    return to_json(row | {name: True for name in ("truncated", "cut", "skipped") if getattr(prediction, name)})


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
        self._skipped = _Rows()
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
            if prediction.skipped:
                self._skipped.add(self.rows)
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
        rows = self._skipped
        if rows.count:
            warn(
                f"{rows.count:,} of {self.rows:,} clip(s) are longer than the model can hear and have no text, the "
                f"first in row {rows.first:,}. Split them."
            )
        warning = self.tally.unknown["source"].warning("The input", "source")
        if warning:
            warn(warning)
