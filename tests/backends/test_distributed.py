"""Real processes over gloo, against answers worked out on one process. The ranks' side is in ranks.py."""

import json
import subprocess
import sys

import jobs
import project
import pytest
import sacrebleu
import torch
import toys
from pytest import approx
from ranks import LOSSES, ORDERS, PASTS, ROWS, closing_loss
from toys import free_port, lora

pytestmark = pytest.mark.slow

SCRIPT = toys.ROOT / "tests/backends/ranks.py"


def results(folder, scenario, ranks=2):
    return [json.loads((folder / f"{scenario}.{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Its last scenario fails on purpose."""
    folder = tmp_path_factory.mktemp("ranks")
    scenarios = [
        "loss",
        "packing",
        "closing_loss",
        "pasts",
        "evaluation",
        "resume",
        "streams",
        "voice",
        "search",
        "configs",
        "sharded",
        "failure",
    ]
    done = toys.python(SCRIPT, folder, *scenarios, ranks=2, check=False, WANDB_DIR=str(folder))
    assert (folder / "sharded.1.json").exists(), done.stderr[-8000:]
    return folder, done


def step_by_hand(net, rows, smoothing=0.0):
    loss = toys.token_mean_loss(net, rows, smoothing)
    return approx([loss.item(), toys.gradient_norm(net, loss), toys.real_tokens(rows), len(rows)], rel=1e-4)


@pytest.mark.parametrize("case", [*LOSSES, "lora", "untied"])
def test_loss_gradient_and_counters_with_a_filler(launch, case):
    special = {"lora": lambda: lora(toys.model()), "untied": lambda: toys.model("bart", tie_word_embeddings=False)}
    net = special.get(case, lambda: toys.model("mbart"))()
    expected = step_by_hand(net, ROWS[:13], 0.1 if case == "smoothed" else 0.0)
    assert [result[case] for result in results(launch[0], "loss")] == [expected] * 2


@pytest.mark.parametrize("packs", [True, False])
def test_each_rank_packs_its_batches_unless_told_not_to(launch, packs):
    expected = [packs, step_by_hand(toys.model(), ROWS[:13])]
    assert [result[str(packs)] for result in results(launch[0], "packing")] == [expected] * 2


def test_the_mean_loss_of_a_run_is_that_of_one_process(launch):
    assert results(launch[0], "closing_loss") == approx([closing_loss()] * 2, rel=1e-5)


def test_distillation_with_a_filler(launch):
    net = toys.model("mbart")
    loss = sum(toys.distillation_terms(net, toys.model("mbart", seed=1), ROWS[:13])) / 2
    expected = approx([loss.item(), toys.gradient_norm(net, loss)], rel=1e-4)
    assert [result["distilled"][:2] for result in results(launch[0], "loss")] == [expected] * 2


@pytest.mark.parametrize("case", [*PASTS, "lora"])
def test_ranks_share_gradients_whatever_the_model_did_before(launch, case):
    first, second = (result[case] for result in results(launch[0], "pasts"))
    assert first == second == step_by_hand(lora(toys.model()) if case == "lora" else toys.model(), ROWS[:13])


def test_an_earlier_evaluation_leaves_bf16_training_unchanged(launch):
    first, second = (result["bf16"] for result in results(launch[0], "pasts"))
    assert first[0] == first[1] == second[1]


@pytest.mark.parametrize(
    "case", ["list", "stream", "plain", "sampler", "prepared", "batched", "memory", "several", "one row"]
)
def test_every_row_once_in_order_with_the_same_metrics_on_both_ranks(launch, case):
    first, second = (result[case] for result in results(launch[0], "evaluation"))
    rows, options = (
        ROWS[:1] if case == "one row" else ROWS,
        {"num_beams": 2, "num_return_sequences": 2} if case == "several" else {},
    )
    assert first == second and first["ids"] == toys.generated(toys.model(), rows, max_length=9, **options)
    assert first["metrics"]["test_rows"] == len(first["ids"])
    assert first["metrics"]["test_loss"] == approx(toys.token_mean_loss(toys.model(), rows).item(), rel=1e-5)


def test_ranks_share_the_building_of_rows_whose_references_travel_with_them(launch):
    first, second = results(launch[0], "evaluation")
    expected = toys.generated(toys.model(), ROWS, max_length=9)
    assert first["built"]["ids"] == second["built"]["ids"] == expected
    assert sorted(first["built"]["read"] + second["built"]["read"]) == list(range(len(ROWS)))
    texts = list(map(toys.text, expected))
    assert (
        first["chrf"] == second["chrf"] == [sacrebleu.corpus_chrf(texts, [[f"{text} w4" for text in texts]]).score] * 3
    )


def test_samples_do_not_depend_on_the_ranks(launch):
    alone = toys.trainer(predict_with_generate=True).predict(ROWS, do_sample=True, max_length=9).predictions
    assert [result["samples"] for result in results(launch[0], "evaluation")] == [toys.trimmed(alone)] * 2


def test_logits_come_back_in_order(launch):
    expected = [[*ids, toys.PAD, toys.PAD][1] for ids in toys.generated(toys.model(), ROWS, max_length=2)]
    assert [result["logits"] for result in results(launch[0], "evaluation")] == [expected] * 2


def test_resumes_are_bit_identical(launch):
    assert results(launch[0], "resume") == [dict.fromkeys(ORDERS, [True] * 4)] * 2


def test_another_number_of_ranks_is_named(launch):
    from ranks import resumable

    with pytest.raises(ValueError, match="number of ranks was 2 and is 1"):
        resumable(sortish_sampler=True).train(str(launch[0] / "sortish/checkpoint-2"))


def test_ranks_agree_on_the_end_of_uneven_streams_and_refuse_different_ones(launch):
    for rows, tokens, error in results(launch[0], "streams"):
        assert (rows, tokens) == (37, toys.real_tokens(ROWS)) and "different rows" in error


def test_one_voice(launch):
    folder, done = launch
    assert results(folder, "voice") == [[3, [0.5] * 3]] * 2
    assert done.stdout.count("score 2 ") == 1 and "score 11" not in done.stdout
    assert done.stderr.count("a plain remark") == 1 and done.stderr.count("a real warning") == 2
    assert "[rank 1] a real warning" in done.stderr
    pythons = [line for line in done.stderr.splitlines() if "UserWarning: a python" in line]
    assert len(pythons) == 2 and not any("[rank" in line for line in pythons)
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1
    assert len((folder / "voice/log_history.jsonl").read_text().splitlines()) == 7


def test_a_pruned_trial_strands_no_rank(launch):
    assert results(launch[0], "search")[0] == ["COMPLETE", "PRUNED", "COMPLETE"]


def test_sharded_weights_train_and_generate(launch):
    net = toys.model()
    before = toys.generated(net, ROWS[:17], max_length=9)
    loss = toys.token_mean_loss(net, ROWS[:13])
    loss.backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    for result in results(launch[0], "sharded"):
        assert result["share"] == approx(0.5) and result["before"]["ids"] == before
        assert result["loss"] == approx([loss.item()], rel=1e-5)
        assert result["built"] == result["after"]["ids"] == toys.generated(net, ROWS[:1], max_length=9, num_beams=2)
        assert result["after"]["metrics"]["test_loss"] == approx(toys.token_mean_loss(net, ROWS[:1]).item(), rel=1e-4)
    assert launch[1].stderr.count("falls back to model.generate: the weights are sharded") == 1


def test_mixtures_chats_and_speech_from_configs(launch, monkeypatch):
    first, second = results(launch[0], "configs")
    assert first == second and all(whole == resumed for whole, resumed in first.values())
    monkeypatch.chdir(launch[0])
    assert project.lines("speech/generated_predictions.txt") == jobs.plain_transcripts("speech")
    assert project.lines("heard.txt") == jobs.plain_transcripts("speech")
    answers = jobs.plain_answers("chat", [chat[:-1] for chat in jobs.CHATS])
    assert project.lines("chat/generated_predictions.txt") == [" ".join(text.splitlines()) for text in answers]
    closing = next(line for line in project.history("mixture") if "total_flos" in line)
    assert closing["tokens_seen_big"] + closing["tokens_seen_small"] == closing["tokens_seen"]


def test_an_error_on_one_rank_ends_the_job(launch):
    assert launch[1].returncode != 0 and "KeyError: 'only on rank 1'" in launch[1].stderr


def test_three_ranks_with_two_rows_under_accelerate_launch(tmp_path):
    # accelerate starts several processes only in its multi-GPU mode; without GPUs they meet over gloo.
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=3", "--main_process_ip=127.0.0.1"]
    toys.python(*launcher, f"--main_process_port={free_port()}", SCRIPT, tmp_path, "few_rows")
    for result in results(tmp_path, "few_rows", 3):
        assert result["step"] == step_by_hand(toys.model(), ROWS[:2])
        assert result["ids"] == toys.generated(toys.model(), ROWS[:2], max_length=9)


def test_two_nodes_with_folders_of_their_own(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    nodes = [
        subprocess.Popen([*command, f"--node_rank={node}", SCRIPT, tmp_path, "nodes"], env=toys.environment())
        for node in range(2)
    ]
    try:
        assert [node.wait(150) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    first, second = results(tmp_path, "nodes")
    assert first["True"] == second["True"] and first["True"][1] is True
    assert {"metrics.json", "checkpoint-9/trainer_state.json", "checkpoint-10/s2strain_state.json"} <= set(
        first["True"][0]
    )
    assert first["False"][0] == first["True"][0] and second["False"][0] == []
    assert "save_on_each_node" in first["False"][1] and "save_on_each_node" in second["False"][1]
    assert all("cut short on rank 1" in node["named"] for node in (first, second))
