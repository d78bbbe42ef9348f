"""Whose a checkpoint is, and how a set of weights is to be used, are stored and never guessed."""

import shutil
from pathlib import Path

import datasets
import jobs
import project
import pytest
import torch
import toys
from project import read, saved, watching

from s2strain import DistributedSortishSampler, Predictor, export_model, prepare_data, run_job

SHORT = {"max_steps": 4, "eval_steps": 2, "save_steps": 2, "learning_rate": 1e-3}
PAIRS = project.pairs(project.TRAIN)


@pytest.fixture(autouse=True)
def create(work_in_tmp_path):
    project.create()


def script(rows=project.TRAIN, resume=None, net=None, **options):
    defaults = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
    run = toys.trainer(net or project.load("model"), rows, **{**defaults, **options})
    with watching() as run.steps:
        run.train(resume)
    return run


def prepared(prefix=None, net=None):
    return prepare_data(PAIRS, net or toys.model(), toys.tokenizer(), source_prefix=prefix, cache_dir="cache")


def prefix_of(folder, **options):
    return Predictor.from_pretrained(folder, **options).source_prefix


@pytest.mark.parametrize("stock", [False, True])
def test_two_runs_with_equal_logs_are_not_mixed(stock):
    options = {"logging_first_step": True, "logging_steps": 50}
    first = script(output_dir="a", learning_rate=1e-3, **options)
    second = script(output_dir="b", learning_rate=5e-2, max_steps=6, stock=stock, **options)
    third = script(resume="b/checkpoint-6", output_dir="a", learning_rate=5e-2, max_steps=10, **options)
    assert {path.name for path in Path("a").glob("checkpoint-*")} == {"checkpoint-8", "checkpoint-10"}
    assert saved("a/earlier-runs/1/checkpoint-4") == first.steps[4] != second.steps[4]
    with pytest.raises(ValueError, match="has kept 2"):
        export_model("a", "mean", average="last:3")
    third.save_model()
    names = (
        "metrics.json",
        "s2strain_model.json",
        "checkpoint-8/s2strain_model.json",
        "checkpoint-8/s2strain_state.json",
    )
    ids = {read(f"a/{name}")["run_id"] for name in names}
    assert ids == {read("a/s2strain_run.json")["id"]} == {third.state.run_id} != {first.state.run_id}


def test_a_copy_that_went_on_in_its_own_way_is_another_run():
    first = script(logging_steps=50)
    shutil.copytree("out", "copy")
    again = script(resume=True, max_steps=8, logging_steps=50)
    script(resume=True, max_steps=6, logging_steps=50, output_dir="copy", learning_rate=0.1)
    shutil.rmtree("out/checkpoint-6")
    shutil.move("copy/checkpoint-6", "out")
    assert export_model("out", "mean", average="last:3").steps == [2, 4, 8] and again.state.run_id == first.state.run_id


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}])
def test_a_model_hands_its_settings_on(lora, said):
    own = {"source_prefix": "w30 ", "max_source_length": 6, "num_beams": 2, "max_target_length": 5}
    first = run_job("config.yaml", **SHORT, **own, **lora, load_best_model_at_end=False).scores
    export_model("out", "exported")
    bare = {"validation_file": "dev.jsonl", "cache_dir": "cache", "use_cpu": True}
    for number, name in enumerate(("out", "out/checkpoint-4", "exported")):
        scores = run_job(bare, model_name_or_path=name, output_dir=f"scored{number}").scores
        assert [scores[key] for key in ("eval_loss", "eval_chrf")] == pytest.approx(
            [first["eval_loss"], first["eval_chrf"]]
        )
    assert said("From out: source_prefix 'w30 ', max_source_length 6")
    assert run_job(bare, model_name_or_path="out", output_dir="null", source_prefix=None).scores["eval_loss"] == (
        pytest.approx(first["eval_loss"])
    )
    other = run_job(bare, model_name_or_path="out", output_dir="bare", source_prefix="").scores
    assert other["eval_loss"] != pytest.approx(first["eval_loss"])

    further = {**bare, "model_name_or_path": "exported", "train_file": "train.jsonl", "output_dir": "further", **SHORT}
    with watching(kill_at=3):
        run_job(further)
    shutil.rmtree("exported")
    with watching() as steps:
        run_job(further)
    settings = Predictor.from_pretrained("further").settings
    assert list(steps) == [3, 4]
    assert [settings[key] for key in ("source_prefix", "max_source_length", "num_beams")] == ["w30 ", 6, 2]


