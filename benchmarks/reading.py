"""Peak memory for the command line to read and tokenise each kind of file, as its rows grow. Needs Linux.

With --long-row, for one row of that many characters instead.
"""

import argparse
import gzip
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import common
import pyarrow as pa
import pyarrow.parquet as pq

from s2strain.config.job import UNNAMED, JobConfig
from s2strain.data.example import Example
from s2strain.data.formats.chat import ChatFormat
from s2strain.data.formats.text import TextFormat
from s2strain.data.row_format import Tally, TokenizerOptions
from s2strain.data.sources import find_source
from s2strain.data.tokenised import load_tokenised
from s2strain.models.chat_setup import ready_for_chat

LAYOUTS = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "xlsx", "parquet", "paired", "dataset")
OPTIONS = TokenizerOptions(prefix="", max_source=128, max_target=128, max_rows=None, keep_texts=False, keep_all=False)


def write(layout, count, folder):
    """Returns the config that names the file. No two rows are alike, so no cache or compression hides them."""
    rows = ({"source": f"Row {row} of the file", "target": f"Zeile {row * 7919}"} for row in range(count))
    folder.mkdir()
    path = folder / f"train.{'parquet' if layout == 'dataset' else layout}"
    if layout in ("parquet", "dataset"):
        with pq.ParquetWriter(path, pa.schema({"source": pa.string(), "target": pa.string()})) as writer:
            while group := list(islice(rows, 2**20)):
                writer.write_table(pa.Table.from_pylist(group))
        return {"dataset_name": str(folder)} if layout == "dataset" else {"train_file": str(path)}
    if layout == "xlsx":
        import xlsxwriter

        # As Excel does, it keeps the texts in one list. openpyxl writes them into the cells.
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["source", "target"])
            for number, row in enumerate(rows, 1):
                sheet.write_row(number, 0, row.values())
        return {"train_file": str(path)}
    with (gzip.open if layout == "jsonl.gz" else open)(path, "wt") as file:
        if layout == "paired":
            with (folder / "targets").open("w") as targets:
                for row in rows:
                    file.write(row["source"] + "\n")
                    targets.write(row["target"] + "\n")
            return {"train_file": str(path), "train_target_file": targets.name}
        if layout.startswith("jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif layout == "json":
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")
        else:
            mark = "," if layout == "csv" else "\t"
            file.write(f"source{mark}target\n")
            file.writelines(mark.join(row.values()) + "\n" for row in rows)
    return {"train_file": str(path)}


def measure(model, corpus, count):
    """Seconds, then the peaks in MiB of allocated memory and of all resident memory, which counts mapped files."""
    tokenizer = common.load_tokenizer(model)
    tokenised, *figures = common.measure_resident(
        lambda: load_tokenised(find_source(corpus), TextFormat(tokenizer, OPTIONS), corpus.cache_dir)
    )
    assert len(tokenised.dataset) == count
    return figures


def long_row(model, characters):
    text = " ".join(f"Sentence {number} of the row." for number in range(characters // 20))[:characters]
    tokenizer = common.load_tokenizer(model)
    ready_for_chat(tokenizer)
    rows = []
    for row_format in (TextFormat(tokenizer, OPTIONS), ChatFormat(tokenizer, OPTIONS)):
        for side, example in (("source", Example(text, ["Short."])), ("target", Example("Short.", [text]))):
            _, seconds, mebibytes = common.measure(row_format.columns, [example], Tally())
            rows.append([type(row_format).__name__, side, f"{seconds:.1f}", f"{mebibytes:.0f}"])
    print(common.table(["format", "long side", "seconds", "MiB"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="'dataset' is dataset_name")
    parser.add_argument("--model", default="google-t5/t5-small", help="whose tokenizer to use")
    parser.add_argument("--long-row", type=int, metavar="CHARACTERS")
    options = parser.parse_args()
    if options.long_row:
        long_row(options.model, options.long_row)
        return
    print(f"\n| layout | rows | seconds | allocated MiB | resident MiB |\n{'|---' * 5}|")
    for layout in options.layouts:
        for count in options.rows:
            # A new process each time, because allocators keep what an earlier run freed.
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                files = write(layout, count, Path(folder, "data"))
                corpus = JobConfig.parse({"cache_dir": folder, **files}).corpora("train")[UNNAMED]
                figures = " | ".join(
                    f"{figure:.0f}" for figure in process.submit(measure, options.model, corpus, count).result()
                )
            print(f"| {layout} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
