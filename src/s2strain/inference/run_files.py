"""The input and the output of a prediction, in the light of the run's own files."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path

from ..config.checks import check_names
from ..config.data import CorpusSettings, PromptSettings, ReadingSettings
from ..config.model import ModelUsage
from ..data.columns import Columns
from ..data.example import Example
from ..data.formats.choice import Format
from ..data.formats.speech import SpeechFormat
from ..data.inputs import STANDARD_INPUT, Check, InputRows, input_files, open_sources
from ..data.outputs import check_output, holds_json_lines, subtitle_suffix
from ..errors import InputError
from ..runs.stored_run import StoredRun
from ..types import Options
from .run_data import check_not_data, check_not_stored, corpus_with


def check_files(run: StoredRun | None, name: str, output: str | Path | None) -> None:
    """Quick, so that it can come before the model is loaded."""
    inputs = input_files(name)
    if output is not None and output != "-":
        holds_json_lines(output)
        check_output(str(output), inputs)
        check_not_stored(output)
        if run is not None:
            check_not_data(run, output)


def usual_columns(run: StoredRun | None, usage: ModelUsage | None) -> Columns:
    """How the model's training rows were read, which other rows follow where they can."""
    column = run.config.reading.source_column if run else None
    usage = usage or ModelUsage()
    return Columns(
        split="test",
        sources_only=True,
        row_rules=usage.row_rules,
        usual_source=None if str(column).isdigit() else column,
        usual_template=usage.source_template,
    )


def open_input(
    run: StoredRun | None,
    name: str,
    line_by_line: bool,
    prompt: PromptSettings,
    given: Options,
    row_format: Format,
    usual: Columns,
    output: str | Path | None,
) -> AbstractContextManager[InputRows]:
    """The run's keys for reading are about its own files. Of another file, they only suggest the column."""
    check_names(given, [*ReadingSettings.names(), "source_lang", "target_lang"])
    for_subtitles = subtitle_suffix(output) is not None
    reading = ReadingSettings()
    if run is not None:
        known = next(filter(None, (corpus_with(run, file) for file in input_files(name))), None)
        reading = known.reading if known else reading
    if given.get("source_column") or given.get("source_template"):
        reading = reading.updated({"source_column": None, "source_template": None})
    as_typed = name == STANDARD_INPUT and (line_by_line or sys.stdin.isatty())
    if as_typed and given.get("source_column") is not None:
        raise InputError("Lines that are answered as they come have no columns. Drop source_column, or window 1.")
    if as_typed and for_subtitles:
        raise InputError("Subtitles are for one recording. Name it as the input.")
    corpus = CorpusSettings(split="test", reading=reading.updated(given), prompt=prompt.updated(given))
    check = _of_one_recording(row_format.check) if for_subtitles else row_format.check
    if output is not None and Path(output).is_file():
        check = _sparing_clips(check, output)
    return open_sources(name, corpus, isinstance(row_format, SpeechFormat), usual, as_typed, check)


def _sparing_clips(check: Check, output: str | Path) -> Check:
    """A table may name a clip that has no suffix of sound."""

    def check_too(example: Example) -> None:
        if example.clip is not None and example.clip.path:
            check_output(output, [example.clip.path])
        check(example)

    return check_too


def _of_one_recording(check: Check) -> Check:
    files = set()

    def check_too(example: Example) -> None:
        if example.clip is not None:
            files.add(example.clip.path or example.clip.data)
        if len(files) > 1:
            raise InputError(
                f"{example.where}: subtitles are for one recording, and this is a second. Predict for each by itself, "
                "or write a .jsonl file with return_timestamps."
            )
        check(example)

    return check_too
