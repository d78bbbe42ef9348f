import json
import re
import shutil
import sys
from pathlib import Path

import jobs
import pytest
import sacrebleu
import toys
import transformers as hf
from project import history, load_config, s2strain, save_model, write_rows
from safetensors.torch import load_file

from s2strain import cli
from s2strain.data import tokenised
from s2strain.jobs import setup
from s2strain.jobs.config_file import save_config
from s2strain.reporting import plot

PAIRS = [{"source": toys.text(row["input_ids"]), "target": toys.text(row["labels"])} for row in toys.rows(24)]
CONFIG = """
model_name_or_path: model
train_file: train.jsonl
validation_file: dev.jsonl
cache_dir: cache
output_dir: out
max_target_length: 8
learning_rate: 3e-3
num_train_epochs: 2
save_steps: 2
logging_steps: 1
use_cpu: yes
"""


@pytest.fixture(autouse=True)
def project(work_in_tmp_path):
    save_model()
    write_rows("train.jsonl", [*PAIRS, {"source": "w5", "target": " "}])
    write_rows("dev.jsonl", PAIRS[:6])
    Path("config.yaml").write_text(CONFIG)


def test_help_does_not_import_torch():
    program = (
        "import sys, s2strain.cli\ntry: s2strain.cli.main(['train', '--help'])\nfinally: print('torch' in sys.modules)"
    )
    printed = toys.python("-c", program).stdout
    assert "model_name_or_path" in printed and printed.endswith("False\n")


def test_values_take_their_keys_types_and_survive_saving():
    Path("a.yaml").write_text(
        "learning_rate: 3e-4\neval_strategy: no\nsource_lang: no\nrun_name: 007\nbf16: No\nmax_steps: 1e3\n"
        ""
        "source_prefix: 'null'\nmetrics: bleu, chrf\n"
        "lr_scheduler_kwargs: {min_lr: 1e-6}\neval_steps: null\nnum_beams: 2"
    )
    flags = [
        "--max-steps=5",
        "--fp16",
        "--no_fast_decoding",
        "--report_to",
        "wandb",
        "tensorboard",
        "--output_dir",
        "Grüße: #1",
    ]
    expected = {
        "learning_rate": 0.0003, "eval_strategy": "no", "source_lang": "no", "run_name": "007", "bf16": False,
        "max_steps": 5, "source_prefix": "null", "metrics": ["bleu", "chrf"], "lr_scheduler_kwargs": {"min_lr": 1e-6},
        "eval_steps": None, "generation_num_beams": 2, "fp16": True, "fast_decoding": False,
        "report_to": ["wandb", "tensorboard"], "output_dir": "Grüße: #1",
    }  # fmt: skip
    assert load_config("a.yaml", flags) == expected
    save_config(expected, Path("b.yaml"))
    Path("c.json").write_text(json.dumps({**expected, "run_name": "🙂"}, indent="\t"), encoding="utf-16")
    assert load_config("b.yaml", []) == expected == {**load_config("c.json", []), "run_name": "007"}
    assert load_config("c.json", [])["run_name"] == "🙂"


def test_train_evaluates_predicts_and_saves(capsys, said):
    Path("test.txt").write_text("w5 w6\n\nw7 w9 w11\n")
    s2strain("train config.yaml --test_file test.txt --eval_on_start --dropout 0.3")
    net = hf.AutoModelForSeq2SeqLM.from_pretrained("out")
    tokenizer = hf.AutoTokenizer.from_pretrained("out")

    def outputs(sources):
        return [toys.text(ids) for ids in toys.generated(net, [tokenizer(source) for source in sources], max_length=9)]

    first, last = outputs(["w5 w6", "w7 w9 w11"])
    assert Path("out/generated_predictions.txt").read_text().splitlines() == [first, "", last]
    chrf = sacrebleu.corpus_chrf(
        outputs(pair["source"] for pair in PAIRS[:6]), [[pair["target"] for pair in PAIRS[:6]]]
    ).score
    assert json.loads(Path("out/eval_results.json").read_text())["eval_chrf"] == pytest.approx(chrf, rel=1e-4)
    long = sum(len(pair["target"].split()) > 7 for pair in PAIRS)
    assert f"24 rows; 1 skipped for an empty target; {long} target(s) truncated to 8 tokens" in said("train.jsonl")[0]
    resolved = load_config("out/s2strain_config.yaml", [])
    assert resolved["sortish_sampler"] and resolved["predict_with_generate"] and net.config.dropout_rate == 0.3
    printed = capsys.readouterr().out
    assert f"source     {PAIRS[0]['source']}" in printed and " -> " in printed


