"""Against ``model.generate`` on one prompt at a time, which has no padding."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import tape_graphs
from options import generation_options
from pytest import approx

from s2strain.generation import eligibility

CHATS = toys.chats(11)
GENERATE = {"predict_with_generate": True, "per_device_eval_batch_size": 3}


@pytest.fixture
def unchecked(monkeypatch):
    """For tests that count what the model reads, which the adapter's check would add to."""
    monkeypatch.setattr(eligibility, "_agrees_with_forward", lambda *_: True)


def answers(net, chats, **options):
    ends, found = np.ravel(options.get("eos_token_id", toys.EOS)).tolist(), []
    for prompt in (torch.tensor([toys.prompt_of(chat)]) for chat in chats):
        output = net.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        found += toys.trimmed(output[:, prompt.shape[1] :], ends, skip=0)
    return found


def mean_loss(net, chats, smoothing=0.0):
    logits = torch.cat([net(torch.tensor([chat["input_ids"]])).logits[0, :-1] for chat in chats])
    labels = torch.tensor([label for chat in chats for label in chat["labels"][1:]])
    return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)


@settings(max_examples=40)
@given(st.sampled_from([*toys.LLAMAS, "gpt2"]), st.integers(0, 999), generation_options(), st.booleans(), st.booleans())
def test_same_tokens_and_loss_in_float64(fast_rows, family, seed, options, left, replayed):
    fast_rows.clear()
    given = {name: value for name, value in options.items() if name != "forced_bos_token_id"}
    # For a decoder-only model, s2strain's limits count new tokens alone.
    options = {name.replace("_length", "_new_tokens"): value for name, value in given.items()}
    net, chats, tokenizer = toys.model(family, seed).double(), toys.chats(5, seed), toys.tokenizer()
    tokenizer.padding_side = "left" if left else "right"
    with pytest.MonkeyPatch.context() as patches:
        if replayed:
            tape_graphs(patches)
        output = toys.trainer(net, data_collator=hf.DataCollatorForSeq2Seq(tokenizer), **GENERATE).predict(
            chats, **given
        )
    ends = np.ravel(options.get("eos_token_id", toys.EOS)).tolist()
    assert toys.trimmed(output.predictions, ends, skip=0) == answers(net, chats, **options) and sum(fast_rows) >= 5
    assert output.metrics["test_loss"] == approx(mean_loss(net, chats).item(), rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_padding_is_no_part_of_a_repeated_ngram(family):
    net, tokenizer = toys.model(family).double(), toys.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    options = {"no_repeat_ngram_size": 1, "max_new_tokens": 12, "sequence_bias": [[[toys.EOS], 3.0]]}
    run = toys.trainer(net, processing_class=tokenizer, data_collator=hf.DataCollatorForSeq2Seq(tokenizer), **GENERATE)
    expected = answers(net, CHATS, **options)
    assert toys.trimmed(run.predict(CHATS, **options).predictions, skip=0) == expected
    assert sum(ids[-1] == toys.EOS for ids in expected) > 5


def test_the_toy_models_make_the_comparison_worth_something():
    outputs = [answers(toys.model(family), CHATS, max_new_tokens=20) for family in toys.LLAMAS]
    assert sum(len({tuple(ids) for ids in output}) > 5 and len(set(map(len, output))) > 1 for output in outputs) >= 3


@pytest.mark.parametrize("variant", ["plain", "lora", "smoothed", "beams"])
def test_one_pass_serves_loss_and_generation_and_logits_are_made_only_where_needed(variant, said, unchecked):
    net, smoothing, beams = toys.model("qwen3"), 0.1 * (variant == "smoothed"), 1 + 2 * (variant == "beams")
    embedding = net.get_input_embeddings()
    net = toys.lora(net).eval() if variant == "lora" else net
    expected, loss = answers(net, CHATS, max_new_tokens=1, num_beams=beams), mean_loss(net, CHATS, smoothing).item()
    run = toys.trainer(net, label_smoothing_factor=smoothing, **{**GENERATE, "per_device_eval_batch_size": 1})
    read = []
    embedding.forward = lambda ids, own=embedding.forward: read.append(ids.numel()) or own(ids)
    output = run.predict(CHATS, max_new_tokens=1, num_beams=beams)
    assert toys.trimmed(output.predictions, skip=0) == expected and output.metrics["test_loss"] == approx(
        loss, rel=1e-5
    )
    # Each token but a row's last once, and one step for each beam.
    assert sum(read) == sum(len(chat["input_ids"]) - 1 + beams for chat in CHATS) and not said("fast decoder")


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}])
def test_a_system_message_is_read_once(options, unchecked):
    net, system = toys.model("llama").double(), [toys.BOS, *range(5, 24)]
    chats = [{"input_ids": system + chat["input_ids"], "labels": [-100] * 20 + chat["labels"]} for chat in CHATS]
    chats.append({"input_ids": [*system, 7], "labels": [-100] * 20 + [7]})
    expected, loss = answers(net, chats, max_new_tokens=6, **options), mean_loss(net, chats).item()
    run, embedding, read = (
        toys.trainer(net, **{**GENERATE, "per_device_eval_batch_size": 12}),
        net.model.embed_tokens,
        [],
    )
    embedding.forward = lambda ids, own=embedding.forward: read.append(int((ids == toys.BOS).sum())) or own(ids)
    output = run.predict(chats, max_new_tokens=6, **options)
    assert toys.trimmed(output.predictions, skip=0) == expected
    assert output.metrics["test_loss"] == approx(loss, rel=1e-5)
    read.clear()
    run.predict(chats, max_new_tokens=1)
    assert sum(read) == 1


