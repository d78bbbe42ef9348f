"""Where a split's pairs come from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from .columns import Columns, Pair
from .demo import demo_pairs
from .json_rows import read_json
from .tables import read_table
from .text import read_lines

Pairs = Iterator[Pair | None]
"""``None`` stands for an empty row."""


@dataclass(frozen=True)
class DataSpec:
    """The fields are the config keys of the same names."""

    train_file: str | None = None
    validation_file: str | None = None
    test_file: str | None = None
    train_target_file: str | None = None
    validation_target_file: str | None = None
    test_target_file: str | None = None
    encoding: str | None = None
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    demo_data: bool = False
    source_column: str | None = None
    target_column: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    cache_dir: str | None = None


class Source(NamedTuple):
    name: str
    read: Callable[[], Pairs]
    identity: object
    """Changes when the content may have."""


def read_file(path: str, target_path: str | None, encoding: str | None, columns: Columns) -> Pairs:
    suffix = Path(path).suffix.lower()
    if target_path is not None:
        return _read_paired(path, target_path, encoding)
    if suffix in (".json", ".jsonl", ".ndjson"):
        rows = read_json(path, encoding)
        return (None if row is None else columns.pair(row, f"{path}, line {line}") for line, row in rows)
    if suffix in (".csv", ".tsv"):
        return read_table(path, encoding, columns)
    if suffix == ".parquet":
        return _read_parquet(path, columns)
    if not columns.target_required:
        return (Pair(line[:-1], None) for line in read_lines(path, encoding))
    raise ValueError(
        f"{path}: expected .jsonl, .json, .csv, .tsv or .parquet. If it holds sources line by line, name the targets' "
        "file too, with train_target_file or validation_target_file."
    )


def _read_paired(path: str, target_path: str, encoding: str | None) -> Pairs:
    lines = zip_longest(read_lines(path, encoding), read_lines(target_path, encoding))
    for number, (source, target) in enumerate(lines, 1):
        if source is not None and target is not None:
            yield Pair(source[:-1], [target[:-1]])
        elif (source or target or "").strip():
            longer, shorter = (path, target_path) if target is None else (target_path, path)
            raise ValueError(
                f"{longer} has {number + sum(1 for _ in lines):,} lines, but {shorter} has only "
                f"{sum(1 for _ in read_lines(shorter, encoding)):,}. Paired files must match line for line."
            )


def _numbered(rows: Iterable[object], name: str, columns: Columns) -> Pairs:
    return (columns.pair(row, f"{name}, row {number}") for number, row in enumerate(rows, 1))


def _read_parquet(path: str, columns: Columns) -> Pairs:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # By default pyarrow loads a row group at once, and keeps every group that it has loaded.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            batches = file.iter_batches(128, columns=columns.needed(file.schema_arrow.names, path))
            yield from _numbered((row for batch in batches for row in batch.to_pylist()), path, columns)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from error


def _stamp(path: str) -> tuple[str, int, int]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    status = Path(path).stat()
    return str(Path(path).resolve()), status.st_size, status.st_mtime_ns


def find_source(spec: DataSpec, split: str) -> Source | None:
    """``split`` is "train", "validation" or "test"."""
    columns = Columns(spec.source_column, spec.target_column, spec.source_lang, spec.target_lang, split != "test")
    if (path := getattr(spec, f"{split}_file")) is not None:
        target_path = getattr(spec, f"{split}_target_file")
        stamps = [_stamp(each) for each in (path, target_path) if each is not None]
        return Source(
            path, lambda: read_file(path, target_path, spec.encoding, columns), (stamps, spec.encoding, columns)
        )
    if spec.dataset_name is not None:
        import datasets

        splits = datasets.load_dataset(spec.dataset_name, spec.dataset_config_name, cache_dir=spec.cache_dir)
        if (table := splits.get(split, splits.get("dev") if split == "validation" else None)) is None:
            return None
        name = f"{spec.dataset_name} ({split})"
        rows = table.select_columns(columns.needed(table.column_names, name))
        return Source(name, lambda: _numbered(rows, name, columns), (table.cache_files or id(table), columns))
    if spec.demo_data and (pairs := demo_pairs(split)) is not None:
        made = list(pairs)
        return Source(f"demo data ({split})", lambda: iter(made), made)
    return None
