"""Each engine through accelerate on two ranks, against plain torch in this process. Their side is engine_ranks.py."""

import json
from functools import cache

import peft
import pytest
import torch
import toys
import transformers as hf
from as_if_on_gpus import HAS_GPUS
from engine_ranks import BATCHES, BUDGET, CLIP, HELD_OUT, LIMIT, MODELS, RATE, ROWS, load
from pytest import approx
from safetensors.torch import load_file

import s2strain
from s2strain.runs.integrity import find_flaw

pytestmark = pytest.mark.engines
# The slowest first, so that the others run beside it.
ENGINES = ["zero3", "fsdp2", "fsdp1", "zero2", "zero1", "ddp"]
SHARDED = ["fsdp2", "zero3", "fsdp1"]
each_model = pytest.mark.parametrize("name", MODELS)


class Launch:
    def __init__(self, folder, engine):
        self.folder, self.engine = folder, engine
        for family in ("t5", "bart"):
            toys.save_job(fresh(family), ROWS[:20], folder, family)
        recipe = ["recipe"] if engine in ("fsdp2", "zero3") else []
        scenarios = ["distilled", "whole_runs", "checkpointed", "habits", "bf16", *recipe, "terminated"]
        script = toys.ROOT / "tests/engines/engine_ranks.py"
        hidden = {} if HAS_GPUS else {"CUDA_VISIBLE_DEVICES": ""}
        self.done = toys.python(script, folder, engine, *scenarios, ranks=2, check=False, **hidden)

    def result(self, scenario):
        """Both ranks have the same."""
        files = [self.folder / f"{scenario}.{rank}.json" for rank in range(2)]
        assert all(file.exists() for file in files), self.done.stderr[-8000:]
        first, second = (json.loads(file.read_text()) for file in files)
        assert first == second
        return first

    def saved(self, name, folder):
        """As plain transformers or peft loads it."""
        if name.endswith("lora"):
            return peft.PeftModel.from_pretrained(load(name.removesuffix("-lora"), self.folder), self.folder / folder)
        net, report = hf.AutoModelForSeq2SeqLM.from_pretrained(self.folder / folder, output_loading_info=True)
        assert not any(report.values()) and net.lm_head.weight is net.get_input_embeddings().weight
        return net


# Ranks wait for each other much of the time, so scripts/test-engines runs two launches at once.
@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES])
def launch(request, tmp_path_factory):
    if "zero" in request.param:
        pytest.importorskip("deepspeed")
    return Launch(tmp_path_factory.mktemp(request.param), request.param)


def fresh(name):
    # Each weight costs collectives, and a BART layer has twice as many.
    net = toys.model(name.removesuffix("-lora"), layers=1 if "bart" in name else 2)
    return toys.lora(net) if name.endswith("lora") else net


def evaluated(net):
    loss = toys.token_mean_loss(net, HELD_OUT).item()
    return {"ids": toys.generated(net, HELD_OUT, max_length=LIMIT), "loss": approx(loss, rel=1e-4)}


def steps_of(name):
    """The rows of each optimizer step, and how many micro-batches all ranks take for it."""
    size = {"batch_size": BATCHES[name]} if BATCHES[name] else {"max_tokens": BUDGET}
    samplers = [s2strain.DistributedSortishSampler(ROWS, **size, num_replicas=2, rank=r, seed=42) for r in range(2)]
    real = [[[] if s.is_filler(at) else rows for at, rows in enumerate(s)] for s in samplers]
    steps = [[batch for own in real for batch in own[at : at + 2]] for at in range(0, len(real[0]), 2)]
    return [([ROWS[row] for batch in step for row in batch], len(step)) for step in steps]


def targets(rows):
    return sum(len(row["labels"]) for row in rows)