def test_a_handed_on_language_gives_way_to_the_rows_own():
    pytest.importorskip("soundfile")
    jobs.create_speech()
    short = {"max_steps": 1, "do_predict": False, "predict_with_generate": False}
    run_job("speech.yaml", language="fr", **short)
    shutil.copytree("out", "plain", ignore=shutil.ignore_patterns("s2strain_*", "checkpoint-*"))
    losses = [
        run_job("speech.yaml", model_name_or_path=name, output_dir=f"{name}2", **short) for name in ("out", "plain")
    ]
    assert losses[0].scores["eval_loss"] == losses[1].scores["eval_loss"]


def test_a_loaded_model_hands_its_prefix_to_prepared_rows_and_to_a_save():
    run_job("config.yaml", **SHORT, source_prefix="w30 ")
    net = project.load()
    assert prepared(net=net)["input_ids"] == prepared("w30 ")["input_ids"] != prepared("", net)["input_ids"]
    toys.trainer(net, output_dir="copy").save_model()
    assert prefix_of("copy") == "w30 "


def test_a_record_is_not_used_for_other_weights(said):
    run_job("config.yaml", **SHORT, source_prefix="w30 ", num_beams=3)
    toys.model(layers=1, seed=3).save_pretrained("out")
    for use in (Predictor.from_pretrained, lambda name: export_model(name, "exported")):
        with pytest.raises(ValueError, match=r"not those that its s2strain_model\.json describes.*Give source_prefix"):
            use("out")
    with pytest.raises(ValueError, match="Give source_prefix"):
        run_job("config.yaml", model_name_or_path="out", output_dir="next")
    settings = Predictor.from_pretrained("out", source_prefix="").settings
    assert (settings["source_prefix"], settings["num_beams"]) == ("", 1) and said("its settings are not used")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_script_that_saves_only_checkpoints_is_not_taken_for_the_model_that_it_loaded(has_record, said):
    run_job("config.yaml", **SHORT, source_prefix="w30 ") if has_record else shutil.copytree("model", "out")
    before = saved()
    run = script(prepared("w31 "), net=project.load())
    predictor = Predictor.from_pretrained("out")
    assert project.fingerprint(dict(predictor.model.named_parameters())) == run.steps[4]
    assert predictor.source_prefix == "w31 " and said("weights that its run began with") and saved() == before
    run.model.save_pretrained("out")
    Path("out/s2strain_model.json").unlink(missing_ok=True)
    assert prefix_of("out") == "w31 "


def test_checkpoints_keep_their_prefix_when_the_run_changes_it():
    first = run_job("config.yaml", **SHORT, source_prefix="w30 ")
    longer = {**SHORT, "max_steps": 8, "learning_rate": 50, "resume_from_checkpoint": True, "ignore_data_skip": True}
    second = run_job("config.yaml", **longer, source_prefix="w31 ")
    assert first.scores["eval_loss"] < second.scores["eval_loss"] and second.step > 4
    assert [prefix_of(f"out{name}") for name in ("/checkpoint-4", "/checkpoint-6", "")] == ["w30 ", "w31 ", "w31 "]
    with pytest.raises(ValueError, match="Steps 4 and 8 were trained with different values of source_prefix"):
        export_model("out", "mean", average="last:3")
    assert prefix_of(export_model("out", "mean", average="last:2").folder) == "w31 "


def test_a_script_that_trains_a_jobs_run_on_with_another_prefix():
    run_job("config.yaml", **SHORT, source_prefix="w30 ")
    script(prepared("w31 "), True, max_steps=4, ignore_data_skip=True).save_model()
    assert prefix_of("out") == "w30 "
    script(prepared("w31 "), True, max_steps=6, ignore_data_skip=True).save_model()
    loss = run_job("config.yaml", do_train=False).scores["eval_loss"]
    assert loss == pytest.approx(project.loss_of("out", jobs.with_prefix(project.DEV, "w31")))
    export_model("out", "exported", do_eval=False)
    assert "0.001" not in Path("exported/README.md").read_text()
    with pytest.raises(ValueError, match="A script has trained the model in out on with another source_prefix"):
        run_job("config.yaml", **SHORT, source_prefix="w30 ")


