import pytest
import torch
import toys
from pytest import approx

COLLATE = toys.features_collator("input_features")
ROWS = [
    {"input_features": 3 * torch.randn(4, 20, generator=torch.Generator().manual_seed(seed)), "labels": row["labels"]}
    for seed, row in enumerate(toys.rows(9))
]


def trainer(net, **options):
    return toys.trainer(net, ROWS, data_collator=COLLATE, processing_class=None, predict_with_generate=True, **options)


def without_padding(sequences):
    return [[token for token in ids if token != 1] for ids in sequences]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": "fr", "task": "translate"},
        {"num_beams": 3, "suppress_tokens": [4, 9, 20, 35], "begin_suppress_tokens": [1, 12, 16]},
        {"language": "en", "prompt_ids": torch.tensor([34, 5, 6]), "max_new_tokens": 5, "no_repeat_ngram_size": 2},
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_same_tokens_and_loss_from_one_pass_of_the_encoder(options, lora, fast_rows, said):
    net = toys.whisper(seed=1)
    encoded, first = [], net.model.encoder.conv1
    net = toys.lora(net, task_type=None).eval() if lora else net
    expected = [net.generate(row["input_features"][None], **options)[0].tolist() for row in ROWS]
    loss = net(**COLLATE(ROWS)).loss.item()
    first.forward = lambda sound, own=first.forward: encoded.append(len(sound)) or own(sound)
    output = trainer(net, per_device_eval_batch_size=4).predict(ROWS, **options)
    assert without_padding(output.predictions.tolist()) == without_padding(expected)
    assert len({tuple(ids) for ids in expected}) > 2 and output.metrics["test_loss"] == approx(loss, rel=1e-5)
    assert sum(encoded) == sum(fast_rows) == len(ROWS) and not said("fast decoder") and not said("lean loss")


def test_timestamps_and_long_sound_give_upstreams_tokens(said):
    net = toys.whisper()
    net.generation_config.update(no_timestamps_token_id=29, max_initial_timestamp_index=2)
    sound = torch.randn(3, 4, 50, generator=torch.Generator().manual_seed(0))
    batch = {"input_features": sound, "attention_mask": torch.ones(3, 50, dtype=torch.long)}
    run = toys.trainer(net, data_collator=lambda rows: dict(batch), processing_class=None, predict_with_generate=True)
    output = run.predict([{"input_features": row} for row in sound], return_timestamps=True, language="en")
    expected = net.generate(**batch, return_timestamps=True, language="en").tolist()
    assert without_padding(output.predictions.tolist()) == without_padding(expected)
    assert any(token > 29 for token in expected[0])


def test_what_needs_upstreams_outputs_falls_back(fast_rows, said):
    net, options = toys.whisper(), {"language": "en", "logprob_threshold": -9.0, "temperature": (0.0, 0.5)}
    output = trainer(net).predict(ROWS, **options)
    expected = net.generate(COLLATE(ROWS)["input_features"], **options).tolist()
    assert without_padding(output.predictions.tolist()) == without_padding(expected)
    assert not fast_rows and said("fast decoder falls back")


def test_samples_do_not_depend_on_the_batch(fast_rows):
    options = {"language": "en", "temperature": 2.0, "do_sample": True}
    first, second = (
        without_padding(trainer(toys.whisper(), per_device_eval_batch_size=size).predict(ROWS, **options)[0].tolist())
        for size in (2, 9)
    )
    greedy = trainer(toys.whisper()).predict(ROWS, language="en").predictions.tolist()
    assert first == second != without_padding(greedy) and sum(fast_rows) == 3 * len(ROWS)


def test_a_list_of_languages_is_refused_and_copies_are_announced(said):
    run = trainer(toys.whisper())
    with pytest.raises(ValueError, match="target_language_from"):
        run.predict(ROWS[:2], language=["en", "fr"])
    first, second = run.predict(ROWS[:1], num_beams=2, num_return_sequences=2).predictions.tolist()
    assert first == second and said("copies of the best")


def test_the_lean_loss(said):
    net = toys.whisper()
    loss = net(**COLLATE(ROWS)).loss
    expected = [loss.item(), toys.gradient_norm(net, loss)]
    run = trainer(net, per_device_train_batch_size=3, gradient_accumulation_steps=3, max_steps=1, logging_steps=1)
    run.train()
    assert [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm")] == approx(expected, rel=1e-4)
    assert not said("lean loss")
    with pytest.raises(ValueError, match="cannot exceed the maximum allowed length of 24"):
        run.evaluate([{**ROWS[0], "labels": [5] * 25}])
