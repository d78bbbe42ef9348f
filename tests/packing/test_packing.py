"""A packed batch has the loss and the gradients of the padded one."""

import functools

import numpy as np
import pytest
import torch
import toys
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import s2strain
from s2strain.packing import packer, plan
from s2strain.packing.dropout import dropout

FAMILIES = [*toys.FAMILIES, *toys.LLAMAS]
ROWS = toys.rows(8)


@pytest.fixture
def plans(monkeypatch):
    """Of each batch that was packed, without the one that checks the model."""
    made, find = [], packer.Packer.plan

    def noting(*args):
        made.append(find(*args))
        return made[-1]

    monkeypatch.setattr(packer.Packer, "plan", noting)
    # So that these short rows fall into several groups.
    monkeypatch.setitem(plan._GROUP_COST, "cpu", 20)
    return lambda: [own for own in made if own]


def rows_for(family, count, seed=0):
    return (toys.chats if family in toys.LLAMAS else toys.rows)(count, seed)


def padded(rows, side="right"):
    tokenizer = toys.tokenizer()
    tokenizer.padding_side = side
    return dict(hf.DataCollatorForSeq2Seq(tokenizer)(rows))


def gradients(net, loss):
    net.zero_grad()
    loss.backward()
    trained = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    return {name: torch.zeros_like(own) if own.grad is None else own.grad for name, own in trained.items()}


