"""The flaws of a job's corpora: found, told, and dropped where ``filters`` says so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..config.data import FLAWS, CorpusSettings
from ..data.alignment import Slip, find_slip
from ..data.fingerprints import as_asked
from ..data.flaws import Flaws, length_ratio
from ..data.sources import RowSource
from ..data.survey import Survey
from ..errors import InputError
from ..escaping import printable, to_json
from ..files import replace_file
from ..logs import get_logger, warn
from ..runs.layout import DROPPED_ROWS
from .corpora import JobSources

_SAID = {
    "leaked": "are also in the validation or test data",
    "duplicate": "repeat an earlier row",
    "copy": "have a target that copies the source",
    "ratio": "have an odd ratio of lengths",
}


def described(kind: str, split: str) -> str:
    return "are also in the training data" if kind == "leaked" and split != "train" else _SAID[kind]


@dataclass(frozen=True)
class Checked:
    """One corpus, before any filter."""

    settings: CorpusSettings
    source: RowSource
    survey: Survey
    flaws: Flaws


def _sorted(parts: Sequence[np.ndarray]) -> np.ndarray:
    joined = np.concatenate([np.zeros(0, np.uint64), *parts])
    joined.sort()
    return joined


@dataclass
class Findings:
    sources: JobSources
    filters: Sequence[str]

    def _fingerprints(self, split: str) -> Iterator[np.ndarray]:
        for name in self.sources.names(split):
            survey = self.sources.survey(split, name)
            yield as_asked(survey.rows["source"], self.sources.found[split, name][0].prompt)

    def of_split(self, split: str) -> dict[str, Checked]:
        others = ("validation", "test") if split == "train" else ("train",)
        elsewhere = _sorted([own for other in others for own in self._fingerprints(other)])
        corpora = zip(self.sources.names(split), self.sources.surveys(split), self._fingerprints(split), strict=True)
        return {
            name: Checked(*self.sources.found[split, name], survey, Flaws.find(survey, own, elsewhere))
            for name, survey, own in corpora
        }

    @cached_property
    def _training(self) -> dict[str, Checked]:
        return self.of_split("train")

    def filtered(self) -> dict[str, RowSource]:
        """The training corpora that lose rows."""
        if not self.filters:
            return {}
        for own in self._training.values():
            dropped = own.flaws.having(self.filters)
            if dropped.any() and dropped.all():
                raise InputError(f"The filters would drop all rows of {own.source.name}. `s2strain check` shows why.")
        return {
            name: own.flaws.without(own.source, self.filters, own.settings.max_samples is not None)
            for name, own in self._training.items()
        }

    def trained_rows(self, earlier: Sequence[np.ndarray]) -> np.ndarray:
        kept = (~own.flaws.having(self.filters) for own in self._training.values())
        rows = _sorted([*earlier, *(own[rows] for own, rows in zip(self._fingerprints("train"), kept, strict=True))])
        return rows[np.append(True, rows[1:] != rows[:-1])] if earlier else rows

    def length_ratio(self) -> float | None:
        ratios = [length_ratio(own.survey.rows) for own in self._training.values()]
        return None if None in ratios else min(filter(None, ratios), default=None)

    def slip(self, split: str, name: str) -> Slip | None:
        survey = self.sources.survey(split, name)
        return find_slip(self.sources.found[split, name][1], survey.rows, split == "test")

    def report(self) -> None:
        for split, name in self.sources.found:
            slip = self.slip(split, name)
            if slip is not None:
                warn(slip.message)
        for own in self._training.values():
            counts = own.flaws.counts()
            kinds = [kind for kind in FLAWS if counts[kind]]
            if not kinds:
                continue
            found = ", ".join(f"{counts[kind]:,} {described(kind, 'train')}" for kind in kinds)
            line = f"{printable(own.source.name)}: of {counts['rows']:,} rows, {found}."
            dropped = int(own.flaws.having(self.filters).sum())
            if dropped:
                line += f" The filters drop {dropped:,}, which are listed in {DROPPED_ROWS}."
            left = [kind for kind in kinds if kind not in self.filters]
            if left:
                line += f" `s2strain check` shows them, and filters: [{', '.join(left)}] would drop them."
            (warn if "leaked" in left else get_logger().info)(line)

    def save_dropped(self, folder: Path) -> None:
        flawed = [own for own in self._training.values() if own.flaws.having(self.filters).any()]
        if not flawed:
            (folder / DROPPED_ROWS).unlink(missing_ok=True)
            return
        rows = (
            {"where": row.where, "flaws": kinds, "source": row.source, "target": (row.references or [""])[0]}
            for own in flawed
            for row, kinds in own.flaws.examples(own.source, self.filters)
        )
        replace_file(folder / DROPPED_ROWS, (f"{to_json(row)}\n" for row in rows))
