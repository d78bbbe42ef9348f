"""Where a split's pairs come from."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..config.data import ReadingSettings
from ..errors import InputError
from ..textfiles import DataFile, Remarks
from ..types import Options
from .columns import AudioColumns, Columns, Examples
from .demo import demo_pairs
from .given import as_python
from .layouts import numbered_rows, read_file
from .shards import Files, find_shards, repeated

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass(frozen=True)
class DataSpec:
    """The fields are the config keys of the same names."""

    has_header: bool | None = None
    delimiter: str | None = None
    tsv_quoting: bool | None = None
    sheet: str | None = None
    plain_text: bool = False
    train_file: Files = None
    validation_file: Files = None
    test_file: Files = None
    train_target_file: Files = None
    validation_target_file: Files = None
    test_target_file: Files = None
    encoding: str | None = None
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    demo_data: bool = False
    source_column: str | None = None
    target_column: str | list[str] | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    cache_dir: str | None = None
    audio_folder: str | None = None
    language: str | None = None
    task: str | None = None
    language_column: str | None = None
    task_column: str | None = None
    takes_audio: bool = False
    """No key: the model decides it."""

    def columns(self, split: str) -> Columns:
        named = {key: name for key in ("language", "task") if (name := getattr(self, f"{key}_column"))}
        usual = tuple(key for key in ("language", "task") if getattr(self, key) is None)
        folders = (Path(self.audio_folder).expanduser(),) if self.audio_folder else ()
        audio = AudioColumns(folders, named, usual) if self.takes_audio else None
        return Columns(self.source_column, self.target_column, self.source_lang, self.target_lang, split, audio)


class RowSource(NamedTuple):
    name: str
    read: Callable[[], Examples]
    identity: object
    """Changes when the content may have."""
    remarks: Remarks
    """Filled by reading."""


def _stamp(path: str) -> tuple[str, str, int, int, int]:
    # tar and mv can give other content the same size and mtime, but not the same ctime.
    status = Path(path).stat()
    return Path(path).name, str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _from_files(spec: DataSpec, split: str, columns: Columns) -> RowSource:
    shards = find_shards(getattr(spec, f"{split}_file"), getattr(spec, f"{split}_target_file"), split)
    if twice := repeated(shards):
        columns.remarks["twice"] = f"{split}_file names {twice} more than once, so its rows are repeated."
    table = ReadingSettings.of(vars(spec))

    def read() -> Examples:
        labelled = None
        for paths in shards:
            file, *targets = (DataFile(path, spec.encoding, columns.remarks) for path in paths)
            for pair in read_file(file, targets, columns, table):
                if pair is not None and labelled not in (None, labelled := pair.references is not None):
                    raise InputError(
                        f"{file.path}: some rows have a target column and some have none. Give it one name everywhere."
                    )
                yield pair

    name = shards[0][0] + (f" and {len(shards) - 1:,} more" if shards[1:] else "")
    stamps = [[_stamp(path) for path in paths] for paths in shards]
    return RowSource(name, read, (stamps, spec.encoding, columns, table), columns.remarks)


def _read_table(table: "Dataset", name: str, columns: Columns) -> Examples:
    # As stored, since `datasets` would decode sound with a library of its own.
    batches = table.select_columns(columns.needed(table.column_names, name)).with_format("arrow").iter(16)
    return numbered_rows((row for batch in batches for row in batch.to_pylist()), name, columns)


def _with_python_cells(row: object) -> object:
    return {name: as_python(cell) for name, cell in row.items()} if isinstance(row, Mapping) else row


def from_rows(rows: Iterable[object], name: str, columns: Columns) -> RowSource:
    """For rows in memory, of which only the content can tell whether they are known."""
    from datasets import Dataset
    from pandas import DataFrame

    if isinstance(rows, Mapping):
        raise InputError(f"{name} is a mapping, with {list(rows)[:5]}. Pass one split, or a list of rows.")
    if isinstance(rows, DataFrame):
        rows = rows.to_dict("records")
    if not isinstance(rows, Dataset):
        read = partial(numbered_rows, list(map(_with_python_cells, rows)), name, columns)
    elif rows.format["type"] == "custom":
        # Its transform makes the rows.
        read = partial(numbered_rows, rows, name, columns)
    else:
        read = partial(_read_table, rows, name, columns)
    digest = hashlib.sha256()
    for pair in read():
        digest.update(repr(pair).encode())
    return RowSource(name, read, digest.hexdigest(), columns.remarks)


def _audio_folder_tables(folder: Path) -> dict[str, str]:
    """By split, in the layout of `datasets`, which itself needs FFmpeg to open such a folder."""
    found = (path for place in ("", "*/", "data/*/") for path in sorted(folder.glob(f"{place}metadata.*")))
    return {"train" if path.parent == folder else path.parent.name: str(path) for path in found}


def find_source(spec: DataSpec, split: str) -> RowSource | None:
    """``split`` is "train", "validation" or "test"."""
    columns = spec.columns(split)
    if getattr(spec, f"{split}_file") is not None:
        return _from_files(spec, split, columns)
    if spec.dataset_name is not None:
        if spec.takes_audio and (tables := _audio_folder_tables(Path(spec.dataset_name))):
            own: Options = {f"{split}_file": tables.get(split, tables.get("dev") if split == "validation" else None)}
            return find_source(replace(spec, dataset_name=None, **own), split)
        import datasets

        try:
            splits = datasets.load_dataset(spec.dataset_name, spec.dataset_config_name, cache_dir=spec.cache_dir)
        except datasets.exceptions.DatasetGenerationError as error:
            raise InputError(f"dataset_name: cannot load {spec.dataset_name}. {error.__cause__ or error}") from error
        if (table := splits.get(split, splits.get("dev") if split == "validation" else None)) is None:
            return None
        name = f"{spec.dataset_name} ({split})"

        read = partial(_read_table, table, name, columns)
        return RowSource(name, read, (table.cache_files or id(table), columns), columns.remarks)
    if spec.demo_data and (pairs := demo_pairs(split)) is not None:
        made = list(pairs)
        return RowSource(f"demo data ({split})", lambda: iter(made), made, {})
    return None