def assert_close(ours, right, tolerance=2e-4):
    largest = max(gradient.abs().max() for gradient in right.values())
    torch.testing.assert_close(ours, right, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_models_own_on_the_padded_batch(family, plans):
    net = toys.model(family).train()
    run = toys.trainer(net)

    @settings(max_examples=6)
    @given(st.integers(0, 999), st.integers(3, 7), st.sampled_from(["left", "right"]), st.booleans())
    def check(seed, count, side, has_gaps):
        batch = padded(rows_for(family, count, seed), side)
        if has_gaps and family != "mbart":
            batch["labels"][0] = -100
            batch["labels"][1, ::2] = -100
        right = net(**batch).loss
        ours = run.compute_loss(net, dict(batch))
        assert ours.item() == approx(right.item(), rel=1e-5)
        assert_close(gradients(net, ours), gradients(net, right))

    check()
    assert len(plans()) >= 3 and max(len(own.target.attention.groups) for own in plans()) > 1


@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_one_row_never_changes_anothers_loss(family, plans, monkeypatch):
    net, states = toys.model(family), []
    summed = s2strain.loss.lean.summed_cross_entropy
    monkeypatch.setattr(
        s2strain.loss.lean, "summed_cross_entropy", lambda *args: states.append(args[0]) or summed(*args)
    )
    rows = rows_for(family, 5)
    other = {**rows[-1], "input_ids": [4 + token % 30 for token in rows[-1]["input_ids"]]}
    for last in (rows[-1], other):
        toys.trainer(net).compute_loss(net, padded([*rows[:-1], last]))
    own = sum(label != -100 for label in other["labels"])
    assert len(plans()) == 2 and torch.equal(states[0][:-own], states[1][:-own])
    assert not torch.allclose(states[0][-own:], states[1][-own:])


class Gradients(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.found = {name: own.grad.clone() for name, own in model.named_parameters() if own.grad is not None}


VARIANTS = {
    "lora": {"gradient_checkpointing": True},
    "smoothing": {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2},
    "teacher": {"sortish_sampler": True},
    "bf16": {"bf16": True},
}


@pytest.mark.parametrize("family", ["flan", "bart", "qwen3"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_and_an_evaluation_equal_those_without_packing(family, variant, plans):
    found = []
    for packs in (False, True):
        net, rows, watch = toys.model(family), rows_for(family, 16), Gradients()
        for weight in net.parameters():
            # Large weights magnify each rounding.
            weight.data *= 0.3 if weight.ndim > 1 else 1
        net = toys.lora(net) if variant == "lora" else net
        options = {"teacher": toys.model(family, seed=1)} if variant == "teacher" else {}
        run = toys.trainer(
            net, rows, max_steps=1, callbacks=[watch], pack_batches=packs, **VARIANTS[variant], **options
        )
        found.append((run.evaluate(rows)["eval_loss"], run.train().training_loss, watch.found))
        assert (len(plans()) >= 3) == packs
    tolerance = 0.05 if variant == "bf16" else 2e-4
    assert found[1][:2] == approx(found[0][:2], rel=tolerance / 10)
    assert_close(found[1][2], found[0][2], tolerance)


@pytest.mark.parametrize("family", ["t5", "bart", "marian", "m2m100", "llama"])
def test_dropout_is_where_the_model_has_it(family, monkeypatch):
    """With a stand-in that scales by the rate, and so shows each place and each rate in the loss."""

    def scaled(values, rate=0.5, training=True, *_, p=None, **__):
        return values * (1 + (rate if p is None else p)) if training else values

    rates = {"attention_dropout": 0.2, "activation_dropout": 0.3} if family != "t5" else {}
    net = toys.model(family, dropout=0.1, **rates).train()
    net.set_attn_implementation("eager")
    monkeypatch.setattr(torch.nn.functional, "dropout", scaled)
    monkeypatch.setattr("s2strain.packing.dropout._FEWEST_ELEMENTS", 10**9)
    batch = padded(rows_for(family, 4))
    run = toys.trainer(net)
    assert run.compute_loss(net, dict(batch)).item() == approx(net(**batch).loss.item(), rel=1e-5)
    assert run._objective.packer.has_packed and net(**batch).loss != net.eval()(**batch).loss


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_cpus_dropout_drops_its_share_and_follows_torchs_seed(rate):
    values = torch.ones(400, 501, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(values, rate), dropout(values, rate)
    torch.manual_seed(0)
    assert torch.equal(dropout(values, rate), first) and not torch.equal(first, second)
    assert first.unique().tolist() == approx([0, 1 / (1 - rate)], rel=1e-4)
    assert (first == 0).float().mean().item() == approx(rate, abs=0.004)
    assert abs(np.corrcoef(first.flatten().tolist()[1:], first.flatten().tolist()[:-1])[0, 1]) < 0.01
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)


def test_recomputed_layers_draw_the_same_dropout(monkeypatch):
    monkeypatch.setattr("s2strain.packing.dropout._FEWEST_ELEMENTS", 1)
    watches = [Gradients(), Gradients()]
    for recomputes, watch in zip((False, True), watches, strict=True):
        toys.trainer(
            toys.model(dropout=0.2), ROWS, max_steps=1, gradient_checkpointing=recomputes, callbacks=[watch]
        ).train()
    assert_close(watches[0].found, watches[1].found)


def hooked(net):
    net.encoder.block[0].register_forward_hook(lambda _, inputs, outputs: (outputs[0] * 2, *outputs[1:]))


def hooked_backward(net):
    net.encoder.block[0].layer[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,))


def wrapped(net):
    layer = net.encoder.block[0].layer[1]
    layer.forward = lambda hidden, forward=layer.forward: forward(hidden) * 2


def mixing_tokens(net):
    class Running(torch.nn.Module):
        def forward(self, hidden):
            return hidden.cumsum(-2)

    net.encoder.final_layer_norm = Running()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hooked, "forward hook"),
        (hooked_backward, "backward hook"),
        (wrapped, "overridden"),
        (mixing_tokens, "other logits"),
    ],
)
def test_a_changed_model_keeps_its_padding_with_one_line(change, reason, said):
    net = toys.model().train()
    change(net)
    run = toys.trainer(net)
    for _ in range(2):
        assert_close(gradients(net, run.compute_loss(net, padded(ROWS))), gradients(net, net(**padded(ROWS)).loss))
    assert [reason in line for line in said("Batches keep their padding")] == [True]


