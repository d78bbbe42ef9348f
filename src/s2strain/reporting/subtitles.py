"""Segments as SubRip or WebVTT subtitles. What was said stays text in a player."""

import html
import re
from collections.abc import Iterable, Iterator

from ..escaping import one_line, printable
from ..transcripts import Segment

# What begins a tag, a style or a cue's times for a player. SubRip has no escapes, so an invisible character breaks it.
_SUBRIP_MARKUP = re.compile(r"[<{\\](?=.)|&(?=#?\w+;)|--(?=>)")
_WORD_JOINER = "\u2060"


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def subtitles(segments: Iterable[Segment], suffix: str) -> Iterator[str]:
    """The parts of a file whose name ends in ``suffix``."""
    is_web = suffix == ".vtt"
    if is_web:
        yield "WEBVTT\n\n"
    for number, segment in enumerate(sorted(segments, key=lambda own: own.start), 1):
        text = printable(one_line(segment.text))
        if is_web:
            yield f"{_clock(segment.start, '.')} --> {_clock(segment.end, '.')}\n{html.escape(text, quote=False)}\n\n"
        else:
            text = _SUBRIP_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", text)
            yield f"{number}\n{_clock(segment.start, ',')} --> {_clock(segment.end, ',')}\n{text}\n\n"
