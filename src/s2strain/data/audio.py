"""A clip of sound: where it is, how long, and its samples."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError, MissingLibraryError
from ..textfiles import refuse_pointer
from .audio_decoding import Sound, as_wav, open_sound
from .audio_seeking import BadSoundError
from .token_ids import groups

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aac", ".aiff", ".aif", ".sph", ".wma"),
    *(".oga", ".weba", ".m4b", ".mka", ".caf", ".amr", ".3gp", ".mp4", ".mov", ".mkv"),
)
NOT_TIMES = "If these columns mean something else, set whole_recordings: true."
_SAMPLES_AT_ONCE = 2**18
_MOST_SAMPLES_A_SECOND = 1_000_000
# In seconds: by how much a rounded time may be off, and how far beyond its file a segment may claim to go.
_ROUNDING = 0.08
_OVERSHOOT = 0.5


def require_libraries() -> None:
    if not all(map(find_spec, ("av", "soxr"))):
        raise MissingLibraryError("Reading audio needs PyAV and soxr: pip install av soxr")


def file_name(value: object, default: str) -> str:
    """As it was written, if a clip's ``value`` has one."""
    if isinstance(value, Mapping):
        value = value.get("path")
    return str(value) if isinstance(value, str | Path) else default


def _find_file(name: str, folders: tuple[Path, ...]) -> str:
    """Some lists give an id, which is the file's name without its suffix."""
    path = Path(os.path.expanduser(name.strip()))
    places = [str(folder / path) for folder in folders] or [str(path)]
    names = (place + suffix for suffix in ("", *AUDIO_SUFFIXES) for place in places)
    # Unlike Path's, this isfile takes a sentence that is too long for a name.
    return str(Path(next(filter(os.path.isfile, names), places[0])).absolute())


def _as_floats(samples: object) -> np.ndarray:
    """Whole numbers of 16 or 32 bits span their type, as in a wav file."""
    given = np.asarray(samples)
    floats = given.astype(np.float32, copy=False)
    return floats / 2 ** (8 * given.itemsize - 1) if given.dtype in (np.int16, np.int32) else floats


class Measure(NamedTuple):
    """What decoding a clip has shown."""

    seconds: float
    checksum: int
    is_lossless: bool
    is_piped_flac: bool


@dataclass(frozen=True)
class Clip:
    """Either ``path`` or ``data``, the bytes of a file.

    Args:
        where: Names the row that it came from.
        start, end: In seconds, if it is a part of the file.
        timed_text: Its transcript with the marks of time, if that has any.
    """

    path: str | None = None
    data: bytes | None = None
    where: str = ""
    start: float | None = None
    end: float | None = None
    language: str | None = None
    task: str | None = None
    timed_text: str | None = None
    _measures: dict[float | None, Measure] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, value: object, where: str, folders: tuple[Path, ...] = (), rate: int | None = None) -> "Clip":
        """From a path, a file's bytes, a cell of an audio column, or samples at ``rate``.

        A relative path is looked for in each of ``folders``.
        """
        if hasattr(value, "get_all_samples"):
            decoded = value.get_all_samples()
            value = {"array": decoded.data.mean(0), "sampling_rate": decoded.sample_rate}
        if isinstance(value, Mapping) and value.get("array") is not None:
            # What is not numbers is refused below.
            with suppress(ValueError, TypeError):
                rate = int(value.get("sampling_rate") or rate or 0)
                value = _as_floats(value["array"])
        elif isinstance(value, Mapping):
            value = value.get("bytes") or value.get("path") or value
        if isinstance(value, bytes):
            return cls(data=value, where=where)
        if isinstance(value, str | Path):
            return cls(_find_file(str(value), folders), where=where)
        if hasattr(value, "__array__") and rate and 0 < rate <= _MOST_SAMPLES_A_SECOND:
            samples = np.asarray(value)
            if samples.ndim == 1 and samples.dtype.kind in "fi":
                return cls(data=as_wav(_as_floats(samples), rate), where=where)
        raise InputError(
            f"{where}: expected an audio file, or one channel of samples with their sampling_rate, but found "
            f"{reprlib.repr(value)[:60]}."
        )

    @contextmanager
    def _open(self) -> Iterator[Sound]:
        if self.path is not None and not os.path.isfile(self.path):
            raise InputError(
                f"{self.where}: there is no audio file {self.path[:300]} (see audio_folder and audio_column)."
            )
        try:
            if self.path is not None:
                refuse_pointer(self.path)
            with open_sound(self.path or self.data or b"") as sound:
                yield sound
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from error
        except (BadSoundError, OSError) as error:
            raise InputError(f"{self.where}: cannot read {self.path or 'its audio'}: {error}.") from error

    def _has_sound_at(self, seconds: float) -> bool:
        with self._open() as sound:
            return next(sound.read(max(seconds, 0), _ROUNDING), None) is not None

    @cached_property
    def located(self) -> "Clip":
        """With its times checked against the file, and without them if they describe all of it."""
        if self.start is None and self.end is None:
            return self
        whole = replace(self, start=None, end=None)
        if self.start is None and self.end is not None:
            # A duration alone is mostly the file's own, which may have been rounded down to whole seconds.
            rounding = 1 if self.end.is_integer() else _ROUNDING
            return self if self._has_sound_at(self.end + rounding) else whole
        start = self.start or 0
        end = start if self.end is None else self.end
        if self._has_sound_at(max(end - _ROUNDING, start)):
            return self
        # Many corpora have cut their clips already, and say where each came from.
        length = end - start
        if length and self._has_sound_at(length - _ROUNDING) and not self._has_sound_at(length + _ROUNDING):
            return whole
        if self._has_sound_at(max(end - _OVERSHOOT, start)):
            return self
        raise InputError(
            f"{self.where}: {self.path or 'its audio'} is shorter than the {end:g} seconds that the row's times need. "
            f"They must be in seconds. {NOT_TIMES}"
        )

    def _read(self, sound: Sound, most: float | None) -> Iterator[np.ndarray]:
        start = self.start or 0
        limits = [own for own in (most, self.end and self.end - start) if own is not None]
        is_empty = True
        for samples in sound.read(start, min(limits, default=None)):
            is_empty = False
            yield samples
        if is_empty:
            raise BadSoundError("it holds no sound")

    def claimed_seconds(self) -> float:
        """Quick, and may be wrong."""
        if self.end is not None:
            return self.end - (self.start or 0)
        with self._open() as sound:
            return sound.claimed_seconds or 0

    def measure(self, most: float | None = None) -> Measure:
        """Of no more than its first ``most`` seconds."""
        if most not in self._measures:
            with self._open() as sound:
                seconds = sum(map(len, self._read(sound, most))) / sound.rate
                is_piped_flac = sound.format == "flac" and sound.claimed_seconds is None
                self._measures[most] = Measure(seconds, sound.checksum, sound.is_lossless, is_piped_flac)
        return self._measures[most]

    def blocks(self, rate: int, most: float | None = None) -> Iterator[np.ndarray]:
        """Its samples at ``rate``, a few seconds at a time."""
        import soxr

        with self._open() as sound:
            blocks = map(np.concatenate, groups(self._read(sound, most), len, _SAMPLES_AT_ONCE))
            if sound.rate == rate:
                yield from blocks
                return
            resampler = soxr.ResampleStream(sound.rate, rate, 1)
            yield from map(resampler.resample_chunk, blocks)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def samples(self, rate: int, most: float | None = None) -> np.ndarray:
        return np.concatenate(list(self.blocks(rate, most)))
