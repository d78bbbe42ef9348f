import json
import re
import subprocess
import sys
import time
from pathlib import Path

import datasets
import pytest
import torch
import toys
import transformers as hf
from toys import OnTheFly, lengths_of

import s2strain

ROWS = toys.rows(37)
ORDERS = {"random": {}, "sortish": {"sortish_sampler": True}, "budget": {"max_tokens_per_batch": 60}}


class Recording(s2strain.Seq2SeqTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.batches = [*getattr(self, "batches", []), dict(inputs)]
        return super().training_step(model, inputs, num_items_in_batch)

    def trained_rows(self):
        return [row for batch in self.batches for row in toys.trimmed(batch["input_ids"], skip=0)]


@pytest.mark.parametrize("order", ORDERS)
def test_counters_equal_a_hand_count_at_every_step(order):
    seen = []

    class Watch(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            rows = len(run.trained_rows())
            targets = sum(int((batch["labels"] != -100).sum()) for batch in run.batches)
            seen.append((state.samples_seen, state.tokens_seen) == (rows, targets + sum(map(len, run.trained_rows()))))

    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    run = toys.trainer(train=ROWS, cls=Recording, callbacks=[Watch()], **options, **ORDERS[order])
    assert run.state.tokens_seen == 0
    run.train()
    state = run.state
    assert isinstance(state, s2strain.TrainerState) and all(seen) and len(seen) == state.max_steps
    assert (state.samples_seen, state.tokens_seen, state.epoch) == (74, 2 * toys.real_tokens(ROWS), 2)
    assert state.target_tokens_seen == 2 * sum(len(row["labels"]) for row in ROWS)
    assert state.tokens_per_second / state.samples_per_second == pytest.approx(toys.real_tokens(ROWS) / 37)
    first, second = run.trained_rows()[:37], run.trained_rows()[37:]
    assert sorted(first) == sorted(second) == sorted(row["input_ids"] for row in ROWS) and first != second


@pytest.mark.parametrize("kind", [list, toys.Stream])
@pytest.mark.parametrize("multiple", [None, 8])
def test_the_token_budget_holds_with_the_collators_own_padding(kind, multiple):
    collator = hf.DataCollatorForSeq2Seq(toys.tokenizer(), pad_to_multiple_of=multiple)
    run = toys.trainer(train=kind(ROWS), cls=Recording, data_collator=collator, max_tokens_per_batch=70, max_steps=25)
    run.train()
    sizes = [batch["input_ids"].numel() + batch["labels"].numel() for batch in run.batches]
    assert 60 < max(sizes) <= 70 and len(sizes) == 25


def test_a_stream_is_sorted_within_its_buffer_and_read_in_passes():
    rows = toys.rows(96, longest=40)
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    options = {"sortish_sampler": True, "sortish_buffer_size": 48, "per_device_train_batch_size": 4, "max_steps": 48}
    run = toys.trainer(train=stream, cls=Recording, **options)
    run.train()
    trained = run.trained_rows()
    for start in (0, 48, 96, 144):
        assert sorted(trained[start : start + 48]) == sorted(row["input_ids"] for row in rows[start % 96 :][:48])
    assert toys.logged(run, "padding_ratio")[-1] < 0.22 and run.state.samples_seen == 192


def test_auto_find_batch_size_lowers_the_budget():
    class Small(Recording):
        def compute_loss(self, model, inputs, **options):
            if inputs["input_ids"].numel() + inputs["labels"].numel() > 50:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **options)

    run = toys.trainer(train=ROWS, cls=Small, max_tokens_per_batch=90, auto_find_batch_size=True, num_train_epochs=1)
    run.train()
    assert 40 < run.state.data_position["settings"]["max_tokens_per_batch"] < 60
    assert run.state.samples_seen == 37


def test_given_lengths_save_a_pass_over_the_data():
    data = OnTheFly(ROWS)
    toys.trainer(train=data, train_lengths=lengths_of(ROWS), sortish_sampler=True, num_train_epochs=1).train()
    assert sorted(data.read) == list(range(37))


def test_rows_that_are_slow_to_build_show_a_bar(capsys, monkeypatch):
    class Slow(OnTheFly):
        def __getitem__(self, row):
            # The bar appears after a second.
            time.sleep(1.1 if row == 20 and row not in self.read else 0)
            return super().__getitem__(row)

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    toys.trainer(train=Slow(ROWS), sortish_sampler=True).get_train_dataloader()
    assert re.search(r"Measuring rows.* 21/37", capsys.readouterr().err)


def test_checkpoints_move_both_ways(said):
    options = {"train": ROWS, "save_strategy": "steps", "save_steps": 5, "per_device_train_batch_size": 8}
    toys.trainer(num_train_epochs=1, **options).train()
    assert "tokens_seen" not in json.loads(Path("out/checkpoint-5/trainer_state.json").read_text())
    assert s2strain.TrainerState.load_from_json("out/checkpoint-5/trainer_state.json").tokens_seen == toys.real_tokens(
        ROWS
    )
    assert toys.trainer(stock=True, num_train_epochs=2, **options).train(True).global_step == 10
    ours = toys.trainer(num_train_epochs=3, sortish_sampler=True, **options)
    assert ours.train(True).global_step == 15
    assert ours.state.tokens_seen == toys.real_tokens(ROWS) and said("not written by s2strain")


def test_with_sortish_off_the_weights_follow_stocks():
    options = {"train": ROWS, "evaluation": ROWS[:4], "eval_strategy": "steps", "eval_steps": 3, "num_train_epochs": 2}
    nets = [toys.model(dropout=0.1) for _ in range(2)]
    for net, stock in zip(nets, (True, False), strict=True):
        own = {} if stock else {"pack_batches": False}
        toys.trainer(net, stock=stock, learning_rate=1e-2, optim="sgd", **options, **own).train()
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict(), atol=1e-5, rtol=0)
    assert not toys.same_weights(nets[0], toys.model())