@pytest.mark.parametrize(("shortest", "packs"), [(40, False), (39, False), (10, True)])
def test_a_batch_with_little_padding_keeps_it_silently(shortest, packs, plans, said):
    net = toys.model()
    rows = [{"input_ids": [5] * size, "labels": [6] * size} for size in (40, 40, 40, shortest)]
    loss = toys.trainer(net).compute_loss(net, padded(rows))
    assert loss.item() == approx(net(**padded(rows)).loss.item(), rel=1e-5)
    assert bool(plans()) == packs and not said("Batches keep their padding")


@pytest.mark.parametrize("change", ["holes", "decoder_attention_mask", "window"])
def test_a_mask_of_ones_own_is_obeyed(change, plans):
    net = toys.model("mistral", sliding_window=3) if change == "window" else toys.model()
    batch = padded(toys.chats(8) if change == "window" else ROWS)
    if change == "holes":
        batch["attention_mask"][:, 1] = 0
    elif change != "window":
        batch[change] = (torch.arange(batch["labels"].shape[1]) != 1).expand_as(batch["labels"]).long()
    assert toys.trainer(net).compute_loss(net, dict(batch)).item() == approx(net(**batch).loss.item(), rel=1e-5)
    assert not plans()


def test_a_forward_that_is_patched_on_its_class_is_called(monkeypatch, plans):
    net = toys.model("bart").train()
    forward = type(net.model.encoder).forward

    @functools.wraps(forward)
    def noisy(self, input_ids, **options):
        return forward(self, input_ids=input_ids.clamp(max=20) if self.training else input_ids, **options)

    monkeypatch.setattr(type(net.model.encoder), "forward", noisy)
    assert toys.trainer(net).compute_loss(net, padded(ROWS)).item() == approx(net(**padded(ROWS)).loss.item(), rel=1e-5)
    assert not plans()


def test_an_attention_function_of_ones_own_is_called(monkeypatch, said):
    def local(module, query, key, value, mask, **options):
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value * (1 + (key.shape[2] > 12)), mask, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "local", local)
    net, rows = toys.model("llama"), toys.chats(4)
    net.set_attn_implementation("local")
    run = toys.trainer(net, predict_with_generate=True, generation_max_length=3)
    assert run.compute_loss(net, padded(rows)).item() == approx(net(**padded(rows)).loss.item(), rel=1e-5)
    run.predict(rows)
    assert len(said("its attention, local, is a function of your own")) == 2


def test_adalora_keeps_its_regulariser():
    peft = pytest.importorskip("peft")
    net = peft.get_peft_model(toys.model("llama"), peft.AdaLoraConfig(total_step=4, target_modules=["q_proj"]))
    batch = padded(toys.chats(4))
    assert toys.trainer(net).compute_loss(net, dict(batch)).item() == approx(net(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_neftune_adds_the_same_noise(family, plans):
    watches = [Gradients(), Gradients()]
    for packs, watch in zip((False, True), watches, strict=True):
        options = {"neftune_noise_alpha": 5, "pack_batches": packs, "callbacks": [watch]}
        toys.trainer(toys.model(family), rows_for(family, 8), max_steps=1, **options).train()
    assert plans()
    assert_close(watches[1].found, watches[0].found)


def test_a_subclass_sees_the_padded_batch(plans, said):
    class Looking(s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(inputs["input_ids"].shape)
            return super().compute_loss(model, inputs, **options)

    seen = []
    toys.trainer(train=ROWS, cls=Looking, max_steps=1).train()
    assert seen == [padded(ROWS)["input_ids"].shape] and len(plans()) == 1
    assert not said("of the tokens are padding")


@pytest.mark.parametrize("began", [True, False])
def test_a_run_resumes_as_it_began(began, plans):
    def train(folder, packs, resume=None):
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 4}
        run = toys.trainer(toys.model("m2m100", dropout=0.2), ROWS, output_dir=folder, pack_batches=packs, **options)
        run.train(resume)
        return run.model

    assert toys.same_weights(train("whole", began), train("resumed", True, "whole/checkpoint-2"))
    assert bool(plans()) == began
