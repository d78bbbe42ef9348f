"""Each row's target language, as options for ``generate``."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..models import Language, ModelAdapter
from ..types import IGNORED, Nested, Row


@dataclass(frozen=True)
class Languages:
    """``source`` is "labels" or the name of a column."""

    source: str
    adapter: ModelAdapter
    tokenizer: PreTrainedTokenizerBase | None

    def of_row(self, row: Row) -> Language:
        if row.get(self.source) is None:
            raise InputError(
                f"target_language_from={self.source!r}, but a row has no value under that name; it has "
                f"{', '.join(map(repr, row))}. For rows without labels, name a column that holds the language."
            )
        return self.of_value(row[self.source])

    def of_value(self, value: Nested) -> Language:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if self.source == "labels":
            return self._of_labels([token for token in value if token != IGNORED])
        language = self.adapter.language_named(value, self.tokenizer)
        if not language:
            raise InputError(f"The tokenizer has no language {value!r} (column {self.source!r}). Use one of its codes.")
        return language

    def _of_labels(self, labels: list[int]) -> Language:
        language = self.adapter.language_in_labels(labels)
        if not language:
            raise InputError(f"target_language_from='labels', but a row's labels hold no language token: {labels[:4]}.")
        return language


def rows_by_language(languages: list[Language]) -> dict[Language, np.ndarray]:
    groups: dict[Language, list[int]] = {}
    for row, language in enumerate(languages):
        groups.setdefault(language, []).append(row)
    return {language: np.array(rows) for language, rows in groups.items()}
