"""Edits a tokenizer through its saved files. What is then loaded is what a user will load."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..config.keys import Values
from ..files import writing

# Some tokenizers read their files again whenever they are saved or copied, so these last as long as the process.
_FOLDERS: list[tempfile.TemporaryDirectory[str]] = []


class SavedTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="s2strain-tokenizer-")
        self.path = Path(self._folder.name)
        self.cls = type(tokenizer)
        self._name = tokenizer.name_or_path
        if tokenizer.is_fast:
            # Otherwise the last call's would be saved with it.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        with writing(f"a copy of the tokenizer to {self.path}"):
            tokenizer.save_pretrained(self.path)

    @contextmanager
    def editing(self, name: str) -> Iterator[Values]:
        """Of a JSON file."""
        values = json.loads((self.path / name).read_bytes())
        yield values
        (self.path / name).write_text(json.dumps(values), encoding="utf-8")

    def load(self) -> PreTrainedTokenizerBase:
        loaded = self.cls.from_pretrained(self.path)
        loaded.name_or_path = self._name
        if not loaded.is_fast:
            _FOLDERS.append(self._folder)
        return loaded


def become(tokenizer: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> None:
    """In place, since a script, a processor and a collator may all hold the tokenizer."""
    state = dict(vars(other))
    vars(tokenizer).clear()
    vars(tokenizer).update(state)
    object.__setattr__(tokenizer, "__class__", type(other))
