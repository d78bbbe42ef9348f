"""The result of comparing systems, and its three forms."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from ..escaping import Alignment, markdown_table, markdown_text, printable, text_table, to_json

_FORMAT = 1
_SIGNIFICANT = 0.05
_SHOWN_CHARACTERS = 400
_ALIGNMENTS: list[Alignment] = ["left", "left", "right", "right", "right", "left"]


@dataclass(frozen=True)
class Estimate:
    score: float
    low: float | None
    high: float | None
    difference: float | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class RowChange:
    row: int
    effect: float
    source: str | None
    reference: str
    baseline: str
    prediction: str


@dataclass(frozen=True)
class WeakRow:
    row: int
    effect: float
    source: str | None
    reference: str
    prediction: str


@dataclass(frozen=True)
class LengthBand:
    least: int
    most: int
    rows: int
    scores: dict[str, float]


def _texts(change: RowChange | WeakRow) -> dict[str, str]:
    return {name: text for name, text in asdict(change).items() if isinstance(text, str)}


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} ..."


@dataclass(frozen=True)
class Comparison:
    """What ``TextMetrics.compare`` found. Print it for a table.

    Attributes:
        scores: By system and then by metric: the ``score``, its 95% interval from ``low`` to ``high``, and for all but
            the first system the ``difference`` from that one and its ``p_value``. A metric without values for each
            row has no interval and no p-value. ``bleu_unseen`` and the like leave out the ``seen_rows``.
        gained, lost: By system, the rows that moved ``main_key`` most. Each has its ``row``, from 1; its ``effect``,
            which is how the first system's score would change with that row alone replaced; and the ``source``,
            ``reference``, ``baseline`` and ``prediction``.
        signatures: Each metric's settings.
        rows: How many were scored.
        seen_rows: How many of them a run among the systems was trained on, if that is known.
        worst: Of a lone system, the rows that cost it most. Their ``effect`` is the score less the score without them.
        by_length: Of a lone system, the ``scores`` of the ``rows`` that have from ``least`` to ``most`` words in what
            ``length_of`` names: the "source", or else the "reference".
    """

    scores: dict[str, dict[str, Estimate]]
    gained: dict[str, list[RowChange]]
    lost: dict[str, list[RowChange]]
    main_key: str
    signatures: dict[str, str]
    rows: int
    seen_rows: int | None = None
    worst: list[WeakRow] = field(default_factory=list)
    by_length: list[LengthBand] = field(default_factory=list)
    length_of: str | None = None

    @property
    def _baseline(self) -> str:
        return next(iter(self.scores))

    def _table(self) -> list[list[str]]:
        header = ["metric", "system", "score", "95% interval"]
        if len(self.scores) > 1:
            header += ["difference", "p"]
        lines = [header]
        for key in self.scores[self._baseline]:
            digits = self._digits(key)
            for name, estimates in self.scores.items():
                own = estimates.get(key)
                if own is None:
                    continue
                interval = "" if own.low is None else f"{own.low:.{digits}f} to {own.high:.{digits}f}"
                cells = [key, name, f"{own.score:.{digits}f}", interval]
                if own.difference is not None:
                    cells.append(f"{own.difference:+.{digits}f}")
                if own.p_value is not None:
                    cells.append(f"{own.p_value:.3f}{' *' * (own.p_value < _SIGNIFICANT)}")
                lines.append(cells + [""] * (len(header) - len(cells)))
        return lines

    def _digits(self, key: str) -> int:
        """Some metrics go from 0 to 1."""
        largest = max(abs(own[key].score) for own in self.scores.values() if key in own)
        return 4 if 0 < largest <= 1 else 2

    def _length_table(self) -> list[list[str]]:
        keys = list(self.by_length[0].scores)
        lines = [[f"{self.length_of} words", "rows", *keys]]
        for band in self.by_length:
            scores = (f"{band.scores[key]:.{self._digits(key)}f}" for key in keys)
            lines.append([f"{band.least:,} to {band.most:,}", f"{band.rows:,}", *scores])
        return lines

    def _notes(self) -> list[str]:
        summary = f"{self.rows:,} rows."
        if self.seen_rows:
            others = ", and the _unseen scores leave them out" * (self.seen_rows < self.rows)
            summary += f" {self.seen_rows:,} of them were trained on{others}."
        if len(self.scores) > 1:
            summary += f" * marks p < {_SIGNIFICANT} in a paired bootstrap against {self._baseline}."
        return [summary, *self.signatures.values()]

    def _changes(self) -> Iterator[tuple[str, Sequence[RowChange | WeakRow]]]:
        if self.worst:
            yield f"The rows that cost most {self.main_key}", self.worst
        for name in self.gained:
            for verb, changes in (("gained", self.gained[name]), ("lost", self.lost[name])):
                if changes:
                    yield f"Where {name} {verb} most {self.main_key}", changes

    def __str__(self) -> str:
        header, *rows = self._table()
        table = text_table(header, rows, _ALIGNMENTS[: len(header)])
        lines = [table, "", *map(printable, self._notes())]
        if self.by_length:
            header, *rows = self._length_table()
            lines += ["", text_table(header, rows, [_ALIGNMENTS[2]] * len(header))]
        for title, changes in self._changes():
            lines += ["", printable(title)]
            for change in changes:
                lines.append(f"  row {change.row:,}: {change.effect:+.3f}")
                texts = [(label, _shortened(text)) for label, text in _texts(change).items()]
                lines.append(textwrap.indent(text_table([], texts, ["left", "left"]), "    "))
        return "\n".join(lines)

    def to_markdown(self) -> str:
        """The tables, with every text escaped."""
        header, *rows = self._table()
        parts = [markdown_table(header, rows), "\n".join(f"- {markdown_text(note)}" for note in self._notes())]
        if self.by_length:
            header, *rows = self._length_table()
            parts.append(markdown_table(header, rows))
        for title, changes in self._changes():
            header = ["row", "effect", *_texts(changes[0])]
            rows = [[str(change.row), f"{change.effect:+.3f}", *_texts(change).values()] for change in changes]
            parts += [f"### {markdown_text(title)}", markdown_table(header, rows)]
        return "\n\n".join(parts) + "\n"

    def to_json(self) -> str:
        """The attributes, unrounded, under ``"format": 1``."""
        return to_json({"format": _FORMAT, **asdict(self)}) + "\n"
