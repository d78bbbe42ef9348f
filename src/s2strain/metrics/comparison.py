"""The result of comparing systems, and its three forms."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from ..escaping import markdown_table, markdown_text, printable, to_json

_FORMAT = 1
_SIGNIFICANT = 0.05
_SHOWN_CHARACTERS = 400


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
        lines = [["metric", "system", "score", "95% interval", "difference", "p"]]
        for key in self.scores[self._baseline]:
            for name, estimates in self.scores.items():
                own = estimates[key]
                test = ["", ""]
                if own.p_value is not None:
                    test = [f"{own.difference:+.2f}", f"{own.p_value:.3f}{' *' if own.p_value < _SIGNIFICANT else ''}"]
                lines.append([key, name, f"{own.score:.2f}", f"{own.low:.2f} to {own.high:.2f}", *test])
        return lines if len(self.scores) > 1 else [line[:-2] for line in lines]

    def _notes(self) -> list[str]:
        test = f" * marks p < {_SIGNIFICANT} in a paired bootstrap against {self._baseline}."
        return [f"{self.rows:,} rows.{test if len(self.scores) > 1 else ''}", *self.signatures.values()]

    def _changes(self) -> Iterator[tuple[str, list[RowChange]]]:
        for name in self.gained:
            for verb, changes in (("gained", self.gained[name]), ("lost", self.lost[name])):
                if changes:
                    yield f"Where {name} {verb} most {self.main_key}", changes

    def __str__(self) -> str:
        table = [list(map(printable, line)) for line in self._table()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>><", widths, strict=False))
            for line in table
        ]
        lines += ["", *map(printable, self._notes())]
        for title, changes in self._changes():
            lines += ["", printable(title)]
            for change in changes:
                lines.append(f"  row {change.row:,}: {change.effect:+.3f}")
                for label in ("source", "reference", "baseline", "prediction"):
                    if (text := getattr(change, label)) is not None:
                        shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} ..."
                        lines.append(f"    {label:<12}{printable(shown)}")
        return "\n".join(line.rstrip() for line in lines)

    def to_markdown(self) -> str:
        """The tables, with every text escaped."""
        header, *rows = self._table()
        parts = [markdown_table(header, rows), "\n".join(f"- {markdown_text(note)}" for note in self._notes())]
        for title, changes in self._changes():
            labels = [*(["source"] if changes[0].source is not None else []), "reference", "baseline", "prediction"]
            rows = [[str(c.row), f"{c.effect:+.3f}", *(getattr(c, label) for label in labels)] for c in changes]
            parts += [f"### {markdown_text(title)}", markdown_table(["row", "effect", *labels], rows)]
        return "\n\n".join(parts) + "\n"

    def to_json(self) -> str:
        """The attributes, unrounded, under ``"format": 1``."""
        return to_json({"format": _FORMAT, **asdict(self)}) + "\n"
