"""Need a GPU and no downloads: scripts/gpu runs them."""

import pytest
import torch
import toys
from pytest import approx

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ROWS = toys.rows(24)


@pytest.mark.parametrize("family", toys.FAMILIES)
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_equals_the_cpus(family, beams, said):
    options = {"num_beams": beams, "max_length": 24, "no_repeat_ngram_size": 3}
    expected = toys.generated(toys.model(family).double(), ROWS, **options)
    output = toys.trainer(toys.model(family).double(), use_cpu=False, predict_with_generate=True).predict(
        ROWS, **options
    )
    assert toys.trimmed(output.predictions) == expected and not said("fast decoder")


@pytest.mark.parametrize("precision", [{}, {"bf16": True}])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "min_new_tokens": 3}, {"do_sample": True, "top_p": 0.9}])
@pytest.mark.parametrize("family", ["flan", "bart", "qwen3"])
def test_replayed_steps_give_the_tokens_of_plain_ones(family, options, precision, monkeypatch, said):
    replays, own = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or own(graph))
    # Heads wide enough for the fused kernels of attention.
    sizes = {"flan": {"d_kv": 16}, "qwen3": {"head_dim": 16}}.get(family, {})
    net, rows = toys.lora(toys.model(family, **sizes)), toys.chats(24) if family == "qwen3" else ROWS
    plain, replayed = (
        toys.trainer(net, use_cpu=False, predict_with_generate=True, cuda_graphs=graphs, **precision)
        .predict(rows, max_new_tokens=70, **options)
        .predictions
        for graphs in (False, True)
    )
    # Random weights make near ties, which half precision decides by the shapes.
    length = 3 if precision else None
    same = [a[:length] == b[:length] for a, b in zip(toys.trimmed(plain), toys.trimmed(replayed), strict=True)]
    assert sum(same) >= (18 if precision else 23) and replays and not said("fast decoder")


def test_after_a_failed_capture_evaluation_and_training_go_on(said):
    net = toys.model(dropout=0.1).double()
    expected, norm = toys.generated(net, ROWS, max_length=12), net.decoder.final_layer_norm
    norm.forward = lambda hidden, own=norm.forward: own(hidden) * bool(hidden.isfinite().all())
    # It passes for upstream's, so only the capture finds the read.
    norm.forward.__module__ = "transformers.made_up"
    run = toys.trainer(net, ROWS, use_cpu=False, predict_with_generate=True, max_steps=2)
    assert toys.trimmed(run.predict(ROWS, max_length=12).predictions) == expected
    assert len(said("capture failed")) == 1 and run.train().global_step == 2


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}])
def test_a_step_and_an_evaluation_in_each_precision(precision, said):
    expected = toys.token_mean_loss(toys.model("bart"), ROWS, 0.1).item()
    options = {
        "max_tokens_per_batch": 80,
        "gradient_accumulation_steps": 24,
        "max_steps": 1,
        "label_smoothing_factor": 0.1,
    }
    run = toys.trainer(toys.model("bart"), ROWS, use_cpu=False, predict_with_generate=True, **options, **precision)
    tolerance = 3e-2 if precision else 1e-4
    assert run.evaluate(ROWS)["eval_loss"] == approx(expected, rel=tolerance)
    assert run.train().training_loss == approx(expected, rel=tolerance)
    assert run.state.tokens_seen == toys.real_tokens(ROWS) and not said("falls back")


def test_a_resume_on_the_gpu():
    options = {"use_cpu": False, "sortish_sampler": True, "num_train_epochs": 2, "learning_rate": 1e-2}
    whole = toys.trainer(toys.model(dropout=0.2), ROWS, save_strategy="steps", save_steps=4, **options)
    whole.train()
    resumed = toys.trainer(toys.model(dropout=0.2), ROWS, **options)
    resumed.train("out/checkpoint-4")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=1e-4, rtol=1e-4)
