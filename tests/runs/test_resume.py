import errno
import json
import os
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import toys
from toys import OnTheFly, lengths_of

import s2strain

ROWS = toys.rows(29)
ORDERS = {
    "sortish": {"sortish_sampler": True},
    "budget": {"max_tokens_per_batch": 50},
    "stream": {"sortish_sampler": True, "sortish_buffer_size": 12, "train": toys.Stream(ROWS)},
    "stream with budget": {"max_tokens_per_batch": 60, "sortish_buffer_size": 12, "train": toys.Stream(ROWS)},
}


def make(**options):
    defaults = {"train": ROWS, "evaluation": ROWS[:3], "eval_strategy": "epoch", "max_steps": 14, "learning_rate": 1e-2}
    defaults |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "logging_steps": 1}
    return toys.trainer(toys.model(dropout=0.2, layers=1), **{**defaults, **options})


def counters(run):
    return run.state.global_step, run.state.source_tokens_seen, run.state.target_tokens_seen, run.state.samples_seen


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_resume_from_any_checkpoint_ends_bit_identical(order, strategy):
    whole = make(save_strategy=strategy, save_steps=1, **ORDERS[order])
    whole.train()
    checkpoints = sorted(Path("out").glob("checkpoint-*"))
    assert len(checkpoints) >= (14 if strategy == "steps" else 2)
    for checkpoint in checkpoints:
        resumed = make(output_dir="again", **ORDERS[order])
        resumed.train(str(checkpoint))
        assert toys.same_weights(resumed.model, whole.model), checkpoint
        assert counters(resumed) == counters(whole) and toys.logged(resumed, "loss") == toys.logged(whole, "loss")


def test_an_unsorted_stream_resumes_in_its_second_pass():
    whole = make(train=toys.Stream(ROWS[:24]), save_strategy="steps", save_steps=6, eval_strategy="no")
    whole.train()
    resumed = make(train=toys.Stream(ROWS[:24]), eval_strategy="no")
    resumed.train("out/checkpoint-6")
    assert counters(resumed) == counters(whole)


def test_skipped_rows_are_not_read():
    options = {"sortish_sampler": True, "train_lengths": lengths_of(ROWS), "max_steps": 5}
    make(train=(first := OnTheFly(ROWS)), save_strategy="steps", save_steps=3, **options).train()
    make(train=(second := OnTheFly(ROWS)), **options).train("out/checkpoint-3")
    assert second.read == first.read[-len(second.read) :] and len(second.read) <= 12


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "trainer_state.json").unlink(),
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: cut_short(folder / "trainer_state.json"),
        lambda folder: cut_short(folder / "model.safetensors"),
        lambda folder: cut_short(folder / "optimizer.pt"),
    ],
)
def test_a_half_written_checkpoint_is_passed_over(stock, damage, said):
    make(stock=stock, save_strategy="steps", save_steps=2, max_steps=4).train()
    damage(Path("out/checkpoint-4"))
    with pytest.raises(ValueError, match="Cannot resume from out/checkpoint-4"):
        make(max_steps=4).train("out/checkpoint-4")
    run = make(max_steps=4, save_strategy="steps", save_steps=1, save_total_limit=1)
    run.train(True)
    assert len(said("Passing over out/checkpoint-4")) == 1
    assert [path.name for path in Path("out").glob("*") if path.is_dir() and path.name != "earlier-runs"] == [
        "checkpoint-4"
    ]
    assert s2strain.TrainerState.load_from_json("out/checkpoint-4/trainer_state.json").samples_seen > 0


def test_a_failed_write_leaves_the_last_checkpoint_usable():
    class FullDisk(s2strain.Seq2SeqTrainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            if self.state.global_step == 4:
                Path("/dev/full").write_bytes(b"x")

    options = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "sortish_sampler": True}
    with pytest.raises(OSError, match=r"Could not write out/checkpoint-4: .*No space left"):
        make(cls=FullDisk, **options).train()
    assert [path.name for path in Path("out").rglob("checkpoint-*")] == ["checkpoint-2"]
    resumed, whole = make(**options), make(**options, output_dir="whole")
    resumed.train(True)
    torch.manual_seed(42)
    whole.train()
    assert toys.same_weights(resumed.model, whole.model)


def test_rotation_keeps_the_best_and_the_newest():
    values = iter([1.0, 5.0, 2.0, 3.0, 4.0])
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 5}
    run = make(
        compute_metrics=lambda _: {"score": next(values)}, metric_for_best_model="score", save_total_limit=2, **options
    )
    run.train()
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    for step in (2, 5):
        state = json.loads(Path(f"out/checkpoint-{step}/trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == "out/checkpoint-2"


def with_other_tokens(rows):
    return [{**row, "labels": [5] * len(row["labels"])} for row in rows]


@pytest.mark.parametrize(
    ("order", "change", "named"),
    [
        ("budget", {"max_tokens_per_batch": 80}, "max_tokens_per_batch was 50 and is 80"),
        ("sortish", {"per_device_train_batch_size": 4}, "batch size was 3 and is 4"),
        ("sortish", {"train": ROWS[:-1]}, "rows was 29 and is 28"),
        ("sortish", {"train": with_other_tokens(ROWS)}, "data checksum"),
        ("sortish", {"sortish_sampler": False}, "sampler was sortish and is random"),
        ("sortish", {"seed": 1}, "seed was 42 and is 1"),
        ("stream", {"train": toys.Stream(ROWS[1:])}, "does not begin with the rows"),
        ("stream", {"train": toys.Stream(ROWS[:3])}, "does not begin with the rows"),
    ],
)
def test_a_changed_run_says_what_changed_and_how_to_go_on(order, change, named):
    make(save_strategy="steps", max_steps=3, **ORDERS[order]).train()
    with pytest.raises(ValueError, match=f"{named}.*ignore_data_skip=True"):
        make(**{**ORDERS[order], **change}).train(True)
    run = make(**{**ORDERS[order], **change}, ignore_data_skip=True, max_steps=5)
    assert run.train(True).global_step == 5


def test_the_same_rows_in_another_container_resume():
    make(save_strategy="steps", max_steps=3, sortish_sampler=True).train()
    assert make(train=datasets.Dataset.from_list(ROWS), max_steps=4, sortish_sampler=True).train(True).global_step == 4


def test_the_stored_format_1_opens_and_a_later_one_is_refused():
    make(save_strategy="steps", max_steps=3, sortish_sampler=True).train()
    shutil.copy(toys.ROOT / "tests/stored/s2strain_state.json", "out/checkpoint-3")
    run = make(max_steps=3, sortish_sampler=True)
    run.train(True)
    assert (run.state.tokens_seen, run.state.samples_seen) == (262, 17)
    Path("out/checkpoint-3/s2strain_state.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="upgrade s2strain"):
        make().train(True)


def test_saving_where_only_files_open_for_writing_can_be_synced(monkeypatch):
    """As on Windows."""
    import fcntl

    sync, synced = os.fsync, []

    def picky(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(sync(descriptor))

    monkeypatch.setattr(os, "fsync", picky)
    toys.trainer(train=toys.rows(4), save_strategy="epoch", max_steps=1).train()
    assert len(synced) == len(list(Path("out/checkpoint-1").iterdir())) > 5
