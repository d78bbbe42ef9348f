from contextlib import nullcontext

import numpy as np
import pytest
import torch
import toys
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import tape_graphs
from options import generation_options
from toys import lora

import s2strain
from s2strain.backends import SingleDevice
from s2strain.generation import cpu_matmul, engine
from s2strain.generation.decoder import CrossDecoder
from s2strain.generation.generator import Generator
from s2strain.generation.memory import Footprint
from s2strain.generation.settings import GenerationSettings
from s2strain.models.t5 import T5

ROWS = toys.rows(11)


@settings(max_examples=64)
@given(st.sampled_from(toys.FAMILIES), st.integers(0, 999), generation_options())
def test_same_tokens_as_generate_in_float64(fast_rows, family, seed, options):
    fast_rows.clear()
    net, rows = toys.model(family, seed).double(), toys.rows(7, seed)
    ends = np.ravel(options.get("eos_token_id", toys.EOS)).tolist()
    batch = toys.collate([{"input_ids": row["input_ids"]} for row in rows])
    del batch["labels"]
    expected = toys.trimmed(net.generate(**batch, **options), ends)
    output = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=3).predict(rows, **options)
    assert sum(fast_rows) >= 7
    assert toys.trimmed(output.predictions, ends) == expected

    if len(options.get("bad_words_ids", ())) <= 1:
        compiler = SingleDevice(net.device, nullcontext)
        compiler.fixed_shapes = True
        fixed = Generator(net, GenerationSettings.resolve(net, options), compiler).generate(batch)
        assert toys.trimmed(fixed.sequences, ends) == expected and fixed.encoded is not None
        with pytest.MonkeyPatch.context() as patches:
            graphs = tape_graphs(patches)
            replayed = Generator(net, GenerationSettings.resolve(net, options)).generate(batch)
        assert toys.trimmed(replayed.sequences, ends) == expected and graphs[0].replays


def test_the_toy_models_make_the_comparison_worth_something():
    outputs = [toys.generated(toys.model(family), ROWS, max_new_tokens=20, num_beams=2) for family in toys.FAMILIES]
    assert sum(len({tuple(ids) for ids in output}) > 2 for output in outputs) >= 6
    assert sum(len({len(ids) for ids in output}) > 1 for output in outputs) >= 4


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("variant", ["lora", "bf16", "checkpointing", "compile"])
def test_upstreams_wrappers_keep_the_fast_path(family, variant, fast_rows, said):
    net = lora(toys.model(family)) if variant == "lora" else toys.model(family)
    options = {"bf16": variant == "bf16", "gradient_checkpointing": variant == "checkpointing"}
    if variant == "compile":
        options["torch_compile_backend"] = "eager"
    run = toys.trainer(net, ROWS, max_steps=1, predict_with_generate=True, **options)
    run.train()
    got = toys.trimmed(run.predict(ROWS, max_new_tokens=4).predictions)
    assert sum(fast_rows) == len(ROWS) and not said("fast decoder falls back")
    with torch.autocast("cpu", enabled=variant == "bf16"):
        expected = toys.generated(net, ROWS, max_new_tokens=4)
    assert np.mean([a == b for a, b in zip(got, expected, strict=True)]) >= (0.7 if variant == "bf16" else 1)


class OwnForward(hf.T5ForConditionalGeneration):
    def forward(
        self, input_ids=None, attention_mask=None, labels=None, encoder_outputs=None, decoder_input_ids=None, **rest
    ):
        output = super().forward(
            input_ids, attention_mask, decoder_input_ids, None, encoder_outputs, labels=labels, **rest
        )
        output.logits = output.logits.flip(-1)
        return output


class OwnGenerate(hf.T5ForConditionalGeneration):
    def generate(self, **options):
        return super().generate(**options, suppress_tokens=list(range(4, 30)))


