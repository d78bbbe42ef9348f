"""Open a file of sound, and go to a time in it without reading all that comes before."""

import io
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import AudioStream, Packet
    from av.container import InputContainer

# Bare rows of packets. FFmpeg finds a time in the first two by counting from the start, anew each time that they are
# opened, and in FLAC by a search that can fail near silence.
_WITHOUT_INDEX = ("mp3", "aac", "flac")
_SECONDS_BETWEEN_LANDMARKS = 30
# Opus may send nothing for 0.4 seconds of silence.
LONGEST_GAP = 0.5
# No frame of mp3 or AAC is larger.
_MOST_FRAME_BYTES = 8192
_TAGS = (b"ID3", b"APETAGEX")


class BadSoundError(Exception):
    """Says why a file cannot be read."""


def gap_error(seconds: float) -> BadSoundError:
    return BadSoundError(f"it lacks sound at {seconds:.0f} seconds, so it is damaged, or its recording was paused")


def unbroken_packets(container: "InputContainer", stream: "AudioStream") -> Iterator["Packet[AudioStream]"]:
    """FFmpeg skips what it cannot make out, and all later sound would then come too early."""
    unit = stream.time_base or 1
    kind = container.format.name
    last = None
    for packet in container.demux(stream):
        if last is not None and last.pts is not None and packet.pts is not None:
            due = last.pts + (last.duration or 0)
            if (packet.pts - due) * unit > LONGEST_GAP or (kind == "mp3" and _holds_a_hole(last)):
                raise gap_error(float(due * unit))
        if packet.pts is not None:
            last = packet
        yield packet
    # These packets' places leave out what was skipped. A stream's pieces each have a small tag.
    if kind == "aac" and last is not None:
        size = container.size or 0
        if size - (last.pos or 0) - last.size > max(_MOST_FRAME_BYTES, size // 100):
            raise BadSoundError("a part of it is damaged")


def _holds_a_hole(packet: "Packet[AudioStream]") -> bool:
    """Files that were joined have their tags between frames, with pictures of any size."""
    return packet.size > _MOST_FRAME_BYTES and not any(tag in bytes(packet) for tag in _TAGS)


def open_container(file: str | bytes) -> "InputContainer":
    import av

    source = file if isinstance(file, str) else io.BytesIO(file)
    # A playlist under the name of a clip must not make us fetch anything.
    return av.open(source, "r", options={"protocol_whitelist": "file"}, metadata_errors="ignore")


def _landmarks(file: str | bytes) -> np.ndarray:
    """Some packets' times, each with its place in the file."""
    found = []
    with open_container(file) as container:
        stream = container.streams.audio[0]
        step = int(_SECONDS_BETWEEN_LANDMARKS / (stream.time_base or 1))
        due = 0
        for packet in unbroken_packets(container, stream):
            if packet.pts is not None and packet.pos is not None and packet.pts >= due:
                found.append((packet.pts, packet.pos))
                due = packet.pts + step
    return np.array(found, np.int64).reshape(-1, 2)


@lru_cache(maxsize=2**15)
def _known_landmarks(path: str, version: tuple[int, int]) -> np.ndarray:
    """``version`` changes with the file."""
    return _landmarks(path)


def packets_from(
    time: int, file: str | bytes, container: "InputContainer", stream: "AudioStream"
) -> Iterator["Packet[AudioStream]"]:
    """From about ``time`` on, which is in the stream's unit."""
    if container.format.name not in _WITHOUT_INDEX:
        container.seek(time, stream=stream)
        yield from unbroken_packets(container, stream)
        return
    if isinstance(file, str):
        status = os.stat(file)
        landmarks = _known_landmarks(file, (status.st_size, status.st_ctime_ns))
    else:
        landmarks = _landmarks(file)
    passed = int(np.searchsorted(landmarks[:, 0], time, "right"))
    now, place = landmarks[max(passed - 1, 0)].tolist()
    container.seek(place, unsupported_byte_offset=True)
    for packet in container.demux(stream):
        # After a jump to a byte, FFmpeg no longer knows the time.
        packet.pts = now
        now += packet.duration or 0
        if now > time:
            yield packet
