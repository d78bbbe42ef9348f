"""A transcript's times in the one form in which Whisper can write them: a mark before and after each text."""

from collections.abc import Iterator
from itertools import pairwise

from ..errors import InputError
from ..transcripts import SECONDS_PER_MARK, times_and_texts

# By how many seconds a mark may lie beyond its clip's end and still count as within it.
_SLACK = 0.5


def marks_and_texts(
    transcript: str, start: float, seconds: float, window: float, others_count_from_file: bool
) -> Iterator[int | str]:
    """A mark is a number of steps from the clip's start.

    Args:
        start, seconds: Where the clip begins in its file, and how long it is.
        window: The seconds that the model hears.
        others_count_from_file: Of its corpus, which settles marks that fit either way.
    """
    parts = list(times_and_texts(transcript))
    times = [part for part in parts if isinstance(part, float)]
    is_beyond_clip = max(times) > seconds + SECONDS_PER_MARK
    origin = start if _fits_file(times, start, seconds) and (is_beyond_clip or others_count_from_file) else 0
    _check(times, origin, seconds, window)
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


def counts_from_file(transcript: str, start: float, seconds: float) -> bool:
    """Whether the marks fit the clip only so."""
    times = [part for part in times_and_texts(transcript) if isinstance(part, float)]
    return _fits_file(times, start, seconds) and max(times) > seconds + _SLACK


def _fits_file(times: list[float], start: float, seconds: float) -> bool:
    return start - SECONDS_PER_MARK <= min(times) and max(times) <= start + seconds + _SLACK


def _check(times: list[float], origin: float, seconds: float, window: float) -> None:
    for earlier, later in pairwise(times):
        if later < earlier:
            raise InputError(f"the transcript's marks go back in time, from <|{earlier:.2f}|> to <|{later:.2f}|>.")
    if times[-1] - origin > window + SECONDS_PER_MARK:
        raise InputError(
            f"the transcript has the mark <|{times[-1]:.2f}|>, but Whisper's end at {window:g} seconds. Count them "
            "from the clip's start."
        )
    if times[-1] - origin > seconds + _SLACK:
        raise InputError(f"the transcript has the mark <|{times[-1]:.2f}|>, but the clip lasts {seconds:.3g} seconds.")
