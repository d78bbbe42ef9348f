"""A file of sound as one channel of samples, a frame at a time. FFmpeg decodes it, through PyAV."""

import io
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .audio_seeking import LONGEST_GAP, BadSoundError, gap_error, open_container, packets_from, unbroken_packets

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

# A lossy decoder needs the packets before the one that is wanted.
_SECONDS_TO_SETTLE = 0.5
# A program that writes a wav file to a pipe cannot know its size, and claims about this much or more.
_UNKNOWN_SIZE = 0x7FF00000
# Some headers count the samples that a lossy encoder put around the sound.
_MOST_PADDING = 3200
# A tag amid an mp3 file's packets, or the stump of its last one, holds no sound. More in a row are damage.
_MOST_BAD_PACKETS = 2
_DAMAGED = "it is damaged, or is not audio"
_CUT_SHORT = "the file is cut short"


class _Frame(NamedTuple):
    decoded: "AudioFrame"
    packet: "Packet[AudioStream]"


class Sound:
    """An open file, which can be read once.

    Attributes:
        checksum: Of what has been read. Decoders of lossy sound round differently, so there it is of the packets.
    """

    def __init__(self, file: str | bytes, container: "InputContainer") -> None:
        if not container.streams.audio:
            raise BadSoundError("it has no audio track")
        self._file = file
        self._container = container
        self._stream = container.streams.audio[0]
        if self._stream.codec_context is None:
            raise BadSoundError(_DAMAGED)
        self._unit = self._stream.time_base or 1
        self.format = container.format.name.partition(",")[0]
        self.is_lossless = not self._stream.codec_context.codec.lossy
        if self.format == "wav" and _lacks_data(file):
            raise BadSoundError(_CUT_SHORT)
        self._frames = self._decode(unbroken_packets(container, self._stream))
        first = next(self._frames, None)
        if first is None:
            raise BadSoundError("it is damaged, or holds no sound")
        self._first = first
        self.rate = first.decoded.sample_rate
        self.checksum = 0

    @property
    def claimed_seconds(self) -> float | None:
        """As the header says, or as FFmpeg guesses from the size."""
        if self._stream.duration:
            return float(self._stream.duration * self._unit)
        if self._container.duration and len(self._container.streams) == 1:
            return self._container.duration / 1e6
        return None

    def read(self, start: float, seconds: float | None) -> Iterator[np.ndarray]:
        """Gives less than ``seconds``, or nothing, if the file ends first."""
        first = round(start * self.rate)
        last = sys.maxsize if seconds is None else first + round(seconds * self.rate)
        position, frames = self._frames_from(start - _SECONDS_TO_SETTLE)
        for frame in frames:
            if frame.decoded.sample_rate != self.rate:
                raise BadSoundError("its sampling rate changes on the way")
            count = self._real_samples(frame)
            if position + count > first and position < last:
                samples = _one_channel(frame.decoded)[:count][max(first - position, 0) : last - position]
                self.checksum = zlib.crc32(samples.data if self.is_lossless else bytes(frame.packet), self.checksum)
                yield samples
            position += count
            if position >= last:
                return
        self._check_end(position)

    def _decode(self, packets: Iterable["Packet[AudioStream]"]) -> Iterator[_Frame]:
        import av

        bad = 0
        for packet in packets:
            try:
                frames = self._stream.decode(packet)
            except av.InvalidDataError as error:
                bad += 1
                if self.is_lossless or bad > _MOST_BAD_PACKETS:
                    raise BadSoundError("it is damaged or cut short") from error
            else:
                bad = 0
                yield from (_Frame(frame, packet) for frame in frames)

    def _frames_from(self, seconds: float) -> tuple[int, Iterator[_Frame]]:
        """With the number of their first sample."""
        if seconds <= 0:
            return 0, chain([self._first], self._frames)
        origin = self._first.decoded.pts or 0
        time = origin + int(seconds / self._unit)
        frames = self._decode(packets_from(time, self._file, self._container, self._stream))
        head = next(frames, None)
        if head is None:
            return round(seconds * self.rate), frames
        position = ((head.decoded.pts or 0) - origin) * self._unit * self.rate
        if position / self.rate > seconds + _SECONDS_TO_SETTLE + LONGEST_GAP:
            raise gap_error(seconds)
        return round(position), chain([head], frames)

    def _real_samples(self, frame: _Frame) -> int:
        """An m4a file's last frame is filled up, which would take a clip of 30 seconds past that length."""
        count = frame.decoded.samples
        packet = frame.packet
        if self.format != "mov" or not packet.duration or packet.pts is None:
            return count
        is_last = packet.pts + packet.duration == (self._stream.start_time or 0) + (self._stream.duration or 0)
        return min(count, round(packet.duration * self._unit * self.rate)) if is_last else count

    def _check_end(self, position: int) -> None:
        # Only an mp3 file with a header has a delay.
        is_guess = self.format in ("aac", "amr", "ac3") or (self.format == "mp3" and not self._stream.start_time)
        padding = 0 if self.is_lossless else _MOST_PADDING
        if not is_guess and position + padding < 0.9 * (self.claimed_seconds or 0) * self.rate:
            raise BadSoundError(_CUT_SHORT)


@contextmanager
def open_sound(file: str | bytes) -> Iterator[Sound]:
    """From a path, or a file's bytes."""
    import av

    try:
        with open_container(file) as container:
            yield Sound(file, container)
    except (av.FFmpegError, EOFError) as error:
        raise BadSoundError(_DAMAGED) from error


def _one_channel(frame: "AudioFrame") -> np.ndarray:
    # Before release 18, PyAV crashes on a frame with this many planes.
    if frame.format.is_planar and frame.layout.nb_channels >= 8:
        import av

        (frame,) = av.AudioResampler(frame.format.packed).resample(frame)
    stored = frame.to_ndarray()
    samples = stored.astype(np.float32)
    if stored.dtype.kind == "u":
        samples -= 128
    if stored.dtype.kind != "f":
        samples /= 2 ** (8 * stored.itemsize - 1)
    elif not np.isfinite(samples).all():
        raise BadSoundError("it has samples that are not numbers")
    if samples.size == frame.samples:
        return samples[0]
    return samples.mean(0) if frame.format.is_planar else samples.reshape(frame.samples, -1).mean(1)


def _lacks_data(wav: str | bytes) -> bool:
    """FFmpeg takes what there is of a wav file for all of it."""
    with open(wav, "rb") if isinstance(wav, str) else io.BytesIO(wav) as file:
        end = file.seek(0, os.SEEK_END)
        place = 12
        while place + 8 <= end:
            file.seek(place)
            name, size = struct.unpack("<4sI", file.read(8))
            place += 8 + size
            if name == b"data":
                return place > end and size < _UNKNOWN_SIZE
            place += size % 2
    return False


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    """One channel, as floats."""
    data = np.ascontiguousarray(samples, "<f4")
    size = data.nbytes if data.nbytes < _UNKNOWN_SIZE else 0xFFFFFFFF
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    header = (
        struct.pack("<4sI4s", b"RIFF", min(size + 36, 0xFFFFFFFF), b"WAVE")
        + layout
        + struct.pack("<4sI", b"data", size)
    )
    return b"".join([header, data.data])
