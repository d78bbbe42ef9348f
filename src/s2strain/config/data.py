"""The keys that say where rows are, how they are read, and how a model is asked."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import ConfigDict, ValidationInfo, field_validator, model_validator

from ..errors import InputError
from .choices import ROW_RULES
from .keys import AtLeastOne, Effect, Key, Settings, Trait
from .template import template_columns

Files = str | list[str] | None
"""Paths, or patterns such as ``train-*.jsonl``."""
DEFAULT_MAX_SOURCE_LENGTH = 1024
MIDDLE = "middle"
END = "end"


def _reading(help: str, *aliases: str) -> Key:
    return Key(help, Effect.READING, aliases=aliases)


def _asking(help: str) -> Key:
    return Key(help, Effect.BATCHES, Trait.OF_MODEL)


def _scoring(help: str) -> Key:
    return Key(help, Effect.SCORING)


def _refuse_empty_list(value: object, info: ValidationInfo) -> object:
    if value == []:
        raise InputError(f"{info.field_name} is an empty list. Name at least one, or set it to null.")
    return value


class PromptSettings(Settings):
    """What tells a model which task an input is for. ``None`` is unknown or not set, and an empty prefix is none."""

    source_prefix: Annotated[str | None, _asking("Put before each source, as T5 expects.")] = None
    source_lang: Annotated[str | None, _asking("For 'translation' rows and multilingual tokenizers.")] = None
    target_lang: Annotated[str | None, _asking("As source_lang; also chooses the metrics' tokenisers.")] = None
    language: Annotated[str | None, _asking("For Whisper: what is spoken, such as en or French.")] = None
    task: Annotated[str | None, _asking("For Whisper: transcribe (the default), or translate into English.")] = None

    @property
    def prefix(self) -> str:
        return self.source_prefix or ""

    def over(self, weaker: "PromptSettings") -> "PromptSettings":
        return PromptSettings.of({**weaker.known(), **self.known()})

    def differences(self, other: "PromptSettings") -> list[str]:
        """The keys in which they are known to differ."""
        if self.source_prefix is None or other.source_prefix is None:
            return []
        return [key for key in PromptSettings.names() if getattr(self, key) != getattr(other, key)]

    @staticmethod
    def shared_by(prompts: Iterable["PromptSettings"]) -> "PromptSettings":
        """What all of them agree on."""
        first, *others = [prompt.known() for prompt in prompts] or [{}]
        shared = {key: value for key, value in first.items() if all(own.get(key) == value for own in others)}
        return PromptSettings.of(shared)

    def ambiguous_keys(self, corpora: Iterable["PromptSettings"], has_language_codes: bool) -> list[str]:
        """The keys in which the corpora differ, which the model needs, and which these settings do not settle."""
        needed = ["source_prefix"]
        if has_language_codes:
            needed += ["source_lang", "target_lang"]
        corpora = list(corpora)
        differing = [key for key in needed if len({getattr(own, key) or None for own in corpora}) > 1]
        return [key for key in differing if getattr(self, key) is None]

    def with_some_languages(self, corpora: Iterable["PromptSettings"]) -> "PromptSettings":
        """A multilingual tokenizer cannot be loaded without any, so the first corpus's stand in."""
        first = next(iter(corpora), self)
        return self.over(PromptSettings(source_lang=first.source_lang, target_lang=first.target_lang))


class LengthSettings(Settings):
    max_source_length: Annotated[int, AtLeastOne, _asking("In tokens; longer sources are truncated.")] = (
        DEFAULT_MAX_SOURCE_LENGTH
    )
    truncation: Annotated[str, _asking("What a longer source loses: its middle, or its end.")] = MIDDLE
    max_target_length: Annotated[
        int | None,
        AtLeastOne,
        Key(
            "In tokens; longer targets are cut, or for Whisper skipped. Default: none is cut.",
            Effect.BATCHES,
            Trait.OF_MODEL | Trait.ON_CARD,
        ),
    ] = None
    val_max_target_length: Annotated[
        int | None,
        AtLeastOne,
        Key("For validation and test. Default: max_target_length.", Effect.SCORING, Trait.OF_SCORING),
    ] = None

    @field_validator("truncation")
    @classmethod
    def _known_place(cls, given: str) -> str:
        if given.lower() not in (MIDDLE, END):
            raise InputError(f"truncation must be {MIDDLE} or {END}, but is {given!r}.")
        return given.lower()


