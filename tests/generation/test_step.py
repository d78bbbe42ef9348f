"""What makes a decoding step cheap on a GPU, as far as a CPU can show it."""

import gc
import weakref

import pytest
import torch
import toys
from operators import Operators, address, tape_graphs, tensors
from torch.multiprocessing.reductions import StorageWeakRef

import s2strain
from s2strain.generation import cpu_matmul, fused, graphs
from s2strain.generation.fast import FastDecoding
from s2strain.generation.generator import Generator
from s2strain.generation.settings import GenerationSettings

ROWS = toys.rows(11)
SOURCES = {name: value for name, value in toys.collate(ROWS).items() if name != "labels"}
ENDLESS = {"eos_token_id": 999, "pad_token_id": toys.PAD}
BUSY = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 3, "suppress_tokens": [6]}


def generate(net, inputs=SOURCES, **options):
    return Generator(net, GenerationSettings.resolve(net, options)).generate(inputs).sequences


def for_each_token(run):
    """(operators, host reads). The difference of two lengths leaves out the encoder and all that is done once."""
    counts = []
    for tokens in (2, 2, 10):
        with Operators() as seen:
            assert run(max_new_tokens=tokens).shape[1] >= tokens
        counts.append((len(seen.names), seen.reads))
    return [(long - short) / 8 for short, long in zip(*counts[1:], strict=True)]


@pytest.mark.parametrize(
    ("family", "variant", "beams", "share"),
    [
        *[("t5", device, beams, 0.5) for device in ("gpu", "mkl", "onednn", "replayed") for beams in (1, 4)],
        ("t5", "lora", 1, 0.5),
        ("t5", "bf16", 1, 0.5),
        ("flan", "gpu", 1, 0.35),
        ("llama", "gpu", 1, 0.4),
        ("qwen3", "gpu", 4, 0.4),
        # Its norms are single operators in stock too, and its biases keep the residuals out of the products.
        ("bart", "gpu", 1, 0.65),
        ("bart", "gpu", 4, 0.6),
    ],
)
def test_operators_for_a_token_against_stock(family, variant, beams, share, monkeypatch):
    if variant in ("mkl", "onednn") and not torch.backends.mkl.is_available():
        pytest.skip("the products are for x86 processors")
    monkeypatch.setattr(cpu_matmul, "_best_product", lambda: getattr(cpu_matmul, f"{variant}_product", None))
    if variant == "replayed":
        tape_graphs(monkeypatch)
        monkeypatch.setattr(graphs.GraphRunner, "run", lambda self, step, reshaped: step())
    net, options = toys.model(family, layers=6), {"num_beams": beams, **ENDLESS}
    net = toys.lora(net).eval() if variant == "lora" else net
    with torch.autocast("cpu", enabled=variant == "bf16"):
        stock, stock_reads = for_each_token(lambda **limit: net.generate(**SOURCES, **options, **limit))
        ours, reads = for_each_token(lambda **limit: generate(net, **options, **limit))
    assert 6 * 12 < ours <= share * stock
    assert reads == (1 / 8 if variant == "replayed" else 1) and stock_reads >= 1


class Watch(Operators):
    """Which memory a step uses without having made it, and which it makes."""

    def __init__(self):
        super().__init__()
        self.buffers, self.made = set(), {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {address(each) for each in tensors(args, kwargs)}
        self.buffers |= {address(each) for each in tensors(args, kwargs) if each.ndim} - self.made.keys()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for each in tensors(result):
            if address(each) not in given:
                self.made[address(each)] = StorageWeakRef(each.untyped_storage())
        return result


CASES = [("t5", {}), ("bart", {"num_beams": 3}), ("llama", {"do_sample": True, "top_p": 0.9, "min_p": 0.01})]


@pytest.mark.parametrize(("family", "options"), CASES)
def test_a_step_keeps_its_buffers_leaves_nothing_and_reads_nothing(family, options, monkeypatch):
    def run(self, step, reshaped):
        with Watch() as watch:
            step()
        assert all(storage.expired() for storage in watch.made.values())
        steps.append(watch)

    steps = []
    tape_graphs(monkeypatch)
    monkeypatch.setattr(graphs.GraphRunner, "run", run)
    generate(toys.model(family), max_new_tokens=7, **options, **BUSY, **ENDLESS)
    assert len(steps) == 7 and len(steps[0].buffers) > 20 and len(steps[0].made) > 5
    for step in steps:
        assert (step.buffers, step.names, step.reads) == (steps[0].buffers, steps[0].names, 0)


@pytest.mark.parametrize(("family", "options"), CASES)
def test_all_steps_trace_as_one_graph(family, options, monkeypatch):
    net, options, traced = toys.model(family, layers=1), {"max_new_tokens": 12, **options, **BUSY, **ENDLESS}, []
    expected = generate(net, **options)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda step: step(), fullgraph=True, backend=lambda graph, _: traced.append(graph) or graph
    )
    tape_graphs(monkeypatch)
    monkeypatch.setattr(graphs.GraphRunner, "run", lambda self, step, reshaped: compiled(step))
    assert generate(net, **options).tolist() == expected.tolist() and len(traced) == 1


