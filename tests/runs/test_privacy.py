"""Nothing leaves that stock would not send. Markers in the data, a token and a folder's name are searched for."""

import sys
from pathlib import Path

import project
import pytest
import torch
import toys
import transformers as hf
from hub import REPO, local_hub
from project import files, train

import s2strain

ROW, TOKEN, FOLDER = "kumquat", "hf_persimmon", "quince"
MODEL = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
GENERATE = {"predict_with_generate": True, "generation_max_length": 5}


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "downloads") as hub:
        yield hub


def with_marker(marker, named_files):
    return {name for name, data in named_files if marker.encode() in data}


def marked_project():
    project.create()
    for name, rows in (("train", project.TRAIN), ("dev", project.DEV)):
        marked = [{side: f"{text} {ROW}" for side, text in pair.items()} for pair in project.pairs(rows)]
        project.write_rows(f"{FOLDER}/{name}.jsonl", marked)
    data, out = Path(FOLDER).absolute(), Path(FOLDER, "out").absolute()
    for name in ("notes.txt", "vocab.txt", "patient_results.json", "data/rows.csv"):
        out.mkdir(exist_ok=True)
        project.write_rows(out / name, [ROW])
    return (
        f"--train_file {data}/train.jsonl --validation_file {data}/dev.jsonl --test_file {data}/dev.jsonl "
        f"--output_dir {out} --max_steps 4 --eval_steps 2 --save_steps 2 --save_predictions --source_prefix w30 "
        f"--push_to_hub --hub_model_id {REPO} --hub_token {TOKEN} --hub_always_push"
    )


@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint", "all_checkpoints"])
def test_a_job_pushes_its_model_and_its_scores_alone(strategy, hub):
    pytest.importorskip("tensorboard")
    flags = marked_project()
    train(f"{flags} --hub_strategy {strategy} --report_to tensorboard --log_samples 3")
    out = files(f"{FOLDER}/out")
    assert hub.tokens == {f"Bearer {TOKEN}"} and not with_marker(TOKEN, [*hub.sent, *out.items()])
    assert not with_marker(ROW, hub.sent) and any(name.endswith(".samples") for name in with_marker(ROW, out.items()))
    assert not any(marker.encode() in hub.other_bytes for marker in (ROW, TOKEN, FOLDER))
    # Stock's have output_dir too.
    with_paths = {Path(name).name.partition(".out.")[0] for name in with_marker(FOLDER, hub.sent)}
    assert with_paths <= {"training_args.bin", "trainer_state.json", "events"}
    scores = {f"{split}_results.json" for split in ("train", "eval", "test", "all")} | {"metrics.json"}
    top = {name for name in hub.files if "/" not in name}
    assert top == MODEL | scores | {"README.md", "training_args.bin", "s2strain_model.json"}
    folders = {"checkpoint": {"last-checkpoint"}, "all_checkpoints": {"checkpoint-2", "checkpoint-4"}}.get(strategy, ())
    assert {name.partition("/")[0] for name in hub.files if "/" in name} == {"runs", *folders}
    assert all(f"{folder}/optimizer.pt" in hub.files for folder in folders)
    assert hub.files["model.safetensors"] == out["model.safetensors"] and not Path(FOLDER, "out/earlier-runs").exists()
    sources = [pair["source"] for pair in project.pairs(project.DEV)]
    pushed, local = (s2strain.Predictor.from_pretrained(name) for name in (REPO, f"{FOLDER}/out"))
    assert pushed.source_prefix == "w30" and pushed(sources) == local(sources)


def test_a_script_pushes_what_its_saves_wrote_and_no_earlier_run(hub):
    class WithHead(s2strain.Seq2SeqTrainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save([1], f"{output_dir}/head.pt")
            with open("out/job.log", "a") as log:
                log.write(ROW)

    class KeepsNotes(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            project.write_rows(f"out/checkpoint-{state.global_step}/notes.txt", [ROW])

    project.write_rows("out/job.log", [])
    rows = [{**row, "source": ROW} for row in toys.rows(4)]
    options = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "save_predictions": True, **GENERATE}
    toys.trainer(train=rows, **options).train()
    options |= {"push_to_hub": True, "hub_model_id": REPO, "hub_token": TOKEN, "hub_strategy": "checkpoint"}
    run = toys.trainer(train=rows, cls=WithHead, callbacks=[KeepsNotes()], **options)
    run.train()
    run.save_metrics("dev", run.evaluate(rows))
    run.save_model()
    run.push_to_hub()
    assert {*MODEL, "head.pt", "dev_results.json", "last-checkpoint/head.pt"} <= hub.files.keys()
    assert not with_marker(ROW, hub.sent) and not with_marker(TOKEN, [*hub.sent, *files().items()])
    assert not any(name.startswith("earlier") for name in hub.files) and run.args.hub_token == TOKEN
    assert torch.load("out/training_args.bin", weights_only=False).hub_token is None


def test_a_record_on_the_hub_is_not_used_for_other_weights(hub):
    train(marked_project())
    hub.sent.append(("model.safetensors", files("model")["model.safetensors"]))
    with pytest.raises(ValueError, match="source_prefix 'w30' may not be theirs"):
        s2strain.Predictor.from_pretrained(REPO)


def test_wandb_gets_no_row_and_no_token_also_through_the_console_or_an_artifact(tmp_path):
    pytest.importorskip("wandb")
    flags = marked_project().replace("--push_to_hub", "--report_to wandb").split()
    places = {f"WANDB_{name}": str(tmp_path / "tracker") for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR")}
    done = toys.python("-m", "s2strain", "train", "config.yaml", *flags, WANDB_LOG_MODEL="checkpoint", **places)
    sent = files("tracker").items()
    assert with_marker("Trained to step 4", sent) and with_marker("Seq2SeqTrainingArguments", sent)
    assert not with_marker(ROW, sent) and not with_marker(TOKEN, sent)
    # The warning of unknown tokens comes before W&B listens.
    assert ROW in done.stderr


def test_a_warning_quotes_no_row_while_a_tracker_records_the_console(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "clearml", sys)
    s2strain.prepare_data([{"source": ROW, "target": ROW}], toys.model(), toys.tokenizer(), cache_dir="cache")
    assert said("unknown to the tokenizer") and not said(ROW)


@pytest.mark.parametrize("count", [0, 2])
def test_trackers_get_the_rows_that_were_asked_for_and_a_callback_gets_five(count):
    pytest.importorskip("tensorboard")

    class Own(hf.TrainerCallback):
        def on_samples(self, args, state, model, prefix, samples):
            self.samples = samples

    rows = [{**row, "source": ROW} for row in toys.rows(9)]
    toys.trainer(report_to="tensorboard", callbacks=[own := Own()], log_samples=count, **GENERATE).evaluate(rows)
    assert len(own.samples) == 5 and b"".join(files().values()).count(ROW.encode()) == count


def test_the_revision_of_an_adapter_on_the_hub_is_not_asked_of_its_base(hub, monkeypatch):
    project.create()
    train("--max_steps 1 --lora_r 2")
    hub.sent += [(name, data) for name, data in files().items() if "/" not in name]
    asked, load = [], hf.AutoConfig.from_pretrained
    monkeypatch.setattr(
        hf.AutoConfig, "from_pretrained", lambda name, **own: asked.append(own.get("revision")) or load(name)
    )
    theirs = s2strain.Predictor.from_pretrained(REPO, model_revision="v2")
    assert asked[0] == "main" and theirs("w4 w5") == s2strain.Predictor.from_pretrained("out")("w4 w5")
