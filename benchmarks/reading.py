"""Time and peak memory for the command line to read and tokenise a file, as its rows grow."""

import argparse
import tempfile
from pathlib import Path

import common

from s2strain.cli.data.sources import find_source
from s2strain.cli.data.tokenised import Tokenising, load_tokenised
from s2strain.cli.job import Job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="google-t5/t5-small", help="whose tokenizer to use")
    options = parser.parse_args()
    tokenizer = common.load_tokenizer(options.model)
    how = Tokenising(prefix="", max_source=128, max_target=128, max_rows=None, keep_texts=False, keep_all=False)
    print(f"\n| rows | seconds | peak MiB |\n{'|---' * 3}|")
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            with path.open("w") as file:
                file.writelines(f'{{"source": "Row {row % 997}", "target": "Zeile"}}\n' for row in range(count))
            source = find_source(Job(model_name_or_path=options.model, train_file=str(path)), "train")
            before, began = common.reset_peak(), common.now()
            rows = len(load_tokenised(source, tokenizer, how, folder))
            print(f"| {rows:,} | {common.now() - began:.0f} | {(common.peak() - before) / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
