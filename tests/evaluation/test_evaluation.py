import copy
import json
import math
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import toys
import transformers as hf
from pytest import approx
from torch.utils.data import DataLoader
from toys import PlainMean, lora, summed

import s2strain

ROWS = toys.rows(37)
GENERATE = {"predict_with_generate": True, "generation_max_length": 9}


def unlabelled(rows):
    return [{name: ids for name, ids in row.items() if name != "labels"} for row in rows]


@pytest.mark.parametrize("batch", [1, 8, 37])
@pytest.mark.parametrize(
    "mode", [{}, GENERATE, {**GENERATE, "fast_decoding": False}, {"compute_metrics": lambda _: {}}]
)
def test_loss_is_total_over_total_tokens_and_perplexity_is_unsmoothed(batch, mode):
    net = toys.model()
    metrics = toys.trainer(net, per_device_eval_batch_size=batch, label_smoothing_factor=0.2, **mode).evaluate(ROWS)
    assert metrics["eval_loss"] == approx(toys.token_mean_loss(net, ROWS, 0.2).item(), rel=1e-5)
    assert metrics["eval_perplexity"] == approx(math.exp(toys.token_mean_loss(net, ROWS).item()), rel=1e-4)


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, toys.Stream])
@pytest.mark.parametrize("fast", [True, False])
def test_everything_comes_back_in_order_and_decodes(kind, fast):
    net, seen = toys.model("bart"), []
    options = {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True, "fast_decoding": fast}
    run = toys.trainer(
        net,
        compute_metrics=lambda p: seen.append(p) or {},
        include_for_metrics=["inputs", "loss"],
        **GENERATE,
        **options,
    )
    output = run.predict(kind(ROWS))
    expected = toys.generated(net, ROWS, max_length=9)
    assert toys.trimmed(output.predictions) == toys.trimmed(seen[0].predictions) == expected
    assert toys.tokenizer().batch_decode(output.label_ids, skip_special_tokens=True) == [
        toys.text(r["labels"]) for r in ROWS
    ]
    assert toys.trimmed(seen[0].inputs, skip=0) == [row["input_ids"] for row in ROWS]
    assert output.predictions.min() >= 0 and output.label_ids.min() >= 0 and seen[0].losses.shape == (37,)
    assert output.metrics["test_gen_len"] == approx(np.mean([len(ids) - 1 for ids in expected]))
    assert 0 < output.metrics["test_gen_limit_ratio"] == approx(np.mean([len(ids) == 9 for ids in expected])) != 1


def test_the_loaders_that_users_iterate_stay_in_order():
    run = toys.trainer(evaluation=ROWS, train_sampling_strategy="group_by_length", dataloader_drop_last=True)
    for loader in (run.get_eval_dataloader(), run.get_test_dataloader(ROWS)):
        assert [row for b in loader for row in toys.trimmed(b["input_ids"], skip=0)] == [r["input_ids"] for r in ROWS]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fast_decoding": False},
        {"num_beams": 3, "fast_decoding": False},
        {"cls": PlainMean, "fast_decoding": False},
    ],
)
def test_the_encoder_runs_once_for_generation_and_loss(options, monkeypatch):
    options = dict(options)
    net, rows = toys.model(), []
    run = toys.trainer(net, generation_num_beams=options.pop("num_beams", 1), **GENERATE, **options)
    run.evaluate(ROWS[:1])
    norm = net.encoder.final_layer_norm
    monkeypatch.setattr(
        norm, "forward", lambda states, forward=norm.forward: rows.append(len(states)) or forward(states)
    )
    assert run.evaluate(ROWS)["eval_loss"] > 0
    assert sum(rows) == len(ROWS)


def test_without_any_limit_one_is_derived_from_the_data(said):
    rows = [{**ROWS[0], "labels": [5] * 50}, *ROWS[:3]]
    run = toys.trainer(predict_with_generate=True)
    for _ in range(2):
        output = run.predict(rows, suppress_tokens=[toys.EOS, toys.PAD])
    assert output.predictions.shape == (4, 101) and output.metrics["test_gen_limit_ratio"] == 1
    assert len(said("up to 100 tokens")) == 1
    long = [{**ROWS[0], "labels": [5] * 100}]
    bounded = toys.trainer(toys.model("bart"), predict_with_generate=True).predict(
        long, suppress_tokens=[toys.EOS, toys.PAD]
    )
    assert bounded.predictions.shape == (1, 128)