class ColumnSettings(Settings):
    # A column may be given by its number.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    source_column: Annotated[
        str | None,
        _reading(
            "A name, or a number from 0. Default: source, messages, instruction or audio.",
            "text_column",
            "audio_column",
        ),
    ] = None
    source_template: Annotated[
        str | None,
        Key('Builds the source from columns, as in "{question}\\n\\n{passage}".', Effect.READING, Trait.OF_SCORING),
    ] = None
    target_column: Annotated[
        str | list[str] | None,
        _reading(
            "As source_column; a list for several references. Default: target, or output.",
            "summary_column",
            "transcript_column",
        ),
    ] = None
    language_column: Annotated[
        str | None, _reading("Gives each row's language. Default: language or locale, unless the key language is set.")
    ] = None
    task_column: Annotated[str | None, _reading("Gives each row's task, for Whisper.")] = None

    _named = field_validator("target_column")(_refuse_empty_list)

    @model_validator(mode="after")
    def _one_source(self) -> "ColumnSettings":
        if self.source_template is not None:
            template_columns(self.source_template)
            if self.source_column is not None:
                raise InputError("source_column and source_template both say what the source is. Drop one of them.")
        return self


class ReadingSettings(ColumnSettings):
    encoding: Annotated[str | None, _reading("Of text files. Default: UTF-8, UTF-16 or Windows-1252, as found.")] = None
    has_header: Annotated[
        bool | None, _reading("Whether a table whose columns are given by number starts with a header.")
    ] = None
    delimiter: Annotated[str | None, _reading("Between a table's cells: one character, or tab. Default: as found.")] = (
        None
    )
    tsv_quoting: Annotated[
        bool | None,
        _reading("Whether quotes wrap cells or are text, between tabs or bars. Default: as the file shows."),
    ] = None
    sheet: Annotated[
        str | None, _reading("Of a workbook. Default: the one that has the columns, or the split's name.")
    ] = None
    plain_text: Annotated[bool, _reading("Read text files line by line even if they look like a table or JSON.")] = (
        False
    )
    audio_folder: Annotated[
        str | None, _reading("Where paths of clips begin. Default: the data file's folder, or this one.")
    ] = None
    whole_recordings: Annotated[
        bool, _reading("Each clip is all of its file, whatever the columns offset, duration, start and end say.")
    ] = False

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given in ("tab", r"\t"):
            return "\t"
        if given is not None and (len(given) != 1 or given in '" \r\n'):
            raise InputError(f"delimiter must be one character such as ; or the word tab, but is {given!r}.")
        return given


class DatasetSettings(Settings):
    dataset_name: Annotated[
        str | None, _reading("A data set on the Hub or in a folder, for the splits without a file.")
    ] = None
    dataset_config_name: Annotated[str | None, _reading("The configuration of dataset_name.")] = None


class HeldOutSettings(Settings):
    validation_size: Annotated[
        float | None, _reading("Validate on this many of the training rows, or below 1 on this share of them.")
    ] = None

    @field_validator("validation_size")
    @classmethod
    def _rows_or_a_share(cls, given: float | None) -> float | None:
        if given is not None and not (0 < given < 1 or (given >= 1 and given.is_integer())):
            raise InputError(f"validation_size must be a whole number of rows, or a share below 1, but is {given:g}.")
        return given


FLAWS = ("leaked", "duplicate", "copy", "ratio")


