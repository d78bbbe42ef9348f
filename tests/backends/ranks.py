"""Run by each rank of a launch. Importing transformers is slow, so one launch serves many checks.

Usage: ranks.py FOLDER SCENARIO...; each scenario's return value is left in FOLDER/SCENARIO.RANK.json.
"""

import json
import os
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import datasets
import torch
import toys
import transformers as hf
from torch.utils.data import DataLoader, DistributedSampler
from toys import PlainMean, lora, summed

import s2strain

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS = toys.rows(37)
GENERATE = {"predict_with_generate": True, "generation_max_length": 9}
LOSSES = {
    "lean": {},
    "smoothed": {"label_smoothing_factor": 0.1},
    "plain": {"lean_loss": False},
    "subclass": {"cls": PlainMean},
    "function": {"compute_loss_func": summed},
    "checkpointing": {"gradient_checkpointing": True},
    "budget": {"max_tokens_per_batch": 40},
    "stream": {"train": toys.Stream(ROWS[:13]), "sortish_buffer_size": 8},
}
ORDERS = {
    "sortish": {"sortish_sampler": True},
    "budget": {"max_tokens_per_batch": 50},
    "stream": {"sortish_sampler": True, "sortish_buffer_size": 12, "train": toys.Stream(ROWS)},
    "random": {},
}


