"""The models that people bring."""

import datasets
import numpy as np
import pytest
import torch
import toys
import transformers as hf
from pytest import approx

from s2strain import TextMetrics

ROWS = toys.rows(9)
GENERATE = {"predict_with_generate": True, "per_device_eval_batch_size": 4}


@pytest.mark.parametrize("side", ["left", "right"])
def test_decoder_only_models_generate_from_the_prompt_alone(side):
    net, tokenizer = toys.model("gpt2"), toys.tokenizer()
    tokenizer.padding_side = side
    prompts = [row["input_ids"][:-1] for row in ROWS]
    rows = [
        {"input_ids": prompt + row["labels"], "labels": [-100] * len(prompt) + row["labels"]}
        for prompt, row in zip(prompts, ROWS, strict=True)
    ]
    run = toys.trainer(net, data_collator=hf.DataCollatorForSeq2Seq(tokenizer), generation_max_length=6, **GENERATE)
    output = run.predict(rows)
    expected = [
        net.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt)), max_new_tokens=6)[
            0, len(prompt) :
        ]
        for prompt in prompts
    ]
    assert toys.trimmed(output.predictions, skip=0) == [toys.trimmed([ids.tolist()], skip=0)[0] for ids in expected]
    assert tokenizer.batch_decode(output.label_ids, skip_special_tokens=True) == [
        toys.text(row["labels"]) for row in ROWS
    ]
    with pytest.raises(ValueError, match="no prompt"):
        run.predict([{"input_ids": [5, 6], "labels": [5, 6]}])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_decoder_only_loss_and_counters(smoothing):
    net = toys.model("gpt2")
    rows = [
        {"input_ids": r["input_ids"] + r["labels"], "labels": [-100] * len(r["input_ids"]) + r["labels"]} for r in ROWS
    ]
    total = 0.0
    for row in rows:
        logits = net(torch.tensor([row["input_ids"]])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(row["labels"][1:]), reduction="sum", label_smoothing=smoothing
        ).item()
    targets = sum(len(row["labels"]) for row in ROWS)
    options = {
        "max_tokens_per_batch": 50,
        "gradient_accumulation_steps": 9,
        "max_steps": 1,
        "label_smoothing_factor": smoothing,
    }
    run = toys.trainer(net, rows, **options)
    assert run.evaluate(rows)["eval_loss"] == approx(total / targets, rel=1e-5)
    assert run.train().training_loss == approx(total / targets, rel=1e-5)
    assert (run.state.tokens_seen, run.state.target_tokens_seen) == (toys.real_tokens(ROWS), targets)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("where", ["labels", "language", "last label", "unsorted"])
def test_each_row_gets_its_own_language(where, fast):
    family, option = ("mbart", "decoder_start_token_id") if where == "last label" else ("m2m100", "forced_bos_token_id")
    net, languages = toys.model(family), [30 + number % 3 for number in range(9)]
    rows = [
        {
            **row,
            "labels": [*row["labels"], token] if where == "last label" else [token, *row["labels"]],
            "language": f"w{token}",
        }
        for row, token in zip(ROWS, languages, strict=True)
    ]
    source = "language" if where in ("language", "unsorted") else "labels"
    run = toys.trainer(
        net, target_language_from=source, fast_decoding=fast, eval_do_concat_batches=where != "unsorted", **GENERATE
    )
    output = run.predict(datasets.Dataset.from_list(rows), max_length=8, num_beams=2).predictions
    got = [ids for batch in output for ids in toys.trimmed(batch)] if where == "unsorted" else toys.trimmed(output)
    assert got == [
        toys.generated(net, [row], max_length=8, num_beams=2, **{option: token})[0]
        for row, token in zip(ROWS, languages, strict=True)
    ]


@pytest.mark.parametrize(
    ("row", "message"), [({"language": "xx"}, "no language 'xx'"), ({}, "no value under that name")]
)
def test_unknown_languages_are_named(row, message):
    with pytest.raises(ValueError, match=message):
        toys.trainer(toys.model("m2m100"), target_language_from="language", **GENERATE).predict([{**ROWS[0], **row}])


