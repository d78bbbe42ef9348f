"""Clips with their transcripts. Only paths and labels are stored; features are made for each batch."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from transformers import WhisperFeatureExtractor

from ...errors import InputError
from ...models.whisper_prompt import WhisperPrompt
from ...models.wrappers import TextProcessor
from ...types import IGNORED, Inputs, Row
from ..audio import Clip
from ..example import Example
from ..row_format import Cells, RowFormat, Tally
from ..token_ids import enough_for

if TYPE_CHECKING:
    from datasets import Dataset

LANGUAGE = "language"
"""The column that tells evaluation each row's language."""


def extractor_of(processor: TextProcessor) -> WhisperFeatureExtractor:
    extractor = getattr(processor, "feature_extractor", processor)
    if not isinstance(extractor, WhisperFeatureExtractor):
        raise InputError("Whisper needs its processor, which has the feature extractor too, and not the tokenizer.")
    return extractor


def features(extractor: WhisperFeatureExtractor, clips: list[Clip], masked: bool = False) -> dict[str, torch.Tensor]:
    sounds = [clip.samples(extractor.sampling_rate) for clip in clips]
    made = extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt", return_attention_mask=masked)
    return dict(made)


class SpeechCollator:
    """Decodes the clips of ``prepare_data``'s rows and makes their features, one batch at a time.

    It is the trainer's default for such rows, which keep all their columns and are generated in their own language.

    Args:
        processor: Whisper's.
        attention_mask: Say which frames are padding, so that SpecAugment masks the others. The trainer turns it on for
            a model with ``apply_spec_augment``.
    """

    def __init__(self, processor: TextProcessor, attention_mask: bool = False) -> None:
        self.attention_mask = attention_mask
        self.processor = processor
        self.extractor = extractor_of(processor)

    def __call__(self, rows: list[Row]) -> Inputs:
        clips = [Clip(row["path"], row["data"], row["where"]) for row in rows]
        batch = features(self.extractor, clips, self.attention_mask)
        if "labels" in rows[0]:
            labels = [torch.tensor(row["labels"]) for row in rows]
            batch["labels"] = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        return batch


def _stamp(path: str | None) -> int:
    if not path:
        return zlib.crc32(b"None")
    try:
        status = os.stat(path)
    except OSError:
        return -1
    return zlib.crc32(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())


def _checksum(clip: Clip, tally: Tally) -> int:
    with tally.noting_faults():
        return zlib.crc32(clip.decode()[0].data)
    return 0


@dataclass
class SpeechFormat(RowFormat):
    """``language`` and ``task`` are for the rows that name none."""

    extractor: WhisperFeatureExtractor
    prompt: WhisperPrompt
    language: str | None
    task: str | None

    unchecked = ("path", "data", "stamp", "where", "length")

    def __post_init__(self) -> None:
        self.prompt.options(self.language, self.task)
        self.max_seconds: float = self.extractor.n_samples / self.extractor.sampling_rate

    @property
    def identity(self) -> object:
        return super().identity, self.max_seconds, self.prompt, self.language, self.task, os.getcwd()

    def prompt_options(self, clip: Clip) -> dict[str, str]:
        try:
            return self.prompt.options(clip.language or self.language, clip.task or self.task)
        except InputError as error:
            raise InputError(f"{clip.where}: {error}") from error

    def fits(self, example: Example) -> bool:
        return example.clip is not None and example.clip.seconds() <= self.max_seconds

    def check(self, example: Example) -> None:
        if example.clip is not None and self.fits(example):
            self.prompt_options(example.clip)
            example.clip.decode()

    def accepts(self, example: Example, tally: Tally) -> bool:
        """A part of a clip with all of its transcript would teach the model to invent, and the reverse to omit."""
        fits = None
        with tally.noting_faults():
            fits = self.fits(example)
        if fits is None:
            return False
        if example.clip is not None and not fits:
            tally.counts[f"clip(s) skipped for being over {self.max_seconds:g} seconds"] += 1
            tally.passed_over[example.clip.path or ""] = _stamp(example.clip.path)
            return self.options.keep_all
        if not self.options.keep_texts and len(self._labels(example)) > self.options.max_target:
            tally.counts[f"skipped for a transcript over {self.options.max_target} tokens"] += 1
            return False
        return True

    def _labels(self, example: Example) -> list[int]:
        options = self.prompt_options(example.clip) if example.clip else {}
        if options and LANGUAGE not in options:
            raise InputError(
                f"{example.where}: this Whisper is multilingual, and the row has no language. Set the key language, "
                "such as `language: en`, or language_column."
            )
        return [*self.prompt.ids(options), *self.target_ids((example.references or [""])[0])]

    def target_ids(self, target: str) -> list[int]:
        # Whisper was trained with a space before its first word.
        text = " " + target.strip()
        return [*self._tokenise(enough_for(self.options.max_target, text, self._tokenise)), self.tokenizer.eos_token_id]

    def _tokenise(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        # Test rows stay without a sound, so that predictions line up with their file.
        clips = [example.clip if example.clip and self.fits(example) else Clip() for example in examples]
        columns: dict[str, Sequence[object]] = {
            "path": [clip.path for clip in clips],
            "data": [clip.data for clip in clips],
            "where": [clip.where for clip in clips],
            "stamp": [_stamp(clip.path) for clip in clips],
            "sound": [_checksum(clip, tally) if clip.where else None for clip in clips],
            # All clips are padded alike. Without this, rows that have no labels would be decoded to be measured.
            "length": [0] * len(clips),
        }
        if examples[0].references:
            columns["labels"] = [self._labels(example)[: self.options.max_target] for example in examples]
        if self.prompt.languages:
            asked = [self.prompt_options(clip) for clip in clips]
            columns[LANGUAGE] = [[own.get(LANGUAGE), own["task"]] for own in asked]
        return columns

    def is_current(self, dataset: "Dataset", passed_over: dict[str, int]) -> bool:
        """The audio files are as they were when they were checked."""
        batches = dataset.select_columns(["path", "stamp"]).iter(4096)
        stamps = (stamp for batch in batches for stamp in zip(batch["path"], batch["stamp"], strict=True))
        return all(_stamp(path) == stamp for each in (stamps, passed_over.items()) for path, stamp in each)
