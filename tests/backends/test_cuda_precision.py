"""Mixed precision under CUDA's rules of autocast and loss scaling."""

import math

import pytest
import torch
import toys
import transformers as hf
from on_cuda import NEEDS_CUDA, use_devices
from torch.utils._python_dispatch import TorchDispatchMode

import s2strain
from s2strain.errors import DivergenceError
from s2strain.generation import causal, decoder

pytestmark = NEEDS_CUDA
ROWS = toys.rows(8)
FP16 = {"use_cpu": False, "fp16": True}
SOURCE_LENGTH = 10
ENCODER_WIDTH = 56


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    """Under DataParallel upstream applies no autocast."""
    use_devices(1, monkeypatch)


def overflowing_flan():
    """As the real one, it has activations beyond float16's range."""
    net = toys.model("flan")
    net.encoder.block[0].layer[-1].DenseReluDense.wo.weight.data *= 3e4
    return net


def share_alike(first, second):
    return sum(ours == theirs for ours, theirs in zip(first, second, strict=True)) / len(first)


@pytest.mark.parametrize("fast", [True, False])
def test_flan_t5_in_fp16_gives_stocks_text(fast, said):
    shared = {"predict_with_generate": True, "generation_max_length": 5, **FP16}
    expected = toys.trimmed(toys.trainer(overflowing_flan(), stock=True, **shared).predict(ROWS).predictions)
    output = toys.trainer(overflowing_flan(), fast_decoding=fast, **shared).predict(ROWS)
    assert all(map(toys.text, expected)) and not said("fast decoder")
    assert share_alike(toys.trimmed(output.predictions), expected) >= 7 / 8


class ProductTypes(TorchDispatchMode):
    """Tells the head's and the encoder's products by their shapes, since hooks would turn the fast decoder off."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            return result
        if result.shape[-1] == len(toys.WORDS):
            self.seen.add(("head", result.dtype))
        if result.shape == (SOURCE_LENGTH, ENCODER_WIDTH):
            self.seen.add(("encoder", result.dtype))
        return result


def model_and_row(family):
    if family == "whisper":
        net = toys.whisper(encoder_ffn_dim=ENCODER_WIDTH)
        return net, {"input_features": torch.ones(4, 2 * SOURCE_LENGTH)}
    sizes = {"t5": {"d_ff": ENCODER_WIDTH}, "bart": {"encoder_ffn_dim": ENCODER_WIDTH}}.get(family, {})
    net = toys.model(family, layers=1, **sizes)
    return net, {"input_ids": [5] * SOURCE_LENGTH, "attention_mask": [1] * SOURCE_LENGTH}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["t5", "bart", "whisper", "llama", "gpt2"])
def test_each_part_generates_in_stocks_precision(family, lora, said):
    def precisions(**options):
        net, row = model_and_row(family)
        if lora:
            changes = {"whisper": {"task_type": None}, "gpt2": {"target_modules": ["c_fc"], "fan_in_fan_out": True}}
            net = toys.lora(net, **changes.get(family, {}))
        options |= {"data_collator": hf.default_data_collator, "remove_unused_columns": False}
        run = toys.trainer(net, use_cpu=False, bf16=True, predict_with_generate=True, **options)
        with ProductTypes() as products:
            run.predict([row], max_new_tokens=2)
        return products.seen

    expected = precisions(stock=True)
    assert precisions() == precisions(fast_decoding=False) == expected
    # `generate` passes by the forward of PEFT's wrapper, which is the one under autocast.
    assert ("head", torch.float32 if lora else torch.bfloat16) in expected
    assert (("encoder", torch.float32) in expected) == (family not in ("llama", "gpt2"))
    assert not said("falls back to model.generate")


@pytest.mark.parametrize("fast", [True, False])
def test_a_predictor_in_fp16_keeps_its_encoder_in_float32(fast):
    net = overflowing_flan()
    expected = [toys.text(ids) for ids in toys.generated(net, ROWS, max_length=5)]
    seen = set()
    head = net.lm_head.forward
    net.lm_head.forward = lambda hidden: seen.add(torch.is_autocast_enabled("cuda")) or head(hidden)
    predictor = s2strain.Predictor(net.cuda(), toys.tokenizer(), autocast=torch.float16, fast_decoding=fast)
    texts = predictor([toys.text(row["input_ids"]) for row in ROWS], max_length=5)
    assert share_alike(texts, expected) >= 7 / 8 and seen == {True}


@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_attention_gets_masks_that_autocast_need_not_cast(family, monkeypatch):
    seen = set()

    def attend(queries, keys, values, attn_mask=None, **options):
        if attn_mask is not None:
            seen.add(attn_mask.dtype)
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, attn_mask, **options)

    for module in (causal, decoder):
        monkeypatch.setattr(module, "scaled_dot_product_attention", attend)
    run = toys.trainer(toys.model(family), use_cpu=False, bf16=True, predict_with_generate=True)
    run.predict(toys.chats(4) if family == "llama" else ROWS, max_new_tokens=3, num_beams=2)
    assert seen == {torch.bfloat16}


def test_fp16_learns_many_equal_labels_as_stock_does():
    rows = [{**row, "labels": [5] * 100} for row in toys.rows(16)]
    options = {"per_device_train_batch_size": 16, "max_steps": 12, "learning_rate": 1e-2, "logging_steps": 1, **FP16}
    runs = []
    for stock in (True, False):
        net = toys.model("mbart", layers=1)
        # One large feature, as trained models have. Its sum over the positions is beyond float16's range.
        net.get_decoder().layer_norm.bias.data[0] = 100
        net.lm_head.weight.data[:, 0] = 0
        runs.append(toys.trainer(net, rows, stock=stock, **options))
        runs[-1].train()
    theirs, ours = (toys.logged(run, "loss") for run in runs)
    assert theirs[-1] < theirs[0] / 2 and ours[-1] < theirs[0] / 2
    skipped = [sum(not math.isfinite(norm) for norm in toys.logged(run, "grad_norm")) for run in runs]
    assert skipped[1] <= skipped[0]


class Overflowing(s2strain.Seq2SeqTrainer):
    sound_steps = ()

    def compute_loss(self, model, inputs, **options):
        loss = model.lm_head.weight.square().mean()
        if self.state.global_step + 1 in self.sound_steps:
            return loss
        return loss * math.inf


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "sgd"])
def test_a_run_whose_steps_are_all_skipped_stops(optim):
    run = toys.trainer(None, ROWS * 40, cls=Overflowing, max_steps=80, optim=optim, **FP16)
    run.sound_steps = [1, 20]
    with pytest.raises(DivergenceError, match=r"32 steps in a row, from step 21.*bf16"):
        run.train()
    assert run.state.global_step == 52


@pytest.mark.parametrize(("sound_steps", "warnings"), [([], 1), ([2], 0)])
def test_a_short_run_that_took_no_step_says_so(sound_steps, warnings, said):
    run = toys.trainer(None, ROWS, cls=Overflowing, max_steps=3, **FP16)
    run.sound_steps = sound_steps
    run.train()
    assert len(said("skipped all 3 steps")) == warnings
    assert toys.same_weights(run.model.cpu(), toys.model()) == bool(warnings)
