"""Peak memory for the command line to read and tokenise each kind of file, as its rows grow. Needs Linux."""

import argparse
import gzip
import json
import multiprocessing
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import common
import pyarrow as pa
import pyarrow.parquet as pq

from s2strain.data.formats.text import TextFormat
from s2strain.data.row_format import TokenizerOptions
from s2strain.data.sources import DataSpec, find_source
from s2strain.data.tokenised import load_tokenised

LAYOUTS = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "xlsx", "parquet", "paired", "dataset")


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


def measure(model, spec, count):
    """Seconds, then the peaks in MiB of allocated memory and of all resident memory, which counts mapped files."""
    tokenizer = common.load_tokenizer(model)
    how = TokenizerOptions(prefix="", max_source=128, max_target=128, max_rows=None, keep_texts=False, keep_all=False)
    common.reset_resident_peak()
    resident, allocated, began = common.status("VmRSS"), common.status("RssAnon"), common.now()
    most, done = allocated, threading.Event()

    def watch():
        # Linux keeps no peak of allocated memory alone.
        nonlocal most
        while not done.wait(0.01):
            most = max(most, common.status("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    rows = load_tokenised(find_source(spec, "train"), TextFormat(tokenizer, how), spec.cache_dir).dataset
    done.set()
    assert len(rows) == count
    return common.now() - began, (most - allocated) / 2**20, (common.status("VmHWM") - resident) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="'dataset' is dataset_name")
    parser.add_argument("--model", default="google-t5/t5-small", help="whose tokenizer to use")
    options = parser.parse_args()
    print(f"\n| layout | rows | seconds | allocated MiB | resident MiB |\n{'|---' * 5}|")
    for layout in options.layouts:
        for count in options.rows:
            # A new process each time, because allocators keep what an earlier run freed.
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                files = write(layout, count, Path(folder, "data"))
                spec = DataSpec(cache_dir=folder, **files)
                figures = " | ".join(
                    f"{figure:.0f}" for figure in process.submit(measure, options.model, spec, count).result()
                )
            print(f"| {layout} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
