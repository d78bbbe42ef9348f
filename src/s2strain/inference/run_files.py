"""The input and the output of a prediction, in the light of the run's own files."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path

from ..config.checks import check_names, spec_from
from ..data.inputs import READING_KEYS, STANDARD_INPUT, Check, InputRows, input_files, open_sources
from ..data.outputs import check_output, holds_json_lines
from ..data.sources import DataSpec
from ..errors import InputError
from ..runs.stored_run import StoredRun, check_not_stored
from ..types import Options


def check_files(run: StoredRun | None, name: str, output: str | Path | None) -> None:
    """Quick, so that it can come before the model is loaded."""
    inputs = input_files(name)
    if output not in (None, "-"):
        holds_json_lines(output)
        check_output(str(output), inputs)
        check_not_stored(output or "")
        if run is not None:
            run.check_not_data(str(output))


def open_input(
    run: StoredRun | None, name: str, output: str | Path | None, line_by_line: bool, given: Options, check: Check
) -> AbstractContextManager[InputRows]:
    """The run's keys for reading are about its own files. Of another file, they only suggest the column."""
    check_names(given, [*READING_KEYS, "source_lang", "target_lang", "language", "task", "takes_audio"])
    check_files(run, name, output)
    config = run.config if run else {}
    known = next(filter(None, map(run.keys_for, input_files(name))), {}) if run else {}
    own = {key: known[key] for key in READING_KEYS if key in known}
    column = config.get("source_column")
    as_typed = name == STANDARD_INPUT and (line_by_line or sys.stdin.isatty())
    if as_typed and given.get("source_column") is not None:
        raise InputError("Lines that are answered as they come have no columns. Drop source_column, or window 1.")
    spec = spec_from(DataSpec, {**own, **given})
    return open_sources(name, spec, None if str(column).isdigit() else column, as_typed, check)
