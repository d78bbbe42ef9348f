"""Each row's target language, as options for ``generate``."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batching.collate import IGNORED
from ..decoding.recipe import token_ids
from .settings import is_whisper

Language = tuple[tuple[str, Any], ...]
"""Options of ``generate``, in a form that can be sorted and hashed."""


def language_option(tokenizer: Any) -> str:
    """The first mBART starts its decoder with the language; its successors start with EOS and then force it."""
    starts = type(tokenizer).__name__.removesuffix("Fast") in ("MBartTokenizer", "PLBartTokenizer")
    return "decoder_start_token_id" if starts else "forced_bos_token_id"


@dataclass(frozen=True)
class Languages:
    """``source`` is "labels" or the name of a column."""

    source: str
    model: Any
    tokenizer: Any

    def of_row(self, row: Mapping[str, Any]) -> Language:
        if row.get(self.source) is None:
            raise ValueError(
                f"target_language_from={self.source!r}, but a row has no value under that name; it has "
                f"{', '.join(map(repr, row))}. For rows without labels, name a column that holds the language."
            )
        return self.of_value(row[self.source])

    def of_value(self, value: Any) -> Language:
        value = value.tolist() if hasattr(value, "tolist") else value
        if self.source == "labels":
            return self._of_labels([token for token in value if token != IGNORED])
        if is_whisper(self.model):
            language, task = (value, None) if isinstance(value, str) else value
            return (("language", language), *([("task", task)] if task else []))
        token = value if isinstance(value, int) else self._token(value)
        return ((language_option(self.tokenizer), token),)

    def _of_labels(self, labels: list[int]) -> Language:
        config = self.model.generation_config
        if is_whisper(self.model):
            found = [
                (option, name)
                for option, table in (("language", "lang_to_id"), ("task", "task_to_id"))
                for name, token in getattr(config, table, {}).items()
                if token in labels[:3]
            ]
        elif (
            len(labels) > 1
            and labels[-2] in token_ids(config.eos_token_id)
            and self.model.config.model_type in ("mbart", "plbart")
        ):
            found = [("decoder_start_token_id", labels[-1])]
        else:
            found = [("forced_bos_token_id", token) for token in labels[:1]]
        if not found:
            raise ValueError(f"target_language_from='labels', but a row's labels hold no language token: {labels[:4]}.")
        return tuple(found)

    def _token(self, code: str) -> int:
        if self.tokenizer is None:
            raise ValueError(f"Looking up the language {code!r} needs a tokenizer: pass processing_class.")
        token = getattr(self.tokenizer, "lang_code_to_id", {}).get(code)
        token = self.tokenizer.convert_tokens_to_ids(code) if token is None else token
        if token is None or token == self.tokenizer.unk_token_id:
            raise ValueError(f"The tokenizer has no language {code!r} (column {self.source!r}). Use one of its codes.")
        return token


def rows_by_language(languages: list[Language]) -> dict[Language, np.ndarray]:
    groups: dict[Language, list[int]] = {}
    for row, language in enumerate(languages):
        groups.setdefault(language, []).append(row)
    return {language: np.array(rows) for language, rows in groups.items()}
