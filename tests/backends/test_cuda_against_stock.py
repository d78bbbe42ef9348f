"""A few steps, an evaluation, a save and a resume, beside stock's, for a seeded draw of set-ups."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
import toys
import transformers as hf
from on_cuda import NEEDS_CUDA, count_replays, use_devices
from pytest import approx

pytestmark = NEEDS_CUDA
LIMIT = {"max_new_tokens": 5}
# Each has as many labels, since stock's loss for T5 and BART is a mean of the replicas' means.
ROWS = [{**row, "labels": [*(row["labels"][:-1] * 5)[:5], toys.EOS]} for row in toys.rows(8)]


class Case(NamedTuple):
    family: str
    precision: str
    weights: str
    devices: int


def drawn_cases():
    """A case is kept if it brings two choices together for the first time, until every two have met."""
    families = ["t5", "flan", "bart", "m2m100", "whisper", "llama"]
    every = list(map(Case._make, itertools.product(families, ["float32", "bf16", "fp16"], ["all", "lora"], [1, 2])))
    random.Random(0).shuffle(every)
    unmet = {pair for case in every for pair in itertools.combinations(case, 2)}
    drawn = []
    while unmet:
        drawn.append(max(every, key=lambda case: len(unmet.intersection(itertools.combinations(case, 2)))))
        unmet.difference_update(itertools.combinations(drawn[-1], 2))
    return drawn


def loaded_model(case):
    """As users have theirs. With smaller weights than the toys', which magnify each rounding."""
    net = toys.whisper() if case.family == "whisper" else toys.model(case.family, layers=1)
    for weight in net.parameters():
        if weight.ndim > 1:
            weight.data *= 0.5
    net.save_pretrained("model")
    net = type(net).from_pretrained("model")
    if case.weights == "all":
        return net
    if case.family == "whisper":
        return toys.lora(net, task_type=None)
    return toys.lora(net)


def rows_for(family):
    if family == "whisper":
        sounds = torch.randn(len(ROWS), 4, 20, generator=torch.Generator().manual_seed(0))
        return [{"input_features": sound, "labels": row["labels"]} for sound, row in zip(sounds, ROWS, strict=True)]
    if family == "llama":
        chats = ([*(row["input_ids"][:-1] * 4)[:4], *row["labels"]] for row in ROWS)
        return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * 4 + ids[4:]} for ids in chats]
    return ROWS


def trainer(case, **options):
    options |= {"use_cpu": False, "bf16": case.precision == "bf16", "fp16": case.precision == "fp16"}
    options |= {"max_steps": 4, "per_device_train_batch_size": 4 // case.devices, "logging_steps": 1}
    options |= {"optim": "sgd", "learning_rate": 0.1, "train_sampling_strategy": "sequential"}
    if case.family == "whisper":
        options |= {"data_collator": toys.features_collator("input_features"), "remove_unused_columns": False}
    return toys.trainer(loaded_model(case), rows_for(case.family), predict_with_generate=True, **options)


def stocks_tokens(run, case):
    """For a decoder-only model, stock must be given the prompts alone, and returns them too."""
    rows = rows_for(case.family)
    if case.family != "llama":
        return run.predict(rows, **LIMIT).predictions
    prompts = [{"input_ids": toys.prompt_of(row), "attention_mask": [1] * 4} for row in rows]
    run.data_collator = hf.default_data_collator
    return run.predict(prompts, **LIMIT).predictions[:, 4:]


def trained_weights(run):
    return torch.cat([weight.detach().flatten().cpu() for weight in run.model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("case", drawn_cases(), ids=lambda case: "-".join(map(str, case)))
def test_a_run_equals_stocks(case, monkeypatch, said):
    use_devices(case.devices, monkeypatch)
    in_half = case.precision != "float32"
    tolerance = 2e-2 if in_half else 1e-3
    rows = rows_for(case.family)
    stock = trainer(case, stock=True)
    # Or under DataParallel it doubles the loss of the models that take a count of tokens and ignore it.
    stock.model_accepts_loss_kwargs = False
    start = trained_weights(stock)
    stock.train()
    ours = trainer(case, save_strategy="steps", save_steps=3, metric_digits=9)
    ours.train()
    assert toys.logged(ours, "loss") == approx(toys.logged(stock, "loss"), rel=tolerance)
    moved = (trained_weights(stock) - start).norm()
    assert (trained_weights(ours) - trained_weights(stock)).norm() < 10 * tolerance * moved

    resumed = trainer(case, output_dir="resumed")
    resumed.train("out/checkpoint-3")
    assert (trained_weights(resumed) - trained_weights(ours)).norm() < tolerance * moved / 10

    # So that the two evaluate the same model.
    stock.model.load_state_dict(ours.model.state_dict())
    replays = count_replays(monkeypatch)
    output = ours.predict(rows, **LIMIT)
    assert replays and not said("fast decoder")
    assert output.metrics["test_loss"] == approx(stock.evaluate(rows, **LIMIT)["eval_loss"], rel=tolerance)
    both = (toys.trimmed(tokens) for tokens in (output.predictions, stocks_tokens(stock, case)))
    same = sum(first == second for first, second in zip(*both, strict=True))
    assert same >= (6 if in_half else 8)
