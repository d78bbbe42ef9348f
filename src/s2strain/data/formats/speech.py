"""Clips with their transcripts. Only paths and labels are stored; features are made for each batch."""

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from transformers import WhisperFeatureExtractor

from ...errors import InputError
from ...models.whisper_marks import counts_from_file, marks_and_texts
from ...models.whisper_prompt import WhisperPrompt
from ...models.wrappers import TextProcessor
from ...transcripts import SILENCE
from ...types import IGNORED, Inputs, Row
from ..audio import Clip, Measure
from ..example import Example
from ..row_format import Cells, RowFormat, Tally
from ..token_ids import enough_for
from .sound_features import RECORDINGS, features

if TYPE_CHECKING:
    from datasets import Dataset

LANGUAGE = "language"
"""The column that tells evaluation each row's language."""
_LONG_LABELS = "long_labels"
_TIMED = "with marks of time"
_FROM_FILE = "with marks that count from the file's start"
_SILENT = "with an empty transcript, as silence"


def extractor_of(processor: TextProcessor) -> WhisperFeatureExtractor:
    extractor = getattr(processor, "feature_extractor", processor)
    if not isinstance(extractor, WhisperFeatureExtractor):
        raise InputError("Whisper needs its processor, which has the feature extractor too, and not the tokenizer.")
    return extractor


