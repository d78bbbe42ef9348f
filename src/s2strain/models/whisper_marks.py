"""A transcript's times in the one form in which Whisper can write them: a mark before and after each text."""

from collections.abc import Iterator
from itertools import pairwise

from ..errors import InputError
from ..transcripts import SECONDS_PER_MARK, times_and_texts

# By how many seconds a mark may lie beyond its clip's end and still count as within it.
_SLACK = 0.5


def marks_and_texts(transcript: str, start: float, seconds: float, window: float) -> Iterator[int | str]:
    """A mark is a number of steps from the clip's start.

    Args:
        start, seconds: Where the clip begins in its file, and how long it is.
        window: The seconds that the model hears.
    """
    parts = list(times_and_texts(transcript))
    times = [part for part in parts if isinstance(part, float)]
    origin = _origin(times, start, seconds)
    _check(times, origin, window)
    last = round(window / SECONDS_PER_MARK)
    opening = 0
    text = None
    has_opened = False
    for part in parts:
        if isinstance(part, str):
            text = part
            continue
        step = min(max(round((part - origin) / SECONDS_PER_MARK), opening), last)
        has_opened = text is None
        if text is not None:
            # Whisper cannot end a segment where it began.
            step = min(max(step, opening + 1), last)
            yield from (opening, text, step)
        opening = step
        text = None
    if text is not None:
        yield from (opening, text, min(max(round(seconds / SECONDS_PER_MARK), opening + 1), last))
    elif has_opened:
        # Alone it is silence. After a segment, it says that the clip ends amid the next one.
        yield opening


def _origin(times: list[float], start: float, seconds: float) -> float:
    """Marks count from the file's start if they fit the clip only so."""
    fits_file = start - SECONDS_PER_MARK <= min(times) and max(times) <= start + seconds + _SLACK
    return start if fits_file and max(times) > seconds + SECONDS_PER_MARK else 0


def _check(times: list[float], origin: float, window: float) -> None:
    for earlier, later in pairwise(times):
        if later < earlier:
            raise InputError(f"the transcript's marks go back in time, from <|{earlier:.2f}|> to <|{later:.2f}|>.")
    if times[-1] - origin > window + SECONDS_PER_MARK:
        raise InputError(
            f"the transcript has the mark <|{times[-1]:.2f}|>, but Whisper's end at {window:g} seconds. Count them "
            "from the clip's start."
        )
