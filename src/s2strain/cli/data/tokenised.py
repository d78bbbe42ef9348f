"""Tokenise a split once, into an Arrow file that every rank and every later run maps into memory."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from filelock import FileLock
from tqdm import tqdm

from ...reporting.logger import get_logger
from .columns import Pair
from .sources import Source

# Part of the cache's key: raise it when the same input would give other rows.
_CACHE_VERSION = 1
_ROWS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Tokenising:
    """``keep_all`` keeps rows without a source or a target, so that predictions line up with their file."""

    prefix: str
    max_source: int
    max_target: int
    max_rows: int | None
    keep_texts: bool
    keep_all: bool


def load_tokenised(source: Source, tokenizer: Any, how: Tokenising, cache_dir: str | None) -> Any:
    key = hashlib.sha256(repr((_CACHE_VERSION, source.identity, how, _describe(tokenizer))).encode()).hexdigest()[:32]
    path = Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "s2strain", f"{key}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    notes = path.with_suffix(".json")
    # Whichever rank comes first does the work. The others wait on the lock, which no collective can time out.
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() and notes.exists()):
            draft = path.with_suffix(".draft")
            try:
                notes.write_text(json.dumps(_write(source, tokenizer, how, draft)))
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    dataset = datasets.Dataset.from_file(str(path))
    remarks = [f"{count:,} {what}" for what, count in json.loads(notes.read_text()).items() if count]
    get_logger().info(f"{source.name}: {len(dataset):,} rows; {'; '.join(remarks) or 'none truncated or skipped'}.")
    return dataset


def _describe(tokenizer: Any) -> Any:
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
    labelled = None
    for pair in source.read():
        if pair is None:
            counts["empty row(s) skipped"] += 1
            continue
        if labelled not in (None, labelled := pair.references is not None):
            raise ValueError(f"{source.name}: some rows have a target column and some have none.")
        references = [text for text in pair.references or () if text.strip()]
        if keep_all:
            yield Pair(pair.source, (references or [""]) if labelled else None)
        elif not pair.source.strip() or not references:
            counts[f"skipped for an empty {'target' if pair.source.strip() else 'source'}"] += 1
        else:
            yield Pair(pair.source, references)


def _chunks(pairs: Iterator[Pair]) -> Iterator[list[Pair]]:
    chunk, size = [], 0
    for pair in pairs:
        chunk.append(pair)
        size += len(pair.source) + sum(map(len, pair.references or ()))
        if len(chunk) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    yield from [chunk] if chunk else []


def _encode(tokenizer: Any, side: str, texts: list[str], limit: int) -> tuple[Any, int]:
    """The ids, and how many rows were truncated. One token more than the limit shows which."""

    def ids(texts: list[str], most: int) -> list[list[int]]:
        return tokenizer(**{side: texts}, truncation=True, max_length=most, return_attention_mask=False)["input_ids"]

    rows = ids(texts, limit + 1)
    long = [number for number, row in enumerate(rows) if len(row) > limit]
    for number, row in zip(long, ids([texts[number] for number in long], limit) if long else [], strict=True):
        rows[number] = row
    return pa.array(rows, pa.list_(pa.int32())), len(long)


def _write(source: Source, tokenizer: Any, how: Tokenising, path: Path) -> dict[str, int]:
    counts: Counter[str] = Counter()
    pairs = islice(_usable(source, how.keep_all, counts), how.max_rows)
    writer = None
    with (
        pa.OSFile(str(path), "wb") as file,
        tqdm(desc="Tokenising", unit=" rows", delay=2, leave=False, disable=None) as bar,
    ):
        for chunk in _chunks(pairs):
            columns = {}
            columns["input_ids"], cut = _encode(
                tokenizer, "text", [how.prefix + pair.source for pair in chunk], how.max_source
            )
            counts[f"source(s) truncated to {how.max_source} tokens"] += cut
            if references := [pair.references for pair in chunk if pair.references]:
                columns["labels"], cut = _encode(
                    tokenizer, "text_target", [each[0] for each in references], how.max_target
                )
                counts[f"target(s) truncated to {how.max_target} tokens"] += cut
            if how.keep_texts:
                columns["source"] = pa.array([pair.source for pair in chunk], pa.string())
                columns |= {"references": pa.array(references, pa.list_(pa.string()))} if references else {}
            batch = pa.RecordBatch.from_pydict(columns)
            writer = writer or pa.ipc.new_stream(file, batch.schema)
            writer.write_batch(batch)
            bar.update(len(chunk))
        if writer is None:
            skipped = "; ".join(f"{count:,} {what}" for what, count in counts.items())
            raise ValueError(f"{source.name} has no usable rows{f' ({skipped})' if skipped else ''}.")
        writer.close()
    return dict(counts)