def one_step(net, before=None, **options):
    defaults = {"train": ROWS[:13], "per_device_train_batch_size": 3, "gradient_accumulation_steps": 8}
    run = toys.trainer(
        net, max_steps=1, logging_steps=1, metric_digits=9, sortish_sampler=True, **{**defaults, **options}
    )
    if before is not None:
        before(run)
    run.train()
    return [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm"), run.state.tokens_seen, run.state.samples_seen]


def loss():
    results = {name: one_step(toys.model("mbart"), **options) for name, options in LOSSES.items()}
    results["distilled"] = one_step(toys.model("mbart"), teacher=toys.model("mbart", seed=1))
    untied = {"tie_word_embeddings": False}
    return {**results, "lora": one_step(lora(toys.model())), "untied": one_step(toys.model("bart", **untied))}


def packing():
    results = {}
    for packs in (True, False):
        runs = []
        step = one_step(toys.model(), runs.append, pack_batches=packs)
        results[str(packs)] = [runs[0]._objective.packer.has_packed, step]
    return results


def closing_loss():
    """The last step comes after the last log."""
    options = {"per_device_train_batch_size": 6 // WORLD, "max_steps": 3, "logging_steps": 2}
    return toys.trainer(train=ROWS[:18], train_sampling_strategy="sequential", **options).train().training_loss


def train_without_the_encoder(run):
    run.model.encoder.block.requires_grad_(False)
    run.train()
    run.model.requires_grad_(True)
    run.optimizer = None


PASTS = {
    "evaluated": {"before": lambda run: run.evaluate(ROWS)},
    "predicted": {"before": lambda run: run.predict(ROWS), **GENERATE},
    "by a stock trainer": {"before": lambda run: toys.trainer(run.model, stock=True).evaluate(ROWS)},
    # One batch for each rank, since every new shape is traced again.
    "compiled": {
        "before": lambda run: run.evaluate(ROWS[:2]),
        "torch_compile_backend": "eager",
        "per_device_train_batch_size": 7,
    },
    "trained": {"before": lambda run: (run.train(), run.evaluate(ROWS))},
    "unfrozen": {"before": train_without_the_encoder},
}


def pasts():
    results = {name: one_step(toys.model(), learning_rate=0.0, **options) for name, options in PASTS.items()}
    halved = [one_step(toys.model(), before, bf16=True) for before in (None, PASTS["evaluated"]["before"])]
    baseline = toys.trainer()
    baseline.evaluate(ROWS)
    return {**results, "bf16": halved, "lora": one_step(lora(baseline.model))}


def summary(output):
    return {"ids": toys.trimmed(output.predictions), "metrics": output.metrics}


def evaluation():
    count = lambda prediction: {"rows": len(prediction.predictions), "rank": RANK}  # noqa: E731
    run = toys.trainer(compute_metrics=count, per_device_eval_batch_size=4, **GENERATE)
    loaders = {
        "plain": DataLoader(ROWS, 4, collate_fn=toys.collate),
        "sampler": DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, shuffle=False), collate_fn=toys.collate),
        "prepared": run.accelerator.prepare(DataLoader(ROWS, 4, collate_fn=toys.collate)),
    }
    results = {
        name: summary(run.evaluation_loop(loader, "", metric_key_prefix="test")) for name, loader in loaders.items()
    }
    results |= {"list": summary(run.predict(ROWS)), "stream": summary(run.predict(toys.Stream(ROWS)))}
    built = toys.OnTheFly(ROWS)
    results["built"] = {**summary(run.predict(built)), "read": built.read}
    texts = [
        {**row, "target": toys.text(ids) + " w4"} for row, ids in zip(ROWS, run.predict(ROWS).predictions, strict=True)
    ]
    scoring = toys.trainer(compute_metrics=s2strain.TextMetrics("chrf"), **GENERATE)
    results["chrf"] = [scoring.evaluate(kind(texts))["eval_chrf"] for kind in (list, toys.OnTheFly, toys.Stream)]
    results["several"] = summary(run.predict(ROWS, num_beams=2, num_return_sequences=2))
    results["samples"] = summary(run.predict(ROWS, do_sample=True))["ids"]
    results["one row"] = summary(run.predict(ROWS[:1]))
    results["logits"] = (
        toys.trainer(preprocess_logits_for_metrics=lambda logits, _: logits[0].argmax(-1))
        .predict(ROWS)
        .predictions[:, 0]
        .tolist()
    )
    seen = []

    def in_rounds(prediction, compute_result):
        seen.extend(toys.trimmed(prediction.predictions))
        return {"rows": len(seen)}

    batched = toys.trainer(compute_metrics=in_rounds, batch_eval_metrics=True, **GENERATE).evaluate(
        ROWS, metric_key_prefix="test"
    )
    results["batched"] = {"ids": seen, "metrics": batched}

    class SmallOnOneRank(s2strain.Seq2SeqTrainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            if RANK == 1 and len(inputs["labels"]) > 2:
                raise torch.OutOfMemoryError("out of memory")
            return super().prediction_step(model, inputs, *args, **kwargs)

    results["memory"] = summary(toys.trainer(cls=SmallOnOneRank, compute_metrics=count, **GENERATE).predict(ROWS))
    return results


def resumable(**options):
    defaults = {"train": ROWS, "max_steps": 10, "learning_rate": 1e-2, "evaluation": ROWS[:3], "eval_strategy": "epoch"}
    defaults |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    return toys.trainer(toys.model(dropout=0.2, layers=1), **{**defaults, **options})


def resume():
    results = {}
    for name, options in ORDERS.items():
        # Stock's loader draws from the random numbers at each start, so only the order is compared there.
        whole = resumable(output_dir=name, save_strategy="steps", save_steps=1, **options)
        whole.train()
        results[name] = []
        for step in (2, 4, 5, 9):
            again = resumable(output_dir="again", **options)
            again.train(f"{name}/checkpoint-{step}")
            same = toys.same_weights(again.model, whole.model) or name == "random"
            results[name].append(same and again.state.tokens_seen == whole.state.tokens_seen)
    return results


def streams():
    from datasets.distributed import split_dataset_by_node

    shards = [ROWS[:9], ROWS[9:]]
    stream = datasets.IterableDataset.from_generator(
        lambda shards: (row for shard in shards for row in shard), gen_kwargs={"shards": shards}
    )
    options = {"sortish_sampler": True, "per_device_train_batch_size": 4, "max_steps": 7}
    uneven = toys.trainer(train=split_dataset_by_node(stream, RANK, WORLD), **options)
    uneven.train()
    try:
        toys.trainer(train=toys.Stream(ROWS[RANK:]), **options).train()
    except ValueError as error:
        return [uneven.state.samples_seen, uneven.state.tokens_seen, str(error)]


def voice():
    class Scalars(s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            self.log_scalars(rank=RANK)
            return super().compute_loss(model, inputs, **options)

    run = s2strain.init_wandb(project="tests")
    values = iter([3.0, 2.0, 1.0, 0.0])
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "logging_steps": 1,
        "max_steps": 9,
        "metric_for_best_model": "score",
    }
    stopper = hf.EarlyStoppingCallback(2)
    trainer = toys.trainer(
        None,
        ROWS,
        ROWS[:4],
        cls=Scalars,
        output_dir="voice",
        report_to="wandb",
        callbacks=[stopper],
        compute_metrics=lambda _: {"score": next(values) + 9 * RANK},
        **options,
        **GENERATE,
    )
    trainer.train()
    run.finish()
    s2strain.get_logger("mine").info("a plain remark")
    s2strain.get_logger("mine").warning("a real warning")
    warnings.warn("a python warning", stacklevel=1)
    return [trainer.state.global_step, toys.logged(trainer, "rank")]


def search():
    import optuna

    run = toys.trainer(
        None, ROWS, ROWS[:4], model_init=lambda: toys.model(), eval_strategy="steps", eval_steps=1, max_steps=2
    )
    study = optuna.storages.InMemoryStorage()
    pruner = optuna.pruners.ThresholdPruner(upper=0.5)
    objectives = iter([0, 0, 1, 0, 0])
    space = lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-3)}  # noqa: E731
    run.hyperparameter_search(space, lambda _: next(objectives), 3, backend="optuna", storage=study, pruner=pruner)
    return [trial.state.name for trial in study.get_all_trials(0)] if RANK == 0 else None