def hooked():
    net = toys.model()
    net.decoder.block[1].register_forward_hook(lambda module, inputs, output: None)
    return net


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: toys.model(cls=OwnGenerate), {}, "OwnGenerate.generate is overridden"),
        (hooked, {}, "decoder.block.1 has a forward hook"),
        (toys.model, {"do_sample": True, "top_k": 1, "top_h": 0.5}, "TopHLogitsWarper"),
        (toys.model, {"encoder_no_repeat_ngram_size": 2, "suppress_tokens": [toys.PAD]}, "EncoderNoRepeatNGram"),
        (toys.model, {"prefix_allowed_tokens_fn": lambda row, ids: [5, 6, 7]}, "prefix_allowed_tokens_fn"),
    ],
)
def test_falls_back_with_one_line(make, options, reason, fast_rows, said):
    net = make()
    run = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=4, generation_max_length=8)
    for _ in range(2):
        assert toys.trimmed(run.predict(ROWS, **options).predictions) == toys.generated(
            net, ROWS, max_length=8, **options
        )
    assert not fast_rows
    (line,) = said("fast decoder falls back")
    assert reason in line


@pytest.mark.parametrize(
    ("make", "reason", "beams"),
    [
        (lambda: toys.model(cls=OwnForward), "OwnForward.forward is overridden", 1),
        (lambda: toys.model("mvp"), "no native steps", 1),
        (lambda: toys.model("mvp"), "no native steps", 3),
    ],
)
def test_other_models_step_through_their_own_forward_as_rows_leave(make, reason, beams, fast_rows, said):
    net, sizes = make(), []
    options = {"num_beams": beams, "max_length": 20, "eos_token_id": [toys.EOS, 13]}
    options |= {"exponential_decay_length_penalty": (1, 1.3), **({"length_penalty": 0.0} if beams > 1 else {})}
    rows = [*toys.rows(30, longest=4), {"input_ids": [5] * 50, "attention_mask": [1] * 50, "labels": [6] * 50}]
    expected, loss = toys.generated(net, rows, **options), net(**toys.collate(rows)).loss.item()
    encoded, encoder, decoder = [], net.get_encoder().embed_tokens, net.get_decoder().embed_tokens
    encoder.forward = lambda ids, own=encoder.forward: encoded.append(len(ids)) or own(ids)
    decoder.forward = lambda ids, own=decoder.forward: sizes.append(ids.shape) or own(ids)
    output = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=4).predict(rows, **options)
    assert toys.trimmed(output.predictions, options["eos_token_id"]) == expected
    assert output.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    (line,) = said("fast decoder")
    assert "own forward" in line and reason in line and max(fast_rows) > 8
    # The lean loss tries one row twice.
    assert len(rows) <= sum(encoded) <= len(rows) + 2
    # Besides whole batches and the first check's three rows.
    running = {size // beams for size, width in sizes if width == 1 and size > 3}
    assert running - set(fast_rows)
    assert max(size for size, width in sizes if width > 1) <= 4


def test_a_forward_that_depends_on_the_batch_falls_back(fast_rows, said):
    class ByPlace(hf.T5ForConditionalGeneration):
        def forward(self, input_ids=None, attention_mask=None, **rest):
            output = super().forward(input_ids, attention_mask, **rest)
            output.logits[0, :, 5] += 100
            return output

    rows = [{"input_ids": [5 + row, 1], "attention_mask": [1, 1]} for row in range(3)]
    output = toys.trainer(toys.model(cls=ByPlace), predict_with_generate=True).predict(rows, max_length=8)
    assert [set(ids[1:]) == {5} for ids in output.predictions.tolist()] == [True, False, False]
    assert not fast_rows and said("change when a row leaves the batch")


def test_falls_back_when_upstreams_arithmetic_has_changed(monkeypatch, said):
    monkeypatch.setattr(T5, "before_head", lambda self, normed: normed)
    net = toys.model()
    output = toys.trainer(net, predict_with_generate=True).predict(ROWS, max_length=8, num_beams=2)
    assert toys.trimmed(output.predictions) == toys.generated(net, ROWS, max_length=8, num_beams=2)
    assert said("own forward: its logits differ")


def test_the_check_is_made_again_at_each_evaluation(said):
    net = toys.model()
    run = toys.trainer(net, predict_with_generate=True, generation_max_length=8)
    run.predict(ROWS)
    # An edit that the adapter knows nothing of.
    net.decoder.dropout.forward = lambda hidden: hidden.flip(-1)
    assert toys.trimmed(run.predict(ROWS).predictions) == toys.generated(net, ROWS, max_length=8)
    assert said("own forward: its logits differ")


def test_fast_decoding_off_calls_generate_silently(fast_rows, said):
    output = toys.trainer(predict_with_generate=True, fast_decoding=False).predict(ROWS, max_length=8)
    assert toys.trimmed(output.predictions) == toys.generated(toys.model(), ROWS, max_length=8)
    assert not fast_rows and not said("falls back")


def test_short_rows_travel_together_and_runaway_outputs_stay_in_the_budget(fast_rows, monkeypatch):
    rows = [*toys.rows(60, longest=3), {"input_ids": [5] * 100, "attention_mask": [1] * 100, "labels": [6] * 100}]
    net, cached, step = toys.model().double(), [], CrossDecoder.step

    def watched(self, *args):
        logits = step(self, *args)
        cached.append(sum(tensor.nbytes for tensor in self._cache.layers + self._cross))
        return logits

    monkeypatch.setattr(CrossDecoder, "step", watched)
    options = {"min_length": 0, "max_new_tokens": 90, "suppress_tokens": [toys.EOS, toys.PAD]}
    output = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=4).predict(rows, **options)
    assert max(fast_rows) > 16 and sum(fast_rows) > len(rows)
    assert max(cached) <= Footprint.of(T5(net), 1, 8).budget(4, 1, 100, 90, 100)
    batch = toys.collate(rows)
    assert toys.trimmed(output.predictions) == toys.trimmed(
        net.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **options)
    )


