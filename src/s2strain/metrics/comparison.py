"""The result of comparing systems, and its three forms."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from ..escaping import Alignment, markdown_table, markdown_text, printable, text_table, to_json

_FORMAT = 1
_SIGNIFICANT = 0.05
_SHOWN_CHARACTERS = 400
_ALIGNMENTS: list[Alignment] = ["left", "left", "right", "right", "right", "left"]


@dataclass(frozen=True)
class Estimate:
    score: float
    low: float
    high: float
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


def _texts(change: RowChange) -> dict[str, str]:
    return {name: text for name, text in asdict(change).items() if isinstance(text, str)}


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} ..."


@dataclass(frozen=True)
class Comparison:
    """What ``TextMetrics.compare`` found. Print it for a table.

    Attributes:
        scores: By system and then by metric: the ``score``, its 95% interval from ``low`` to ``high``, and for all but
            the first system the ``difference`` from that one and its ``p_value``.
        gained, lost: By system, the rows that moved ``main_key`` most. Each has its ``row``, from 1; its ``effect``,
            which is how the first system's score would change with that row alone replaced; and the ``source``,
            ``reference``, ``baseline`` and ``prediction``.
        signatures: Each metric's settings.
        rows: How many were scored.
    """

    scores: dict[str, dict[str, Estimate]]
    gained: dict[str, list[RowChange]]
    lost: dict[str, list[RowChange]]
    main_key: str
    signatures: dict[str, str]
    rows: int

    @property
    def _baseline(self) -> str:
        return next(iter(self.scores))

    def _table(self) -> list[list[str]]:
        header = ["metric", "system", "score", "95% interval"]
        if len(self.scores) > 1:
            header += ["difference", "p"]
        lines = [header]
        for key in self.scores[self._baseline]:
            for name, estimates in self.scores.items():
                own = estimates[key]
                cells = [key, name, f"{own.score:.2f}", f"{own.low:.2f} to {own.high:.2f}"]
                if own.p_value is not None:
                    star = " *" if own.p_value < _SIGNIFICANT else ""
                    cells += [f"{own.difference:+.2f}", f"{own.p_value:.3f}{star}"]
                lines.append(cells + [""] * (len(header) - len(cells)))
        return lines

    def _notes(self) -> list[str]:
        summary = f"{self.rows:,} rows."
        if len(self.scores) > 1:
            summary += f" * marks p < {_SIGNIFICANT} in a paired bootstrap against {self._baseline}."
        return [summary, *self.signatures.values()]

    def _changes(self) -> Iterator[tuple[str, list[RowChange]]]:
        for name in self.gained:
            for verb, changes in (("gained", self.gained[name]), ("lost", self.lost[name])):
                if changes:
                    yield f"Where {name} {verb} most {self.main_key}", changes

    def __str__(self) -> str:
        header, *rows = self._table()
        table = text_table(header, rows, _ALIGNMENTS[: len(header)])
        lines = [table, "", *map(printable, self._notes())]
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
        for title, changes in self._changes():
            header = ["row", "effect", *_texts(changes[0])]
            rows = [[str(change.row), f"{change.effect:+.3f}", *_texts(change).values()] for change in changes]
            parts += [f"### {markdown_text(title)}", markdown_table(header, rows)]
        return "\n\n".join(parts) + "\n"

    def to_json(self) -> str:
        """The attributes, unrounded, under ``"format": 1``."""
        return to_json({"format": _FORMAT, **asdict(self)}) + "\n"
