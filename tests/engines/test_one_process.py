"""fp16 with a real GradScaler, and QLoRA with real 4-bit layers."""

import math
from pathlib import Path

import project
import pytest
import spellers
import torch
import toys
import transformers as hf
from pytest import approx
from safetensors.torch import load_file

import s2strain

pytestmark = pytest.mark.engines
ON_GPU = torch.cuda.is_available()
ROWS = toys.rows(12)
STEPS = {"sortish_sampler": True, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
STEPS |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "logging_steps": 1, "metric_digits": 9}


def in_fp16(net, scale, **options):
    run = toys.trainer(net, ROWS, use_cpu=not ON_GPU, fp16=True, **{**STEPS, **options})
    # accelerate makes a scaler only for an accelerator.
    run.accelerator.native_amp = True
    run.accelerator.scaler = torch.amp.GradScaler(run.args.device.type, init_scale=scale)
    return run


def assert_one_step_apart(first, last, rate, tolerance):
    """``last`` is ``first`` after a step of SGD, to within a share of that step's length."""
    trained = [name for name, weight in first.named_parameters() if weight.requires_grad]
    before, after = ([dict(net.named_parameters())[name] for name in trained] for net in (first, last))
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(toys.token_mean_loss(first, ROWS), before)])
    moved = torch.cat([(old - new.cpu()).flatten() for old, new in zip(before, after, strict=True)])
    assert (moved / rate - gradient).norm() < tolerance * gradient.norm()


@pytest.mark.parametrize("options", [{}, {"lean_loss": False}, {"cls": toys.PlainMean}])
def test_an_fp16_step_is_unscaled_before_it_is_logged_or_taken(options):
    run, net = in_fp16(toys.model("bart"), 1024.0, max_steps=1, **options), toys.model("bart")
    run.train()
    loss = toys.token_mean_loss(net, ROWS)
    assert toys.logged(run, "loss") == approx([loss.item()], rel=2e-3)
    # Under DataParallel upstream scales the loss, but applies no autocast.
    is_rounded = toys.logged(run, "loss") != approx([loss.item()], rel=1e-6)
    assert is_rounded == (run.args.n_gpu < 2)
    assert toys.logged(run, "grad_norm") == approx([toys.gradient_norm(net, loss)], rel=2e-2)
    assert_one_step_apart(net, run.model, 0.05, 0.05)


def test_an_overflow_skips_the_step_and_a_resume_keeps_the_scale(monkeypatch):
    # Nothing would overflow under DataParallel.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(ON_GPU))
    options = {"lean_loss": False, "max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    run = in_fp16(toys.model("bart"), 2.0**21, **options)
    run.train()
    skipped = [not math.isfinite(norm) for norm in toys.logged(run, "grad_norm")]
    first = skipped.index(False)
    assert first > 0 and run.accelerator.scaler.get_scale() == 2.0 ** (21 - sum(skipped))
    saved = [hf.AutoModelForSeq2SeqLM.from_pretrained(f"out/checkpoint-{step}") for step in (first, first + 1)]
    assert toys.same_weights(saved[0], toys.model("bart"))
    # The schedule waits for the first step that is taken.
    assert_one_step_apart(*saved, 0.05, 0.05)
    assert run.state.tokens_seen == 8 * toys.real_tokens(ROWS)
    resumed = in_fp16(toys.model("bart"), 2.0**21, output_dir="again", **options)
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), run.model.state_dict(), atol=1e-4 * ON_GPU, rtol=0)


def quantised(family):
    bnb = pytest.importorskip("bitsandbytes")
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64} if family == "t5" else {"d_model": 64}
    sizes |= {} if family == "t5" else {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    plain = toys.model(family, layers=1, **sizes)
    with torch.no_grad():
        for weight in plain.parameters():
            weight *= 0.4 if weight.ndim == 2 else 1
    plain.save_pretrained("model")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    place = {"": 0 if ON_GPU else "cpu"}
    net = hf.AutoModelForSeq2SeqLM.from_pretrained("model", quantization_config=config, device_map=place)
    layers = {name: layer for name, layer in net.named_modules() if isinstance(layer, bnb.nn.Linear4bit)}
    assert len(layers) > 10
    for name, layer in layers.items():
        # The packed kernel for some processors has no backward pass.
        layer.support_avx512bf16_for_cpu = False
        rounded = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        plain.get_submodule(name).weight.data = rounded.cpu().float()
    net, plain = toys.lora(net), toys.lora(plain)
    plain.load_state_dict({name: value for name, value in net.state_dict().items() if "lora_" in name}, strict=False)
    return net, plain.eval()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_qlora_equals_a_plain_model_with_the_rounded_weights(family, said):
    import peft

    net, plain = quantised(family)
    options = {**STEPS, "use_cpu": not ON_GPU, "predict_with_generate": True, "max_steps": 2, "learning_rate": 0.01}
    run = toys.trainer(net, ROWS, save_strategy="steps", save_steps=1, **options)
    output, loss = run.predict(ROWS, max_length=8), toys.token_mean_loss(plain, ROWS)
    assert toys.trimmed(output.predictions) == toys.generated(plain, ROWS, max_length=8)
    assert output.metrics["test_loss"] == approx(loss.item(), rel=1e-4)
    run.train()
    assert toys.logged(run, "loss")[0] == approx(loss.item(), rel=1e-4) and not said("falls back")
    stepped = peft.PeftModel.from_pretrained(quantised(family)[1].unload(), "out/checkpoint-1")
    assert_one_step_apart(plain, stepped, 0.01, 0.01)
    resumed = toys.trainer(quantised(family)[0], ROWS, output_dir="again", **options)
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (resumed.model, net)), atol=1e-6, rtol=0)


def test_a_config_trains_qlora_and_exports_into_the_unquantised_weights():
    bnb = pytest.importorskip("bitsandbytes")
    spellers.save("llama3")
    project.write_rows("rows.jsonl", [{"source": "the cat", "target": "is here"}, {"source": "a", "target": "no"}])
    keys = {"model_name_or_path": "base", "cache_dir": "cache", "use_cpu": not ON_GPU, "learning_rate": 1e-2}
    keys |= {"train_file": "rows.jsonl", "validation_file": "rows.jsonl", "test_file": "rows.jsonl"}
    keys |= {"lora_r": 2, "load_in_4bit": True, "lora_modules_to_save": ["down_proj"], "max_target_length": 9}
    keys |= {"max_steps": 2, "save_steps": 1, "eval_steps": 2}
    s2strain.run_job(keys, output_dir="out")
    with project.watching(kill_at=2):
        s2strain.run_job(keys, output_dir="killed")
    s2strain.run_job(keys, output_dir="killed")
    adapter = load_file("out/adapter_model.safetensors")
    torch.testing.assert_close(load_file("killed/adapter_model.safetensors"), adapter)
    predictor = s2strain.Predictor.from_pretrained("out")
    assert sum(type(layer) is bnb.nn.Linear4bit for layer in predictor.model.modules()) == 6
    predictor.predict_file("rows.jsonl", "again.txt")
    assert project.lines("again.txt") == project.lines("out/generated_predictions.txt")
    assert s2strain.export_model("out", "plain").scores and "4-bit" in Path("plain/README.md").read_text().replace(
        "\\", ""
    )
    name = "model.layers.0.self_attn.q_proj"
    first, second = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    base, plain = (load_file(f"{folder}/model.safetensors")[f"{name}.weight"] for folder in ("base", "plain"))
    torch.testing.assert_close(plain, base + 2 * second @ first)