def test_options_reach_each_set_of_a_dict():
    sets = {"a": ROWS[:3], "b": ROWS[3:7]}
    run = toys.trainer(evaluation=sets, **GENERATE)
    for metrics in (
        run.evaluate(max_new_tokens=30, min_new_tokens=30),
        run.evaluate(sets, max_new_tokens=30, min_new_tokens=30),
    ):
        assert metrics["eval_a_gen_limit_ratio"] == metrics["eval_b_gen_limit_ratio"] == 1
        assert metrics["eval_a_gen_len"] == metrics["eval_b_gen_len"] == 30


@pytest.mark.parametrize("fast", [True, False])
def test_predict_without_labels(fast):
    output = toys.trainer(**GENERATE, fast_decoding=fast, compute_metrics=lambda _: 1 / 0).predict(unlabelled(ROWS))
    assert toys.trimmed(output.predictions) == toys.generated(toys.model(), ROWS, max_length=9)
    assert output.label_ids is None and "test_loss" not in output.metrics


@pytest.mark.parametrize("how", ["model", "model_init", "lora"])
@pytest.mark.parametrize("fast", [True, False])
def test_a_generation_config_is_merged_over_the_models_which_stays_as_it_was(how, fast):
    def make():
        net = toys.model()
        net.generation_config.update(max_length=30, suppress_tokens=[toys.EOS, toys.PAD])
        return lora(net) if how == "lora" else net

    given = {"model_init": make} if how == "model_init" else {"net": make()}
    config = hf.GenerationConfig(max_new_tokens=6)
    run = toys.trainer(
        train=ROWS, max_steps=1, predict_with_generate=True, generation_config=config, fast_decoding=fast, **given
    )
    run.train()
    before = copy.deepcopy(vars(run.model.generation_config))
    output = run.predict(ROWS)
    assert output.predictions.shape == (37, 7) and output.predictions[:, 1:].min() > toys.EOS
    assert vars(run.model.generation_config) == before and before["max_new_tokens"] is None
    if how != "lora":
        run.save_model("saved")
        saved = json.loads(Path("saved/generation_config.json").read_text())
        assert (saved["max_new_tokens"], saved["suppress_tokens"]) == (6, [toys.EOS, toys.PAD]) and "top_k" not in saved


def test_the_users_gen_len_wins():
    assert toys.trainer(compute_metrics=lambda _: {"gen_len": -1}, **GENERATE).evaluate(ROWS)["eval_gen_len"] == -1


def test_large_logits_are_announced_before_the_loop(said):
    class Stop(s2strain.Seq2SeqTrainer):
        def prediction_step(self, *args, **kwargs):
            raise KeyboardInterrupt

    rows = [{**ROWS[0], "labels": [5] * 128}] * 128
    with pytest.raises(KeyboardInterrupt):
        toys.trainer(toys.model(vocab_size=2**15), cls=Stop, compute_metrics=lambda _: {}).evaluate(rows)
    assert "2.0 GiB" in said("predict_with_generate=True")[0]


@pytest.mark.parametrize("fast", [True, False])
def test_dict_outputs_and_several_sequences_for_each_row(fast):
    options = {"num_beams": 3, "num_return_sequences": 2}
    run = toys.trainer(**GENERATE, fast_decoding=fast)
    output = run.predict(ROWS, return_dict_in_generate=True, output_scores=True, **options)
    assert toys.trimmed(output.predictions) == toys.generated(toys.model(), ROWS, max_length=9, **options)
    assert len(output.label_ids) == 37


class Doubled(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True)
        return (2 * loss, outputs) if return_outputs else 2 * loss


@pytest.mark.parametrize("own", [{"cls": Doubled}, {"compute_loss_func": lambda *a, **k: 2 * summed(*a, **k)}])
@pytest.mark.parametrize("mode", [{}, GENERATE])
def test_the_users_loss_is_the_eval_loss_with_generation_on_or_off(own, mode):
    plain = toys.token_mean_loss(toys.model(), ROWS).item()
    metrics = toys.trainer(**own, **mode).evaluate(ROWS)
    assert (metrics["eval_loss"], metrics["eval_perplexity"]) == approx((2 * plain, math.exp(plain)), rel=1e-4)


def test_persistent_workers_score_the_set_that_was_asked_for():
    run = toys.trainer(dataloader_num_workers=1, dataloader_persistent_workers=True)
    for rows in (ROWS[:5], ROWS[5:12]):
        assert run.get_eval_dataloader(rows) is run.get_eval_dataloader(rows)
        assert run.evaluate(rows)["eval_loss"] == approx(toys.token_mean_loss(toys.model(), rows).item(), rel=1e-5)