@pytest.mark.parametrize("source", ["labels", "spoken"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whisper_in_half_precision_with_a_language_and_task_for_each_row(source, dtype, monkeypatch):
    # As in real Whispers, attention's scale is a power of two, and so rounds alike wherever it is applied.
    net, rows = toys.whisper(decoder_attention_heads=4).to(dtype), []
    for number, row in enumerate(ROWS):
        spoken = [["en", "fr"][number % 2], ["transcribe", "translate"][number % 3 == 0]]
        prefix = [35 + number % 2, 37 + (number % 3 == 0), 39]
        rows.append({"input_features": torch.randn(4, 20), "labels": prefix + row["labels"], "spoken": spoken})
    expected = [
        net.generate(row["input_features"][None].to(dtype), language=row["spoken"][0], task=row["spoken"][1])[
            0
        ].tolist()
        for row in rows
    ]
    encoded, first = [], net.model.encoder.conv1
    monkeypatch.setattr(first, "forward", lambda x, forward=first.forward: encoded.append(len(x)) or forward(x))
    options = {
        "data_collator": toys.features_collator("input_features"),
        "processing_class": None,
        "target_language_from": source,
    }
    run = toys.trainer(net, rows, sortish_sampler=True, num_train_epochs=1, **options, **GENERATE)
    output = run.predict(rows)
    got, expected = ([[t for t in ids if t != 1] for ids in each] for each in (output.predictions.tolist(), expected))
    assert got == expected
    assert sum(encoded) == len(rows) and np.isfinite(output.metrics["test_loss"])
    assert output.metrics["test_gen_len"] == approx(np.mean(list(map(len, got))))
    run.train()
    assert (run.state.source_tokens_seen, run.state.tokens_seen) == (0, sum(len(row["labels"]) for row in rows))


@pytest.mark.parametrize("encoder", ["bert", "vit"])
def test_composed_models_train_and_evaluate(encoder):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "initializer_range": 0.5,
    }
    bert = {"vocab_size": 40, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, **sizes}
    torch.manual_seed(0)
    if encoder == "bert":
        config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(hf.BertConfig(**bert), hf.BertConfig(**bert))
        net, rows, name, options = hf.EncoderDecoderModel(config), ROWS, "input_ids", {}
    else:
        config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            hf.ViTConfig(image_size=8, patch_size=4, **sizes), hf.BertConfig(**bert)
        )
        net, name = hf.VisionEncoderDecoderModel(config), "pixel_values"
        rows, options = (
            [{name: torch.randn(3, 8, 8), "labels": row["labels"]} for row in ROWS],
            {"data_collator": toys.features_collator(name)},
        )
    for settings in (net.config, net.generation_config):
        settings.decoder_start_token_id, settings.pad_token_id, settings.eos_token_id = toys.BOS, toys.PAD, toys.EOS
    run = toys.trainer(
        net, rows, sortish_sampler=True, learning_rate=1e-2, generation_max_length=6, **options, **GENERATE
    )
    before = run.evaluate(rows)["eval_loss"]
    run.train()
    output = run.predict(rows)
    single = [{name: torch.as_tensor(row[name])[None]} for row in rows]
    assert toys.trimmed(output.predictions) == [toys.trimmed(net.generate(**row, max_length=6))[0] for row in single]
    total = sum(
        net(**inputs, labels=torch.tensor([row["labels"]])).loss.item() * len(row["labels"])
        for inputs, row in zip(single, rows, strict=True)
    )
    assert output.metrics["test_loss"] == approx(total / sum(len(row["labels"]) for row in rows), rel=1e-4)
    assert output.metrics["test_loss"] < before


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_whisper(dtype):
    """Needs espeak-ng, whose voice is the only speech at hand."""
    import io
    import subprocess
    import wave

    processor = hf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    net = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=dtype)
    rows = []
    for language, text in (
        ("en", "The weather is very nice today."),
        ("de", "Guten Morgen, wie geht es dir?"),
        ("en", "Please close the door."),
    ):
        with wave.open(
            io.BytesIO(subprocess.check_output(["espeak-ng", "-v", language, "-s", "140", "--stdout", text]))
        ) as sound:
            samples = np.frombuffer(sound.readframes(10**6), np.int16) / 2**15
            samples = np.interp(
                np.arange(0, len(samples), sound.getframerate() / 16000), np.arange(len(samples)), samples
            )
        processor.tokenizer.set_prefix_tokens(language=language, task="transcribe")
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features[0]
        rows.append(
            {
                "input_features": features,
                "labels": processor.tokenizer(text).input_ids[1:],
                "target": text,
                "language": language,
            }
        )
    options = {
        "data_collator": toys.features_collator("input_features"),
        "processing_class": processor,
        "target_language_from": "labels",
    }
    output = toys.trainer(
        net, compute_metrics=TextMetrics("wer", "cer"), generation_max_length=30, **options, **GENERATE
    ).predict(rows)
    expected = [
        net.generate(row["input_features"][None].to(dtype), language=row["language"], task="transcribe", max_length=30)[
            0
        ]
        for row in rows
    ]
    texts = processor.batch_decode(output.predictions, skip_special_tokens=True)
    print(texts, output.metrics)
    assert texts == processor.batch_decode(expected, skip_special_tokens=True) and output.metrics["test_cer"] < 50


def test_an_image_classifier_gets_no_key_about_tokens():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    net = hf.ViTForImageClassification(hf.ViTConfig(image_size=4, patch_size=2, num_labels=3, **sizes))
    rows = [{"pixel_values": torch.randn(3, 4, 4), "labels": number % 3} for number in range(10)]
    expected = net(**hf.default_data_collator(rows)).loss.item()
    options = {"data_collator": hf.default_data_collator, "processing_class": None, "logging_steps": 1}
    run = toys.trainer(net, rows, rows, eval_on_start=True, compute_metrics=lambda _: {}, max_steps=2, **options)
    run.train()
    assert toys.logged(run, "eval_loss") == approx([expected], rel=1e-4) and run.state.samples_seen == 10
    keys = {key for line in run.state.log_history for key in line}
    assert not {key for key in keys if "token" in key or "padding" in key or "perplexity" in key or "gen_" in key}


def test_a_ctc_loss_stays_a_mean_over_rows():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolution = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
    net = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=40, ctc_loss_reduction="mean", **sizes, **convolution)).eval()
    rows = [{"input_values": torch.randn(80), "labels": row["labels"]} for row in ROWS]
    collate = toys.features_collator("input_values")
    metrics = toys.trainer(net, data_collator=collate, per_device_eval_batch_size=2).evaluate(rows)
    assert (
        metrics["eval_loss"] == approx(net(**collate(rows)).loss.item(), rel=1e-4) and "eval_perplexity" not in metrics
    )