class FileSettings(DatasetSettings, HeldOutSettings):
    train_file: Annotated[
        Files,
        _reading(
            ".jsonl, .json, .csv, .tsv, .xlsx or .parquet; or sources line by line. Also .gz, a pattern or a list."
        ),
    ] = None
    validation_file: Annotated[Files, _scoring("As train_file.")] = None
    test_file: Annotated[Files, _scoring("As train_file; references are optional.")] = None
    train_target_file: Annotated[Files, _reading("Targets line by line, beside train_file.")] = None
    validation_target_file: Annotated[Files, _scoring("Beside validation_file; a list for several references.")] = None
    test_target_file: Annotated[Files, _scoring("As validation_target_file, beside test_file.")] = None
    train_sets: Annotated[
        dict[str, dict[str, object]] | None,
        _reading("Instead of train_file, corpora to mix: name: {file: ..., source_prefix: ..., target_lang: ...}."),
    ] = None
    validation_sets: Annotated[
        dict[str, dict[str, object]] | None, _scoring("As train_sets. Each is scored, and so is their mean.")
    ] = None
    filters: Annotated[
        list[str] | None,
        Key(f"Drop these kinds of rows from training: {', '.join(FLAWS)}.", Effect.READING, Trait.ON_CARD),
    ] = None
    demo_data: Annotated[bool, _reading("Use made-up travel bookings instead of files.")] = False
    max_train_samples: Annotated[
        int | None, AtLeastOne, Key("Use only the first rows.", Effect.READING, Trait.ON_CARD)
    ] = None
    max_eval_samples: Annotated[int | None, AtLeastOne, _scoring("Use only the first rows.")] = None
    max_predict_samples: Annotated[int | None, AtLeastOne, _scoring("Use only the first rows.")] = None

    _named = field_validator("*")(_refuse_empty_list)

    @field_validator("filters", mode="before")
    @classmethod
    def _known_filters(cls, given: list[str] | None) -> list[str] | None:
        for name in given or ():
            if name not in FLAWS:
                raise InputError(f"filters: unknown kind {name!r}. The kinds are {', '.join(FLAWS)}.")
        return given or None

    @model_validator(mode="after")
    def _one_source_for_each_split(self) -> "FileSettings":
        if self.validation_size and (self.validation_file or self.validation_sets):
            raise InputError("validation_size holds out training rows, but there is validation data. Drop one of them.")
        for split in ("train", "validation", "test"):
            files = getattr(self, f"{split}_file")
            if getattr(self, f"{split}_target_file") and not files:
                raise InputError(f"{split}_target_file needs {split}_file, with the sources line by line.")
            if files and self.sets(split):
                raise InputError(f"{split}_file and {split}_sets are both set. Make that file one of the sets.")
        return self

    def sets(self, split: str) -> dict[str, dict[str, object]]:
        return getattr(self, f"{split}_sets", None) or {}

    def max_rows(self, split: str) -> int | None:
        limits = {"train": self.max_train_samples, "validation": self.max_eval_samples}
        return limits.get(split, self.max_predict_samples)


class SetSettings(DatasetSettings):
    """Where the rows of one of train_sets or validation_sets are. It may set a prompt and how to read them too."""

    file: Files = None
    target_file: Files = None
    max_samples: Annotated[int | None, AtLeastOne] = None


class CorpusSettings(SetSettings, HeldOutSettings):
    """One split, or one of its sets, with all that the config says of it.

    Args:
        handed_on: The keys of ``prompt`` that only the starting model gave. A row's own language wins over those.
    """

    split: str
    demo_data: bool = False
    reading: ReadingSettings = ReadingSettings()
    prompt: PromptSettings = PromptSettings()
    handed_on: frozenset[str] = frozenset()
    cache_dir: str | None = None
    row_rules: int = ROW_RULES

    @property
    def stored_split(self) -> str:
        """Whose files hold its rows."""
        return "train" if self.validation_size else self.split
