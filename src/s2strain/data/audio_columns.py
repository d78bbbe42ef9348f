"""The columns that say where a row's sound is, and what is spoken in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.data import CorpusSettings
from ..errors import InputError
from ..transcripts import SILENCE, has_times, without_frame, without_times
from ..types import Row
from .audio import Clip, file_name
from .audio_times import TIME_COLUMNS, start_and_end, with_span
from .cells import find, find_first, text_of
from .example import Example

SPEECH_COLUMNS = {
    "source": ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "source"),
    "target": ("transcript", "transcription", "sentence", "text", "target"),
}
# Where Common Voice and LJSpeech keep their sound.
_SUBFOLDERS = ("clips", "wavs")


@dataclass(frozen=True)
class AudioColumns:
    """
    Args:
        folders: Where relative paths may begin.
        named: The columns that keys name for language and task.
        usual: What else is read, with the names that its column may have.
        knows_marks: And that an empty transcript is silence.
        rate: Of samples that come without one.
    """

    folders: tuple[Path, ...]
    named: dict[str, str]
    usual: dict[str, tuple[str, ...]]
    knows_marks: bool
    rate: int | None = None

    @classmethod
    def of(cls, corpus: CorpusSettings) -> "AudioColumns":
        reading = corpus.reading
        is_current = corpus.row_rules > 1
        columns = {"language": reading.language_column, "task": reading.task_column}
        named = {key: name for key, name in columns.items() if name}
        unset = [key for key in columns if getattr(corpus.prompt, key) is None or key in corpus.handed_on]
        usual: dict[str, tuple[str, ...]] = {key: (key,) for key in unset if key not in named}
        if is_current and "language" in usual:
            usual["language"] += ("locale",)
        if is_current and not reading.whole_recordings:
            usual |= {name: (name,) for name in TIME_COLUMNS}
        folders = (Path(reading.audio_folder).expanduser(),) if reading.audio_folder else ()
        return cls(folders, named, usual, is_current)

    def beside(self, file: str) -> "AudioColumns":
        """For the rows of this file, in whose folder their audio is looked for first."""
        if self.folders:
            return self
        folder = Path(file).parent
        return replace(self, folders=(folder, Path(), *(folder / name for name in _SUBFOLDERS)))

    def find(self, names: Iterable[str], where: str) -> dict[str, str]:
        """The columns that are read besides the sound and its transcript, by what they say."""
        names = list(names)
        found = {key: find_first(names, spellings, where) for key, spellings in self.usual.items()}
        for key, name in self.named.items():
            found[key] = find(names, name, where)
            if found[key] is None:
                raise InputError(f"{where}: no column {name!r}. Name the right one with {key}_column.")
        return {key: name for key, name in found.items() if name is not None}

    def example(
        self, source: object, references: list[str] | None, row: Row, where: str, targets: Sequence[str] = ()
    ) -> Example:
        """``targets`` are the columns that ``references`` came from."""
        if isinstance(source, str) and not source.strip():
            return Example(source, references)
        columns = self.find(row, where)
        start, end = start_and_end({key: row[name] for key, name in columns.items() if key in TIME_COLUMNS}, where)
        spoken = {key: text_of(row[name], name, where) for key, name in columns.items() if key not in TIME_COLUMNS}
        timed_text = None
        # A cell that is null has not been transcribed.
        is_null = bool(targets) and all(row[name] is None for name in targets)
        if self.knows_marks and references and not is_null:
            transcripts = [text for text in map(without_frame, references) if text.strip()]
            timed_text = next(filter(has_times, transcripts[:1]), None)
            references = list(filter(None, map(without_times, transcripts))) or [SILENCE]
        clip = replace(
            Clip.of(source, where, self.folders, self.rate),
            start=start,
            end=end,
            language=spoken.get("language", "").strip() or None,
            task=spoken.get("task", "").strip() or None,
            timed_text=timed_text,
        )
        name = file_name(source, default=where.rpartition(", ")[2])
        return Example(with_span(name, start, end), references, clip=clip, where=where)