@cache
def by_hand(name, repeats=None):
    """An epoch of SGD; or its first step, ``repeats`` times."""
    net, steps, logs = fresh(name), steps_of(name), {"loss": [], "grad_norm": [], "eval_loss": [], "clipped": []}
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    tokens_per_batch = targets(ROWS) / sum(batches for _, batches in steps)
    for rows, batches in steps if repeats is None else steps[:1] * repeats:
        loss, weight = toys.token_mean_loss(net, rows), targets(rows) / batches / tokens_per_batch
        (loss * weight).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, CLIP).item()
        torch.optim.SGD(trained, RATE).step()
        net.zero_grad()
        values = loss.item(), norm / weight, toys.token_mean_loss(net, HELD_OUT).item(), norm > CLIP
        for series, value in zip(logs.values(), values, strict=True):
            series.append(value)
    return net, logs


def assert_same_weights(first, second, tolerance=1e-4):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=0)


def test_the_cases_are_the_hard_ones():
    assert all(steps_of(name)[-1][1] == 2 for name in MODELS)
    assert {clipped for name in MODELS for clipped in by_hand(name)[1]["clipped"]} == {True, False}
    # So one rank generates for longer than the other.
    assert sorted(map(len, evaluated(fresh("t5"))["ids"]))[-2:] == [3, LIMIT]


@each_model
def test_loss_norm_counters_and_saved_weights(launch, name):
    result, (net, logs) = launch.result("whole_runs")[name], by_hand(name)
    assert result["loss"] == approx(logs["loss"], rel=1e-4)
    assert result["grad_norm"] == approx(logs["grad_norm"], rel=1e-3)
    assert result["counters"] == [toys.real_tokens(ROWS), len(ROWS)]
    assert_same_weights(launch.saved(name, f"whole_run/{name}"), net)


@each_model
def test_evaluation_before_during_and_after_training(launch, name):
    result, (net, logs) = launch.result("whole_runs")[name], by_hand(name)
    assert result["before"] == [evaluated(fresh(name))] * 2 and result["after"] == [evaluated(net)] * 2
    assert result["eval_loss"] == approx(logs["eval_loss"], rel=1e-4)
    assert result["beams"] == [toys.generated(net, HELD_OUT, max_length=5, num_beams=2)] * 2


def test_only_weights_that_are_left_sharded_fall_back(launch):
    launch.result("whole_runs")
    said = launch.done.stderr.partition("scenario checkpointed")[0]
    reasons = [line.rpartition(": ")[2] for line in said.splitlines() if "fast decoder falls back" in line]
    assert reasons == ["the weights are sharded."] * len(MODELS) * (launch.engine in SHARDED)
    later = launch.done.stderr.partition("scenario checkpointed")[2].partition("scenario habits")[0]
    assert "fast decoder falls back" not in later


@each_model
def test_a_run_stopped_by_sigterm_resumes_exactly(launch, name):
    result = launch.result("checkpointed")[name]
    assert result["stopped"] == 2 and result["resumed"] == result["whole"]
    whole, resumed = (launch.saved(name, f"checkpoints/{name}/{case}") for case in ("whole", "resumed"))
    assert_same_weights(resumed, whole, 0)
    assert not toys.same_weights(whole, fresh(name))


@each_model
def test_the_best_checkpoint_is_loaded_and_saved(launch, name):
    best, last = launch.result("checkpointed")[name]["best"]["eval_loss"]
    loss = toys.token_mean_loss(launch.saved(name, f"checkpoints/{name}/best"), HELD_OUT).item()
    assert loss == approx(best, rel=1e-5) and loss != approx(last, rel=1e-5)


def test_saving_without_training_and_after_two(launch):
    launch.result("habits")
    for case in ("untouched", "evaluated"):
        assert_same_weights(launch.saved("t5", f"habits/{case}"), fresh("t5"), 0)
    assert_same_weights(launch.saved("t5", "habits/twice"), by_hand("t5", repeats=2)[0])


def test_a_tied_weight_is_saved_once(launch):
    launch.result("whole_runs")
    assert load_file(launch.folder / "whole_run/t5/model.safetensors").keys() == (
        load_file(launch.folder / "t5/model.safetensors").keys()
    )