def test_options_that_cannot_be_serialised_apply_during_training():
    seen = []
    allowed = {"prefix_allowed_tokens_fn": lambda row, ids: [7]}
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "max_steps": 2, **GENERATE}
    toys.trainer(
        None,
        ROWS,
        ROWS[:4],
        generation_kwargs=allowed,
        compute_metrics=lambda p: seen.append(p.predictions) or {},
        **options,
    ).train()
    assert [ids[:, 1:].tolist() for ids in seen] == [[[7] * 8] * 4] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eval_accumulation_steps": 2},
        {"eval_do_concat_batches": False},
        {"preprocess_logits_for_metrics": lambda logits, labels: logits[0].argmax(-1)},
    ],
)
def test_logits_reach_compute_metrics_as_with_stock(options):
    seen = {}
    for stock in (True, False):
        record = lambda prediction, stock=stock: seen.update({stock: prediction}) or {}  # noqa: E731
        toys.trainer(stock=stock, compute_metrics=record, include_for_metrics=["inputs", "loss"], **options).evaluate(
            ROWS
        )
    # Stock repeats the last batch's loss for rows that the batch does not have.
    seen[True].losses = (
        [*seen[True].losses[:4], seen[True].losses[4][:5]]
        if "eval_do_concat_batches" in options
        else seen[True].losses[:37]
    )
    for name in ("predictions", "label_ids", "inputs", "losses"):
        torch.testing.assert_close(getattr(seen[False], name), getattr(seen[True], name))


def test_generated_batches_stay_apart_if_asked():
    output = toys.trainer(eval_do_concat_batches=False, **GENERATE).predict(ROWS)
    assert [len(batch) for batch in output.predictions] == [8, 8, 8, 8, 5]
    assert [ids for batch in output.predictions for ids in toys.trimmed(batch)] == toys.generated(
        toys.model(), ROWS, max_length=9
    )
    assert min(batch.min() for batch in output.label_ids) == 0


def test_batch_eval_metrics():
    calls = []

    def metrics(prediction, compute_result):
        calls.append((toys.trimmed(prediction.predictions), compute_result))
        return {"rows": sum(len(ids) for ids, _ in calls)} if compute_result else None

    result = toys.trainer(batch_eval_metrics=True, compute_metrics=metrics, **GENERATE).evaluate(ROWS)
    assert [last for _, last in calls] == [False] * 4 + [True] and result["eval_rows"] == 37
    assert [row for ids, _ in calls for row in ids] == toys.generated(toys.model(), ROWS, max_length=9)
    assert result["eval_loss"] == approx(toys.token_mean_loss(toys.model(), ROWS).item(), rel=1e-5)


def test_a_loader_of_the_users_is_used_as_it_is():
    loader = DataLoader(ROWS, batch_sampler=[[5, 2], [9], [0, 1, 3]], collate_fn=toys.collate)
    output = toys.trainer(**GENERATE).evaluation_loop(loader, "Evaluation")
    assert toys.trimmed(output.predictions) == toys.generated(
        toys.model(), [ROWS[n] for n in (5, 2, 9, 0, 1, 3)], max_length=9
    )


def test_a_subset_is_scored_during_training_and_all_rows_on_request():
    seen = []
    options = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2, "eval_subset_size": 6, **GENERATE}
    run = toys.trainer(
        None, ROWS, ROWS, compute_metrics=lambda p: seen.append(toys.trimmed(p.label_ids, skip=0)) or {}, **options
    )
    run.train()
    run.evaluate()
    labels = [row["labels"] for row in ROWS]
    assert seen[0] == seen[1] != labels[:6] and len(seen[0]) == 6 and seen[2] == labels
    assert seen[0] == [ids for ids in labels if ids in seen[0]]


@pytest.mark.parametrize("mode", [{}, GENERATE, {**GENERATE, "fast_decoding": False}])
def test_rows_without_targets_leave_the_loss_finite(mode):
    rows = [*ROWS[:3], {**ROWS[3], "labels": [-100]}, {**ROWS[4], "labels": [-100, -100]}]
    run = toys.trainer(per_device_eval_batch_size=1, **mode)
    assert run.evaluate(rows)["eval_loss"] == approx(toys.token_mean_loss(toys.model(), ROWS[:3]).item(), rel=1e-5)
    assert "eval_loss" not in run.evaluate(rows[3:])
