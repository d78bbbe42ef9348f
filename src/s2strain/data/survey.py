"""One pass over a corpus before it is tokenised: what its targets are made of, and a sample of them."""

import json
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..files import replace_file, replacing
from ..vocabulary.spelling import SPACES
from .example import Example
from .fingerprints import FingerprintWriter
from .messages import is_trained
from .sources import RowSource
from .tokenised import cache_path, usable_examples

SAMPLED_ROWS = 2048
_SOURCE_CHARACTERS = 4_000
_TARGET_CHARACTERS = 20_000
# A character that fewer sources have is a stray one.
_SHARE_OF_SOURCES = 0.01


class Survey(NamedTuple):
    """
    Args:
        characters: Of all targets.
        tags: Those of the tokens asked for that targets spell out, with their spacings as ``Needs`` has them.
        sources, targets: A sample of the rows, each up to a length.
        rows: The fingerprints of all, in order.
    """

    characters: list[str]
    tags: dict[str, list[str]]
    sources: list[str]
    targets: list[str]
    rows: np.ndarray

    @property
    def source_characters(self) -> list[str]:
        counts = Counter(character for text in self.sources for character in set(unicodedata.normalize("NFC", text)))
        return sorted(own for own, count in counts.items() if count >= _SHARE_OF_SOURCES * len(self.sources))


def survey_of(
    source: RowSource, max_rows: int | None, tokens: Sequence[str], cache_dir: str | None, keep_all: bool = False
) -> Survey:
    """``keep_all`` is for test data, whose rows need no target."""
    path = cache_path(cache_dir, "survey", source.identity, max_rows, sorted(tokens), keep_all).with_suffix(".json")
    with suppress(OSError, ValueError, TypeError, EOFError):
        return Survey(**json.loads(path.read_bytes()), rows=np.load(path.with_suffix(".npy")))
    found = _survey(islice(usable_examples(source, keep_all, Counter()), max_rows), tokens)
    # Where the cache cannot be written, tokenising says so.
    with suppress(OSError):
        with replacing(path.with_suffix(".npy")) as draft, draft.open("wb") as file:
            np.save(file, found.rows)
        replace_file(path, [json.dumps({key: value for key, value in found._asdict().items() if key != "rows"})])
    return found


def _survey(examples: Iterator[Example], tokens: Sequence[str]) -> Survey:
    fingerprints = FingerprintWriter()
    characters: set[str] = set()
    tags: dict[str, set[str]] = defaultdict(set)
    finder = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
    sample: list[tuple[str, str]] = []
    draws = random.Random(0)
    for count, example in enumerate(examples, 1):
        fingerprints.add(example)
        for text in _targets(example):
            characters.update(unicodedata.normalize("NFC", text))
            if SPACES in text:
                characters.add(SPACES)
            for match in finder.finditer(text) if tokens else ():
                tags[match[0]].add(_spacing(text, match))
        place = count - 1 if count <= SAMPLED_ROWS else draws.randrange(count)
        if place < SAMPLED_ROWS and example.references and example.is_usable:
            pair = example.source[:_SOURCE_CHARACTERS], example.references[0][:_TARGET_CHARACTERS]
            sample[place : place + 1] = [pair]
    spacings = {tag: sorted(own) for tag, own in tags.items()}
    sources = [source for source, _ in sample]
    return Survey(sorted(characters), spacings, sources, [target for _, target in sample], fingerprints.rows())


def _targets(example: Example) -> Iterator[str]:
    yield from (text.strip() for text in (example.references or ())[:1])
    for turn in filter(is_trained, [*(example.turns or ()), *filter(None, [example.answer])]):
        yield turn["content"]
        yield turn.get("reasoning", "")


def _spacing(text: str, match: re.Match[str]) -> str:
    before = text[max(match.start() - 1, 0) : match.start()]
    after = text[match.end() : match.end() + 1]
    return "{}".join("" if neighbour.strip() else " " for neighbour in (before, after))
