"""Paragraphs for a model that was trained on sentences, which would drop much of each."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from ..data.example import Example
from ..data.fingerprints import plain
from ..errors import InputError
from ..logs import warn
from ..reporting.predictions import Prediction

# Chinese and Japanese have no space after a sentence.
_UNSPACED_END = re.compile(r"[。！？」』）\u3040-\u30ff\u4e00-\u9fff]$")
_FAR_SHORTER = 0.6
_SHARE_WORTH_A_HINT = 0.2


def sentences_of(line: str, language: str | None) -> list[str]:
    import langcodes
    import sentencex

    try:
        code = langcodes.Language.get(re.split("[-_]", language or "en")[0]).language
    except ValueError:
        code = None
    return [sentence.strip() for sentence in sentencex.segment(code or "en", line) if sentence.strip()]


@dataclass
class BySentence:
    """Predicts for all sentences of a window at once, and joins each row's again."""

    predict: Callable[[list[Example]], list[Prediction]]
    language: str | None

    def __call__(self, examples: list[Example]) -> list[Prediction]:
        rows = [self._lines(example) for example in examples]
        sentences = [Example(sentence, None) for lines in rows for line in lines for sentence in line]
        found = iter(self.predict(sentences) if sentences else ())
        return [_joined(example, lines, found) for example, lines in zip(examples, rows, strict=True)]

    def _lines(self, example: Example) -> list[list[str]]:
        if example.turns is not None and (len(example.turns) > 1 or example.tools):
            raise InputError(f"{example.where}: split_sentences is for plain texts, and this row is a conversation.")
        return [sentences_of(line, self.language) for line in example.source.split("\n")]


def _joined(example: Example, lines: list[list[str]], found: Iterator[Prediction]) -> Prediction:
    by_line = [list(islice(found, len(line))) for line in lines]
    parts = [part for line in by_line for part in line]
    if not parts:
        return Prediction(example.source)
    text = "\n".join(_line([part.text for part in line if part.text]) for line in by_line)
    scores = [part.score for part in parts if part.score is not None]
    score = fmean(scores) if scores else None
    return Prediction(
        example.source,
        text,
        score,
        [(text, score)],
        truncated=any(part.truncated for part in parts),
        cut=any(part.cut for part in parts),
        reasoning="\n".join(part.reasoning for part in parts if part.reasoning),
    )


def _line(sentences: list[str]) -> str:
    return "".join(text if _UNSPACED_END.search(text) else f"{text} " for text in sentences).rstrip()


@dataclass
class ShortOutputs:
    """``usual`` is the length of a target over its source's, in the model's training rows."""

    usual: float | None
    language: str | None
    _rows: int = 0
    _short: int = 0

    def add(self, predictions: list[Prediction]) -> None:
        for own in predictions if self.usual else ():
            self._rows += 1
            is_short = len(plain(own.text)) < _FAR_SHORTER * (self.usual or 0) * len(plain(own.source))
            self._short += is_short and not own.cut and len(sentences_of(own.source, self.language)) > 1

    def hint(self) -> None:
        if self._short and self._short >= _SHARE_WORTH_A_HINT * self._rows:
            warn(
                f"{self._short:,} of {self._rows:,} output(s) are far shorter for their sources than the run's targets "
                "were. If the model was trained on sentences, pass --split_sentences."
            )