def test_run_again_it_resumes_without_tokenising_again(monkeypatch):
    s2strain("train config.yaml")
    whole = load_file("out/model.safetensors")
    for step in (4, 6):
        shutil.rmtree(f"out/checkpoint-{step}")
    monkeypatch.setattr(tokenised, "_write", None)
    for _ in range(2):
        s2strain("train out/s2strain_config.yaml")
        assert all(whole[name].equal(weight) for name, weight in load_file("out/model.safetensors").items())
        assert [line["step"] for line in history() if "loss" in line] == [1, 2, 3, 4, 5, 6]
    assert all(line["tokens_per_second"] > 0 for line in history() if "loss" in line)
    with pytest.raises(SystemExit, match="another learning_rate"):
        s2strain("train config.yaml --learning_rate 1")


@pytest.mark.parametrize(
    ("flag", "frozen"),
    [("--freeze_encoder", ("encoder", "shared")), ("--freeze_embeds", ("shared", "relative_attention_bias"))],
)
def test_freezing(flag, frozen):
    s2strain(f"train config.yaml {flag} --do_eval false")
    before, after = load_file("model/model.safetensors"), load_file("out/model.safetensors")
    assert {name for name in before if before[name].equal(after[name])} == {
        n for n in before if any(part in n for part in frozen)
    }


def test_lora(said):
    s2strain("train config.yaml --lora_r 2 --lora_target_modules q v")
    adapters = load_file("out/adapter_model.safetensors")
    assert all(weight.any() for weight in adapters.values()) and len(adapters) == 12 and not said("falls back")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lerning_rate 1", "unknown key 'lerning_rate'. Did you mean 'learning_rate'"),
        ("--max_steps soon", "max_steps must be a whole number, but is 'soon'"),
        ("--eval_strategy often", "one of no, steps, epoch"),
        ("--model_name_or_path ./absent", "no folder ./absent"),
        ("--train_file absent.csv", "no file absent.csv"),
        ("--source_column text", "jsonl, line 1: no column 'text'"),
        ("--metrics blue", "Unknown metric 'blue'"),
        ("--metric_for_best_model meteor", "this run reports"),
        ("--attention_dropout 0.1", "no attention_dropout"),
        ("--max_source_length 0", "at least 1"),
        ("--do_predict", "no test_file"),
        ("--format 2", "upgrade s2strain"),
    ],
)
def test_mistakes_give_one_message_before_the_weights_load(flags, message, monkeypatch):
    monkeypatch.setattr(setup, "load_model", None)
    with pytest.raises(SystemExit, match=message) as stop:
        s2strain(f"train config.yaml {flags}")
    assert "\n" not in stop.value.code


def test_config_mistakes_name_their_line():
    for text, message in (
        (CONFIG + "output_dir: b\n", "line 13: output_dir is set twice"),
        ("a: b\n c: d", "line 2: not YAML"),
    ):
        Path("config.yaml").write_text(text)
        with pytest.raises(SystemExit, match=f"config.yaml, {message}"):
            s2strain("train config.yaml")


def test_under_torchrun():
    done = toys.python("-m", "s2strain", "train", "config.yaml", "--test_file", "dev.jsonl", ranks=2)
    assert done.stderr.count("train.jsonl: 24 rows") == 1 and len(list(Path("cache").rglob("*.arrow"))) == 3
    assert (
        history()[-1]["samples_seen"] == 48 and len(Path("out/generated_predictions.txt").read_text().splitlines()) == 6
    )


def test_a_sweep_resumes_and_its_best_config_trains(capsys):
    optuna = pytest.importorskip("optuna")
    s2strain("sweep config.yaml --sweep_trials 2 --metrics chrf --metric_for_best_model loss")
    study = optuna.load_study(study_name="s2strain", storage="sqlite:///out/study.db")
    study.ask()
    s2strain("sweep config.yaml --sweep_trials 9 --metrics chrf --metric_for_best_model loss")
    trials = study.trials
    assert [trial.state.name for trial in trials[:3]] == ["COMPLETE", "COMPLETE", "FAIL"] and len(trials) == 10
    assert "PRUNED" in {trial.state.name for trial in trials} and study.user_attrs["format"] == 1
    assert set(study.best_params) == {
        "learning_rate",
        "gradient_accumulation_steps",
        "label_smoothing_factor",
        "dropout",
    }
    assert [history(f"out/trial-{number}")[-1]["samples_seen"] for number in (0, 1)] == [48, 48]
    assert "trial  loss" in capsys.readouterr().out
    s2strain("train out/best.yaml")
    assert json.loads(Path("out/best/eval_results.json").read_text())["eval_loss"] == pytest.approx(
        study.best_value, rel=1e-4
    )
    with pytest.raises(SystemExit, match="study with another metric"):
        s2strain("sweep config.yaml --metrics bleu")


