"""The segments into which Whisper's ``generate`` cuts what it has written."""

from collections.abc import Mapping
from typing import NamedTuple

from transformers import GenerationConfig

from ..transcripts import SECONDS_PER_MARK
from ..types import Nested


class TimedTokens(NamedTuple):
    """The times are in seconds from the clip's start."""

    start: float
    end: float
    tokens: list[int]


def segments_in(output: Nested, config: GenerationConfig) -> list[list[TimedTokens]] | None:
    """For each sequence, if ``generate`` was given ``return_segments``."""
    if not isinstance(output, Mapping) or "segments" not in output:
        return None
    first_mark = vars(config)["no_timestamps_token_id"] + 1
    return [[_timed(segment, first_mark) for segment in row] for row in output["segments"]]


def _timed(segment: Mapping[str, Nested], first_mark: int) -> TimedTokens:
    tokens = segment["tokens"].tolist()
    marks = [token for token in tokens if token >= first_mark]
    start = float(segment["start"])
    end = float(segment["end"])
    # Upstream lets a window's only segment begin with the window, whatever its first mark says.
    if len(marks) > 1:
        start = end - (marks[1] - marks[0]) * SECONDS_PER_MARK
    return TimedTokens(start, end, tokens)
