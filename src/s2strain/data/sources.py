"""Where a split's examples come from."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..config.data import CorpusSettings
from ..errors import InputError, checking_input
from ..textfiles import DataFile, Remarks
from .audio_columns import AudioColumns
from .audio_folders import audio_tables
from .columns import Columns
from .demo import demo_examples
from .example import Examples
from .given import as_python
from .held_out import one_side
from .layouts import arrow_rows, numbered_rows, read_file
from .shards import find_shards, repeated

if TYPE_CHECKING:
    from datasets import Dataset


def columns_of(corpus: CorpusSettings, takes_audio: bool) -> Columns:
    reading = corpus.reading
    prompt = corpus.prompt
    template = reading.source_template
    if template and takes_audio:
        raise InputError("source_template is for text, and Whisper's sources are sound. Drop it.")
    is_handed_on = "source_template" in corpus.handed_on
    return Columns(
        source=reading.source_column,
        target=reading.target_column,
        source_lang=prompt.source_lang,
        target_lang=prompt.target_lang,
        split=corpus.split,
        audio=AudioColumns.of(corpus) if takes_audio else None,
        row_rules=corpus.row_rules,
        template=None if is_handed_on else template,
        usual_template=template if is_handed_on else None,
    )


class RowSource(NamedTuple):
    name: str
    read: Callable[[], Examples]
    identity: object
    """Changes when the content may have."""
    remarks: Remarks
    """Filled by reading."""
    unused: Collection[str] = ()
    """Columns. Filled by reading."""

    def held_out(self, corpus: CorpusSettings) -> "RowSource":
        """Its split's side of ``validation_size``, if that is set."""
        size = corpus.validation_size
        if size is None:
            return self
        is_validation = corpus.split == "validation"
        name = f"{self.name} (held out)" if is_validation else self.name
        read = one_side(self.read, size, is_validation, self.name)
        return self._replace(name=name, read=read, identity=(self.identity, size, is_validation))


def _stamp(path: str) -> tuple[str, str, int, int, int]:
    # tar and mv can give other content the same size and mtime, but not the same ctime.
    status = Path(path).stat()
    return Path(path).name, str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _from_files(corpus: CorpusSettings, columns: Columns) -> RowSource:
    shards = find_shards(corpus.file, corpus.target_file, corpus.stored_split)
    twice = repeated(shards)
    if twice:
        columns.remarks["twice"] = f"{corpus.stored_split}_file names {twice} more than once, so its rows are repeated."

    def read() -> Examples:
        has_targets = set()
        for paths in shards:
            file, *targets = (DataFile(path, corpus.reading.encoding, columns.remarks) for path in paths)
            for example in read_file(file, targets, columns, corpus.reading):
                if example is not None:
                    has_targets.add(example.references is not None)
                if len(has_targets) > 1:
                    raise InputError(
                        f"{file.path}: some rows have a target column and some have none. Give it one name everywhere."
                    )
                yield example

    name = shards[0][0]
    if len(shards) > 1:
        name += f" and {len(shards) - 1:,} more"
    stamps = [[_stamp(path) for path in paths] for paths in shards]
    return RowSource(name, read, (stamps, columns, corpus.reading), columns.remarks, columns.unused)


def _read_table(table: "Dataset", name: str, columns: Columns) -> Examples:
    # As stored, since `datasets` would decode sound with a library of its own.
    batches = table.select_columns(columns.needed(table.column_names, name)).with_format("arrow").iter(16)
    return numbered_rows(arrow_rows(batches), name, columns, table.column_names)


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
    for example in read():
        digest.update(repr(example).encode())
    return RowSource(name, read, digest.hexdigest(), columns.remarks, columns.unused)


def _names_of(split: str) -> tuple[str, ...]:
    return (split, "dev") if split == "validation" else (split,)


def _from_dataset(corpus: CorpusSettings, columns: Columns) -> RowSource | None:
    import datasets

    try:
        with checking_input():
            splits = datasets.load_dataset(corpus.dataset_name, corpus.dataset_config_name, cache_dir=corpus.cache_dir)
    except datasets.exceptions.DatasetGenerationError as error:
        raise InputError(f"dataset_name: cannot load {corpus.dataset_name}. {error.__cause__ or error}") from error
    table = next((splits[name] for name in _names_of(corpus.stored_split) if name in splits), None)
    if table is None:
        return None
    name = f"{corpus.dataset_name} ({corpus.stored_split})"
    read = partial(_read_table, table, name, columns)
    return RowSource(name, read, (table.cache_files or id(table), columns), columns.remarks, columns.unused)


def find_source(corpus: CorpusSettings, takes_audio: bool = False) -> RowSource | None:
    """``None`` if the settings name no rows for its split."""
    source = _whole_source(corpus, takes_audio)
    return source and source.held_out(corpus)


def _whole_source(corpus: CorpusSettings, takes_audio: bool) -> RowSource | None:
    columns = columns_of(corpus, takes_audio)
    if corpus.file is not None:
        return _from_files(corpus, columns)
    if corpus.dataset_name is not None:
        tables = audio_tables(Path(corpus.dataset_name), corpus.dataset_config_name) if takes_audio else {}
        if not tables:
            return _from_dataset(corpus, columns)
        file = next((tables[name] for name in _names_of(corpus.stored_split) if name in tables), None)
        return _whole_source(corpus.updated({"dataset_name": None, "file": file}), takes_audio)
    if corpus.demo_data:
        examples = list(demo_examples(corpus.stored_split) or ())
        if examples:
            return RowSource(f"demo data ({corpus.stored_split})", lambda: iter(examples), examples, {})
    return None
