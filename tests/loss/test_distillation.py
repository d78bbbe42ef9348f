import copy

import pytest
import torch
import toys
from pytest import approx
from safetensors.torch import load_file

from s2strain.loss import chunked

ROWS, CHATS = toys.rows(11), toys.chats(11)
KEYS = ("loss", "grad_norm", "ce_loss", "kl_loss")


def first_step(net, teacher, rows=ROWS, **options):
    options |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "metric_digits": 9}
    run = toys.trainer(net, rows, teacher=teacher, max_steps=1, logging_steps=1, **options)
    run.train()
    return [toys.logged(run, key)[0] for key in KEYS]


def by_hand(net, teacher, rows=ROWS, weight=0.5, temperature=2.0, smoothing=0.0, rel=1e-4):
    entropy, divergence = toys.distillation_terms(net, teacher, rows, temperature, smoothing)
    loss = (1 - weight) * entropy + weight * divergence
    return approx([loss.item(), toys.gradient_norm(net, loss), entropy.item(), divergence.item()], rel=rel)


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize(("own", "other"), [("t5", "flan"), ("bart", "bart"), ("llama", "gpt2")])
def test_a_step_is_the_mean_of_both_terms_over_its_tokens(own, other, lean, monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_CHUNK", (1, 4))
    net, teacher, rows = toys.model(own), toys.model(other, seed=1, dropout=0.5), CHATS if own == "llama" else ROWS
    right = by_hand(net, teacher, rows, 0.7, 3.0, 0.1)
    options = {"distill_weight": 0.7, "distill_temperature": 3.0, "label_smoothing_factor": 0.1, "lean_loss": lean}
    assert first_step(net, teacher.train(), rows, **options) == right


def test_adapters_on_either_head_and_mixed_precision():
    net, teacher = toys.lora(toys.model()), toys.lora(toys.model(seed=1), target_modules=["lm_head"])
    right = by_hand(net, teacher)
    assert (exact := first_step(copy.deepcopy(net), teacher)) == right
    # The two terms. With weights this large, the gradient is noisy in bf16.
    assert exact[2:] != first_step(net, teacher, bf16=True)[2:] == approx(exact[2:], rel=0.1)


def test_a_speech_model_with_a_teacher_in_half_precision():
    generator = torch.Generator().manual_seed(0)
    rows = [{"input_features": torch.randn(4, 20, generator=generator).tolist(), "labels": [5, 6, 1]} for _ in ROWS]
    net, teacher = toys.whisper(), toys.whisper(seed=1)
    right = by_hand(net, teacher, rows, rel=0.1)
    assert first_step(net, teacher.bfloat16(), rows, data_collator=toys.hf.default_data_collator) == right


def test_no_model_makes_logits_for_a_whole_batch():
    net, teacher, sizes = toys.model(), toys.model(seed=1), []
    for each in (net, teacher):
        each.register_forward_hook(hook := lambda module, inputs, outputs: sizes.append(outputs.logits.numel()))
        # A user's hook would turn the lean loss off.
        hook.__module__ = "s2strain.tests"
    first_step(net, teacher)
    # Each is first tried on a made-up batch, with and without packing.
    assert sizes[4:] == [0] * 8 and max(sizes) == 10 * len(toys.WORDS)


@pytest.mark.parametrize("lean", [True, False])
def test_a_teacher_with_the_models_own_weights_has_nothing_to_teach(lean):
    net = toys.model("bart")
    net.final_logits_bias[0, 2] = -torch.inf
    loss, norm, entropy, _ = first_step(net, copy.deepcopy(net), distill_weight=1.0, lean_loss=lean)
    assert (loss, norm) == approx((0, 0), abs=1e-5) and entropy > 1


def test_the_teacher_is_neither_trained_nor_saved_nor_part_of_the_validation_loss():
    net, teacher = toys.model(layers=1), toys.model(seed=1)
    before = copy.deepcopy(teacher.state_dict())
    run = toys.trainer(net, ROWS, ROWS, teacher=teacher, max_steps=2, save_strategy="steps", save_steps=2)
    run.train()
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in teacher.parameters())
    assert load_file("out/checkpoint-2/model.safetensors").keys() <= net.state_dict().keys()
    assert run.evaluate()["eval_loss"] == approx(toys.token_mean_loss(net, ROWS).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda net: {"teacher": toys.model(vocab_size=41)}, "vocab_size is 41, not 40"),
        (lambda net: {"teacher": toys.model("llama")}, "both be encoder-decoders"),
        (lambda net: {"teacher": net}, "shares weights"),
        (lambda net: {"teacher": "t5-base"}, "must be a model"),
        (lambda net: {"teacher": toys.model(), "compute_loss_func": toys.summed}, "both decide the loss"),
        (lambda net: {"distill_weight": 1.5}, "between 0 and 1"),
        (lambda net: {"distill_temperature": 0}, "above 0"),
    ],
)
def test_what_cannot_be_distilled_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        toys.trainer(net := toys.model(), ROWS, **options(net))