def test_out_of_memory_halves_the_batch_with_one_warning(monkeypatch, said):
    run = toys.trainer(predict_with_generate=True, generation_max_length=8)
    expected, decode = run.predict(ROWS), engine._decode_rows

    def small_device(*args):
        if len(args[1]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return decode(*args)

    monkeypatch.setattr(engine, "_decode_rows", small_device)
    output = run.predict(ROWS)
    assert output.predictions.tolist() == expected.predictions.tolist()
    assert output.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])
    assert len(said("out of memory")) == 1


def test_a_subclass_sees_each_row_once_in_batches_of_its_size(fast_rows):
    batches = []

    class Watching(s2strain.Seq2SeqTrainer):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            batches.append(toys.trimmed(inputs["input_ids"], skip=0))
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, max_new_tokens=3)

    output = toys.trainer(cls=Watching, predict_with_generate=True, per_device_eval_batch_size=4).predict(ROWS)
    assert sorted(row for batch in batches for row in batch) == sorted(row["input_ids"] for row in ROWS)
    assert [len(batch) for batch in batches] == fast_rows == [4, 4, 3]
    assert toys.trimmed(output.predictions) == toys.generated(toys.model(), ROWS, max_new_tokens=3)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
@pytest.mark.parametrize("beams", [1, 4])
def test_real_weights(name, beams, fast_rows):
    tokenizer, net = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    sources = [
        "translate English to German: The bridge stays closed until the repairs are finished in spring.",
        "summarize: The council met on Monday and voted to extend the tram line to the harbour. Work starts in May.",
        "translate English to French: Good morning.",
    ]
    options = {"num_beams": beams, "max_length": 40, "min_length": 5}
    run = toys.trainer(net, processing_class=tokenizer, data_collator=None, predict_with_generate=True)
    output = run.predict([dict(tokenizer(source)) for source in sources], **options)
    expected = net.generate(**tokenizer(sources, padding=True, return_tensors="pt"), **options)
    assert sum(fast_rows) == 3
    assert tokenizer.batch_decode(output.predictions, skip_special_tokens=True) == tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the products are for x86 processors")
@pytest.mark.parametrize("product", [cpu_matmul.mkl_product, cpu_matmul.onednn_product])
@pytest.mark.parametrize("family", toys.FAMILIES)
def test_each_processors_products_give_the_models_results(family, product, monkeypatch):
    sizes, net, rows = set(), toys.model(family), toys.rows(40)
    monkeypatch.setattr(cpu_matmul, "_best_product", lambda: lambda x, w: sizes.add(len(x)) or product(x, w))
    run = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=16)
    output = run.predict(rows, max_length=8, num_beams=2)
    assert min(sizes) < 60 and max(sizes) > 96
    assert toys.trimmed(output.predictions) == toys.generated(net, rows, max_length=8, num_beams=2)
    assert output.metrics["test_loss"] == pytest.approx(toys.token_mean_loss(net, rows).item(), rel=1e-5)
