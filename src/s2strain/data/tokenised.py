"""Tokenise a split once, into an Arrow file that every rank and every later run maps into memory."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow as pa
from tqdm import tqdm

from ..errors import InputError
from ..files import locked, replace_file, replacing, writing
from ..logs import get_logger, warn
from .cells import listed_columns
from .example import Example
from .fingerprints import source_fingerprint
from .row_format import RowFormat, Tally, size_of
from .sources import RowSource
from .token_ids import groups
from .unknown import REPORTED

# Part of the cache's key: raise it when the same input would give other rows.
_CACHE_VERSION = 13
_SEVERAL = "with several targets, of which training takes the first"
_ROWS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 2_000_000
# Opening the file reads each block's header and the pages around it. Small blocks would bring in the whole file.
_BYTES_IN_A_BLOCK = 32 * 2**20
# Given, since a chunk of empty cells would have another type than the rest.
_TYPES = {
    **dict.fromkeys(("input_ids", "labels", "long_labels"), pa.list_(pa.int32())),
    **dict.fromkeys(("source", "path", "where"), pa.string()),
    **dict.fromkeys(("references", "language"), pa.list_(pa.string())),
    **dict.fromkeys(("stamp", "sound"), pa.int64()),
    **dict.fromkeys(("start", "end"), pa.float64()),
    "data": pa.binary(),
    "length": pa.int32(),
}


class Tokenised(NamedTuple):
    dataset: datasets.Dataset
    checksum: int | None
    """Of the rows, whatever file they came from."""
    fingerprints: list[int]
    """Of their sources, if they are to be scored."""


class _Notes(NamedTuple):
    counts: dict[str, int]
    checksum: int | None
    size: int
    unknown_shares: str
    warnings: list[str]
    passed_over: dict[str, int]
    unused_columns: list[str]
    fingerprints: list[int]


def cache_path(cache_dir: str | None, *identity: object) -> Path:
    key = hashlib.sha256(repr((_CACHE_VERSION, *identity)).encode()).hexdigest()[:32]
    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "s2strain", key)


def load_tokenised(source: RowSource, row_format: RowFormat, cache_dir: str | None) -> Tokenised:
    path = cache_path(cache_dir, source.identity, row_format.identity).with_suffix(".arrow")
    dataset, notes = _cached(path, row_format) or _made(path, source, row_format)
    remarks = [f"{count:,} {what}" for what, count in notes.counts.items() if count] or ["none truncated or skipped"]
    if notes.unknown_shares:
        remarks.append(f"unknown tokens: {notes.unknown_shares}")
    if notes.unused_columns:
        remarks.append(f"unused columns: {listed_columns(notes.unused_columns)}")
    get_logger().info(f"{source.name}: {len(dataset):,} rows; {'; '.join(remarks)}.")
    for warning in notes.warnings:
        warn(warning)
    REPORTED.add(dataset)
    return Tokenised(dataset, notes.checksum, notes.fingerprints)


def _cached(path: Path, row_format: RowFormat) -> tuple[datasets.Dataset, _Notes] | None:
    """Takes no lock, so that a read-only cache serves."""
    try:
        dataset, notes = _open(path)
    except (OSError, ValueError, TypeError):
        return None
    return (dataset, notes) if row_format.is_current(dataset, notes.passed_over) else None


def _made(path: Path, source: RowSource, row_format: RowFormat) -> tuple[datasets.Dataset, _Notes]:
    with writing(f"the tokenised rows to {path.parent}", "cache_dir names another folder."):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Whichever rank comes first does the work. The others wait on the lock, which no collective can time out.
        with locked(path.with_suffix(".lock")):
            found = _cached(path, row_format)
            if found is not None:
                return found
            with replacing(path) as draft:
                notes = _write(source, row_format, draft)
            replace_file(path.with_suffix(".json"), [json.dumps(notes._asdict())])
    return _open(path)


def _open(path: Path) -> tuple[datasets.Dataset, _Notes]:
    notes = _Notes(**json.loads(path.with_suffix(".json").read_bytes()))
    # A file that ends after one of its blocks would open, with rows missing.
    if path.stat().st_size != notes.size:
        raise InputError(f"{path} is cut short.")
    return datasets.Dataset.from_file(str(path)), notes


def usable_examples(source: RowSource, keep_all: bool, counts: Counter[str]) -> Iterator[Example]:
    for example in source.read():
        if example is None:
            counts["empty row(s) or repeated header(s) skipped"] += 1
            continue
        references = [text for text in example.references or () if text.strip()]
        has_source = bool(example.source.strip())
        if example.is_rejected and not keep_all:
            counts["skipped for a label that is false"] += 1
        elif keep_all:
            counts["with an empty source"] += not has_source
            yield example._replace(references=None if example.references is None else references or [""])
        elif not has_source:
            counts["skipped for an empty source"] += 1
        elif not references:
            counts["skipped for an empty target"] += 1
        else:
            counts[_SEVERAL] += len(references) > 1
            yield example._replace(references=references)


def _batch(chunk: list[Example], row_format: RowFormat, tally: Tally) -> pa.RecordBatch:
    columns = dict(row_format.columns(chunk, tally))
    if row_format.options.keep_texts:
        tally.fingerprints += map(source_fingerprint, chunk)
        columns["source"] = [example.source for example in chunk]
        references = [row_format.references(example) for example in chunk if example.references]
        if references:
            columns["references"] = references
    return pa.RecordBatch.from_pydict({name: pa.array(cells, _TYPES[name]) for name, cells in columns.items()})


def _add_to_checksum(checksum: int, batch: pa.RecordBatch) -> int:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in ("input_ids", "labels"):
            checksum = zlib.crc32(column.values.to_numpy(), zlib.crc32(column.offsets.to_numpy(), checksum))
        else:
            checksum = zlib.crc32(json.dumps(column.to_pylist()).encode(), checksum)
    return checksum


def _write(source: RowSource, row_format: RowFormat, path: Path) -> _Notes:
    tally = Tally()
    options = row_format.options
    usable = usable_examples(source, options.keep_all, tally.counts)
    examples = islice((example for example in usable if row_format.accepts(example, tally)), options.max_rows)
    writer = None
    checksum = 0
    with (
        pa.OSFile(str(path), "wb") as file,
        tqdm(examples, "Reading", unit=" rows", delay=2, leave=False, disable=None) as shown,
    ):
        chunks = groups(shown, size_of, _CHARACTERS_AT_ONCE, _ROWS_AT_ONCE)
        batches = (_batch(chunk, row_format, tally) for chunk in chunks)
        for group in groups(filter(len, batches), lambda batch: batch.nbytes, _BYTES_IN_A_BLOCK):
            writer = writer or pa.ipc.new_stream(file, group[0].schema)
            writer.write_table(pa.Table.from_batches(group).combine_chunks())
            checksum = reduce(_add_to_checksum, (each.drop_columns(row_format.unchecked) for each in group), checksum)
            # Or it would be held while the next group fills.
            del group
        tally.raise_faults()
        if writer is None:
            skipped = "; ".join(f"{count:,} {what}" for what, count in tally.counts.items() if count)
            raise InputError(f"{source.name} has no usable rows{f' ({skipped})' if skipped else ''}.")
        writer.close()
        size = file.tell()
    unknown = tally.unknown.items()
    shares = ", ".join(f"{tokens.share} of {side}s" for side, tokens in unknown if tokens.total)
    warnings = [*source.remarks.values(), *(tokens.warning(source.name, side) for side, tokens in unknown)]
    if tally.warning:
        warnings.append(f"{source.name}: {tally.warning}")
    known = checksum if tally.has_checksum else None
    return _Notes(
        dict(tally.counts),
        known,
        size,
        shares,
        list(filter(None, warnings)),
        tally.passed_over,
        [*source.unused],
        tally.fingerprints,
    )
