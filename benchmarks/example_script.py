"""The TICO-19 recipe against transformers' own run_translation.py, with the same hyperparameters and seeds.

The script runs as it is, and with only its trainer swapped by `s2strain run`.
Each run is a new process, timed from its start to its end: loading, training, validation, saving and test predictions.
Run it in the folder that has tico19/. All predictions are scored by sacreBLEU against the raw references.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import common
import sacrebleu
import yaml

RECIPE = Path(__file__).parent.parent / "configs/t5_tico19.yaml"
SCRIPT_ONLY = "--do_train --do_eval --do_predict --predict_with_generate --max_target_length 1024"


def commands(options, config):
    shared = ["--max_train_samples", str(options.rows)]
    keys = {key: value for key, value in config.items() if key not in ("format", "filters", "output_dir")}
    flags = [word for key, value in keys.items() for word in (f"--{key}", str(value))]
    # The script cannot filter rows or take a limit from its data.
    limit = ["--generation_max_length", str(options.limit)]
    script = [options.script, *flags, *SCRIPT_ONLY.split(), *shared, *limit]
    return {
        "run_translation.py": script,
        "s2strain run": ["-m", "s2strain", "run", *script],
        "s2strain train": ["-m", "s2strain", "train", str(RECIPE), "--filters", "null", *shared, *limit],
    }


def run(command, seed, references):
    """(BLEU, chrF, seconds)."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        flags = ["--seed", str(seed), "--output_dir", folder]
        done = subprocess.run([sys.executable, *command, *flags], capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stderr)
        texts = Path(folder, "generated_predictions.txt").read_text(encoding="utf-8").split("\n")[: len(references)]
    scores = (metric(texts, [references]).score for metric in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf))
    return *scores, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="the path of run_translation.py")
    parser.add_argument("--rows", type=int, default=800, help="to train on")
    parser.add_argument("--limit", type=int, default=256, help="of an output, in tokens")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    common.describe_machine()
    config = yaml.safe_load(RECIPE.read_text())
    rows = map(json.loads, Path(config["test_file"]).read_bytes().splitlines())
    references = [row["translation"][config["target_lang"]] for row in rows]
    runs = defaultdict(list)
    for seed in options.seeds:
        for name, command in commands(options, config).items():
            runs[name].append(run(command, seed, references))
            print(f"{name}, seed {seed}:", *(f"{figure:.2f}" for figure in runs[name][-1]), flush=True)

    lines = []
    stock_seconds = [figures[-1] for figures in runs["run_translation.py"]]
    for name, own in runs.items():
        bleu, chrf, seconds = zip(*own, strict=True)
        scores = [f"{statistics.mean(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in (bleu, chrf)]
        times = [common.spread(seconds, 0), common.ratios(stock_seconds, seconds)]
        lines.append([name, *scores, *times])
    print(common.table(["", "BLEU", "chrF", "seconds", "speed"], lines))


if __name__ == "__main__":
    main()
