"""Tokenise a split once, into an Arrow file that every rank and every later run maps into memory."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow as pa
from filelock import FileLock
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from ..files import replace_file, replacing
from ..logs import get_logger, warn
from .columns import Pair
from .sources import Source
from .token_ids import encode, groups
from .unknown import REPORTED, UnknownTokens

# Part of the cache's key: raise it when the same input would give other rows.
_CACHE_VERSION = 4
_ROWS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 2_000_000
# Opening the file reads each block's header and the pages around it. Small blocks would bring in the whole file.
_BYTES_IN_A_BLOCK = 32 * 2**20


@dataclass(frozen=True)
class Tokenising:
    """``keep_all`` keeps rows without a source or a target, so that predictions line up with their file."""

    prefix: str
    max_source: int
    max_target: int
    max_rows: int | None
    keep_texts: bool
    keep_all: bool


class Tokenised(NamedTuple):
    dataset: datasets.Dataset
    checksum: int
    """Of the rows, whatever file they came from."""


class _Notes(NamedTuple):
    counts: dict[str, int]
    checksum: int
    size: int
    unknown_shares: str
    warnings: list[str]


def load_tokenised(
    source: Source, tokenizer: PreTrainedTokenizerBase, how: Tokenising, cache_dir: str | None
) -> Tokenised:
    key = hashlib.sha256(repr((_CACHE_VERSION, source.identity, how, _describe(tokenizer))).encode()).hexdigest()[:32]
    path = Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "s2strain", f"{key}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Whichever rank comes first does the work. The others wait on the lock, which no collective can time out.
    with FileLock(path.with_suffix(".lock")):
        try:
            dataset, notes = _open(path)
        except (OSError, ValueError, TypeError):
            with replacing(path) as draft:
                written = _write(source, tokenizer, how, draft)
            replace_file(path.with_suffix(".json"), [json.dumps(written._asdict())])
            dataset, notes = _open(path)
    remarks = [f"{count:,} {what}" for what, count in notes.counts.items() if count]
    told = "; ".join(remarks) or "none truncated or skipped"
    get_logger().info(f"{source.name}: {len(dataset):,} rows; {told}; unknown tokens: {notes.unknown_shares}.")
    for warning in notes.warnings:
        warn(warning)
    REPORTED.add(dataset)
    return Tokenised(dataset, notes.checksum)


def _open(path: Path) -> tuple[datasets.Dataset, _Notes]:
    notes = _Notes(**json.loads(path.with_suffix(".json").read_bytes()))
    # A file that ends after one of its blocks would open, with rows missing.
    if path.stat().st_size != notes.size:
        raise ValueError(f"{path} is cut short.")
    return datasets.Dataset.from_file(str(path)), notes


def _describe(tokenizer: PreTrainedTokenizerBase) -> object:
    probe = "A probe: Ünïcödé 文字, 12.5 MiXed  case!"
    languages = getattr(tokenizer, "src_lang", None), getattr(tokenizer, "tgt_lang", None)
    encoded = dict(tokenizer(probe, text_target=probe))
    return (
        type(tokenizer).__name__,
        sorted(tokenizer.get_vocab().items()),
        encoded,
        languages,
        tokenizer.truncation_side,
    )


def _usable(source: Source, keep_all: bool, counts: Counter[str]) -> Iterator[Pair]:
    for pair in source.read():
        if pair is None:
            counts["empty row(s) or repeated header(s) skipped"] += 1
            continue
        references = [text for text in pair.references or () if text.strip()]
        if keep_all:
            counts["with an empty source"] += not pair.source.strip()
            yield Pair(pair.source, None if pair.references is None else references or [""])
        elif not pair.source.strip() or not references:
            counts[f"skipped for an empty {'target' if pair.source.strip() else 'source'}"] += 1
        else:
            yield Pair(pair.source, references)


def _characters(pair: Pair) -> int:
    return len(pair.source) + sum(map(len, pair.references or ()))


def _encode(
    tokenizer: PreTrainedTokenizerBase, side: str, texts: list[str], limit: int, unknown: UnknownTokens
) -> tuple[pa.Array, int]:
    """The ids, and how many rows were truncated."""
    rows, truncated = encode(tokenizer, side, texts, limit)
    unknown.add(tokenizer, rows, texts)
    return pa.array(rows, pa.list_(pa.int32())), len(truncated)


def _batch(
    chunk: list[Pair],
    tokenizer: PreTrainedTokenizerBase,
    how: Tokenising,
    counts: Counter[str],
    unknown: dict[str, UnknownTokens],
) -> pa.RecordBatch:
    columns = {}
    sources = [how.prefix + pair.source for pair in chunk]
    columns["input_ids"], cut = _encode(tokenizer, "text", sources, how.max_source, unknown["source"])
    counts[f"source(s) truncated to {how.max_source} tokens"] += cut
    if references := [pair.references for pair in chunk if pair.references]:
        targets = [each[0] for each in references]
        columns["labels"], cut = _encode(tokenizer, "text_target", targets, how.max_target, unknown["target"])
        counts[f"target(s) truncated to {how.max_target} tokens"] += cut
    if how.keep_texts:
        columns["source"] = pa.array([pair.source for pair in chunk], pa.string())
        columns |= {"references": pa.array(references, pa.list_(pa.string()))} if references else {}
    return pa.RecordBatch.from_pydict(columns)


def _add_to_checksum(checksum: int, batch: pa.RecordBatch) -> int:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in ("input_ids", "labels"):
            checksum = zlib.crc32(column.values.to_numpy(), zlib.crc32(column.offsets.to_numpy(), checksum))
        else:
            checksum = zlib.crc32(json.dumps(column.to_pylist()).encode(), checksum)
    return checksum


def _write(source: Source, tokenizer: PreTrainedTokenizerBase, how: Tokenising, path: Path) -> _Notes:
    counts: Counter[str] = Counter()
    pairs = islice(_usable(source, how.keep_all, counts), how.max_rows)
    unknown = {"source": UnknownTokens(), "target": UnknownTokens()}
    writer, checksum = None, 0
    with (
        pa.OSFile(str(path), "wb") as file,
        tqdm(pairs, "Tokenising", unit=" rows", delay=2, leave=False, disable=None) as shown,
    ):
        chunks = groups(shown, _characters, _CHARACTERS_AT_ONCE, _ROWS_AT_ONCE)
        batches = (_batch(chunk, tokenizer, how, counts, unknown) for chunk in chunks)
        for group in groups(batches, lambda batch: batch.nbytes, _BYTES_IN_A_BLOCK):
            writer = writer or pa.ipc.new_stream(file, group[0].schema)
            writer.write_table(pa.Table.from_batches(group).combine_chunks())
            checksum = reduce(_add_to_checksum, group, checksum)
            # Or it would be held while the next group fills.
            del group
        if writer is None:
            skipped = "; ".join(f"{count:,} {what}" for what, count in counts.items())
            raise ValueError(f"{source.name} has no usable rows{f' ({skipped})' if skipped else ''}.")
        writer.close()
    shares = ", ".join(f"{tokens.share} of {side}s" for side, tokens in unknown.items() if tokens.total)
    warnings = [*source.remarks.values(), *(tokens.warning(source.name, side) for side, tokens in unknown.items())]
    return _Notes(dict(counts), checksum, path.stat().st_size, shares or "0%", list(filter(None, warnings)))
