"""Which texts a row's prediction is scored against: its own references, or none with a reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..logs import LogOnce

Reference = str | Sequence[str] | None
GivenReferences = str | Sequence[Reference] | Mapping[str, Sequence[Reference]]
REFERENCE_COLUMNS = ("references", "reference", "target")
_COMPARED_ROWS = 200


class ScoredRows(Protocol):
    """What a trainer knows of the rows that it has evaluated."""

    @property
    def prefix(self) -> str: ...

    @property
    def row_numbers(self) -> np.ndarray: ...

    @property
    def set_size(self) -> int | None:
        """Of the whole set; ``None`` for the first rows of a stream."""

    @property
    def identity(self) -> object:
        """Equal for two evaluations of one set."""

    def column_names(self) -> Sequence[str]: ...

    def column(self, name: str) -> list[Reference]: ...

    def rival_set_has(self, rows: int) -> bool:
        """Whether the trainer's ``eval_dataset`` is another set, which may have this many rows."""


class References(NamedTuple):
    rows: Sequence[Reference]
    origin: str


def texts_of(reference: Reference) -> list[str]:
    """A blank is no reference: as the shortest one, it would switch off BLEU's brevity penalty."""
    texts = [reference] if isinstance(reference, str) else [] if reference is None else reference
    if not hasattr(texts, "__iter__") or not all(isinstance(text, str | None) for text in texts):
        raise ValueError(f"A row has no reference text, but {reference!r}.")
    return [text for text in texts if text and text.strip()]


def likeness(references: Sequence[Reference], labels: Sequence[str], shift: int = 0) -> float:
    """The mean share of each row's label trigrams that its references have. Labels may be cut short."""

    def trigrams(text: str) -> set[str]:
        plain = "".join(text.casefold().split())
        return {plain[start : start + 3] for start in range(max(len(plain) - 2, 1))}

    shares = []
    for row in range(0, len(labels), max(len(labels) // _COMPARED_ROWS, 1)):
        if labels[row].strip() and (texts := texts_of(references[(row + shift) % len(labels)])):
            own = trigrams(labels[row])
            shares.append(max(len(own & trigrams(text)) for text in texts) / len(own))
    return float(np.mean(shares)) if shares else 1.0


def list_for_set(given: GivenReferences | None, prefix: str) -> Sequence[Reference] | None:
    """The list that was given for the set whose name ends ``prefix``, or for any set."""
    if not isinstance(given, Mapping):
        return None if isinstance(given, str) else given
    name = max((name for name in given if f"_{prefix}".endswith(f"_{name}")), key=len, default=None)
    if name is None:
        raise ValueError(f"TextMetrics has references for {', '.join(given)}, and none for {prefix}.")
    return given[name]


def check_count(references: int, rows: int, prefix: str) -> None:
    if references != rows:
        raise ValueError(
            f"TextMetrics has {references} references, but the {prefix} set has {rows} rows. "
            "To score several sets, keep the references in a column of each."
        )


def check_column(name: str, columns: Sequence[str]) -> None:
    if name not in columns:
        raise ValueError(
            f"The references are to be in the column {name!r}, but the data set has {list(columns)}. "
            "Keep that column when tokenising; the trainer hides it from the model."
        )


def own_references(rows: ScoredRows) -> References | None:
    """From the first of the usual columns that holds text."""
    for name in filter(rows.column_names().__contains__, REFERENCE_COLUMNS):
        values = rows.column(name)
        first = next(
            (value for value in values if value is not None and not (isinstance(value, list) and not value)), ""
        )
        if isinstance(first[0] if isinstance(first, list | tuple) and first else first, str):
            return References(values, f"the column {name!r}")
    return None


@dataclass
class ReferenceChooser:
    """Remembers which set a plain list of references was first used for."""

    log_once: LogOnce
    _list: object = None
    _owner: object = None

    def choose(self, given: GivenReferences | None, rows: ScoredRows, labels: list[str] | None) -> References | None:
        """``None`` if there is nothing but ``labels``, the decoded ones, to score against."""
        listed, found = list_for_set(given, rows.prefix), None
        if isinstance(given, str):
            check_column(given, rows.column_names())
            found = References(rows.column(given), f"the column {given!r}")
        elif listed is not None and (isinstance(given, Mapping) or self._is_for(listed, rows, labels)):
            check_count(len(listed), rows.set_size or max(len(listed), len(rows.row_numbers)), rows.prefix)
            values = list(listed)
            found = References([values[row] for row in rows.row_numbers.tolist()], "the given list")
        else:
            found = own_references(rows)
            if listed is not None:
                self._refuse_or_warn(rows.prefix, found is not None or labels is not None)
        if found is not None:
            self.log_once.info(f"The references are taken from {found.origin}.")
            if labels is not None and likeness(found.rows, labels) < 0.5:
                self.log_once.warn(
                    f"The references from {found.origin} are unlike the labels: the first {rows.prefix} row has "
                    f"{str(found.rows[0])[:80]!r} and {labels[0][:80]!r}. If they are not these rows' references, the "
                    "scores mean nothing: give TextMetrics the right column as references=.",
                    topic=f"unlike {found.origin} {rows.prefix}",
                )
        return found

    def _is_for(self, listed: Sequence[Reference], rows: ScoredRows, labels: list[str] | None) -> bool:
        if self._list is listed and self._owner == rows.identity:
            return True
        if self._list is not listed and not rows.rival_set_has(len(listed)):
            self._list, self._owner = listed, rows.identity
            return True
        # Another set has first claim, so only the labels can show that the list is this one's after all.
        if labels is None or len(listed) != len(labels):
            return False
        values = list(listed)
        return likeness(values, labels) > (likeness(values, labels, shift=1) + 0.4 if len(labels) > 1 else 0.8)

    def _refuse_or_warn(self, prefix: str, has_own: bool) -> None:
        cause = f"The list of references that TextMetrics has is another set's, not the {prefix} set's"
        cure = f"To use a list for this set, pass references={{{prefix!r}: [...]}}."
        if not has_own:
            raise ValueError(f"{cause}, whose rows have no references or labels of their own. {cure}")
        self.log_once.warn(f"{cause}, so its rows are scored against their own. {cure}")