def through_parquet(rows):
    rows.to_parquet("rows.parquet")
    return datasets.Dataset.from_parquet("rows.parquet", cache_dir="cache")


@pytest.mark.parametrize("carry", [list, datasets.Dataset.to_iterable_dataset, through_parquet])
def test_the_prefix_travels_with_the_rows(carry):
    rows = prepared("w30 «")
    run = script(carry(rows), max_steps=1, remove_unused_columns=False)
    run.save_model()
    assert prefix_of("out") == "w30 «"
    script(carry(datasets.concatenate_datasets([rows, prepared("w31 ")])), max_steps=1).save_model()
    with pytest.raises(ValueError, match="differ in source_prefix"):
        prefix_of("out")


def test_prepared_rows_suit_a_loader_of_ones_own():
    rows = prepared("w30 ")

    class OwnLoader(toys.PlainMean):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(
                rows, batch_sampler=DistributedSortishSampler(rows, 8), collate_fn=toys.collate
            )

        def compute_loss(self, model, inputs, **options):
            assert {*inputs} == {"input_ids", "attention_mask", "labels"}
            return super().compute_loss(model, inputs, **options)

    assert len(script(rows, cls=OwnLoader).steps) == 4


def test_an_unknown_prefix_is_not_an_empty_one(said):
    for rows, folder in ((project.TRAIN, "own"), (prepared(), "none")):
        script(rows, output_dir=folder, max_steps=1).save_model()
        export_model(folder, f"{folder}-exported")
        assert prefix_of(f"{folder}-exported") == ""
    assert [read(f"{name}-exported/s2strain_model.json")["source_prefix"] for name in ("own", "none")] == [None, ""]
    assert prefix_of("own", source_prefix="") == ""
    assert [line.split()[5] for line in said("It is not known whether")] == ["own", "own-exported"]
    run_job("config.yaml", model_name_or_path="own", output_dir="next", max_steps=1)
    assert len(said("It is not known whether own was")) == 2


def test_a_script_with_another_evaluation_set_scores_its_checkpoints_again(said):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "learning_rate": 3e-2}
    options |= {"sortish_sampler": True, "lr_scheduler_type": "constant"}
    first = script(evaluation=project.TRAIN, max_steps=14, **options)
    script(evaluation=project.TRAIN, resume=True, max_steps=14, **options)
    assert not said("again")
    second = script(evaluation=project.DEV, resume=True, max_steps=16, **options)
    losses = {step: project.loss_of(f"out/checkpoint-{step}") for step in range(2, 17, 2)}
    best = min(losses, key=losses.get)
    assert best == second.state.best_global_step != first.state.best_global_step
    assert second.state.best_metric == pytest.approx(losses[best]) and read("out/metrics.json")["best"]["step"] == best
    assert project.fingerprint(dict(second.model.named_parameters())) == first.steps[best]


def test_a_save_into_another_runs_folder_keeps_its_model_and_takes_none_of_its_facts():
    run_job("config.yaml", **SHORT, source_prefix="w30 ")
    theirs = saved()
    export_model("out", "before", do_eval=False)
    run = script(prepared("w31 "), output_dir="own")
    run.save_model("out")
    assert (saved("out/earlier-runs/1"), saved()) == (theirs, run.steps[4])
    export_model("out", "after", do_eval=False)
    assert prefix_of("after") == "w31 "
    assert ["0.001" in Path(name, "README.md").read_text() for name in ("before", "after")] == [True, False]


def test_a_model_in_memory_hands_on_the_prefix_that_it_last_trained_with(said):
    run_job("config.yaml", **SHORT, source_prefix="w30 ")
    run = script(prepared("w31 "), net=project.load(), output_dir="next")
    assert prepared(net=run.model)["input_ids"] == prepared("w31 ")["input_ids"]
    run.evaluate(prepared(net=run.model))
    assert not said("The evaluation rows have the source_prefix")
    run.evaluate(prepared("w30 "))
    assert said("have the source_prefix 'w30 ', but the training rows have 'w31 '")
