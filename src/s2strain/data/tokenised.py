"""Tokenise a split once, into an Arrow file that every rank and every later run maps into memory."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import ClassVar, NamedTuple

import datasets
import pyarrow as pa
from filelock import FileLock
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from ..files import replace_file, replacing
from ..logs import get_logger, warn
from .columns import Pair
from .sources import Source
from .token_ids import groups
from .unknown import REPORTED, UnknownTokens

# Part of the cache's key: raise it when the same input would give other rows.
_CACHE_VERSION = 6
_ROWS_AT_ONCE = 1000
_FAULTS_NAMED = 5
_CHARACTERS_AT_ONCE = 2_000_000
# Opening the file reads each block's header and the pages around it. Small blocks would bring in the whole file.
_BYTES_IN_A_BLOCK = 32 * 2**20
TOKEN_IDS = pa.list_(pa.int32())


@dataclass(frozen=True)
class Tokenising:
    """``keep_all`` keeps rows without a source or a target, so that predictions line up with their file."""

    prefix: str
    max_source: int
    max_target: int
    max_rows: int | None
    keep_texts: bool
    keep_all: bool


@dataclass
class Tally:
    """What became of a split's rows. ``passed_over`` are files that skipped rows name, with a stamp of each."""

    counts: Counter[str] = field(default_factory=Counter)
    unknown: dict[str, UnknownTokens] = field(default_factory=lambda: defaultdict(UnknownTokens))
    passed_over: dict[str, int] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """Of the first rows that cannot be used. They are collected so that one run finds them all."""
    faulty: int = 0

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.faults, self.faulty = [*self.faults, str(error)][:_FAULTS_NAMED], self.faulty + 1

    def raise_faults(self) -> None:
        if self.faults:
            count = f"{self.faulty:,} rows cannot be used{', among them' * (self.faulty > _FAULTS_NAMED)}: "
            raise ValueError(count * (self.faulty > 1) + " ".join(self.faults))


@dataclass
class RowFormat(ABC):
    """How pairs become a model's columns."""

    tokenizer: PreTrainedTokenizerBase
    how: Tokenising

    unchecked: ClassVar[tuple[str, ...]] = ()
    """Columns that may differ between copies of the same rows."""

    @property
    def identity(self) -> object:
        """Changes when the same pairs would give other rows."""
        return type(self).__name__, self.how, _describe(self.tokenizer)

    def check(self, pair: Pair) -> None:  # noqa: B027
        """Raises if the pair cannot be used, where that is cheap to know."""

    def accepts(self, pair: Pair, tally: Tally) -> bool:
        return True

    def is_current(self, dataset: datasets.Dataset, passed_over: dict[str, int]) -> bool:
        return True

    @abstractmethod
    def columns(self, pairs: list[Pair], tally: Tally) -> dict[str, pa.Array]: ...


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
    passed_over: dict[str, int]


def load_tokenised(source: Source, row_format: RowFormat, cache_dir: str | None) -> Tokenised:
    key = hashlib.sha256(repr((_CACHE_VERSION, source.identity, row_format.identity)).encode()).hexdigest()[:32]
    path = Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "s2strain", f"{key}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Whichever rank comes first does the work. The others wait on the lock, which no collective can time out.
    with FileLock(path.with_suffix(".lock")):
        try:
            dataset, notes = _open(path)
            if not row_format.is_current(dataset, notes.passed_over):
                raise ValueError(f"{path} is out of date.")
        except (OSError, ValueError, TypeError):
            with replacing(path) as draft:
                written = _write(source, row_format, draft)
            replace_file(path.with_suffix(".json"), [json.dumps(written._asdict())])
            dataset, notes = _open(path)
    remarks = [f"{count:,} {what}" for what, count in notes.counts.items() if count]
    told = "; ".join(remarks) or "none truncated or skipped"
    unknown = f"; unknown tokens: {notes.unknown_shares}" if notes.unknown_shares else ""
    get_logger().info(f"{source.name}: {len(dataset):,} rows; {told}{unknown}.")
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
            yield pair._replace(references=None if pair.references is None else references or [""])
        elif not pair.source.strip() or not references:
            counts[f"skipped for an empty {'target' if pair.source.strip() else 'source'}"] += 1
        else:
            yield pair._replace(references=references)


def size_of(pair: Pair) -> int:
    texts = (pair.source, *(pair.references or ()), *(turn["content"] for turn in pair.turns or ()))
    return sum(map(len, texts)) + len((pair.clip and pair.clip.data) or b"")


def _batch(chunk: list[Pair], row_format: RowFormat, tally: Tally) -> pa.RecordBatch:
    columns = row_format.columns(chunk, tally)
    if row_format.how.keep_texts:
        references = [pair.references for pair in chunk if pair.references]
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


def _write(source: Source, row_format: RowFormat, path: Path) -> _Notes:
    tally, how = Tally(), row_format.how
    counts, unknown = tally.counts, tally.unknown
    pairs = islice(
        (pair for pair in _usable(source, how.keep_all, counts) if row_format.accepts(pair, tally)), how.max_rows
    )
    writer, checksum = None, 0
    with (
        pa.OSFile(str(path), "wb") as file,
        tqdm(pairs, "Reading", unit=" rows", delay=2, leave=False, disable=None) as shown,
    ):
        chunks = groups(shown, size_of, _CHARACTERS_AT_ONCE, _ROWS_AT_ONCE)
        batches = (_batch(chunk, row_format, tally) for chunk in chunks)
        for group in groups(batches, lambda batch: batch.nbytes, _BYTES_IN_A_BLOCK):
            writer = writer or pa.ipc.new_stream(file, group[0].schema)
            writer.write_table(pa.Table.from_batches(group).combine_chunks())
            checksum = reduce(_add_to_checksum, (each.drop_columns(row_format.unchecked) for each in group), checksum)
            # Or it would be held while the next group fills.
            del group
        tally.raise_faults()
        if writer is None:
            skipped = "; ".join(f"{count:,} {what}" for what, count in counts.items())
            raise ValueError(f"{source.name} has no usable rows{f' ({skipped})' if skipped else ''}.")
        writer.close()
    shares = ", ".join(f"{tokens.share} of {side}s" for side, tokens in unknown.items() if tokens.total)
    warnings = [*source.remarks.values(), *(tokens.warning(source.name, side) for side, tokens in unknown.items())]
    return _Notes(dict(counts), checksum, path.stat().st_size, shares, list(filter(None, warnings)), tally.passed_over)
