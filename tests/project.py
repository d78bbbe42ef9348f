"""A user's project for the command line, in the current folder, and ways to look at what a command did."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import toys
import transformers as hf
from safetensors.torch import load_file

from s2strain import cli
from s2strain.jobs import config_file
from s2strain.key_table import key_types

CONFIG = """
model_name_or_path: model
train_file: train.jsonl
validation_file: dev.jsonl
cache_dir: cache
output_dir: out
max_target_length: 8
learning_rate: 3e-2
max_steps: 20
eval_steps: 5
save_steps: 5
logging_steps: 5
metric_for_best_model: loss
use_cpu: true
"""


def pairs(rows):
    return [{"source": toys.text(row["input_ids"]), "target": toys.text(row["labels"])} for row in rows]


def with_targets_from(rows, first):
    return [{**row, "labels": [first + token % 9 for token in row["labels"][:-1]] + [toys.EOS]} for row in rows]


# The validation targets have other words than training's, so the validation loss is lowest early.
TRAIN, DEV = with_targets_from(toys.rows(24, longest=7), 4), with_targets_from(toys.rows(6, seed=5, longest=7), 11)


def write_rows(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_model(family="t5"):
    toys.model(family, layers=1, dropout=0.1).save_pretrained("model")
    toys.tokenizer().save_pretrained("model")


def create():
    save_model()
    write_rows("train.jsonl", pairs(TRAIN))
    write_rows("dev.jsonl", pairs(DEV))
    Path("config.yaml").write_text(CONFIG)


def s2strain(command):
    cli.main(command.split())


def load_config(path, flags):
    return config_file.load_config(path, key_types().read_flags(flags))


class Killed(BaseException):
    pass


@contextmanager
def watching(kill_at=None):
    """Yields the weights' fingerprint after each step that is trained."""
    steps, flow = {}, hf.DefaultFlowCallback.on_step_end

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == kill_at:
            raise Killed
        steps[state.global_step] = fingerprint(dict(model.named_parameters()))
        return flow(self, args, state, control)

    with patch.object(hf.DefaultFlowCallback, "on_step_end", on_step_end):
        try:
            yield steps
        except Killed:
            pass
        else:
            assert kill_at is None or kill_at - 1 not in steps or kill_at > max(steps)


def train(flags="", kill_at=None, config="config.yaml"):
    with watching(kill_at) as steps:
        s2strain(f"train {config} {flags}")
    return steps


def fingerprint(weights):
    return hashlib.sha1(
        b"".join(weights[name].detach().float().cpu().numpy().tobytes() for name in sorted(weights))
    ).hexdigest()


def saved(folder="out"):
    return fingerprint(load_file(f"{folder}/model.safetensors"))


def all_weights(folder="out"):
    paths = (path for path in Path(folder).rglob("model.safetensors") if "_staging" not in path.parts)
    return {saved(path.parent) for path in paths}


def files(folder="out"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def read(path):
    return json.loads(Path(path).read_text())


def history(folder="out"):
    return [json.loads(line) for line in Path(folder, "log_history.jsonl").read_text().splitlines()]


def load(folder="out"):
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder)


def loss_of(folder, rows=DEV):
    return toys.token_mean_loss(load(folder), rows).item()


def outputs_of(net, rows=DEV):
    """From ``generate`` with no arguments."""
    return [toys.text(ids) for ids in toys.generated(net, rows)]


def lines(path):
    return Path(path).read_text(encoding="utf-8").split("\n")[:-1]


def plain_outputs(net, sources, prefix="", most=1024, **options):
    """From the tokenizer and ``generate``, one source at a time. A long one loses its middle."""
    whole = (toys.tokenizer()(prefix + source).input_ids for source in sources)
    first = most - most // 2
    rows = [{"input_ids": ids[:first] + ids[first:][first - most :]} for ids in whole]
    return [toys.text(ids) for ids in toys.generated(net, rows, **options)]


# It learns little, so that outputs still differ from row to row.
OWN_SETTINGS = (
    "--learning_rate 1e-3 --source_prefix w30_ --max_source_length 6 --generation_num_beams 2 --test_file test.jsonl "
    "--max_steps 4 --eval_steps 1 --save_steps 1 --lr_scheduler_type constant"
)
TEST = pairs(toys.rows(12, seed=9, longest=8))
SOURCES = [pair["source"] for pair in TEST]


def with_runs(folder, **runs):
    """Fills ``folder`` with a project that has these runs, each with its further flags."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        create()
        write_rows("test.jsonl", TEST)
        Path("sources.txt").write_text("".join(f"{source}\n" for source in SOURCES))
        for name, flags in runs.items():
            words = f"train config.yaml {OWN_SETTINGS} --output_dir {name} {flags}".split()
            cli.main([word.replace("w30_", "w30 ") for word in words])
    return folder