def test_a_repetition_penalty_ignores_padding_that_is_the_end_token():
    net, tokenizer = toys.model("llama", seed=2), toys.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    options = {"max_new_tokens": 12, "repetition_penalty": 5.0}
    run = toys.trainer(net, processing_class=tokenizer, data_collator=None, **GENERATE)
    expected = answers(net, CHATS, **options)
    assert toys.trimmed(run.predict(CHATS, **options).predictions, skip=0) == expected
    assert sum(ids[-1] == toys.EOS for ids in expected) > 3


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 6}, "outgrow the attention's window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_what_the_adapter_cannot_do_goes_through_the_forward(family, changes, reason, said):
    net = toys.model(family, **changes)
    output = toys.trainer(net, **GENERATE).predict(CHATS, max_new_tokens=9)
    assert toys.trimmed(output.predictions, skip=0) == answers(net, CHATS, max_new_tokens=9)
    assert output.metrics["test_loss"] == approx(mean_loss(net, CHATS).item(), rel=1e-5)
    (line,) = said("fast decoder")
    assert "own forward" in line and reason in line


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_rows_that_outgrow_the_budget_start_again_with_the_same_result(family, fast_rows):
    net, chats = toys.model(family).double(), [*toys.chats(40, longest=3), *toys.chats(1, seed=3, longest=20)]
    options = {"max_new_tokens": 70, "suppress_tokens": [toys.EOS, toys.PAD]}
    output = toys.trainer(net, **GENERATE).predict(chats, **options)
    assert sum(fast_rows) > len(chats)
    assert toys.trimmed(output.predictions[::8], skip=0) == answers(net, chats[::8], **options)
    assert output.metrics["test_loss"] == approx(mean_loss(net, chats).item(), rel=1e-5)


def test_prompts_of_one_token_and_rows_without_labels():
    net = toys.model("llama")
    chats = [{"input_ids": [token, 9], "attention_mask": [1, 1], "labels": [-100, 9]} for token in (5, 6, 7)]
    prompts = [{"input_ids": toys.prompt_of(chat)} for chat in (*chats, *CHATS)]
    run, expected = toys.trainer(net, **GENERATE), answers(net, [*chats, *CHATS], max_new_tokens=5)
    assert toys.trimmed(run.predict(chats, max_new_tokens=5).predictions, skip=0) == expected[:3]
    assert toys.trimmed(run.predict(prompts, max_new_tokens=5).predictions, skip=0) == expected


@pytest.mark.parametrize("dtype", ["autocast", torch.bfloat16])
def test_half_precision_keeps_the_adapter(dtype, said):
    net = toys.model("llama")
    expected, loss = answers(net, CHATS, max_new_tokens=2), mean_loss(net, CHATS).item()
    run = toys.trainer(net if dtype == "autocast" else net.to(dtype), bf16=dtype == "autocast", **GENERATE)
    output = run.predict(CHATS, max_new_tokens=2)
    assert np.mean([a == b for a, b in zip(toys.trimmed(output.predictions, skip=0), expected, strict=True)]) > 0.7
    assert output.metrics["test_loss"] == approx(loss, rel=0.02) and not said("fast decoder")