def test_subclasses_and_activation_checkpointing(launch):
    result, logs = launch.result("habits"), by_hand("t5")[1]
    assert result["own generation"] == evaluated(fresh("t5"))["ids"]
    assert result["recomputed"] == approx([logs["loss"][0], logs["grad_norm"][0]], rel=1e-3)


def test_weights_stay_sharded_if_one_rank_has_no_room(launch):
    assert launch.result("habits")["no room"] == evaluated(fresh("bart"))
    assert launch.done.stderr.count("Evaluation leaves the weights sharded") == (launch.engine in SHARDED)


def test_an_engines_own_settings(launch):
    result = launch.result("habits")
    flat = [evaluated(fresh(name))["ids"] for name in ("t5", "t5-lora") for _ in range(2)]
    assert result.get("flat") == (flat if launch.engine == "fsdp1" else None)
    assert result.get("own optimizer") == ("AdamW" if "zero" in launch.engine else None)


def test_a_longer_run_takes_the_new_rate_and_schedule(launch):
    assert launch.result("habits")["rates"] == approx([RATE, RATE / 2, 0.02 / 2, 0.02 / 4])


def test_fsdps_recomputation_stateless_resumes_and_refusals(launch):
    if "fsdp" not in launch.engine:
        pytest.skip("for FSDP")
    result = launch.result("habits")
    plain, recomputed = result["with dropout"]
    assert recomputed == approx(plain, rel=1e-5) != approx(by_hand("t5")[1]["grad_norm"][0], rel=1e-2)
    assert result["resumed sgd"] == approx(by_hand("t5")[1]["loss"][:2], rel=1e-4)
    causes = ["Adafactor"] if launch.engine == "fsdp2" else ["modules_to_save", "another trainer"]
    assert all(cause in message for cause, message in zip(causes, result["refused"], strict=True))
    if launch.engine == "fsdp1":
        saved = load_file(launch.folder / "habits/head/adapter_model.safetensors")
        assert saved["base_model.model.lm_head.weight"].shape == (len(toys.WORDS), 16)


def test_bf16_has_a_float32_loss(launch):
    *evaluations, step, dtypes = launch.result("bf16")
    assert evaluations == approx([toys.token_mean_loss(fresh("t5"), HELD_OUT).item()] * 2, rel=0.02)
    assert step == approx(by_hand("t5")[1]["loss"][0], rel=0.02) and step != approx(by_hand("t5")[1]["loss"][0])
    assert dtypes == ["torch.float32"]


def test_the_shipped_config_runs_with_its_sharding_on(launch):
    if launch.engine not in ("fsdp2", "zero3"):
        pytest.skip("no config is shipped for this engine")
    launch.result("recipe")
    folder, tokenizer = launch.folder / "recipe", toys.tokenizer()
    assert json.loads((folder / "metrics.json").read_text())["latest"]["samples_seen"] == 40
    assert len((folder / "generated_predictions.txt").read_text().splitlines()) == 20
    rows = [
        dict(tokenizer(f"translate English to Romanian: {toys.text(row['input_ids'])}"), labels=row["labels"])
        for row in ROWS[:20]
    ]
    loss = toys.token_mean_loss(launch.saved("t5", "recipe").float(), rows).item()
    assert json.loads((folder / "eval_results.json").read_text())["eval_loss"] == approx(loss, rel=0.02)


def test_sigterm_on_one_rank_saves_and_ends_the_job(launch):
    assert find_flaw(launch.folder / "terminated/checkpoint-2") is None
    assert launch.done.returncode != 0 and "Stopping on SIGTERM, with a checkpoint at step 2" in launch.done.stderr
    assert not list(launch.folder.glob("terminated.*.json"))


def test_a_whole_teacher_beside_the_engines_student(launch):
    net = toys.model()
    loss = sum(toys.distillation_terms(net, toys.model(seed=1), steps_of("t5")[0][0])) / 2
    assert launch.result("distilled") == approx([loss.item(), toys.gradient_norm(net, loss)], rel=1e-4)
