"""Whisper's marks in a transcript, as in ``<|0.00|> Hello.<|1.20|>``."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SILENCE = "<|nospeech|>"
"""The reference of a clip in which nothing is said. A blank one would be taken for a reference that is missing."""
SECONDS_PER_MARK = 0.02
_TIME = re.compile(r"<\|([0-9]{1,6}(?:\.[0-9]+)?)\|>")
# What a transcript still has if it was decoded with its special tokens.
_FRAME = re.compile(
    r"<\|(?:startoftranscript|[a-z]{2,3}|transcribe|translate|notimestamps|nospeech|nocaptions|endoftext)\|>"
)
# Scripts without spaces between words: Thai to Myanmar, Khmer, kana and Han, with their punctuation.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f]{2}")


class Segment(NamedTuple):
    """What is said between two times, in seconds."""

    start: float
    end: float
    text: str


def has_times(transcript: str) -> bool:
    return _TIME.search(transcript) is not None


def without_frame(transcript: str) -> str:
    return _FRAME.sub("", transcript)


def times_and_texts(transcript: str) -> Iterator[float | str]:
    """In their order. Each text begins with a space, unless it goes on from the last in a script that has none."""
    before = " "
    for place, part in enumerate(_TIME.split(transcript)):
        if place % 2:
            yield float(part)
        elif part.strip():
            space = "" if _UNSPACED.match(before[-1] + part[0]) else " "
            yield space + part.strip()
            before = part


def without_times(transcript: str) -> str:
    return "".join(part for part in times_and_texts(transcript) if isinstance(part, str)).strip()


def with_times(segments: Iterable[Segment]) -> str:
    return "".join(f"<|{start:.2f}|> {text}<|{end:.2f}|>" for start, end, text in segments)