def sharded():
    from torch.distributed.fsdp import fully_shard

    net = toys.model()
    options = {"train": ROWS[:13], "per_device_train_batch_size": 3, "gradient_accumulation_steps": 8, "max_steps": 1}
    run = toys.trainer(
        net,
        sortish_sampler=True,
        logging_steps=1,
        metric_digits=9,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        gather_for_eval=False,
        **options,
        **GENERATE,
    )
    for block in (*net.encoder.block, *net.decoder.block, net):
        fully_shard(block)
    # accelerate would wrap the model in DDP, as it enables FSDP only on accelerators.
    net._is_accelerate_prepared = True
    before = summary(run.predict(ROWS[:17]))
    run.train()
    local = sum(parameter.to_local().numel() for parameter in net.parameters())
    return {
        "before": before,
        "built": toys.trimmed(run.predict(toys.OnTheFly(ROWS[:1]), num_beams=2).predictions),
        "loss": toys.logged(run, "loss"),
        "after": summary(run.predict(ROWS[:1], num_beams=2)),
        "share": local / net.num_parameters(),
    }


def few_rows():
    return {"step": one_step(toys.model(), train=ROWS[:2]), **summary(toys.trainer(**GENERATE).predict(ROWS[:2]))}


def nodes():
    results = {}
    for each in (True, False):
        options = {
            "output_dir": f"node{RANK}-{each}",
            "save_on_each_node": each,
            "sortish_sampler": True,
            "logging_steps": 1,
        }
        whole = resumable(save_strategy="steps", save_steps=3, save_total_limit=2, **options)
        whole.train()
        files = sorted(
            str(path.relative_to(whole.args.output_dir)) for path in Path(whole.args.output_dir).rglob("*.json*")
        )
        again = resumable(**options)
        try:
            again.train(f"node{RANK}-{each}/checkpoint-9" if each else True)
            results[str(each)] = [files, toys.same_weights(again.model, whole.model)]
        except ValueError as error:
            results[str(each)] = [files, str(error)]
    try:
        resumable(sortish_sampler=True).train(f"node{RANK}-False/checkpoint-9")
    except ValueError as error:
        results["named"] = str(error)
    return results


def configs():
    """Each kind of job, whole and then stopped and resumed."""
    import jobs
    import project

    if RANK == 0:
        jobs.create_mixture(), jobs.create_chat(), jobs.create_speech()
    torch.distributed.barrier()
    results = {}
    with patch("accelerate.PartialState.destroy_process_group"):
        for name in ("mixture", "chat", "speech"):
            flags = "--per_device_train_batch_size 2 --load_best_model_at_end false --output_dir"
            whole = project.train(f"{flags} {name}", config=f"{name}.yaml")
            project.train(f"{flags} {name}-again", kill_at=3, config=f"{name}.yaml")
            results[name] = [
                [whole[3], whole[4]],
                [*project.train(f"{flags} {name}-again", config=f"{name}.yaml").values()],
            ]
        project.s2strain("predict speech data/clips.csv --output heard.txt")
    return results


def failure():
    def metrics(prediction):
        if RANK == 1:
            raise KeyError("only on rank 1")
        return {}

    toys.trainer(compute_metrics=metrics, **GENERATE).evaluate(ROWS)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for scenario in sys.argv[2:]:
        Path(f"{scenario}.{RANK}.json").write_text(json.dumps(globals()[scenario]()))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