def without(column):
    return [{name: ids for name, ids in row.items() if name != column} for row in ROWS]


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("sortish", [False, True])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "training data set is empty"),
        (without("labels"), "no 'labels' column"),
        (without("input_ids"), "no 'input_ids' column"),
        ([*ROWS, {**ROWS[0], "labels": []}], "Row 37 of the training data set has no target tokens"),
    ],
)
def test_bad_data_is_named_before_training(kind, sortish, rows, message):
    with pytest.raises(ValueError, match=message):
        toys.trainer(train=kind(rows), sortish_sampler=sortish).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens_per_batch": 0}, "max_tokens_per_batch must be"),
        ({"max_tokens_per_batch": 15}, r"Row \d+ has \d+ tokens"),
        ({"metric_digits": 2.5}, "metric_digits must be"),
        ({"label_smoothing_factor": 1.5}, "label_smoothing_factor must be"),
        ({"sortish_sampler": True, "train_sampling_strategy": "sequential"}, "both choose the batches"),
        ({"save_predictions": True}, "predict_with_generate=True"),
        ({"eval_on_start": True}, "no eval_dataset"),
        ({"eval_strategy": "epoch"}, "eval_dataset"),
        ({"eval_strategy": "epoch", "evaluation": {"dev": []}}, "dev data set is empty"),
        (
            {
                "eval_strategy": "epoch",
                "evaluation": ROWS,
                "predict_with_generate": True,
                "generation_kwargs": {"num_return_sequences": 2},
            },
            "num_return_sequences",
        ),
        ({"sortish_sampler": True, "train_lengths": [3]}, "train_lengths has 1 entries"),
        ({"max_tokens_per_batch": 40, "train_lengths": [1] * 37}, "longer than they were measured"),
        ({"train": toys.Stream(without("labels")), "max_steps": 1}, "no 'labels' column"),
        ({"train": toys.Stream([]), "max_steps": 1}, "gave no rows|not contain any data"),
        ({"train": toys.Stream([]), "max_steps": 1, "sortish_sampler": True}, "gave no rows"),
        ({"net": toys.model("mbart"), "train": [{**ROWS[0], "labels": [-100]}]}, "no target tokens"),
    ],
)
def test_impossible_options_are_named_before_the_first_step(options, message):
    class NoStep(hf.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            raise AssertionError("Training began.")

    with pytest.raises(ValueError, match=message):
        toys.trainer(**{"train": ROWS, "callbacks": [NoStep()], **options}).train()


def test_importing_needs_no_optional_library_and_patches_nothing():
    program = """
import sys
for name in ("datasets", "sacrebleu", "rouge_score", "wandb", "optuna", "peft", "jiwer", "pyarrow"):
    sys.modules[name] = None
import transformers
before = dict(vars(transformers.Trainer)), transformers.Seq2SeqTrainer
from s2strain import Predictor, Seq2SeqTrainer, TextMetrics
assert (dict(vars(transformers.Trainer)), transformers.Seq2SeqTrainer) == before
import toys
rows = toys.rows(4)
run = toys.trainer(None, rows, rows, sortish_sampler=True, predict_with_generate=True, eval_strategy="epoch")
assert run.train().global_step == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=toys.environment())
