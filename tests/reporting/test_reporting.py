import json
import math
import re
import sys
import time
from pathlib import Path

import pytest
import torch
import toys
import transformers as hf
from pytest import approx

import s2strain
from s2strain.training import throughput

ROWS = toys.rows(32)
RUN = {
    "train": ROWS,
    "evaluation": ROWS[:6],
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "num_train_epochs": 3,
}
GENERATE = {"predict_with_generate": True, "generation_max_length": 6}


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def lines(path):
    return [strict(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def summary(folder="out"):
    return strict(Path(folder, "metrics.json").read_text())


def scores(*values):
    remaining = iter(values)
    return lambda _: {"score": next(remaining)}


def test_plain_console(capsys, said):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "disable_tqdm": False}
    run = toys.trainer(
        compute_metrics=scores(1.0, 3.25, 2.123456789), metric_for_best_model="score", **RUN, **GENERATE, **options
    )
    result = run.train()
    run.log_metrics("train", result.metrics)
    printed = capsys.readouterr()
    assert not re.search(r"[\x00-\x09\x0b-\x1f]|flos", printed.out + printed.err)
    evaluations = [line for line in printed.out.splitlines() if line.startswith("eval")]
    assert ["* best" in line for line in evaluations] == [True, True, False]
    assert len({line.index("gen_len") for line in evaluations}) == 1 and "score 2.1235 " in evaluations[2]
    assert re.search(r"^Epoch 2/3  step  6/12  loss [\d.]+  lr \S+  [\d,]+ tok/s  ETA \d\d:\d\d$", printed.out, re.M)
    (opening,) = said("optimizer step")
    assert all(part in opening for part in ("8 rows", "4 steps per epoch", "first evaluation at step 4"))
    assert (
        run.state.total_flos
        == 6
        * run.model.num_parameters(exclude_embeddings=True)
        * round(run.state.total_flos / 6 / run.model.num_parameters(exclude_embeddings=True))
        > 0
    )


def test_one_bar_on_a_terminal_that_resumes_in_place(capsys, monkeypatch):
    toys.trainer(save_strategy="steps", save_steps=6, **RUN).train()
    assert "".join(capsys.readouterr()).replace("\n", "").isprintable()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    toys.trainer(disable_tqdm=False, **RUN).train("out/checkpoint-6")
    bars = [part for part in capsys.readouterr().err.split("\r") if part.strip()]
    assert re.match(r"Epoch 2/3 \|.*\| 6/12", bars[0]) and any("Evaluating" in bar for bar in bars)
    assert re.match(r"Epoch 3/3 \|.*\| 12/12 ETA 00:00, loss [\d.]+, lr \S+, [\d,]+ tok/s", bars[-1])


def test_a_narrow_terminal_breaks_an_evaluation_line_between_words(capsys, monkeypatch):
    run = toys.trainer(**RUN, **GENERATE)
    run.evaluate()
    whole = capsys.readouterr().out
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run.evaluate()
    narrow = capsys.readouterr().out
    assert narrow.split() == whole.split() and max(map(len, narrow.splitlines())) <= 20 < len(whole)


def test_notebooks_keep_their_display(monkeypatch):
    notebook = pytest.importorskip("transformers.utils.notebook")
    shown = []

    class Handle:
        def update(self, html):
            shown.append(html.data)

    monkeypatch.setattr(notebook.disp, "display", lambda html, **_: shown.append(html.data) or Handle())
    monkeypatch.setattr(
        sys.modules[hf.Trainer.__module__], "DEFAULT_PROGRESS_CALLBACK", notebook.NotebookProgressCallback
    )
    toys.trainer(disable_tqdm=False, **RUN, **GENERATE).train()
    assert "[12/12" in shown[-1] and "Validation Loss" in shown[-1] and "Gen Len" in shown[-1]


def test_people_read_rounded_numbers_and_decisions_use_exact_ones():
    exact = []

    class Tracker(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            exact.append(dict(logs))

    options = {
        "learning_rate": 3.21749e-7,
        "lr_scheduler_type": "constant",
        "metric_digits": 4,
        "save_strategy": "steps",
        "save_steps": 4,
    }
    values = (0.50000001, 0.50000003, 0.50000002, 0.123456789)
    run = toys.trainer(
        compute_metrics=scores(*values),
        metric_for_best_model="score",
        load_best_model_at_end=True,
        callbacks=[Tracker()],
        **RUN,
        **GENERATE,
        **options,
    )
    run.train()
    assert toys.logged(run, "learning_rate")[0] == 3.217e-7 and exact[0]["learning_rate"] == 3.21749e-7
    assert toys.logged(run, "eval_score") == [0.5] * 3 and run.state.best_metric == values[1]
    assert run.state.best_model_checkpoint == "out/checkpoint-8" and summary()["best"]["step"] == 8
    metrics = run.evaluate()
    run.save_metrics("eval", {**metrics, "rows": 123456789})
    saved = json.loads(Path("out/eval_results.json").read_text())
    assert (metrics["eval_score"], saved["eval_score"], saved["rows"]) == (values[3], 0.1235, 123456789)
    assert summary()["latest"]["tokens_seen"] == 3 * toys.real_tokens(ROWS) and summary()["best"]["step"] == 8


def test_throughput_leaves_out_evaluation_and_saving(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(throughput, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))

    class Timed(s2strain.Seq2SeqTrainer):
        def training_step(self, *args):
            clock[0] += 0.5
            return super().training_step(*args)

        def prediction_step(self, *args, **kwargs):
            clock[0] += 100
            return super().prediction_step(*args, **kwargs)

        def save_model(self, *args, **kwargs):
            clock[0] += 100
            super().save_model(*args, **kwargs)

    options = {**RUN, "logging_steps": 4, "eval_steps": 3, "save_strategy": "steps", "save_steps": 5}
    run = toys.trainer(cls=Timed, train_sampling_strategy="sequential", **options)
    run.train()
    batches = [toys.collate(ROWS[start : start + 8]) for start in range(0, 32, 8)]
    padding = 1 - toys.real_tokens(ROWS) / sum(
        batch["input_ids"].numel() + batch["labels"].numel() for batch in batches
    )
    expected = {
        "samples_per_second": 16,
        "seconds_per_sample": 1 / 16,
        "tokens_per_second": toys.real_tokens(ROWS) / 2,
        "padding_ratio": padding,
    }
    training = [line for line in run.state.log_history if "loss" in line]
    assert [{key: line[key] for key in expected} for line in training] == [approx(expected, rel=1e-4)] * 3
    assert [line["samples_seen"] for line in training] == [32, 64, 96]
    assert all("tokens_seen" in line for line in run.state.log_history)


def test_scalars_from_compute_loss_are_averaged_over_the_window():
    class Logging(s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            self.log_scalars(step_then=self.state.global_step, constant=torch.tensor(2.0, requires_grad=True))
            return super().compute_loss(model, inputs, **options)

    run = toys.trainer(cls=Logging, **RUN)
    run.train()
    assert toys.logged(run, "step_then") == [0.5, 2.5, 4.5, 6.5, 8.5, 10.5] and set(toys.logged(run, "constant")) == {2}


@pytest.mark.parametrize("sortish", [False, True])
def test_much_padding_is_mentioned_once(sortish, said):
    toys.trainer(**{**RUN, "train": toys.rows(32, longest=60)}, sortish_sampler=sortish, pack_batches=False).train()
    assert len(said("are padding")) == (not sortish)


@pytest.mark.parametrize(("each_step", "warned_at"), [(2, []), (4, [24])])
def test_compilations_that_grow_past_warm_up_are_mentioned_once(each_step, warned_at, said):
    run = toys.trainer(train=ROWS, logging_steps=1, max_steps=10, xla_buckets=1)
    # A real compilation takes seconds; the XLA suite checks the real count.
    run._backend.compilations = lambda: each_step * run.state.global_step
    run.train()
    assert [int(re.search(r"compiled (\d+)", line)[1]) for line in said("past warm-up")] == warned_at


@pytest.mark.parametrize("hidden", [True, False])
def test_nonfinite_losses_are_counted(hidden, said):
    class Breaking(s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss = super().compute_loss(model, inputs) * 0 + (math.nan if self.state.global_step in (2, 4, 5) else 3)
            return loss

    run = toys.trainer(train=ROWS, cls=Breaking, logging_steps=2, max_steps=8, logging_nan_inf_filter=hidden)
    run.train()
    logged = [line for line in lines("out/log_history.jsonl") if "loss" in line]
    assert [line.get("nonfinite_losses") for line in logged] == [None, 1, 2, None]
    assert [line["loss"] for line in logged] == [3, 3 if hidden else None, None, 3]
    assert len(said("Non-finite")) == 2 and summary()["format"] == 1 and run.args.logging_nan_inf_filter is hidden


def test_files_are_current_at_every_log():
    class Check(hf.TrainerCallback):
        checks = 0

        def on_step_begin(self, args, state, control, **kwargs):
            assert lines("out/log_history.jsonl") == state.log_history
            assert summary()["latest"].get("step", 0) == state.global_step // 2 * 2
            Check.checks += 1

    run = toys.trainer(callbacks=[Check()], **RUN)
    run.train()
    evaluations = [line for line in run.state.log_history if "eval_loss" in line]
    assert Check.checks == 12 and list(summary()) == ["format", "run_id", "latest", "best", "evaluations"]
    assert summary()["evaluations"] == evaluations and summary()["best"] == min(
        evaluations, key=lambda line: line["eval_loss"]
    )


def test_a_lines_kind_does_not_depend_on_the_names_of_its_keys(capsys):
    class Logging(s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            self.log_scalars(data_runtime=0.5, eval_like=1.0, train_runtime=2.0, total_flos=3.0)
            return super().compute_loss(model, inputs, **options)

        def log(self, logs, *rest):
            super().log({**logs, "copied": 1}, *rest)

    run = toys.trainer(cls=Logging, **{**RUN, "max_steps": 4})
    run.train()
    run.evaluate(metric_key_prefix="train")
    run.log({"note": 1.0})
    kinds = ["training", "training", "evaluation", "closing", "evaluation", "other"]
    assert [line["log_kind"] for line in lines("out/log_history.jsonl")] == kinds
    assert len(summary()["evaluations"]) == 2 and toys.logged(run, "tokens_per_second")[0] > 0
    assert capsys.readouterr().out.count("data_runtime 0.5") == 2


def test_a_resume_from_an_earlier_checkpoint_leaves_no_abandoned_steps():
    options = {
        "save_strategy": "steps",
        "save_steps": 4,
        "save_predictions": True,
        "eval_on_start": True,
        **RUN,
        **GENERATE,
    }
    toys.trainer(**options).train()
    whole = lines("out/log_history.jsonl")
    toys.trainer(**{**options, "num_train_epochs": 2}).train("out/checkpoint-4")
    assert [line["step"] for line in lines("out/log_history.jsonl")] == [0, 2, 4, 4, 6, 8, 8, 8]
    assert [line["step"] for line in summary()["evaluations"]] == [0, 4, 8] and summary()["best"]["step"] <= 8
    assert sorted(path.name for path in Path("out/predictions").iterdir()) == [
        f"eval-step-{n}.jsonl" for n in (0, 4, 8)
    ]
    assert lines("out/earlier-runs/1/log_history.jsonl") == whole


def test_a_new_run_keeps_the_old_ones_files(said):
    options = {**RUN, "save_strategy": "epoch"}
    toys.trainer(**options).train()
    before = lines("out/log_history.jsonl"), summary()
    toys.trainer().evaluate(ROWS)
    assert lines("out/log_history.jsonl")[:-1] == before[0] and summary()["best"] == before[1]["best"]
    toys.trainer(**{**options, "num_train_epochs": 1}).train()
    assert lines("out/earlier-runs/1/log_history.jsonl")[:-1] == before[0]
    assert lines("out/log_history.jsonl")[-1]["step"] == 4 and said("earlier-runs/1") and said("up to checkpoint-12")


NASTY = "**bold** <img src=x> `a` \x1b[31m\x9b \u2028 Grüße\n# title"


def test_saved_predictions_keep_order_and_text():
    rows = [{**row, "source": f"{n} {NASTY}", "target": "007"} for n, row in enumerate(ROWS)]
    run = toys.trainer(save_predictions=True, **GENERATE)
    run.evaluate(rows)
    run.evaluate(ROWS[:3])
    texts = [toys.text(ids) for ids in toys.generated(toys.model(), ROWS, max_length=6)]
    assert lines("out/predictions/eval-step-0.jsonl") == [
        {"source": row["source"], "prediction": text, "reference": "007"} for row, text in zip(rows, texts, strict=True)
    ]
    decoded = lines("out/predictions/eval-step-0.2.jsonl")[2]
    assert decoded == {
        "source": toys.text(ROWS[2]["input_ids"]),
        "prediction": texts[2],
        "reference": toys.text(ROWS[2]["labels"]),
    }


def test_control_characters_never_reach_the_terminal(capsys):
    toys.trainer(compute_metrics=lambda _: {"example": NASTY}, **GENERATE).evaluate(ROWS[:2])
    printed = capsys.readouterr().out
    assert "Grüße" in printed and printed[:-1].isprintable()


def test_tensorboard_gets_scalars_and_literal_samples():
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    run = toys.trainer(
        report_to="tensorboard",
        log_samples=5,
        **{**RUN, "evaluation": [{**row, "source": NASTY} for row in ROWS[:6]]},
        **GENERATE,
    )
    run.train()
    events = EventAccumulator(str(next(Path("out/runs").iterdir()))).Reload()
    assert [event.value for event in events.Scalars("eval/loss")] == approx(toys.logged(run, "eval_loss"), rel=1e-4)
    assert events.Scalars("train/tokens_seen")[-1].value == run.state.tokens_seen
    assert events.Scalars("train/cumulative_flos")[-1].value == approx(run.state.total_flos)
    samples = events.Tensors("samples/eval/text_summary")
    html = markdown_to_safe_html(samples[0].tensor_proto.string_val[0])
    assert [event.step for event in samples] == [4, 8, 12] and html.count("**bold** &lt;img") == 5
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code"}


def wandb_history(folder):
    """Each run's id and rows, from the files of wandb's offline mode."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/offline-run-*/run-*.wandb")):
        data, at, pending, rows = path.read_bytes(), 7, b"", []
        # LevelDB's log format: blocks of 32 KiB, and a header of 7 bytes before each part of a record.
        while at + 7 <= len(data):
            if (left := 32768 - at % 32768) < 7:
                at += left
                continue
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                record, pending = Record.FromString(pending), b""
                if items := record.history.item:
                    rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
        yield path.stem.removeprefix("run-"), rows


def test_wandb_has_one_run_across_a_resume(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    options = {"report_to": "wandb", "log_samples": 2, "save_strategy": "epoch", **RUN, **GENERATE}
    for epochs, resume in ((2, None), (3, True)):
        run = toys.trainer(**{**options, "num_train_epochs": epochs})
        run.train(resume)
        assert wandb.run.name == run.args.run_name == "out"
        wandb.finish()
        # Offline runs of one id need folders of different seconds.
        time.sleep(1)
    wandb.teardown()
    (first_id, first), (second_id, second) = wandb_history(tmp_path)
    rows = first + second
    evaluations = [row for row in rows if "eval/loss" in row]
    assert first_id == second_id
    assert [row["train/tokens_seen"] for row in evaluations] == [n * toys.real_tokens(ROWS) for n in (1, 2, 3)]
    assert all({"train/tokens_seen", "train/cumulative_flos"} <= set(row) for row in rows if "train/loss" in row)
    assert evaluations[-1]["eval/loss"] == approx(toys.logged(run, "eval_loss")[-1], rel=1e-4)
    tables = [
        json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/media/table/samples/*.json")
    ]
    assert sum(any(key.startswith("samples/eval") for key in row) for row in rows) == 3
    assert len({tuple(row[0] for row in table["data"]) for table in tables}) == 1
    assert tables[0]["columns"] == ["source", "prediction", "reference"]
