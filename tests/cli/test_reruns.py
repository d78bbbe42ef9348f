"""A second use of a run's folder. Weights are told apart by their fingerprints, taken as each step ends."""

import shutil
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import project
import pytest
import torch
import toys
import transformers as hf
from project import DEV, all_weights, files, history, loss_of, read, saved, train
from pytest import approx

import s2strain
from s2strain.jobs.config_file import load_config
from s2strain.jobs.trainer import JobTrainer
from s2strain.key_table import declared_keys


@pytest.fixture(autouse=True)
def create(work_in_tmp_path):
    project.create()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run with a checkpoint at each step: its folder, fingerprints, and losses worked out by hand."""
    folder = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        project.create()
        steps = train("--save_steps 1 --validation_file null --eval_strategy no --metric_for_best_model null")
    return folder / "out", steps, {step: loss_of(folder / f"out/checkpoint-{step}") for step in steps}


def best_of(whole, steps):
    return min(steps, key=whole[2].get)


def refused(flags, message, folder="out"):
    before = files(folder)
    with pytest.raises(SystemExit, match=message):
        train(flags)
    assert files(folder) == before


def resolved(folder="out"):
    return load_config(f"{folder}/s2strain_config.yaml")


def checkpoints(folder="out"):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("flags", "evaluated", "scheduled"),
    [
        ("", (5, 10, 15, 20), {5, 10, 15, 20}),
        ("--eval_steps 2 --save_steps 7", range(2, 21, 2), {7, 14, 20}),
        ("--save_steps 500", (5, 10, 15, 20), {20}),
        ("--eval_strategy epoch --save_steps 4", (3, 6, 9, 12, 15, 18, 20), {4, 8, 12, 16, 20}),
        ("--eval_steps 2 --save_strategy epoch", range(2, 21, 2), {3, 6, 9, 12, 15, 18, 20}),
        ("--save_strategy no", (5, 10, 15, 20), None),
    ],
)
def test_the_best_is_saved_and_tested(flags, evaluated, scheduled, whole, capsys):
    train(f"{flags} --test_file dev.jsonl")
    best = best_of(whole, evaluated)
    assert best < 15 and saved() == whole[1][best]
    for split in ("eval", "test"):
        results = read(f"out/{split}_results.json")
        assert (results[f"{split}_loss"], results["step"]) == (approx(whole[2][best], rel=1e-4), best)
    assert f"is that of step {best} of 20, the best by loss." in capsys.readouterr().out
    assert checkpoints() == (sorted({*scheduled, best}) if scheduled else [])


def test_the_last_is_kept_on_request_and_the_choice_can_be_changed_afterwards(whole, capsys):
    train("--load_best_model_at_end false --test_file dev.jsonl")
    assert saved() == whole[1][20] and "step 20 (the last)" in capsys.readouterr().out
    assert not train() and saved() == whole[1][20] and resolved()["load_best_model_at_end"] is False
    trained, best = read("out/train_results.json"), best_of(whole, (5, 10, 15, 20))
    assert not train("--load_best_model_at_end true") and saved() == whole[1][best]
    assert saved("out/earlier-runs/1") == whole[1][20] and read("out/earlier-runs/1/test_results.json")["step"] == 20
    assert not Path("out/test_results.json").exists() and read("out/train_results.json") == trained


def test_a_finished_run_is_scored_and_can_be_made_longer(whole):
    train("--save_total_limit 1 --load_best_model_at_end")
    before, best = files(), best_of(whole, (5, 10, 15, 20))
    assert checkpoints() == [best] and not train("--save_total_limit 1 --test_file dev.jsonl")
    assert read("out/test_results.json")["test_loss"] == approx(whole[2][best], rel=1e-4)
    for name in ("train_results.json", "model.safetensors", "log_history.jsonl", "metrics.json"):
        assert files()[name] == before[name]
    refused("--max_steps 15", "already done 20")
    refused("--max_steps -1 --num_train_epochs 2", "num_train_epochs is 2, but")
    assert list(train("--save_total_limit 1 --max_steps 24 --logging_steps 1")) == [21, 22, 23, 24]
    assert [line["learning_rate"] for line in history() if "loss" in line][-4:] == approx(
        [0.03 * left / 24 for left in (4, 3, 2, 1)]
    )
    assert files("out/earlier-runs/1")["train_results.json"] == before["train_results.json"]
    assert saved() == saved("out/earlier-runs/1") == whole[1][best]
    shutil.rmtree("out/_last-checkpoint")
    refused("--max_steps 30", f"cannot go on from step 24.*--resume_from_checkpoint out/checkpoint-{best}")


@pytest.mark.parametrize("kill_at", [None, 18])
def test_a_fresh_start_moves_the_old_run_aside_whole(kill_at, said):
    train("--test_file dev.jsonl --save_predictions", kill_at)
    old = files()
    Path("out/notes.txt").write_text("mine")
    new = train("--resume_from_checkpoint false --learning_rate 1e-3 --max_steps 10")
    assert files("out/earlier-runs/1") == old and said("now in out/earlier-runs/1") and Path("out/notes.txt").exists()
    assert not train("--learning_rate 1e-3 --max_steps 10") and saved() == new[10] and checkpoints() == [5, 10]
    assert not train(config="out/s2strain_config.yaml") and not Path("out/earlier-runs/2").exists()


@pytest.mark.parametrize("how", ["moved", "copied"])
@pytest.mark.parametrize("kill_at", [None, 18])
@pytest.mark.parametrize("by_own_config", [False, True])
def test_a_folder_works_wherever_it_lies(how, kill_at, by_own_config, whole):
    train("--save_total_limit 1", kill_at)
    original = files()
    (shutil.move if how == "moved" else shutil.copytree)("out", "other")
    if by_own_config:
        steps = train(config="other/s2strain_config.yaml")
    else:
        steps = train("--save_total_limit 1 --output_dir other")
    assert list(steps) == ([16, 17, 18, 19, 20] if kill_at else [])
    best = best_of(whole, (5, 10, 15, 20))
    assert saved("other") == saved(f"other/checkpoint-{best}") == whole[1][best] and whole[1][20] in all_weights(
        "other"
    )
    assert files() == original if how == "copied" else not Path("out").exists()


def test_a_resume_from_another_folder_takes_the_best_along_and_is_not_repeated(whole):
    train(kill_at=18)
    original, flags = files(), "--output_dir other --save_total_limit 1 --resume_from_checkpoint out/checkpoint-15"
    assert list(train(flags)) == [16, 17, 18, 19, 20] and not train(flags) and files() == original
    best = best_of(whole, (5, 10, 15, 20))
    assert saved("other") == whole[1][best] and checkpoints("other") == [best]


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside():
    first = train()
    train("--resume_from_checkpoint out/checkpoint-5 --learning_rate 1e-3", kill_at=12)
    assert checkpoints() == [5, 10] and checkpoints("out/earlier-runs/1") == [10, 15, 20] and first[20] in all_weights()
    assert min(train("--learning_rate 1e-3")) == 11


def test_scoring_alone_scores_the_runs_model(whole):
    train("--source_prefix w9 --num_beams 3 --test_file dev.jsonl")
    results, config = read("out/test_results.json"), resolved()
    assert results["test_loss"] != approx(loss_of("model"), rel=0.01)
    Path("score.yaml").write_text("test_file: dev.jsonl\noutput_dir: out\ncache_dir: cache\nuse_cpu: true")
    for path, flags in (
        ("config.yaml", "--do_train false --test_file dev.jsonl"),
        ("config.yaml", "--do_train false --test_file dev.jsonl --model_name_or_path out"),
        ("score.yaml", ""),
    ):
        Path("out/test_results.json").unlink()
        assert not train(flags, config=path) and resolved() == config
        for key in ("test_loss", "test_chrf", "step"):
            assert read("out/test_results.json")[key] == results[key]
    refused("--do_train false --model_name_or_path out/checkpoint-20", "another model_name_or_path")
    refused("--do_train false --source_prefix w8", "another source_prefix")


def test_scoring_an_unfinished_run_scores_its_best_checkpoint(whole, said):
    train(kill_at=18)
    train("--do_train false")
    best = best_of(whole, (5, 10, 15))
    assert read("out/eval_results.json")["eval_loss"] == approx(whole[2][best], rel=1e-4)
    assert said(f"Scoring out/checkpoint-{best}") and list(train()) == [16, 17, 18, 19, 20]


@pytest.mark.parametrize(
    ("family", "flags"),
    [("t5", "--num_beams 3"), ("bart", "--num_beams 1"), ("t5", '--generation_config {"min_length":5}')],
)
def test_plain_transformers_generates_what_the_run_reported(family, flags):
    project.save_model(family)
    if family == "bart":
        summariser = {**read("model/generation_config.json"), "num_beams": 4, "length_penalty": 2.0}
        hf.GenerationConfig.from_dict(summariser).save_pretrained("model")
    own = [
        "train",
        "config.yaml",
        "--max_steps",
        "2",
        "--learning_rate",
        "1e-4",
        "--test_file",
        "dev.jsonl",
        "--target_lang",
        "de",
    ]
    for changes in (flags.split(" "), ["--num_beams", "2", "--val_max_target_length", "4"], []):
        s2strain.cli.main([*own, "--source_prefix", "w9 ", *changes])
        stored, net = read("out/s2strain_model.json"), project.load()
        rows = [toys.tokenizer()(stored["source_prefix"] + pair["source"]) for pair in project.pairs(DEV)]
        lines = Path("out/generated_predictions.txt").read_text().splitlines()
        assert project.outputs_of(net, rows) == lines and any(lines) and net.config.use_cache
        assert (stored["target_lang"], stored["max_target_length"]) == ("de", 8)
    assert net.generation_config.num_beams == (4 if family == "bart" else None)


def test_an_adapter_is_scored_again_and_has_its_generation_options():
    flags = "--lora_r 2 --num_beams 3 --test_file dev.jsonl --max_steps 10"
    train(flags)
    results, lines = read("out/test_results.json"), Path("out/generated_predictions.txt").read_text().splitlines()
    assert not train(flags) and read("out/test_results.json")["test_loss"] == results["test_loss"]
    net = hf.AutoModelForSeq2SeqLM.from_pretrained("out", generation_config=hf.GenerationConfig.from_pretrained("out"))
    assert project.outputs_of(net) == lines


def test_a_second_job_is_refused_at_once_and_a_killed_one_leaves_no_lock():
    train(kill_at=8)
    holder = "import filelock, sys; lock = filelock.FileLock('out/_lock'); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        shutil.rmtree("cache")
        for flags in ("", "--resume_from_checkpoint false", "--do_train false"):
            refused(flags, "out is in use by another job")
        assert not Path("cache").exists()
        job.send_signal(signal.SIGKILL)
    assert min(train()) == 6 and not Path("out/_lock").exists()


def test_divergence_stops_the_run_and_a_lower_rate_goes_on():
    good = train("--save_total_limit 1", kill_at=12)
    with pytest.raises(SystemExit, match=r"diverged at step 1[12]:.*last good checkpoint is out/checkpoint-10"):
        train("--save_total_limit 1 --learning_rate 1e30 --resume_from_checkpoint true")
    assert all_weights() <= set(good.values()) and saved("out/checkpoint-10") == good[10]
    assert min(train("--learning_rate 1e-3 --resume_from_checkpoint true")) == 11
    with pytest.raises(SystemExit, match=r"diverged at step 1:.*no checkpoint"):
        train("--learning_rate 1e30 --output_dir other --save_steps 1")
    assert not all_weights("other")


@pytest.mark.parametrize("kill_at", [None, 18])
@pytest.mark.parametrize(
    ("flags", "key"), [("", "chrf"), ("--metrics rouge", "rouge1"), ("--greater_is_better", "gen_len")]
)
def test_another_metric_chooses_the_best_again(kill_at, flags, key):
    steps = train(f"--output_dir alone --metric_for_best_model {key} {flags}")
    best = read("alone/s2strain_model.json")["step"]
    train(kill_at=kill_at)
    train(f"--metric_for_best_model {key} {flags}")
    lines = (line for line in history("alone") if f"eval_{key}" in line)
    scores = {line["step"]: (line[f"eval_{key}"], -line["eval_loss"]) for line in lines}
    assert best == max(scores, key=scores.get) and saved() == steps[best]
    assert read("out/metrics.json")["best"][f"eval_{key}"] == scores[best][0]


def test_another_validation_set_does_not_compete_with_the_old_ones_scores(whole):
    train("--validation_file train.jsonl", kill_at=18)
    train(kill_at=19)
    train()
    assert saved() == whole[1][best_of(whole, (5, 10, 15, 20))]


def test_a_changed_setting_is_applied_or_refused():
    train(kill_at=12)
    refused("--learning_rate 1e-5", r"another learning_rate \(0.03, now 1e-05\)")
    for flags in ("--lora_r 2", "--optim sgd", "--freeze_encoder", "--lr_scheduler_type reduce_lr_on_plateau"):
        refused(f"{flags} --resume_from_checkpoint true", "which a resume cannot change")
    refused("--per_device_train_batch_size 4 --resume_from_checkpoint true", "--ignore_data_skip")
    train("--learning_rate 1e-5 --resume_from_checkpoint true --logging_steps 1 --eval_steps 4 --save_steps 6")
    rates = [line["learning_rate"] for line in history() if "loss" in line and line["step"] > 10]
    assert rates == approx([1e-5 * left / 20 for left in range(10, 0, -1)]) and resolved()["learning_rate"] == 1e-5
    assert [line["step"] for line in history() if "eval_loss" in line] == [5, 10, 12, 16, 20] and 18 in checkpoints()
    refused("--learning_rate 1e-4 --resume_from_checkpoint true", "finished at step 20")
    refused("--per_device_train_batch_size 4", "max_steps and pass --resume_from_checkpoint true --ignore_data_skip")


def test_the_training_rows_count_and_not_their_files_name():
    train(kill_at=8)
    shutil.copy("train.jsonl", "renamed.jsonl")
    assert min(train("--train_file renamed.jsonl --model_name_or_path ./model --weight_decay 0")) == 6
    project.write_rows("renamed.jsonl", project.pairs(project.TRAIN[1:]))
    refused("--train_file renamed.jsonl", "other training rows")


def test_each_key_has_one_known_effect():
    known = {option.name for option in fields(s2strain.Seq2SeqTrainingArguments) if option.init}
    assert not known - declared_keys().keys()


@pytest.mark.parametrize("damage", ["deleted", "swapped", "cut short"])
def test_a_saved_model_that_was_tampered_with_is_saved_again(damage):
    train()
    right, weights = saved(), Path("out/model.safetensors")
    other = Path("out/checkpoint-20/model.safetensors").read_bytes()
    weights.unlink() if damage == "deleted" else weights.write_bytes(other if damage == "swapped" else other[:99])
    assert not train() and saved() == right
    assert damage != "swapped" or Path("out/earlier-runs/1/model.safetensors").read_bytes() == other


def test_training_a_model_in_its_own_folder_keeps_the_original():
    original = saved("model")
    train("--output_dir model", kill_at=3)
    assert len(train("--output_dir model")) == 20 and saved("model") != original == saved("model/earlier-runs/1")
    refused(
        "--output_dir model --model_name_or_path model/checkpoint-5 --resume_from_checkpoint false",
        "move it aside",
        "model",
    )


@pytest.mark.parametrize(("suffix", "kept"), [("arrow", 0), ("arrow", 100), ("arrow", -8), ("json", 5)])
def test_a_cache_file_that_is_cut_short_is_made_again(suffix, kept):
    first = train("--max_steps 2")
    for path in Path("cache").rglob(f"*.{suffix}"):
        path.write_bytes(path.read_bytes()[:kept])
    assert train("--max_steps 2 --output_dir other") == first


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda path: Path(path, "model.safetensors").write_bytes(b"")])
def test_a_best_checkpoint_that_is_lost_during_training_is_not_passed_off(damage, whole, monkeypatch, capsys):
    best = best_of(whole, (5, 10, 15, 20))

    def on_save(self, args, state, *_, **__):
        if state.global_step == 20:
            damage(f"out/checkpoint-{best}")

    monkeypatch.setattr(hf.DefaultFlowCallback, "on_save", on_save)
    train()
    second = best_of(whole, {5, 10, 15, 20} - {best})
    assert saved() == whole[1][second] and read("out/eval_results.json")["step"] == second
    assert f"step {best} scored better" in capsys.readouterr().out


def test_a_folder_that_is_moved_during_training_stops_the_job_and_its_successor_is_left_alone(monkeypatch):
    def swap(self, args, state, *_, **__):
        if state.global_step == 7:
            shutil.move("out", "moved")
            Path("out").mkdir()
            Path("out/_lock").touch()

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="out was moved or deleted"):
        patch.setattr(hf.DefaultFlowCallback, "on_step_begin", swap)
        train()
    assert list(files()) == ["_lock"] and min(train("--output_dir moved")) == 6


def test_an_adapter_is_tied_to_its_base_models_weights_and_not_to_their_place():
    train("--lora_r 2 --max_steps 5")
    loss = read("out/eval_results.json")["eval_loss"]
    train("--model_name_or_path out --output_dir further --eval_on_start --max_steps 5")
    assert history("further")[0]["eval_loss"] == loss != read("further/eval_results.json")["eval_loss"]
    shutil.move("model", "moved")
    toys.model(layers=1, seed=1).save_pretrained("model")
    toys.tokenizer().save_pretrained("model")
    refused("--lora_r 2 --max_steps 5", "trained on other weights")
    refused("--lora_r 2 --output_dir model", "move it aside", "model")
    assert not train("--lora_r 2 --max_steps 5 --model_name_or_path moved")
    assert read("out/eval_results.json")["eval_loss"] == loss


def test_a_fine_tuned_run_needs_its_base_model_no_more(whole):
    train(kill_at=8)
    shutil.move("model", "moved")
    assert train()[20] == whole[1][20] and not train() and not train("--model_name_or_path moved")


def test_an_edit_of_the_resolved_config_is_a_change_like_any_other():
    train()
    config, text = Path("out/s2strain_config.yaml"), Path("out/s2strain_config.yaml").read_text()
    config.write_text(text.replace("0.03", "0.01"))
    with pytest.raises(SystemExit, match="another learning_rate"):
        train(config=config)
    config.write_text(text.replace("max_steps: 20", "max_steps: 22"))
    assert list(train(config=config)) == [21, 22]
    config.unlink()
    refused("--max_steps 22 --seed 1", "another seed")


def test_scoring_alone_never_replaces_the_model():
    train()
    model = saved()
    train("--do_train false --load_best_model_at_end false --learning_rate 1")
    assert saved() == model and resolved()["learning_rate"] == 0.03
    refused("--do_train false --resume_from_checkpoint out/checkpoint-20", "pass it as model_name_or_path")


@pytest.mark.parametrize("lost", ["tokenizer*", "config.json", "*.json"])
def test_files_that_the_saved_model_has_lost_come_back(lost):
    train()
    model, before = saved(), project.outputs_of(project.load())
    for path in Path("out").glob(lost):
        path.unlink()
    assert not train() and saved() == model and project.outputs_of(project.load()) == before
    assert hf.AutoTokenizer.from_pretrained("out")("w5").input_ids == [5, toys.EOS]


def test_another_test_file_keeps_the_earlier_ones_results():
    train("--test_file dev.jsonl")
    before = files()
    train("--test_file train.jsonl")
    assert files("out/earlier-runs/1") == {
        name: before[name] for name in ("generated_predictions.txt", "test_results.json")
    }


def test_a_step_that_fp16_skips_is_no_divergence(monkeypatch):
    def with_a_scaler(self, *args, make=JobTrainer.__init__):
        make(self, *args)
        # accelerate makes one only on an accelerator. This scale overflows until it has been halved a few times.
        self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=2.0**22)

    project.save_model("bart")
    monkeypatch.setattr(JobTrainer, "__init__", with_a_scaler)
    steps = train("--fp16 --logging_steps 1")
    assert history()[0]["grad_norm"] is None and steps[1] == steps[2] != steps[20]


@pytest.mark.parametrize("digits", [2, 3, 4, 5])
def test_a_score_that_differs_only_by_its_rounding_is_not_called_better(digits, capsys):
    """Checkpoints that are scored again keep all digits, and the log's later scores do not."""
    flags = f"--learning_rate 0 --eval_steps 1 --metric_digits {digits}"
    train(f"{flags} --max_steps 1")
    train(f"{flags} --max_steps 2 --generation_max_length 5")
    assert "is that of step 1 of 2, the best by loss.\n" in capsys.readouterr().out
