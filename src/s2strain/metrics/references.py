"""Which texts a row's prediction is scored against: its own references, or none with a reason."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import InputError
from ..logs import LogOnce, from_data

Reference = str | Sequence[str] | None
GivenReferences = str | Sequence[Reference] | Mapping[str, Sequence[Reference]]
REFERENCE_COLUMNS = ("references", "reference", "target")
_COMPARED_ROWS = 200
# What `evaluate` and `predict` use for any set, so they say little about which one it is.
_DEFAULT_PREFIXES = ("eval", "test")
_OWN_LOADER = "A loader or sampler of your own does not say which rows it gave"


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

    @property
    def set_name(self) -> str | None:
        """Its name in the trainer's ``eval_dataset``, or "eval" if it is the only one there."""

    @property
    def own_loader(self) -> bool:
        """The user's loader or sampler chose the rows, so only their batches are known."""

    @property
    def streamed(self) -> bool: ...

    def column_names(self) -> Sequence[str]: ...

    def column(self, name: str) -> list[Reference]: ...

    def rival_set_has(self, rows: int) -> bool:
        """Whether the trainer's ``eval_dataset`` is another set, which may have this many rows."""


class ChosenReferences(NamedTuple):
    rows: Sequence[Reference]
    origin: str


def texts_of(reference: Reference) -> list[str]:
    """A blank is no reference: as the shortest one, it would switch off BLEU's brevity penalty."""
    if _is_missing(reference):
        return []
    texts = [reference] if isinstance(reference, str) else reference
    if not isinstance(texts, Iterable) or not all(isinstance(text, str) or _is_missing(text) for text in texts):
        raise InputError(f"A row has no reference text, but {reference!r}. A reference is a string or a list of them.")
    return [text for text in texts if isinstance(text, str) and text.strip()]


def _is_missing(value: object) -> bool:
    # pandas reads an empty cell as NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def _plain(text: str) -> str:
    return "".join(text.casefold().split())


