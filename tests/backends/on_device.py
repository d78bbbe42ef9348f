"""Runs on real torch-xla. Usage: on_device.py FOLDER SCENARIO...; leaves each result in FOLDER/SCENARIO.json."""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch_xla.debug.metrics as metrics
import toys
import transformers as hf

ROWS = toys.rows(37)
EIGHT = [
    {"input_ids": [*row["input_ids"], *[5] * 12][:12], "attention_mask": [1] * 12, "labels": row["labels"]}
    for row in ROWS[:8]
]
TRAINING = {
    "learning_rate": 1e-3,
    "warmup_steps": 3,
    "weight_decay": 0.01,
    "logging_steps": 5,
    "metric_digits": 9,
    "sortish_sampler": True,
    "xla_buckets": 2,
}
BEAM = {"num_beams": 3, "max_length": 12, "no_repeat_ngram_size": 2, "min_length": 4, "forced_eos_token_id": toys.EOS}


def count(name):
    data = metrics.metric_data(name)
    return data[0] if data else 0


def trainer(net=None, **options):
    """With a model that ``from_pretrained`` has loaded, as users' are."""
    (toys.model(layers=1) if net is None else net).save_pretrained(folder := tempfile.mkdtemp(dir="."))
    return toys.trainer(hf.AutoModelForSeq2SeqLM.from_pretrained(folder), use_cpu=False, **options)


def predicted(run, rows, **options):
    before = count("CompileTime")
    output = run.predict(rows, **options)
    return {
        "ids": toys.trimmed(output.predictions),
        "loss": output.metrics["test_loss"],
        "compiled": count("CompileTime") - before,
    }


def generation():
    run = trainer(predict_with_generate=True)
    results = {"first": predicted(run, EIGHT, max_length=12), "second": predicted(run, EIGHT, max_length=12)}
    results["host"] = predicted(run, EIGHT, max_length=12, bad_words_ids=[[5, 6]])
    results["beam"] = predicted(
        trainer(toys.model("mbart", layers=1), predict_with_generate=True, xla_buckets=1), ROWS[:11], **BEAM
    )
    return results


class Watch(hf.TrainerCallback):
    def __init__(self):
        self.compiled, self.reads = [], []

    def on_step_end(self, args, state, control, **kwargs):
        self.compiled.append(count("CompileTime"))
        self.reads.append(count("TransferFromDeviceTime"))


def training():
    watch, before = Watch(), count("CompileTime")
    options = {"train": ROWS, "per_device_train_batch_size": 4, "max_steps": 20, **TRAINING}
    run = trainer(callbacks=[watch], save_strategy="steps", save_steps=15, **options)
    run.train()
    resumed = trainer(output_dir="resumed", **options)
    resumed.train("out/checkpoint-15")
    return {
        "compiled": [total - before for total in watch.compiled],
        "reads": watch.reads,
        "history": run.state.log_history,
        "resumed": [toys.logged(resumed, "loss")[-1], resumed.state.tokens_seen],
        "tied": run.model.lm_head.weight is run.model.shared.weight,
        "packing": [run.args.pack_batches, run._objective.packer.enabled],
    }


def one_step(**options):
    run = trainer(
        train=ROWS[:13],
        max_steps=1,
        gradient_accumulation_steps=8,
        **{**TRAINING, "logging_steps": 1, "xla_buckets": 1, **options},
    )
    run.train()
    return [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm"), run.state.tokens_seen], run


def distilled():
    return one_step(teacher=toys.model(layers=1, seed=1), per_device_train_batch_size=13)[0]


def bf16():
    result, run = one_step(bf16=True, sortish_sampler=False, predict_with_generate=True)
    return {"step": result, "dtype": str(run.model.dtype), **predicted(run, EIGHT, max_length=4)}


class Breaking(toys.OnTheFly):
    def __getitem__(self, row):
        if row == 8:
            raise KeyError("from the data")
        return self.rows[row]


def bad_data():
    def collate(rows):
        if any(row["labels"] == ROWS[8]["labels"] for row in rows):
            raise KeyError("from the collator")
        return toys.collate(rows)

    def error_of(function, *args):
        try:
            function(*args)
        except (KeyError, ValueError) as error:
            return str(error)

    options = {**TRAINING, "per_device_train_batch_size": 4, "max_steps": 10, "output_dir": "bad"}
    stream = {**options, "sortish_buffer_size": 4, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    trainer(train=toys.Stream(EIGHT), **stream).train()
    run = trainer()
    loader = run.accelerator.prepare(torch.utils.data.DataLoader(ROWS[8:12], 4, collate_fn=collate))
    return [
        error_of(trainer(train=toys.Stream(toys.rows(8, longest=60)), **stream).train, "bad/checkpoint-1"),
        error_of(trainer(train=ROWS, data_collator=collate, **options).train),
        error_of(trainer(train=Breaking(ROWS), train_lengths=toys.lengths_of(ROWS), **options).train),
        error_of(run.evaluation_loop, loader, ""),
    ]


def mixture():
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_steps": 1, "xla_buckets": 1}
    run = trainer(train={"a": ROWS[:9], "b": ROWS[9:13]}, logging_steps=1, metric_digits=9, **options)
    run.train()
    return [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm"), run.state.corpus_tokens_seen]


def spmd():
    import torch_xla

    class Sharding(toys.s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            self.sharding = torch_xla._XLAC._get_xla_sharding_spec(inputs["input_ids"])
            return super().compute_loss(model, inputs, **options)

    result, run = one_step(xla_spmd=True, max_tokens_per_batch=60, cls=Sharding)
    predicting = trainer(xla_spmd=True, predict_with_generate=True, xla_buckets=1, per_device_eval_batch_size=3)
    return {"step": result, "sharding": run.sharding, **predicted(predicting, ROWS[:11], max_length=12)}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    logging.basicConfig(force=True, format="%(message)s")
    for scenario in sys.argv[2:]:
        Path(f"{scenario}.json").write_text(json.dumps(globals()[scenario]()))
