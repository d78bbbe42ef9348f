"""A job from Python, its plan, and what its errors look like."""

import csv
import os
import warnings
from pathlib import Path

import numpy as np
import project
import pytest
import transformers as hf
import yaml
from project import read, saved, train

from s2strain import UserError, run_job
from s2strain.config.job import JobConfig
from s2strain.jobs import run, setup
from s2strain.jobs.plan import plan_rerun
from s2strain.jobs.snapshot import ComparableConfig, JobRequest, RunSnapshot
from s2strain.runs.records import ModelRecord, RunRecord


@pytest.fixture
def create(work_in_tmp_path):
    project.create()


def process():
    return warnings.formatwarning, csv.field_size_limit(), hf.logging.is_progress_bar_enabled(), dict(os.environ)


def test_it_does_what_the_command_does_and_returns_the_scores(create):
    train("--max_steps 10 --test_file dev.jsonl --num_beams 2")
    before = process()
    own = {"max_steps": np.int64(10), "test_file": Path("dev.jsonl"), "num_beams": 2, "metrics": ("bleu", "chrf")}
    mapping = yaml.safe_load(project.CONFIG)
    for config, folder in ((mapping, "mapping"), (Path("config.yaml"), "file"), ("file/s2strain_config.yaml", "file")):
        result = run_job(config, output_dir=Path(folder), **own)
        stored = read("out/all_results.json")
        assert (result.folder, result.step, saved(folder)) == (Path(folder), stored["step"], saved())
        for key in ("eval_loss", "eval_chrf", "test_chrf"):
            assert result.scores[key] == pytest.approx(stored[key], rel=1e-4)
    assert mapping == yaml.safe_load(project.CONFIG) and process() == before


@pytest.mark.parametrize(
    ("keys", "kind", "message"),
    [
        ({"lerning_rate": 1}, ValueError, "Did you mean 'learning_rate'"),
        ({"max_steps": 1.5}, ValueError, "max_steps must be a whole number, but is 1.5"),
        ({"lora_r": True}, ValueError, "lora_r must be a whole number"),
        ({"dropout": 1}, ValueError, "dropout must be less than 1, but is 1"),
        ({"train_file": "absent.csv"}, FileNotFoundError, "no file absent.csv"),
        ({"train_file": []}, ValueError, "train_file is an empty list"),
        ({"bf16": True, "fp16": True}, ValueError, "fp16 and bf16"),
        ({"learning_rate": -1}, ValueError, "learning_rate must be at least 0, but is -1"),
        ({"generation_config": {"num_beam": 2}}, ValueError, "Did you mean 'num_beams'"),
        ({"tokenizer_name": "./absent"}, ValueError, "tokenizer_name: cannot load"),
        ({"report_to": "nobody"}, ValueError, "nobody"),
        ({"lora_r": 2, "lora_target_modules": "none"}, ValueError, "none"),
        ({"generation_config": {"num_return_sequences": 2}}, ValueError, "num_return_sequences"),
    ],
)
def test_a_mistake_is_ours_and_a_built_in_error(keys, kind, message, create):
    with pytest.raises(kind, match=message) as raised:
        run_job("config.yaml", **keys)
    assert isinstance(raised.value, UserError)


def test_a_bug_keeps_its_traceback(create, monkeypatch):
    monkeypatch.setattr(run, "score", lambda *args: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        train("--max_steps 1")
    monkeypatch.setattr(setup, "load_model", lambda *args, **options: int("another"))
    with pytest.raises(ValueError, match="another"):
        train("--max_steps 1")


STORED = {"model_name_or_path": "base", "train_file": "a.csv", "max_steps": 10, "learning_rate": 0.1}
CHECKPOINTS = {5: Path("nowhere/checkpoint-5"), 10: Path("nowhere/checkpoint-10")}


def plan(finished, **changes):
    record = RunRecord(config=STORED, train_checksum=1)
    model = ModelRecord(step=5, last_step=10, epoch=1) if finished else None
    settings = ComparableConfig(JobConfig.parse(STORED))
    folder = Path("nowhere")
    stored = RunSnapshot(
        folder, (folder, *CHECKPOINTS.values()), finished, settings, record, model, finished, CHECKPOINTS
    )
    today = {**STORED, **changes}
    request = JobRequest(today, ComparableConfig(JobConfig.parse(today)), "do_train" not in changes, train_checksum=1)
    found = plan_rerun(stored, request)
    return found.trains, found.resume, found.chooses_again


@pytest.mark.parametrize(
    ("finished", "changes", "expected"),
    [
        (False, {"train_file": "renamed.csv", "logging_steps": 1}, (True, True, False)),
        (False, {"learning_rate": 1, "resume_from_checkpoint": True}, (True, True, False)),
        (False, {"learning_rate": 1}, "another learning_rate"),
        (False, {"lora_r": 2, "resume_from_checkpoint": True}, "which a resume cannot change"),
        (True, {}, (False, False, False)),
        (True, {"max_steps": 11}, (True, CHECKPOINTS[10], False)),
        (True, {"max_steps": 8}, "already done 10"),
        (True, {"metric_for_best_model": "chrf"}, (False, False, True)),
        (True, {"lora_r": 2, "resume_from_checkpoint": False}, (True, False, False)),
        (True, {"do_train": False, "source_prefix": "a"}, "another source_prefix"),
    ],
)
def test_the_plan_needs_no_folder(finished, changes, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            plan(finished, **changes)
    else:
        assert plan(finished, **changes) == expected