class SpeechCollator:
    """Decodes the clips of ``prepare_data``'s rows and makes their features, one batch at a time.

    It is the trainer's default for such rows, which keep all their columns and are generated in their own language.
    A validation row that is longer than the model hears gets labels of -100, and the batch then has the key
    ``long_recordings``, from which the trainer transcribes all of it.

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
        clips = [Clip(row["path"], row["data"], row["where"], row.get("start"), row.get("end")) for row in rows]
        batch = features(self.extractor, clips, self.attention_mask)
        if "labels" not in rows[0]:
            return batch
        labels = [torch.tensor(row["labels"]) for row in rows]
        for place, recording in enumerate(batch.get(RECORDINGS, ())):
            if recording is not None:
                batch[RECORDINGS][place] = replace(recording, labels=rows[place].get(_LONG_LABELS))
                labels[place] = torch.tensor([IGNORED])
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


def _is_silent(example: Example) -> bool:
    return example.references == [SILENCE]


def _spaced(transcript: str) -> str:
    """Whisper was trained with a space before its first word."""
    return "" if transcript == SILENCE else " " + transcript.strip()


@dataclass
class SpeechFormat(RowFormat):
    """``language`` and ``task`` are for the rows that name none."""

    extractor: WhisperFeatureExtractor
    prompt: WhisperPrompt
    language: str | None
    task: str | None

    unchecked = ("path", "data", "stamp", "where", "length", "start", "end")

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

    @property
    def _keeps_long(self) -> bool:
        """A part of a clip with all of its transcript would teach the model to invent, so they are only scored."""
        return self.options.keep_all or (self.options.keep_texts and self.options.row_rules > 1)

    def _measure(self, clip: Clip) -> Measure:
        return clip.located.measure(None if self._keeps_long else self.max_seconds + 1)

    def _is_long(self, example: Example) -> bool:
        return example.clip is not None and self._measure(example.clip).seconds > self.max_seconds

    def check(self, example: Example) -> None:
        if example.clip is not None:
            self.prompt_options(example.clip)
            self._measure(example.clip)

    def accepts(self, example: Example, tally: Tally) -> bool:
        clip = example.clip
        if clip is None:
            return True
        measure = None
        with tally.noting_faults():
            measure = self._measure(clip)
        if measure is None:
            return False
        # Release 0.2.0 took such a file for endless.
        seemed_long = self.options.row_rules == 1 and measure.is_piped_flac
        if (self._is_long(example) or seemed_long) and not self._keeps_long:
            tally.counts[f"clip(s) skipped for being over {self.max_seconds:g} seconds"] += 1
            tally.passed_over[clip.path or ""] = _stamp(clip.path)
            return False
        if not self.options.keep_texts and len(self._labels(example, False)) > self.options.max_target:
            tally.counts[f"skipped for a transcript over {self.options.max_target} tokens"] += 1
            return False
        return True

    def _labels(self, example: Example, times_silence: bool, from_file: bool = False) -> list[int]:
        """``times_silence`` where the model is to be asked for marks, and so must begin with one."""
        clip = example.clip
        options = self.prompt_options(clip) if clip else {}
        if options and LANGUAGE not in options:
            raise InputError(
                f"{example.where}: this Whisper is multilingual, and the row has no language. Set the key language, "
                "such as `language: en`, or language_column."
            )
        text = (example.references or [""])[0]
        if self._is_long(example):
            return [*self.prompt.ids(options), *self._ids([_spaced(text)])]
        if clip and _is_silent(example) and (times_silence or clip.timed_text):
            return [*self.prompt.ids(options, timed=True), *self._ids([0])]
        if clip is None or clip.timed_text is None:
            return [*self.prompt.ids(options), *self.target_ids(text)]
        seconds = self._measure(clip).seconds
        parts = marks_and_texts(clip.timed_text, clip.start or 0, seconds, self.max_seconds, from_file)
        try:
            return [*self.prompt.ids(options, timed=True), *self._ids(parts)]
        except InputError as error:
            raise InputError(f"{example.where}: {error}") from error

    def target_ids(self, target: str) -> list[int]:
        return self._ids([enough_for(self.options.max_target, _spaced(target), self._tokenise)])

    def _ids(self, parts: Iterable[int | str]) -> list[int]:
        """Of marks and texts, with the end token."""
        ids = []
        for part in parts:
            ids += self._tokenise(part) if isinstance(part, str) else [self.prompt.mark(part)]
        return [*ids, self.tokenizer.eos_token_id]

    def _tokenise(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _count(self, examples: list[Example], tally: Tally) -> None:
        tally.rows += len(examples)
        tally.counts[_SILENT] += sum(map(_is_silent, examples))
        tally.counts[_TIMED] += sum(bool(own.clip and own.clip.timed_text) for own in examples if not _is_silent(own))
        for clip in (own.clip for own in examples if own.clip):
            if clip.timed_text:
                tally.counts[_FROM_FILE] += counts_from_file(
                    clip.timed_text, clip.start or 0, self._measure(clip).seconds
                )
        long = f"over {self.max_seconds:g} seconds, which are scored and give no loss"
        tally.counts[long] += sum(map(self._is_long, examples))
        tally.warning = None
        if 2 * tally.counts[_SILENT] > tally.rows:
            tally.warning = (
                "most transcripts are empty, which says that those clips are silent. If they have just not been "
                "transcribed, remove the rows or the column."
            )

    def _sound(self, example: Example, tally: Tally) -> int | None:
        if example.clip is None:
            return None
        measure = self._measure(example.clip)
        # The decoder of release 0.2.0 rounded lossy sound in another way.
        if self.options.row_rules == 1 and not measure.is_lossless:
            tally.has_checksum = False
        return measure.checksum

    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        self._count(examples, tally)
        # Test rows stay without a sound, so that predictions line up with their file.
        clips = [example.clip.located if example.clip else Clip() for example in examples]
        columns: dict[str, Sequence[object]] = {
            "path": [clip.path for clip in clips],
            "data": [clip.data for clip in clips],
            "where": [clip.where for clip in clips],
            "start": [clip.start for clip in clips],
            "end": [clip.end for clip in clips],
            "stamp": [_stamp(clip.path) for clip in clips],
            "sound": [self._sound(example, tally) for example in examples],
            # All clips are padded alike. Without this, rows that have no labels would be decoded to be measured.
            "length": [0] * len(clips),
        }
        if examples[0].references:
            is_timed = 2 * tally.counts[_TIMED] > tally.rows - tally.counts[_SILENT]
            from_file = tally.counts[_FROM_FILE] > 0
            # A test row without a transcript is predicted, and gives no loss.
            labels = [self._labels(own, is_timed, from_file) if own.is_usable else [IGNORED] for own in examples]
            columns["labels"] = [ids[: self.options.max_target] for ids in labels]
            if self._keeps_long:
                rows = zip(examples, labels, strict=True)
                columns[_LONG_LABELS] = [ids if self._is_long(example) else None for example, ids in rows]
        if self.prompt.languages:
            asked = [self.prompt_options(clip) for clip in clips]
            columns[LANGUAGE] = [[own.get(LANGUAGE), own["task"]] for own in asked]
        return columns

    def has_length_limit(self, dataset: "Dataset") -> bool:
        """Training skips what is too long, and a long recording is written a part at a time."""
        if _LONG_LABELS not in dataset.column_names:
            return self.options.keep_texts
        return dataset.data.column(_LONG_LABELS).null_count == len(dataset)

    def is_current(self, dataset: "Dataset", passed_over: dict[str, int]) -> bool:
        """The audio files are as they were when they were checked."""
        batches = dataset.select_columns(["path", "stamp"]).iter(4096)
        stamps = (stamp for batch in batches for stamp in zip(batch["path"], batch["stamp"], strict=True))
        return all(_stamp(path) == stamp for each in (stamps, passed_over.items()) for path, stamp in each)
