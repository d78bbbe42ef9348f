"""Need CUDA and no downloads. `scripts/gpu tests` runs them on a GPU, and scripts/test-cuda on the stand-in."""

from types import MethodType

import pytest
import torch
import toys
from on_cuda import NEEDS_CUDA, count_replays, use_devices
from pytest import approx

pytestmark = NEEDS_CUDA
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
    replays = count_replays(monkeypatch)
    # Heads wide enough for the fused kernels of attention.
    sizes = {"flan": {"d_kv": 16}, "qwen3": {"head_dim": 16}}.get(family, {})
    net = toys.model(family, **sizes)
    # With an adapter, generation is in float32.
    if not precision:
        net = toys.lora(net)
    rows = toys.chats(24) if family == "qwen3" else ROWS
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


class LocalKernel:
    """Takes the place of a repository on the Hub, whose layers come from a module of their own."""

    def __init__(self, replaced):
        self.layer_name = f"Fast{replaced.__name__}"
        self.calls = 0

        def forward(layer, hidden):
            # A read from the device, which no graph could hold.
            self.calls += bool(hidden.isfinite().all())
            return replaced.forward(layer, hidden)

        forward.__module__ = "kernel_from_the_hub.layers"
        forward.__qualname__ = f"{self.layer_name}.forward"
        self._layer = type(self.layer_name, (torch.nn.Module,), {"forward": forward})

    def load(self):
        return self._layer


@pytest.mark.parametrize("family", ["bart", "flan", "llama"])
def test_graphs_stay_on_for_a_model_with_the_hubs_kernels(family, monkeypatch, said):
    kernels = pytest.importorskip("kernels")
    # Upstream turns them off under DataParallel.
    use_devices(1, monkeypatch)
    rows = toys.chats(8) if family == "llama" else ROWS[:8]
    options = {"use_cpu": False, "predict_with_generate": True, "max_steps": 1, "learning_rate": 0}
    net = toys.model(family).double()
    net.save_pretrained("model")
    expected = toys.trainer(net, **options).predict(rows, max_new_tokens=12).predictions
    marked = {type(module) for module in net.modules() if hasattr(module, "kernel_layer_name")}
    local = {layer.kernel_layer_name: LocalKernel(layer) for layer in marked}
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
    replays = count_replays(monkeypatch)
    with kernels.use_kernel_mapping({name: {"cuda": own} for name, own in local.items()}, inherit_mapping=False):
        net = type(net).from_pretrained("model")
        run = toys.trainer(net, rows, **options)
        # Upstream puts the kernels in place whenever a model on CUDA starts or stops training.
        run.train()
        assert run.predict(rows, max_new_tokens=12).predictions.tolist() == expected.tolist()
    assert local and all(kernel.calls for kernel in local.values())
    assert replays and not said("fast decoder")

    layer = next(module for module in net.get_decoder().modules() if type(module) in marked)
    layer.forward = MethodType(lambda self, hidden: type(self).forward(self, hidden), layer)
    run.predict(rows, max_new_tokens=2)
    assert said("has a forward of its own")


def test_after_a_failed_capture_evaluation_and_training_go_on(monkeypatch, said):
    # DataParallel's replicas would all call the first one's layer.
    use_devices(1, monkeypatch)
    net = toys.model(dropout=0.1).double()
    expected, norm = toys.generated(net, ROWS, max_length=12), net.decoder.final_layer_norm
    norm.forward = lambda hidden, own=norm.forward: own(hidden) * bool(hidden.isfinite().all())
    # It passes for upstream's, so only the capture finds the read.
    norm.forward.__module__ = "transformers.made_up"
    run = toys.trainer(net, ROWS, use_cpu=False, predict_with_generate=True, max_steps=2)
    assert toys.trimmed(run.predict(ROWS, max_length=12).predictions) == expected
    # It fails if the allocator believes that the capture goes on.
    torch.cuda.empty_cache()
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
    assert run.state.tokens_seen == toys.real_tokens(ROWS)
    assert said("falls back") == said("DataParallel copies the model")


def test_a_resume_on_the_gpu():
    options = {"use_cpu": False, "sortish_sampler": True, "max_steps": 6, "learning_rate": 1e-2}
    whole = toys.trainer(toys.model(dropout=0.2), ROWS, save_strategy="steps", save_steps=4, **options)
    whole.train()
    resumed = toys.trainer(toys.model(dropout=0.2), ROWS, **options)
    resumed.train("out/checkpoint-4")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=1e-4, rtol=1e-4)
