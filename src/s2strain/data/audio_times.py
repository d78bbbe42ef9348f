"""The cells that say which part of a recording a row is."""

import math
import re
from collections.abc import Mapping

from ..errors import InputError
from .audio import NOT_TIMES

_STARTS = ("offset", "start", "start_time", "begin_time")
_ENDS = ("end", "end_time")
TIME_COLUMNS = (*_STARTS, *_ENDS, "duration")
_CLOCK = re.compile(r"(?:([0-9]{1,3}):)?([0-9]{1,3}):([0-9]{2}(?:\.[0-9]+)?)")
# Kaldi and NeMo write these for a segment that goes on to the file's end.
_OPEN_ENDS = (("end", -1), ("duration", -1), ("duration", 0))
_AGREEMENT = 0.05


def _seconds(name: str, cell: object, where: str) -> float | None:
    text = "" if cell is None else str(cell).strip().replace(",", ".")
    if text in ("", "nan"):
        return None
    clock = _CLOCK.fullmatch(text)
    if clock:
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if (name, seconds) in _OPEN_ENDS:
        return None
    if not 0 <= seconds < 1e7:
        raise InputError(f"{where}: {name} must be seconds or a time like 1:02.5, but is {text[:40]!r}. {NOT_TIMES}")
    return seconds


def _agreed(times: Mapping[str, float], side: str, where: str) -> float | None:
    if times and max(times.values()) - min(times.values()) > _AGREEMENT:
        listed = " and ".join(f"{seconds:g} by {name}" for name, seconds in times.items())
        raise InputError(f"{where}: the clip would {side} at {listed}. {NOT_TIMES}")
    return next(iter(times.values()), None)


def start_and_end(cells: Mapping[str, object], where: str) -> tuple[float | None, float | None]:
    """In seconds. ``cells`` are by their names in ``TIME_COLUMNS``."""
    found = {name: _seconds(name, cell, where) for name, cell in cells.items()}
    times = {name: seconds for name, seconds in found.items() if seconds is not None}
    start = _agreed({name: times[name] for name in _STARTS if name in times}, "begin", where)
    ends = {name: times[name] for name in _ENDS if name in times}
    if "duration" in times:
        ends["duration"] = (start or 0) + times["duration"]
    end = _agreed(ends, "end", where)
    if end is not None and end <= (start or 0):
        raise InputError(f"{where}: the clip would end at {end:g} seconds, but begins at {start or 0:g}. {NOT_TIMES}")
    return start, end


def with_span(name: str, start: float | None, end: float | None) -> str:
    """As a URL names a part of a recording: ``talk.mp3#t=61.5,70``."""
    if start is None:
        return name
    return f"{name}#t=" + ",".join(f"{round(seconds, 3):.10g}" for seconds in (start, end) if seconds is not None)