@pytest.mark.parametrize(("family", "options"), CASES)
def test_replay_meets_few_shapes_as_the_cache_grows_and_rows_leave(family, options, monkeypatch, said):
    net, batch = toys.model(family).double(), toys.collate(toys.rows(40))
    inputs, options = {name: batch[name] for name in SOURCES}, {"max_new_tokens": 100, **options}
    expected = generate(net, inputs, **options)
    made = tape_graphs(monkeypatch)
    assert generate(net, inputs, **options).tolist() == expected.tolist() and not said("without CUDA graphs")
    # Three lengths, and a batch of 40 halves at most five times.
    assert 3 <= len(made) <= 8 and sum(graph.replays for graph in made) > 80


def test_whisper_and_mixed_precision_are_replayed(monkeypatch):
    sound = {"input_features": 3 * torch.randn(5, 4, 20, generator=torch.Generator().manual_seed(0))}
    net, options = toys.whisper(seed=1), {"begin_suppress_tokens": [1, 12, 16], "max_new_tokens": 12}
    with torch.autocast("cpu"):
        expected, made = generate(net, sound, **options), tape_graphs(monkeypatch)
        assert generate(net, sound, **options).tolist() == expected.tolist() and made[0].replays


def with_own_norm(net):
    norm = net.decoder.final_layer_norm
    norm.forward = lambda hidden, own=norm.forward: own(hidden)


def with_a_read(net):
    """It passes for upstream's, so only the capture finds the read."""
    with_own_norm(net)
    norm = net.decoder.final_layer_norm
    norm.forward = lambda hidden, own=norm.forward: own(hidden) * bool(hidden.isfinite().all())
    norm.forward.__module__ = "transformers.made_up"


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (with_a_read, {}, "capture failed (operation not permitted when stream is capturing: aten."),
        (with_own_norm, {}, "T5LayerNorm has a forward of its own"),
        (id, {"bad_words_ids": [[5, 6]]}, "bad words of several tokens"),
        (id, {"exponential_decay_length_penalty": (1, 1.3)}, "ExponentialDecayLengthPenalty"),
    ],
)
def test_a_step_that_cannot_be_captured_runs_as_it_is_with_one_line(change, options, reason, monkeypatch, said):
    net, made = toys.model(), tape_graphs(monkeypatch)
    change(net)
    run = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=2, generation_max_length=12)
    for _ in range(2):
        assert toys.trimmed(run.predict(ROWS, **options).predictions) == toys.generated(
            net, ROWS, max_length=12, **options
        )
    (line,) = said("fast decoder")
    assert "without CUDA graphs" in line and reason in line and "\n" not in line
    assert not any(graph.replays for graph in made)


def test_graphs_can_be_turned_off(monkeypatch, said):
    made = tape_graphs(monkeypatch)
    toys.trainer(predict_with_generate=True, cuda_graphs=False).predict(ROWS, max_length=8)
    assert not made and not said("fast decoder")
    toys.trainer(predict_with_generate=True).predict(ROWS, max_length=8)
    assert made


@pytest.fixture
def copies(monkeypatch):
    """For each fused weight that is made, a weak reference and its bytes."""
    made, own = [], fused.FusedLinear.__init__

    def watched(self, *args):
        own(self, *args)
        if type(self._weight) is torch.Tensor:
            made.append((weakref.ref(self._weight), self._weight.nbytes))

    monkeypatch.setattr(fused.FusedLinear, "__init__", watched)
    return made


