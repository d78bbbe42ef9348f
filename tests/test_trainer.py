"""What users override and pass in, and the patterns of Hugging Face's example scripts."""

import dataclasses
import json
from pathlib import Path

import datasets
import pytest
import torch
import toys
import transformers as hf
from pytest import approx
from torch.utils.data import DataLoader

import s2strain

ROWS = toys.rows(13)
RUN = {
    "predict_with_generate": True,
    "generation_max_length": 7,
    "sortish_sampler": True,
    "num_train_epochs": 1,
    "logging_steps": 1,
}
HOOKS = (
    "compute_loss prediction_step training_step get_train_dataloader get_eval_dataloader "
    "get_test_dataloader evaluation_loop log evaluate get_batch_samples save_model"
)


def outcome(run, evaluation=ROWS):
    loss = run.train().training_loss
    output = run.predict(evaluation)
    losses = approx([loss, run.evaluate(evaluation)["eval_loss"], output.metrics["test_loss"]], rel=1e-4)
    return losses, toys.trimmed(output.predictions), run.state.tokens_seen


def same(first, second):
    return first[0] == second[0].expected and first[1:] == second[1:]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return outcome(toys.trainer(train=ROWS, output_dir=str(tmp_path_factory.mktemp("plain")), **RUN))


@pytest.mark.parametrize("hook", HOOKS.split())
def test_an_override_is_called_and_changes_nothing_by_being_there(hook, plain):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(hook)
        return getattr(s2strain.Seq2SeqTrainer, hook)(self, *args, **kwargs)

    run = toys.trainer(
        train=ROWS, cls=type("Mine", (s2strain.Seq2SeqTrainer,), {hook: override}), save_strategy="epoch", **RUN
    )
    assert same(outcome(run), plain) and calls


@pytest.mark.parametrize(
    "variant", ["raw text", "transform", "workers", "default collator", "model_init", "compiled", "torch format"]
)
def test_data_and_options_of_every_kind_give_the_same_run(variant, plain):
    tokenizer = toys.tokenizer()
    texts = datasets.Dataset.from_list(
        [{"a": toys.text(row["input_ids"]), "b": toys.text(row["labels"])} for row in ROWS]
    )

    def tokenise_rows(rows):
        return toys.collate([dict(tokenizer(row["a"], text_target=row["b"])) for row in rows])

    data, options = {
        "raw text": (texts, {"data_collator": tokenise_rows, "remove_unused_columns": False}),
        "transform": (
            texts.with_transform(lambda rows: dict(tokenizer(rows["a"], text_target=rows["b"]))),
            {"remove_unused_columns": False},
        ),
        "workers": (ROWS, {"dataloader_num_workers": 2}),
        "default collator": (ROWS, {"data_collator": None}),
        "model_init": (ROWS, {"model_init": lambda: toys.model()}),
        "compiled": (ROWS, {"torch_compile_backend": "eager"}),
        "torch format": (datasets.Dataset.from_list(ROWS).with_format("torch"), {}),
    }[variant]
    assert same(outcome(toys.trainer(train=data, **RUN, **options), data), plain)


@pytest.mark.parametrize("cls", [hf.TrainingArguments, hf.Seq2SeqTrainingArguments])
def test_stock_arguments(cls):
    extra = {"sortish_sampler": True, "predict_with_generate": True} if cls is hf.Seq2SeqTrainingArguments else {}
    args = cls("out", use_cpu=True, num_train_epochs=1, **extra)
    run = s2strain.Seq2SeqTrainer(toys.model(), args, toys.collate, ROWS, ROWS)
    run.train()
    assert isinstance(run, hf.Seq2SeqTrainer) and run.args is args and run.state.tokens_seen == toys.real_tokens(ROWS)
    assert ("eval_gen_len" in run.evaluate()) == bool(extra)


def test_inherited_options_keep_their_defaults():
    ours = {option.name: option.default for option in dataclasses.fields(s2strain.Seq2SeqTrainingArguments)}
    for option in dataclasses.fields(hf.Seq2SeqTrainingArguments):
        assert ours.pop(option.name) == option.default
    assert {name: default for name, default in ours.items() if default not in (None, False)} == {
        "sortish_buffer_size": 10_000, "weigh_steps_by_tokens": True, "lean_loss": True, "fast_decoding": True,
        "cuda_graphs": True, "metric_digits": 5, "xla_buckets": 4, "distill_weight": 0.5, "distill_temperature": 2.0,
        "pack_batches": True,
    }  # fmt: skip
    assert {"max_tokens_per_batch", "eval_subset_size", "target_language_from", "save_predictions", "xla_spmd"} <= set(
        ours
    )


def test_a_training_loader_of_the_users():
    class Mine(s2strain.Seq2SeqTrainer):
        def get_train_dataloader(self):
            return DataLoader(ROWS, batch_sampler=s2strain.SortishSampler(ROWS, 5), collate_fn=toys.collate)

    run = toys.trainer(train=ROWS, cls=Mine, num_train_epochs=2)
    assert run.train().global_step == 6 and run.state.tokens_seen == 2 * toys.real_tokens(ROWS)