def test_plot_draws_runs_also_while_they_write():
    pytest.importorskip("matplotlib")
    s2strain("train config.yaml")
    shutil.copytree("out", "$other_$")
    with Path("$other_$/log_history.jsonl").open("a") as file:
        file.write('{"loss": null, "step": 7, "tokens_seen": 9999}\n{"loss": 1.')
    curves = plot.read_curves("$other_$", "tokens")
    assert curves["eval bleu"] == [
        (line["tokens_seen"], line["eval_bleu"]) for line in history() if "eval_bleu" in line
    ]
    assert [x for x, _ in plot.read_curves("out", "steps")["training loss"]] == [1, 2, 3, 4, 5, 6]
    assert (
        plot.read_curves("out", "flos")["eval loss"][-1][0] == plot.read_curves("out", "flos")["training loss"][-1][0]
    )
    titles = [panel.get_title("left") for panel in plot.draw({"a": curves}, "tokens").axes]
    assert titles == ["training loss", "eval loss", "eval bleu", "eval chrf", "eval gen_len", "tokens per second"]
    s2strain("plot out $other_$")
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match=r"model has no log_history\.jsonl"):
        s2strain("plot model")


# The guides run those that have real data.
RECIPES = [path.name for path in (toys.ROOT / "configs").glob("*.yaml") if not re.search("tico19|mts_", path.name)]


@pytest.mark.parametrize("recipe", sorted(RECIPES))
def test_each_recipe_runs_on_a_tiny_model_of_its_family(recipe):
    values = load_config(str(toys.ROOT / "configs" / recipe), [])
    save_model("marian" if "marian" in recipe else "bart" if "bart" in recipe else "t5")
    if "whisper" in recipe:
        pytest.importorskip("soundfile")
        jobs.create_speech()
        values["flags"] = "--model_name_or_path listener --train_file data/clips.csv --validation_file data/clips.csv"
    elif "smollm" in recipe:
        jobs.create_chat()
        values["flags"] = "--model_name_or_path talker"
    names = values.get("source_column"), values.get("target_column")
    rows = [
        dict(zip(names, p.values(), strict=True))
        if names[0]
        else {"translation": dict(zip(("en", "ro"), p.values(), strict=True))}
        for p in PAIRS
    ]
    for split in ("train", "validation", "test"):
        write_rows(f"local/{split}.jsonl", rows)
    local = values.get("flags", "" if values.get("demo_data") else "--dataset_name local --dataset_config_name null")
    # Sharding and XLA need their hardware here; ranks.py and test_xla.py cover them.
    devices = (
        "--fsdp null --deepspeed null --xla_spmd false --use_cpu --max_steps 2 --max_eval_samples 4 "
        "--max_predict_samples 2"
    )
    cli.main(
        [
            "train",
            str(toys.ROOT / "configs" / recipe),
            *f"--model_name_or_path model --output_dir out --cache_dir cache {local} {devices}".split(),
        ]
    )
    assert json.loads(Path("out/metrics.json").read_text())["best"]["step"] == 2


@pytest.mark.parametrize(("script", "expected"), [("translate.py", "bleu"), ("subclass.py", "z_loss")])
def test_examples(script, expected, monkeypatch, capsys):
    import runpy

    write_rows("train.jsonl", PAIRS)
    flags = "--model model --data train.jsonl --held_out 4 --output_dir out --max_steps 2 --logging_steps 1 --use_cpu"
    monkeypatch.setattr(sys, "argv", [script, *flags.split()])
    monkeypatch.syspath_prepend(toys.ROOT / "examples")
    runpy.run_path(str(toys.ROOT / "examples" / script), run_name="__main__")
    assert expected in capsys.readouterr().out and history()[-1]["step"] == 2
