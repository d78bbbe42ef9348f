"""What releases 0.1.0 and 0.2.0 wrote still opens."""

import json
import shutil
from pathlib import Path

import datasets
import project
import pytest
import toys
from project import files, history, read, saved, train
from pytest import approx

from s2strain import Predictor, compare_systems, run_job

DEV = toys.rows(6, seed=5, longest=7)


@pytest.fixture(autouse=True)
def stored(work_in_tmp_path):
    shutil.copytree(toys.ROOT / "tests/stored/0.1.0", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("folder", "step"), [("last", 20), ("best", 10)])
def test_a_finished_run_keeps_its_model(folder, step):
    shutil.move(folder, "moved")
    before = files("moved")
    for config, flags in (("moved/s2strain_config.yaml", ""), ("config.yaml", "--output_dir moved")):
        assert not train(f"{flags} --test_file dev.jsonl", config=config)
        assert all(files("moved")[name] == before[name] for name in ("model.safetensors", "train_results.json"))
        results = read("moved/test_results.json")
        assert (results["step"], results["test_loss"]) == (step, approx(project.loss_of("moved", DEV), rel=1e-4))
    assert (
        project.outputs_of(project.load("moved"), DEV)
        == Path("moved/generated_predictions.txt").read_text().splitlines()
    )
    with pytest.raises(SystemExit, match="cannot go on from step 20"):
        train("--output_dir moved --max_steps 25")


def test_an_interrupted_run_resumes_to_the_end_that_it_would_have_had():
    assert min(train("--output_dir killed")) == 11 and saved("killed") == saved("best")
    for key in ("loss", "eval_loss", "tokens_seen"):
        ours, theirs = ([line[key] for line in history(each) if key in line] for each in ("killed", "last"))
        assert ours == approx(theirs, rel=0.02)


def test_an_earlier_runs_checkpoints_among_a_runs_own_are_not_resumed():
    train("--output_dir other --learning_rate 1e-3", kill_at=18)
    shutil.move("other/checkpoint-15", "killed")
    foreign = saved("killed/checkpoint-15")
    assert min(train("--output_dir killed")) == 11 and saved("killed/earlier-runs/1/checkpoint-15") == foreign


@pytest.mark.parametrize(("run", "weights"), [("last", "last"), ("best", "best"), ("killed", "killed/checkpoint-10")])
def test_a_run_predicts_and_exports_with_its_own_length_limit(run, weights):
    sources, before = [toys.text(row["input_ids"]) for row in DEV], files(run)
    expected = project.plain_outputs(project.load(weights), sources, max_new_tokens=8)
    project.s2strain(f"predict {run} dev.jsonl --output new.txt")
    project.s2strain(f"export {run} exported")
    assert project.lines("new.txt") == expected == project.plain_outputs(project.load("exported"), sources)
    assert files(run) == before


def test_a_study_goes_on():
    optuna = pytest.importorskip("optuna")
    before = optuna.load_study(study_name="s2strain", storage="sqlite:///study/study.db").trials
    project.s2strain("sweep config.yaml --output_dir study --sweep_trials 3")
    after = optuna.load_study(study_name="s2strain", storage="sqlite:///study/study.db").trials
    assert after[:2] == before and after[2].state.name == "COMPLETE"


def test_the_runs_plot():
    pytest.importorskip("matplotlib")
    project.s2strain("plot last best killed study/trial-0")
    assert Path("last/curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def newer():
    shutil.rmtree("killed")
    shutil.copytree(toys.ROOT / "tests/stored/0.2.0", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("folder", ["finished", "finished/checkpoint-6", "exported"])
def test_a_model_of_format_1_is_used_as_it_was_tested(folder, newer):
    project.s2strain(f"predict {folder} dev.jsonl --output new.txt")
    assert project.lines("new.txt") == project.lines("finished/generated_predictions.txt")
    scoring = {"model_name_or_path": folder, "validation_file": "dev.jsonl", "cache_dir": "cache", "use_cpu": True}
    assert run_job(scoring).scores["eval_loss"] == approx(read("finished/eval_results.json")["eval_loss"], rel=1e-4)


def test_runs_of_format_1_go_on(newer, said):
    model = saved("finished")
    assert not train("--output_dir finished") and saved("finished") == model
    assert list(train("--output_dir killed")) == [4, 5, 6] and not said("again")
    assert project.loss_of("killed", DEV) == approx(project.loss_of("finished", DEV), rel=0.02)
    changed = "--source_prefix w9 --resume_from_checkpoint true --ignore_data_skip"
    assert list(train(f"--output_dir finished --max_steps 8 {changed}")) == [7, 8]
    folders = ("finished/earlier-runs/1", "finished/checkpoint-3", "finished")
    assert [Predictor.from_pretrained(folder).source_prefix for folder in folders] == ["w30 ", "w30 ", "w9"]


def test_a_checkpoint_of_format_1_keeps_its_prefix_if_the_run_went_on_with_another(newer):
    """That release kept the first part's records in ``earlier-runs``, and none in a checkpoint."""
    Path("finished/earlier-runs/1").mkdir(parents=True)
    for name in ("s2strain_run.json", "s2strain_model.json"):
        shutil.copy(f"finished/{name}", "finished/earlier-runs/1")
    ended = Path("finished/earlier-runs/1/s2strain_model.json")
    ended.write_text(json.dumps({**read(ended), "step": 3, "last_step": 3}))
    record = Path("finished/s2strain_run.json")
    record.write_text(record.read_text().replace('"w30 "', '"w9 "'))
    assert [Predictor.from_pretrained(f"finished/checkpoint-{step}").source_prefix for step in (3, 6)] == [
        "w30 ",
        "w9 ",
    ]


def test_a_scripts_model_and_rows_of_format_1(newer):
    assert [Predictor.from_pretrained(name).source_prefix for name in ("script", "script/checkpoint-2")] == ["w31 "] * 2
    rows = datasets.load_from_disk("prepared")
    assert {ids[0] for ids in rows["input_ids"]} == {31} and len(rows) == 24
    options = {
        "output_dir": "script",
        "optim": "sgd",
        "sortish_sampler": True,
        "save_strategy": "steps",
        "max_steps": 3,
    }
    run = toys.trainer(project.load("model"), rows, **options)
    run.train(True)
    run.save_model()
    record = read("script/s2strain_model.json")
    assert (record["step"], record["source_prefix"], record["max_source_length"]) == (3, "w31 ", 7)


def test_a_comparison_has_the_format_that_it_had(newer):
    def without_versions(comparison):
        return {**comparison, "signatures": list(comparison["signatures"])}

    ours = json.loads(compare_systems(["before.txt", "finished"]).to_json())
    stored = read("comparison.json")
    assert without_versions({key: ours[key] for key in stored}) == without_versions(stored)
