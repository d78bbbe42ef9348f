"""Whisper's features for a batch of clips, and for a recording that is longer than the model hears at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor

from ...types import Nested
from ..audio import Clip

RECORDINGS = "long_recordings"
"""In a batch that has any: for each row a ``LongRecording``, or ``None`` if its features are all of its clip."""
# Whisper keeps 80 dB below the loudest value, and its scale has 40 dB to the unit.
_DYNAMIC_RANGE = 2.0


@dataclass(frozen=True)
class LongRecording:
    """It is decoded only when it is generated for. ``labels`` are too many for a loss."""

    clip: Clip
    extractor: WhisperFeatureExtractor
    labels: list[int] | None = None

    @cached_property
    def most_frames(self) -> int:
        return math.ceil(self.clip.measure().seconds * self.extractor.sampling_rate / self.extractor.hop_length) + 1

    def fill(self, features: Tensor) -> int:
        """Writes what the extractor would give for all of it, and returns the number of frames.

        The extractor holds the whole spectrum several times over, which for an hour is gigabytes.
        """
        extractor = self.extractor
        window = torch.hann_window(extractor.n_fft)
        filters = torch.from_numpy(extractor.mel_filters).float().T
        done = 0
        for samples in map(torch.from_numpy, self._pieces()):
            spectrum = torch.stft(
                samples, extractor.n_fft, extractor.hop_length, window=window, center=False, return_complex=True
            )
            power = filters @ spectrum.abs().square()
            features[:, done : done + power.shape[1]] = (power.clamp(min=1e-10).log10() + 4) / 4
            done += power.shape[1]
        # Whisper drops the last frame.
        done -= 1
        features[:, done:] = 0
        # By bands, since the maximum of a part of a tensor would copy it.
        loudest = max(float(band[:done].max()) for band in features)
        features[:, :done].clamp_(min=loudest - _DYNAMIC_RANGE)
        return done

    def _pieces(self) -> Iterator[np.ndarray]:
        """The samples, mirrored at both ends. Each piece begins with the first frame that the last had no room for."""
        size = self.extractor.n_fft
        hop = self.extractor.hop_length
        blocks = self.clip.blocks(self.extractor.sampling_rate)
        piece = np.pad(next(blocks), (size // 2, 0), "reflect")
        for block in blocks:
            # The last piece must be long enough to be mirrored.
            if len(block) >= size:
                yield piece
                frames = (len(piece) - size) // hop + 1
                piece = piece[frames * hop :]
            piece = np.concatenate([piece, block])
        yield np.pad(piece, (0, size // 2), "reflect")


def features(extractor: WhisperFeatureExtractor, clips: Sequence[Clip], masked: bool = False) -> dict[str, Nested]:
    """A long recording has those of its beginning."""
    rate = extractor.sampling_rate
    sounds = [clip.samples(rate, most=extractor.chunk_length + 1) for clip in clips]
    batch = dict(extractor(sounds, sampling_rate=rate, return_tensors="pt", return_attention_mask=masked))
    are_long = [len(sound) > extractor.n_samples for sound in sounds]
    if any(are_long):
        rows = zip(clips, are_long, strict=True)
        batch[RECORDINGS] = [LongRecording(clip, extractor) if is_long else None for clip, is_long in rows]
    return batch


def long_features(recordings: Sequence[LongRecording]) -> dict[str, Tensor]:
    """As ``generate`` takes them for long-form transcription."""
    width = max(recording.most_frames for recording in recordings)
    made = torch.zeros(len(recordings), recordings[0].extractor.feature_size, width)
    frames = torch.tensor([recording.fill(row) for recording, row in zip(recordings, made, strict=True)])
    longest = int(frames.max())
    return {"input_features": made[:, :, :longest], "attention_mask": torch.arange(longest) < frames[:, None]}
