"""Real torch-xla on its CPU device, in processes of their own, against plain torch in this one."""

import json
from importlib.util import find_spec
from pathlib import Path

import guides
import pytest
import toys
import transformers as hf
from pytest import approx

if find_spec("torch_xla") is None:
    pytest.skip("needs torch-xla: run scripts/test-xla", allow_module_level=True)

XLA = {"USE_TORCH_XLA": "1", "PJRT_DEVICE": "CPU"}
ROWS = toys.rows(37)
EIGHT = [{"input_ids": [*row["input_ids"], *[5] * 12][:12], "labels": row["labels"]} for row in ROWS[:8]]


def on_device(folder, *scenarios, **variables):
    done = toys.python(toys.ROOT / "tests/backends/on_device.py", folder, *scenarios, **XLA, **variables)
    return {"folder": folder, "log": done.stderr} | {
        name: json.loads((folder / f"{name}.json").read_text()) for name in scenarios
    }


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return on_device(
        tmp_path_factory.mktemp("xla"), "generation", "training", "bf16", "distilled", "mixture", "bad_data"
    )


def step_by_hand():
    net = toys.model(layers=1)
    loss = toys.token_mean_loss(net, ROWS[:13])
    return [loss.item(), toys.gradient_norm(net, loss), toys.real_tokens(ROWS[:13])]


def test_generation_compiles_little_and_gives_the_cpus_tokens(single):
    first, second = single["generation"]["first"], single["generation"]["second"]
    assert first["ids"] == second["ids"] == toys.generated(toys.model(layers=1), EIGHT, max_length=12)
    assert first["loss"] == approx(toys.token_mean_loss(toys.model(layers=1), EIGHT).item(), rel=1e-4)
    assert 0 < first["compiled"] <= 12 and second["compiled"] == 0


def test_beam_search_with_processors_and_filler_rows(single):
    options = {
        "num_beams": 3,
        "max_length": 12,
        "no_repeat_ngram_size": 2,
        "min_length": 4,
        "forced_eos_token_id": toys.EOS,
    }
    net, beam = toys.model("mbart", layers=1), single["generation"]["beam"]
    assert beam["ids"] == toys.generated(net, ROWS[:11], **options) and beam["compiled"] <= 12
    assert beam["loss"] == approx(toys.token_mean_loss(net, ROWS[:11]).item(), rel=1e-4)


def test_what_has_no_fixed_shapes_runs_on_the_host(single):
    host = single["generation"]["host"]
    assert host["ids"] == toys.generated(toys.model(layers=1), EIGHT, max_length=12, bad_words_ids=[[5, 6]])
    assert host["compiled"] <= 2 and single["log"].count("on the host, from a copy of the weights") == 1


def test_training_compiles_for_buckets_not_steps_and_reads_only_at_logs(single):
    result = single["training"]
    compiled, reads = result["compiled"], result["reads"]
    assert compiled[9] <= 12 and compiled[14] == compiled[9] and compiled[19] == compiled[15]
    assert [len(set(reads[start : start + 5])) for start in range(0, 20, 5)] == [1] * 4
    logs = [line for line in result["history"] if "loss" in line]
    assert [logs[1]["tokens_seen"], logs[3]["tokens_seen"]] == [toys.real_tokens(ROWS), 2 * toys.real_tokens(ROWS)]
    assert all("xla_compilations" in line for line in logs) and result["tied"]
    assert "XLA buckets" in single["log"] and "past warm-up" not in single["log"]


def test_batches_keep_their_fixed_shapes_although_packing_is_the_default(single):
    assert single["training"]["packing"] == [True, False]


def test_checkpoints_resume_on_xla_and_load_on_the_cpu(single):
    result = single["training"]
    last = [line for line in result["history"] if "loss" in line][-1]
    assert result["resumed"] == approx([last["loss"], last["tokens_seen"]], rel=1e-6)
    checkpoint = single["folder"] / "out/checkpoint-20"
    before, after = (
        toys.token_mean_loss(net, ROWS)
        for net in (toys.model(layers=1), hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint))
    )
    assert after < before
    run = toys.trainer(
        toys.model(layers=1),
        ROWS,
        per_device_train_batch_size=4,
        max_steps=21,
        sortish_sampler=True,
        ignore_data_skip=True,
    )
    assert run.train(str(checkpoint)).global_step == 21


def test_a_teacher_on_the_device(single):
    net = toys.model(layers=1)
    loss = sum(toys.distillation_terms(net, toys.model(layers=1, seed=1), ROWS[:13])) / 2
    assert single["distilled"][:2] == approx([loss.item(), toys.gradient_norm(net, loss)], rel=1e-4)


def test_a_mixture_counts_each_corpus_on_the_device(single):
    *step, tokens = single["mixture"]
    assert step == approx(step_by_hand()[:2], rel=1e-4)
    assert tokens == {"a": toys.real_tokens(ROWS[:9]), "b": toys.real_tokens(ROWS[9:13])}


def test_bf16_keeps_float32_weights(single):
    result = single["bf16"]
    assert result["dtype"] == "torch.float32" and len(result["ids"]) == 8
    assert result["step"] == approx(step_by_hand(), rel=0.1) and result["step"] != approx(step_by_hand(), rel=1e-5)


def test_an_error_in_the_loaders_thread_ends_the_run(single):
    changed_stream, *errors = single["bad_data"]
    assert "stream" in changed_stream and errors == ["'from the collator'", "'from the data'", "'from the collator'"]


def test_two_spmd_devices_give_one_devices_results(tmp_path):
    result = on_device(tmp_path, "spmd", CPU_NUM_DEVICES="2")["spmd"]
    assert "devices=[2,1]" in result["sharding"] and result["step"] == approx(step_by_hand(), rel=1e-4)
    assert result["ids"] == toys.generated(toys.model(layers=1), ROWS[:11], max_length=12)
    assert result["loss"] == approx(toys.token_mean_loss(toys.model(layers=1), ROWS[:11]).item(), rel=1e-4)


@pytest.mark.parametrize("start", ["recipe with spmd", "example with launch"])
def test_ways_to_start(start):
    """test_xla_launch.py has launches of several ranks."""
    toys.save_job(toys.model(layers=1), ROWS[:8])
    flags = "--output_dir out --num_train_epochs 1 --xla_buckets 1 --generation_max_length 4"
    if "example" in start:
        flags += " --model model --data pairs.jsonl --held_out 2"
        toys.python(toys.ROOT / "examples/tpu.py", *flags.split(), **XLA)
    else:
        flags += " --model_name_or_path model --dataset_name null --train_file pairs.jsonl --cache_dir cache"
        flags += " --max_train_samples 6 --validation_file pairs.jsonl"
        recipe = toys.ROOT / "configs/tpu_t5_wmt16.yaml"
        toys.python("-m", "s2strain", "train", recipe, *flags.split(), **XLA, CPU_NUM_DEVICES="2")
    assert json.loads(Path("out/metrics.json").read_text())["latest"]["samples_seen"] == 6
    assert hf.AutoModelForSeq2SeqLM.from_pretrained("out").config.num_layers == 1


def test_the_guides_command_for_a_tpu():
    guides.create_translation()
    # The environment with the newest transformers sees another's packages, but not its commands.
    guides.install(s2strain='exec python -m s2strain "$@"')
    (printed,) = guides.follow("scaling.md", lambda command: "--xla" in command, **XLA, CPU_NUM_DEVICES="2").values()
    assert "One optimizer step is up to 2,048 tokens" in printed and "Trained to step 30" in printed
    assert json.loads(Path("runs/tpu/metrics.json").read_text())["latest"]["xla_compilations"] > 0
