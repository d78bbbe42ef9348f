"""A clip of sound: where it is, how long, and its samples."""

import io
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError, MissingLibraryError

if TYPE_CHECKING:
    from soundfile import SoundFile

# With some that cannot be read, so that they are refused as sound and not as text.
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".m4a", ".aac", ".wma", ".mp4", ".webm")
# A program that writes a wav file to a pipe cannot know its size, and claims about this much or more.
_UNKNOWN_SIZE = 0x7FF00000


def require_libraries() -> None:
    if not all(map(find_spec, ("soundfile", "soxr"))):
        raise MissingLibraryError("Reading audio needs soundfile and soxr: pip install soundfile soxr")


def file_name(value: object, default: str) -> str:
    """As it was written, if a clip's ``value`` has one."""
    if isinstance(value, Mapping):
        value = value.get("path")
    return str(value) if isinstance(value, str | Path) else default


@dataclass(frozen=True)
class Clip:
    """Either ``path`` or ``data``, the bytes of a file. ``where`` names the row that it came from."""

    path: str | None = None
    data: bytes | None = None
    where: str = ""
    language: str | None = None
    task: str | None = None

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
                value = np.asarray(value["array"], np.float32)
        elif isinstance(value, Mapping):
            value = value.get("bytes") or value.get("path") or value
        if isinstance(value, bytes):
            return cls(data=value, where=where)
        if isinstance(value, str | Path):
            path = Path(os.path.expanduser(str(value).strip()))
            places = [folder / path for folder in folders] or [path]
            # Unlike Path's, this isfile takes a sentence that is too long for a name.
            found = next(filter(os.path.isfile, places), places[0])
            return cls(str(found.absolute()), where=where)
        if hasattr(value, "__array__") and rate and np.asarray(value).ndim == 1:
            return cls(data=_as_wav(np.asarray(value), rate, where), where=where)
        raise InputError(
            f"{where}: expected an audio file, or one channel of samples with their sampling_rate, but found "
            f"{reprlib.repr(value)[:60]}."
        )

    def _broken(self, why: object) -> InputError:
        return InputError(f"{self.where}: cannot read {self.path or 'its audio'}: {str(why).rstrip('.')}.")

    @contextmanager
    def _open(self) -> Iterator["SoundFile"]:
        import soundfile

        if self.path is not None and not os.path.isfile(self.path):
            raise InputError(
                f"{self.where}: there is no audio file {self.path[:300]} (see audio_folder and audio_column)."
            )
        try:
            with soundfile.SoundFile(self.path or io.BytesIO(self.data or b"")) as file:
                yield file
        except InputError:
            raise
        except (soundfile.LibsndfileError, ValueError, TypeError) as error:
            raise self._broken("it is damaged, or is not wav, flac, mp3 or ogg") from error

    def seconds(self) -> float:
        """From the header alone."""
        with self._open() as file:
            return file.frames / file.samplerate

    def decode(self) -> tuple[np.ndarray, int]:
        """One channel, and its rate."""
        with self._open() as file:
            samples = file.read(dtype="float32", always_2d=True).mean(1)
            # libsndfile reads what is there of a file that was cut, and mentions it only in its log.
            claim = re.search(r"^data\s*: (\d+) \(should be", file.extra_info, re.MULTILINE)
            if (claim and int(claim[1]) < _UNKNOWN_SIZE) or len(samples) < 0.9 * file.frames:
                raise self._broken("the file is cut short")
            if not len(samples) or not np.isfinite(samples).all():
                raise self._broken("it holds no sound")
            return samples, file.samplerate

    def samples(self, rate: int) -> np.ndarray:
        import soxr

        samples, own_rate = self.decode()
        return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)


def _as_wav(samples: np.ndarray, rate: int, where: str) -> bytes:
    import soundfile

    buffer = io.BytesIO()
    try:
        soundfile.write(buffer, samples, rate, "FLOAT", format="WAV")
    except (soundfile.LibsndfileError, ValueError) as error:
        raise InputError(f"{where}: these are no samples at a rate of {rate}: {error}") from error
    return buffer.getvalue()