@pytest.mark.parametrize("family", ["flan", "qwen2"])
def test_fused_weights_are_gone_afterwards_and_the_model_is_as_it_was(family, copies):
    net, twin = (toys.lora(toys.model(family)) for _ in range(2))
    run = toys.trainer(net, predict_with_generate=True)
    gc.disable()
    try:
        run.predict(ROWS if family == "flan" else toys.chats(5), max_new_tokens=3)
        assert copies and not any(weight() is not None for weight, _ in copies)
    finally:
        gc.enable()
    assert toys.same_weights(net, twin) and not any("forward" in vars(module) for module in net.modules())


def test_fused_weights_count_toward_the_budget_and_stop_at_half_of_it(copies, monkeypatch):
    def keep_within(self, memory, own=FastDecoding.keep_within):
        copies.clear()
        left = own(self, memory)
        budgets.append((memory.budget, memory.budget - left.budget, sum(size for _, size in copies)))
        return left

    monkeypatch.setattr("s2strain.generation.fast.LEAST_ROOM", 0)
    monkeypatch.setattr(FastDecoding, "keep_within", keep_within)
    net, budgets = toys.model("flan"), []
    for batch in (2, 64):
        output = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=batch).predict(
            ROWS, max_length=9
        )
        assert toys.trimmed(output.predictions) == toys.generated(net, ROWS, max_length=9)
    assert all(0 < copied == taken <= budget / 2 for budget, taken, copied in budgets)
    # Query, key and value, and both halves of the gate, in two layers.
    assert budgets[0][2] < budgets[1][2] == 2 * (3 * 8 + 2 * 32) * 16 * 4


@pytest.mark.parametrize("variant", ["all", "rslora", "dora", "bias", "two", "merged", "disabled"])
def test_each_state_of_lora_gives_pefts_tokens(variant, said):
    options = {"rslora": {"use_rslora": True}, "dora": {"use_dora": True}, "bias": {"lora_bias": True}}.get(variant, {})
    targets = {"target_modules": "all-linear", "rank_pattern": {"k_proj": 3}, "lora_alpha": 3}
    net = toys.lora(toys.model("bart"), **targets, **options).eval()
    if variant == "two":
        net.add_adapter("other", net.peft_config["default"])
        net.base_model.set_adapter(["default", "other"])
    elif variant == "merged":
        net.merge_adapter()
    elif variant == "disabled":
        net.base_model.disable_adapter_layers()
    net = net.double().eval()
    assert toys.trimmed(generate(net, max_length=12)) == toys.generated(net, ROWS, max_length=12)
    assert not said("fast decoder")


def test_a_subclass_may_change_the_weights_between_batches():
    class Drifting(s2strain.Seq2SeqTrainer):
        def prediction_step(self, model, inputs, *args, **options):
            self.model.decoder.block[0].layer[0].SelfAttention.v.weight.data.mul_(-2)
            output = super().prediction_step(model, inputs, *args, **options)
            expected = self.model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], max_length=9)
            agreed.append(toys.trimmed(output[1]) == toys.trimmed(expected))
            return output

    agreed = []
    toys.trainer(cls=Drifting, predict_with_generate=True, per_device_eval_batch_size=4).predict(ROWS, max_length=9)
    assert agreed == [True] * 3


def test_a_float16_t5_whose_last_layers_stay_in_float32(said):
    toys.model("flan").save_pretrained("model")
    net = type(toys.model("flan")).from_pretrained("model", dtype=torch.float16)
    assert net.decoder.block[0].layer[2].DenseReluDense.wo.weight.dtype == torch.float32
    same = zip(toys.trimmed(generate(net, max_length=4)), toys.generated(net, ROWS, max_length=4), strict=True)
    assert sum(ours == theirs for ours, theirs in same) >= 9 and not said("fast decoder")


def test_on_a_cpu_finished_rows_stay_to_fill_the_vectors():
    sizes, net, batch = [], toys.model("bart"), toys.collate(toys.rows(40))
    inputs, embedding = {name: batch[name] for name in SOURCES}, net.get_decoder().embed_tokens
    options = {"max_length": 40, "no_repeat_ngram_size": 1, "eos_token_id": (ends := [13, 21])}
    expected = toys.trimmed(net.generate(**inputs, **options), ends)
    embedding.forward = lambda ids, own=embedding.forward: sizes.append(len(ids)) or own(ids)
    assert toys.trimmed(generate(net, inputs, **options), ends) == expected
    assert len({size for size in sizes if size > 8}) > 2 and all(size % 8 == 0 for size in sizes if size > 8)
