"""What finding a corpus's flaws adds to tokenising it, in time and in memory. Needs Linux."""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import common
import numpy as np

from s2strain.config.job import UNNAMED, JobConfig
from s2strain.data.alignment import find_slip
from s2strain.data.fingerprints import FingerprintWriter, as_asked
from s2strain.data.flaws import Flaws
from s2strain.data.formats.text import TextFormat
from s2strain.data.row_format import TokenizerOptions
from s2strain.data.sources import find_source
from s2strain.data.survey import survey_of
from s2strain.data.tokenised import load_tokenised
from s2strain.evaluation.seen import SeenTokens

OPTIONS = TokenizerOptions(prefix="", max_source=512, max_target=512, max_rows=None, keep_texts=False, keep_all=False)


def write(pairs, count, path):
    """A number makes each repeated row a new one."""
    with path.open("w") as file:
        for number, pair in enumerate(islice(cycle(pairs), count)):
            file.write(json.dumps({side: f"{pair[side]} {number}" for side in ("source", "target")}) + "\n")


class TimedWriter(FingerprintWriter):
    """It works within the pass that a job makes anyway, so its own time is added up."""

    seconds = 0.0

    def add(self, example):
        began = time.perf_counter()
        super().add(example)
        TimedWriter.seconds += time.perf_counter() - began


def measure(model, corpus, tokenised_rows):
    source = find_source(corpus)
    tokenizer = common.load_tokenizer(model)

    def check():
        with patch("s2strain.data.survey.FingerprintWriter", TimedWriter):
            survey = survey_of(source, None, (), corpus.cache_dir)
        began = common.now()
        sources = as_asked(survey.rows["source"], corpus.prompt)
        Flaws.find(survey, sources, np.sort(sources[:3000]))
        find_slip(source, survey.rows, False)
        return len(sources), TimedWriter.seconds + common.now() - began

    (rows, checking), _, mebibytes = common.measure(check)
    row_format = TextFormat(tokenizer, replace(OPTIONS, max_rows=tokenised_rows))
    began = common.now()
    dataset = load_tokenised(source, row_format, corpus.cache_dir).dataset
    tokenising = (common.now() - began) / len(dataset)
    began = common.now()
    SeenTokens().among(dataset, dataset.select(range(3000)), tokenizer, tokenizer.pad_token_id, False)
    of_ids = (common.now() - began) / len(dataset)
    shares = [f"{each / tokenising:.1%}" for each in (checking / rows, of_ids)]
    return [f"{rows:,}", f"{1e6 * tokenising:.0f}", *shares, f"{mebibytes * 2**20 / rows:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="JSON Lines with 'source' and 'target', which are repeated")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--tokenised", type=int, default=200_000, help="the first rows, by which tokenising is timed")
    parser.add_argument("--model", default="google-t5/t5-small", help="whose tokenizer to use")
    options = parser.parse_args()
    pairs = list(map(json.loads, Path(options.data).read_bytes().splitlines()))
    lines = []
    for count in options.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            write(pairs, count, Path(folder, "train.jsonl"))
            corpus = JobConfig.parse({"cache_dir": folder, "train_file": f"{folder}/train.jsonl"}).corpora("train")[
                UNNAMED
            ]
            lines.append(process.submit(measure, options.model, corpus, options.tokenised).result())
    print(common.table(["rows", "tokenising, µs a row", "a job's check", "a script's", "peak bytes a row"], lines))


if __name__ == "__main__":
    main()
