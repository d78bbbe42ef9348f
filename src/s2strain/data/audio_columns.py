"""The columns that say where a row's sound is, and what is spoken in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.data import CorpusSettings
from ..errors import InputError
from ..types import Row
from .audio import Clip, file_name
from .cells import find, text_of
from .example import Example

SPEECH_COLUMNS = {
    "source": ("audio", "audio_filepath", "audio_path", "path", "file", "file_name", "source"),
    "target": ("transcript", "transcription", "sentence", "text", "target"),
}


@dataclass(frozen=True)
class AudioColumns:
    """``folders`` are where relative paths may begin. ``named`` and ``usual`` give columns for language and task."""

    folders: tuple[Path, ...]
    named: dict[str, str]
    usual: tuple[str, ...]

    @classmethod
    def of(cls, corpus: CorpusSettings) -> "AudioColumns":
        reading = corpus.reading
        columns = {"language": reading.language_column, "task": reading.task_column}
        named = {key: name for key, name in columns.items() if name}
        usual = tuple(key for key in columns if getattr(corpus.prompt, key) is None or key in corpus.handed_on)
        folders = (Path(reading.audio_folder).expanduser(),) if reading.audio_folder else ()
        return cls(folders, named, usual)

    def beside(self, file: str) -> "AudioColumns":
        """For the rows of this file, in whose folder their audio is looked for first."""
        return self if self.folders else replace(self, folders=(Path(file).parent, Path()))

    def find(self, names: Iterable[str], where: str) -> dict[str, str]:
        """The columns that are read besides the sound and its transcript, by what they say."""
        names = list(names)
        found = {key: find(names, self.named.get(key, key), where) for key in (*self.named, *self.usual)}
        for key, name in self.named.items():
            if found[key] is None:
                raise InputError(f"{where}: no column {name!r}. Name the right one with {key}_column.")
        return {key: name for key, name in found.items() if name is not None}

    def example(self, source: object, references: list[str] | None, row: Row, where: str) -> Example:
        if isinstance(source, str) and not source.strip():
            return Example(source, references)
        spoken = {key: text_of(row[name], name, where).strip() or None for key, name in self.find(row, where).items()}
        clip = Clip.of(source, where, self.folders)
        clip = replace(clip, language=spoken.get("language"), task=spoken.get("task"))
        name = file_name(source, default=where.rpartition(", ")[2])
        return Example(name, references, clip=clip, where=where)