def test_a_dialogue_is_scored_by_its_first_answer_and_saved_without_it():
    net, ids = toys.model("llama"), [5, 6, 7, 8, toys.EOS, 9, 10, 11, toys.EOS]
    chat = {"input_ids": ids, "labels": [-100, -100, *ids[2:5], -100, -100, *ids[7:]]}
    output = toys.trainer(net, save_predictions=True, **GENERATE).predict([chat], max_new_tokens=3)
    (record,) = (json.loads(path.read_text()) for path in Path("out/predictions").iterdir())
    assert (record["source"], record["reference"], toys.text(output.label_ids[0])) == ("w5 w6", "w7 w8", "w7 w8")
    assert output.metrics["test_loss"] == approx(mean_loss(net, [chat]).item(), rel=1e-5)


def test_a_batch_of_mixed_adapters_falls_back(said):
    net, chats = toys.lora(toys.model("llama")).eval(), [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}] * 2
    output = toys.trainer(net, **GENERATE).predict(chats, max_new_tokens=6, adapter_names=["default", "__base__"])
    expected = [answers(each, chats[:1], max_new_tokens=6)[0] for each in (net, toys.model("llama"))]
    assert toys.trimmed(output.predictions, skip=0) == expected and said("the option adapter_names")


def test_a_llama_classifier_is_no_language_model():
    net = hf.LlamaForSequenceClassification(toys.model("llama").config).eval()
    rows = [{"input_ids": [5 + row, 6, 7], "labels": row % 2} for row in range(5)]
    metrics = toys.trainer(net, data_collator=hf.default_data_collator, per_device_eval_batch_size=2).evaluate(rows)
    assert metrics["eval_loss"] == approx(net(**hf.default_data_collator(rows)).loss.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "lora"])
@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "label_smoothing_factor": 0.1}])
def test_the_lean_loss_trains_without_logits(family, options, said):
    net = toys.lora(toys.model("llama")) if family == "lora" else toys.model(family)
    loss = mean_loss(net, CHATS, options.get("label_smoothing_factor", 0.0))
    expected = [loss.item(), toys.gradient_norm(net, loss)]
    steps = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 1, "logging_steps": 1}
    run = toys.trainer(net, CHATS, **steps, **options)
    run.train()
    assert [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm")] == approx(expected, rel=1e-4)
    assert not said("lean loss falls back")


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gemma2", {}), ("granite", {"logits_scaling": 1.1}), ("mixtral", {"output_router_logits": True})],
)
def test_the_lean_loss_leaves_capped_or_scaled_logits_and_added_terms_to_the_model(name, changes, said):
    from architectures import config_of

    (config := config_of(name)).update(changes)
    net = hf.AutoModelForCausalLM.from_config(config)
    expected = net(**toys.collate(CHATS[:8])).loss.item()
    assert toys.trainer(net, CHATS[:8], max_steps=1).train().training_loss == approx(expected, rel=1e-6)
    assert said("is more than the cross-entropy")


@pytest.mark.pretrained
@pytest.mark.parametrize("beams", [1, 3])
def test_real_weights(beams, said):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, net = (
        hf.AutoTokenizer.from_pretrained(name),
        hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    )
    questions = ["What is the capital of France?", "Name three colours.", "Reword: The bridge stays closed until May."]
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": q}], add_generation_prompt=True) for q in questions
    ]
    run = toys.trainer(net, processing_class=tokenizer, data_collator=None, **GENERATE)
    output = run.predict(list(map(dict, prompts)), max_new_tokens=30, num_beams=beams)
    ids = [torch.tensor([prompt["input_ids"]]) for prompt in prompts]
    expected = [
        net.generate(row, attention_mask=torch.ones_like(row), max_new_tokens=30, num_beams=beams)[0, row.shape[1] :]
        for row in ids
    ]
    texts = [tokenizer.batch_decode(each, skip_special_tokens=True) for each in (output.predictions, expected)]
    assert texts[0] == texts[1] and "Paris" in texts[0][0] and not said("fast decoder")