def likeness(references: Sequence[Reference], labels: Sequence[str], shift: int = 0) -> float:
    """The mean share of each row's label trigrams that its references have. Labels may be cut short."""

    def trigrams(text: str) -> set[str]:
        plain = _plain(text)
        return {plain[start : start + 3] for start in range(max(len(plain) - 2, 1))}

    shares = []
    for row in range(0, len(labels), max(len(labels) // _COMPARED_ROWS, 1)):
        texts = texts_of(references[(row + shift) % len(labels)])
        if texts and labels[row].strip():
            own = trigrams(labels[row])
            shares.append(max(len(own & trigrams(text)) for text in texts) / len(own))
    return float(np.mean(shares)) if shares else 1.0


def check_order(references: ChosenReferences, labels: Sequence[str], prefix: str) -> None:
    """Refuse references that are word for word the labels of other rows. Texts that repeat show nothing."""
    texts = [set(map(_plain, texts_of(reference))) for reference in references.rows]
    plain = list(map(_plain, labels))
    as_reference = Counter(text for own in texts for text in own)
    as_label = Counter(plain)
    strays = [
        row
        for row, label in enumerate(plain)
        if as_reference[label] == as_label[label] == 1 and label not in texts[row]
    ]
    if len(strays) > 1:
        other = next(row for row, own in enumerate(texts) if plain[strays[0]] in own)
        raise InputError(
            f"The references from {references.origin} are in another order than the {prefix} rows: row {strays[0]} has "
            f"the label {labels[strays[0]][:80]!r}, which is the reference of row {other}. Do not shuffle the "
            "evaluation data, or keep each row's references in its own 'references' column."
        )


def _key_for(given: Mapping[str, object], prefix: str, set_name: str | None) -> str:
    if set_name is not None and set_name in given and prefix in _DEFAULT_PREFIXES:
        return set_name
    # The end of a set's own name is not that name: "dev" is another set than "noisy_dev".
    spellings = [prefix, *(prefix.removeprefix(f"{start}_") for start in _DEFAULT_PREFIXES)]
    if set_name is not None and prefix.endswith(f"_{set_name}"):
        spellings.append(set_name)
    name = next((name for name in spellings if name in given), None)
    if name is None:
        raise InputError(f"TextMetrics has references for {', '.join(given)}, and none for {prefix}.")
    return name


def list_for_set(given: GivenReferences | None, prefix: str, set_name: str | None = None) -> Sequence[Reference] | None:
    """The list that was given for this prefix or set, or for any set."""
    if isinstance(given, Mapping):
        return given[_key_for(given, prefix, set_name)]
    if isinstance(given, str):
        return None
    return given


def check_count(references: int, rows: int, prefix: str) -> None:
    if references != rows:
        raise InputError(
            f"TextMetrics has {references} references, but the {prefix} set has {rows} rows. "
            "To score several sets, keep the references in a column of each."
        )


def check_column(name: str, columns: Sequence[str]) -> None:
    if name not in columns:
        raise InputError(
            f"The references are to be in the column {name!r}, but the data set has {list(columns)}. "
            "Keep that column when tokenising; the trainer hides it from the model."
        )


def own_references(rows: ScoredRows) -> ChosenReferences | None:
    """From the first of the usual columns that holds text."""
    for name in filter(rows.column_names().__contains__, REFERENCE_COLUMNS):
        values = rows.column(name)
        filled = (value for value in values if value is not None and not (isinstance(value, list) and not value))
        first: object = next(filled, "")
        if isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, str):
            return ChosenReferences(values, f"the column {name!r}")
    return None


def _matches(listed: Sequence[Reference], labels: list[str] | None) -> bool:
    """Whether the labels show that the list is for their rows."""
    if labels is None or len(listed) != len(labels):
        return False
    values = list(listed)
    if len(labels) <= 1:
        return likeness(values, labels) > 0.8
    return likeness(values, labels) > likeness(values, labels, shift=1) + 0.4


@dataclass
class ReferenceChooser:
    """Remembers which set each list of references was first used for."""

    log_once: LogOnce
    _owners: list[tuple[object, object]] = field(default_factory=list)

    def choose(
        self, given: GivenReferences | None, rows: ScoredRows, labels: list[str] | None
    ) -> ChosenReferences | None:
        """``None`` if there is nothing but ``labels``, the decoded ones, to score against."""
        found = self._find(given, rows, labels)
        if found is not None:
            self.log_once.info(f"The references are taken from {found.origin}.")
            if labels is not None:
                self._compare(found, labels, rows.prefix)
        return found

    def _find(
        self, given: GivenReferences | None, rows: ScoredRows, labels: list[str] | None
    ) -> ChosenReferences | None:
        if isinstance(given, str):
            return self._from_column(given, rows)
        if given is None:
            if rows.own_loader:
                self.log_once.info(f"{_OWN_LOADER}, so no column of references is read.")
            return own_references(rows)
        listed = self._list_for(given, rows, labels)
        if listed is not None:
            return self._from_list(listed, rows, labels)
        own = own_references(rows)
        self._refuse_or_warn(rows.prefix, has_own=own is not None or labels is not None)
        return own

    @staticmethod
    def _from_column(name: str, rows: ScoredRows) -> ChosenReferences:
        if rows.own_loader:
            raise InputError(f"{_OWN_LOADER}, so the column {name!r} cannot be read. Let the trainer make the loader.")
        check_column(name, rows.column_names())
        return ChosenReferences(rows.column(name), f"the column {name!r}")

    def _from_list(self, listed: Sequence[Reference], rows: ScoredRows, labels: list[str] | None) -> ChosenReferences:
        check_count(len(listed), rows.set_size or max(len(listed), len(rows.row_numbers)), rows.prefix)
        if labels is None and (rows.streamed or rows.own_loader):
            self.log_once.warn(
                f"The {rows.prefix} rows come from a stream or a loader of yours and have no labels, so nothing shows "
                "that they are in the order of the list of references. If they are shuffled, the scores mean nothing."
            )
        values = list(listed)
        return ChosenReferences([values[row] for row in rows.row_numbers.tolist()], "the given list")

    def _compare(self, found: ChosenReferences, labels: list[str], prefix: str) -> None:
        check_order(found, labels, prefix)
        if likeness(found.rows, labels) < 0.5:
            reference = from_data(repr(str(found.rows[0])[:80]))
            label = from_data(repr(labels[0][:80]))
            self.log_once.warn(
                f"The references from {found.origin} are unlike the labels: the first {prefix} row has the reference "
                f"{reference} and the label {label}. If they are not these rows' "
                "references, the scores mean nothing: give TextMetrics the right ones as references=.",
                topic=f"unlike {found.origin} {prefix}",
            )

    def _list_for(
        self, given: Sequence[Reference] | Mapping[str, Sequence[Reference]], rows: ScoredRows, labels: list[str] | None
    ) -> Sequence[Reference] | None:
        if not isinstance(given, Mapping):
            if self._claims(given, rows, rivals=True) or _matches(given, labels):
                return given
            return None
        key = _key_for(given, rows.prefix, rows.set_name)
        if key not in _DEFAULT_PREFIXES or self._claims(given[key], rows, rivals=key == "eval"):
            return given[key]
        return next((listed for listed in (given[key], *given.values()) if _matches(listed, labels)), None)

    def _claims(self, listed: Sequence[Reference], rows: ScoredRows, rivals: bool) -> bool:
        """With ``rivals``, the trainer's ``eval_dataset`` has first claim to a list that fits it."""
        for known, owner in self._owners:
            if known is listed:
                return owner == rows.identity
        if rivals and rows.rival_set_has(len(listed)):
            return False
        self._owners.append((listed, rows.identity))
        return True

    def _refuse_or_warn(self, prefix: str, has_own: bool) -> None:
        cause = f"The list of references that TextMetrics has is another set's, not the {prefix} set's"
        cure = "To use a list for this set, name both: references={'news': [...]} and metric_key_prefix='news'."
        if not has_own:
            raise InputError(f"{cause}, whose rows have no references or labels of their own. {cure}")
        self.log_once.warn(f"{cause}, so its rows are scored against their own. {cure}")