def test_a_subclass_that_drives_the_loop_itself_gets_rows_in_order():
    class Driving(s2strain.Seq2SeqTrainer):
        def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
            self._gen_kwargs = {"max_length": 5, "num_beams": None}
            metrics, self.compute_metrics = self.compute_metrics, None
            self.output = self.evaluation_loop(
                self.get_eval_dataloader(), description="Evaluation", prediction_loss_only=None
            )
            self.compute_metrics = metrics
            self.log(self.output.metrics)
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, self.output.metrics)
            return self.output.metrics

    run = toys.trainer(None, ROWS, ROWS, cls=Driving, eval_strategy="epoch", **RUN)
    run.train()
    assert toys.trimmed(run.output.predictions) == toys.generated(run.model.eval(), ROWS, max_length=5)
    assert run.output.num_samples == 13 and len(json.loads(Path("out/metrics.json").read_text())["evaluations"]) == 1


def test_early_stopping_restores_the_best_model_and_a_model_card_is_written():
    values, weights = iter([1.0, 3.0, 2.0, 2.5, 9.0]), []

    def metrics(_):
        weights.append(run.model.shared.weight.clone())
        return {"score": next(values)}

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 9}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
    run = toys.trainer(
        None, ROWS, ROWS, compute_metrics=metrics, callbacks=[hf.EarlyStoppingCallback(2)], **options, **RUN
    )
    assert run.train().global_step == 4 and torch.equal(run.model.shared.weight, weights[1])
    run.create_model_card()
    assert "| Score" in Path("out/README.md").read_text()


OLD = [
    ("evaluation_strategy", "epoch", "eval_strategy", "epoch"),
    ("evaluate_during_training", True, "eval_strategy", "steps"),
    ("group_by_length", True, "train_sampling_strategy", "group_by_length"),
    ("warmup_ratio", 0.1, "warmup_steps", 0.1),
    ("label_smoothing", 0.2, "label_smoothing_factor", 0.2),
    ("overwrite_output_dir", True, "overwrite_output_dir", True),
]


@pytest.mark.parametrize(("old", "given", "new", "expected"), OLD)
@pytest.mark.parametrize("as_flag", [False, True])
def test_old_spellings(old, given, new, expected, as_flag, said):
    if as_flag:
        flags = ["--use_cpu", f"--{old}", *([] if given is True else [str(given)])]
        (args,) = hf.HfArgumentParser(s2strain.Seq2SeqTrainingArguments).parse_args_into_dataclasses(flags)
    else:
        args = s2strain.Seq2SeqTrainingArguments(use_cpu=True, **{old: given})
    s2strain.Seq2SeqTrainer(toys.model(), args, eval_dataset=ROWS)
    (warning,) = said(old)
    assert getattr(args, new) == expected and new in warning and args.do_eval == (new == "eval_strategy")


def test_old_tokenizer_argument_and_contradictions(said):
    tokenizer = toys.tokenizer()
    run = s2strain.Seq2SeqTrainer(
        toys.model(), s2strain.Seq2SeqTrainingArguments("out", use_cpu=True), tokenizer=tokenizer
    )
    assert run.processing_class is run.tokenizer is tokenizer and len(said("processing_class")) == 1
    assert s2strain.Seq2SeqTrainingArguments(use_cpu=True, warmup_ratio=1.0).get_warmup_steps(100) == 100
    with pytest.raises(ValueError, match="contradicts"):
        s2strain.Seq2SeqTrainingArguments(evaluation_strategy="epoch", eval_strategy="steps")


def test_t5_in_fp16_is_warned_about(said):
    toys.trainer(fp16_full_eval=True)
    toys.trainer(toys.model("bart"), fp16_full_eval=True)
    assert len(said("overflow in fp16")) == 1


@pytest.mark.parametrize("gpus", [1, 4])
def test_several_gpus_without_a_launcher_get_a_hint(gpus, said, monkeypatch):
    monkeypatch.setattr(s2strain.Seq2SeqTrainingArguments, "n_gpu", gpus)
    toys.trainer()
    assert len(said(f"torchrun --nproc_per_node {gpus}")) == (gpus > 1)


SCRIPT = """
import dataclasses, sys
import sibling, toys
from transformers import HfArgumentParser, Seq2SeqTrainer, Seq2SeqTrainingArguments

@dataclasses.dataclass
class Own:
    overwrite_output_dir: bool = False

if __name__ == "__main__":
    own, args = HfArgumentParser((Own, Seq2SeqTrainingArguments)).parse_args_into_dataclasses()
    trainer = Seq2SeqTrainer(toys.model(), args, toys.collate, toys.rows(13))
    trainer.train()
    print("RESULT", sys.argv[0], own.overwrite_output_dir, args.world_size, trainer.state.tokens_seen, flush=True)
    sys.exit(sibling.CODE if args.world_size == 1 else 0)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_run_puts_our_trainer_into_an_unmodified_script(ranks):
    Path("folder").mkdir()
    Path("folder/script.py").write_text(SCRIPT)
    Path("folder/sibling.py").write_text("CODE = 7")
    flags = ["--output_dir", "out", "--max_tokens_per_batch", "60", "--num_train_epochs", "1", "--overwrite_output_dir"]
    done = toys.python("-m", "s2strain", "run", "folder/script.py", *flags, ranks=ranks, check=False)
    assert done.returncode == (7 if ranks == 1 else 0), done.stderr
    assert f"RESULT folder/script.py True {ranks} {toys.real_tokens(ROWS)}" in done.stdout.replace("\n", " ")
