"""Run by both ranks of a launch. Usage: engine_ranks.py FOLDER ENGINE SCENARIO...

Each scenario's return value is left in FOLDER/SCENARIO.RANK.json, and what it saves in FOLDER/SCENARIO.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import toys
import transformers as hf
from as_if_on_gpus import HAS_GPUS, pretend

import s2strain

RANK = int(os.environ.get("RANK", 0))
ROWS, HELD_OUT = toys.rows(26), toys.rows(7, seed=4)
MODELS = ("t5", "bart", "t5-lora", "bart-lora")
# With accumulation, each way of batching ends in a short step. Batches of rows end with a filler too.
BATCHES = {"t5": 3, "bart": None, "t5-lora": None, "bart-lora": 3}
BUDGET, RATE, CLIP, LIMIT = 62, 0.05, 2.0, 10
AUTO = dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto")
AUTO |= {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}}


def engine_options(engine, **settings):
    """``settings`` go into the engine's own config."""
    if engine == "ddp":
        return {"use_cpu": not HAS_GPUS}
    if engine.startswith("zero"):
        # Otherwise weights as small as these would not be sharded.
        zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0}
        zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        return {"deepspeed": {"zero_optimization": zero, **settings}}
    first = {"sync_module_states": HAS_GPUS} if engine == "fsdp1" else {}
    return {"fsdp": True, "fsdp_config": {"version": int(engine[-1]), **first, **settings}}


def load(name, folder=".", **options):
    net = hf.AutoModelForSeq2SeqLM.from_pretrained(Path(folder, name.removesuffix("-lora")), **options)
    return toys.lora(net) if name.endswith("lora") else net


def trainer(
    name, folder, settings=None, cls=s2strain.Seq2SeqTrainer, callbacks=(), dropout=0.0, teacher=None, **options
):
    """The arguments come first, as in most scripts, so that ZeRO-3 shards the model as it loads."""
    size = {"per_device_train_batch_size": BATCHES[name]} if BATCHES[name] else {"max_tokens_per_batch": BUDGET}
    defaults = {"sortish_sampler": True, "gradient_accumulation_steps": 2, "num_train_epochs": 1, **size}
    defaults |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": CLIP}
    defaults |= {"predict_with_generate": True, "generation_max_length": LIMIT, "per_device_eval_batch_size": 3}
    defaults |= {"logging_steps": 1, "metric_digits": 9, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"report_to": "none", "dataloader_pin_memory": False, **engine_options(ENGINE, **settings or {})}
    args = s2strain.Seq2SeqTrainingArguments(folder, **{**defaults, **options})
    net = load(name, **{"dropout_rate" if "t5" in name else "dropout": dropout})
    return cls(net, args, None, ROWS, HELD_OUT, toys.tokenizer(), callbacks=list(callbacks), teacher=teacher)


def predicted(run, gathered=None, **options):
    run.args.gather_for_eval = gathered
    output = run.predict(HELD_OUT, **options)
    run.args.gather_for_eval = None
    return {"ids": toys.trimmed(output.predictions), "loss": output.metrics["test_loss"]}


def whole_run(name):
    """Evaluates before, during and after an epoch, with the weights gathered and left sharded."""
    run = trainer(name, f"whole_run/{name}", eval_strategy="steps", eval_steps=1)
    before = [predicted(run, False), predicted(run)]
    run.train()
    after = [predicted(run, False), predicted(run)]
    beams = [predicted(run, gathered, num_beams=2, max_length=5)["ids"] for gathered in (False, None)]
    run.save_model()
    counters = [run.state.tokens_seen, run.state.samples_seen]
    logs = {key: toys.logged(run, key) for key in ("loss", "grad_norm", "eval_loss")}
    return {"before": before, "after": after, "beams": beams, "counters": counters, **logs}


def distilled():
    """Comes first, while no arguments exist that would have ZeRO-3 shard the teacher."""
    run = trainer("t5", "distilled", teacher=toys.model(seed=1), max_steps=1)
    run.train()
    return [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm")]


class Worsening(s2strain.Seq2SeqTrainer):
    def evaluate(self, *args, **kwargs):
        return {**super().evaluate(*args, **kwargs), "eval_score": -abs(self.state.global_step - 2)}


class Terminate(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1 and RANK == 1:
            signal.raise_signal(signal.SIGTERM)


class Stopped(Exception):
    pass


def checkpoints(name):
    """Each run saves its final model, for the test to compare."""
    sharded = {"state_dict_type": "SHARDED_STATE_DICT"} if "fsdp" in ENGINE and name in ("t5", "bart-lora") else {}
    options = {"optim": "adamw_torch", "learning_rate": 1e-2, "lr_scheduler_type": "linear", "dropout": 0.1}
    options |= {"settings": sharded, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    results = {}
    for case, own in (("whole", {}), ("best", {"cls": Worsening, **best})):
        run = trainer(name, f"checkpoints/{name}/{case}", **options, **own)
        run.train()
        run.save_model()
        results[case] = {"tokens": run.state.tokens_seen, "eval_loss": toys.logged(run, "eval_loss")}
    stopped = trainer(name, f"checkpoints/{name}/resumed", callbacks=[Terminate()], **options)
    # All but the process's death, which `terminated` has.
    with patch("s2strain.runs.signals.StopSignal._die", side_effect=Stopped):
        try:
            stopped.train()
        except Stopped:
            results["stopped"] = stopped.state.global_step
    resumed = trainer(name, f"checkpoints/{name}/resumed", **options)
    resumed.train(True)
    resumed.save_model()
    return {**results, "resumed": {"tokens": resumed.state.tokens_seen, "eval_loss": []}}


def for_each_model(scenario):
    return lambda: {name: scenario(name) for name in os.environ.get("MODELS", " ".join(MODELS)).split()}


class OwnGeneration(s2strain.Seq2SeqTrainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        labels = inputs.pop("labels")
        return torch.zeros(()), self.model.generate(**inputs, max_length=LIMIT), labels


def refusals():
    def error_of(function, *args):
        try:
            function(*args)
        except ValueError as error:
            return str(error)

    def with_head(**options):
        args = trainer("t5", "habits/head", max_steps=1, **options).args
        net = toys.lora(load("t5"), modules_to_save=["lm_head"])
        return s2strain.Seq2SeqTrainer(net, args, None, ROWS, None, toys.tokenizer())

    if ENGINE == "fsdp2":
        return [error_of(trainer("t5", "habits/adafactor", optim="adafactor").train)]
    net = (run := with_head()).model
    run.train()
    run.save_model()
    return [error_of(with_head(save_strategy="steps").train), error_of(s2strain.Seq2SeqTrainer, net, run.args)]


def habits():
    """What scripts do besides one training."""
    results = {}
    run = trainer("t5", "habits/untouched")
    run.save_model()
    run = trainer("t5", "habits/evaluated")
    run.evaluate()
    run.save_model()
    run = trainer("t5", "habits/twice", max_steps=1)
    for _ in range(2):
        run.train()
    run.save_model()
    results["own generation"] = predicted(trainer("t5", "habits/own", cls=OwnGeneration))["ids"]
    with patch("s2strain.evaluation.gathering.free_memory", return_value=10**9 if RANK else 1000):
        results["no room"] = predicted(trainer("bart", "habits/full"))
    run = trainer("t5", "habits/recomputed", max_steps=1, gradient_checkpointing=True, cls=toys.PlainMean)
    run.train()
    results["recomputed"] = [*toys.logged(run, "loss"), *toys.logged(run, "grad_norm")]
    options = {"optim": "adamw_torch", "lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 2}
    trainer("t5", "habits/longer", max_steps=2, **options).train()
    run = trainer("t5", "habits/longer", max_steps=4, learning_rate=0.02, **options)
    run.train(True)
    results["rates"] = toys.logged(run, "learning_rate")
    if "fsdp" in ENGINE:
        runs = [
            trainer("t5", "habits/dropout", {"activation_checkpointing": on}, dropout=0.3, max_steps=1)
            for on in (False, True)
        ]
        for run in runs:
            hf.set_seed(0)
            run.train()
        results["with dropout"] = [toys.logged(run, "grad_norm")[0] for run in runs]
        trainer("t5", "habits/sgd", max_steps=1, save_strategy="steps").train()
        run = trainer("t5", "habits/sgd", max_steps=2, save_strategy="steps")
        run.train(True)
        results["resumed sgd"] = toys.logged(run, "loss")
        results["refused"] = refusals()
    if ENGINE == "fsdp1":
        results["flat"] = [
            predicted(trainer(name, "habits/flat", {"use_orig_params": False}), gathered)["ids"]
            for name in ("t5", "t5-lora")
            for gathered in (False, None)
        ]
    if ENGINE.startswith("zero"):
        own = {"optimizer": {"type": "Adam", "params": {"lr": "auto", "torch_adam": True}}}
        own["scheduler"] = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_max_lr": "auto"}}
        run = trainer("t5", "habits/adam", {**AUTO, **own})
        run.evaluate()
        run.train()
        results["own optimizer"] = type(run.deepspeed.basic_optimizer).__name__
    return results


def bf16():
    dtypes = set()

    class Watching(s2strain.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            result = super().compute_loss(model, inputs, *args, **kwargs)
            dtypes.add(str((result[0] if isinstance(result, tuple) else result).dtype))
            return result

    run = trainer("t5", "bf16", AUTO if "zero" in ENGINE else {}, Watching, bf16=True, max_steps=1, lean_loss=False)
    losses = [predicted(run, gathered)["loss"] for gathered in (False, None)]
    run.train()
    return [*losses, *toys.logged(run, "loss"), sorted(dtypes)]


def recipe():
    """A shipped config, through the command line, with the model and the data replaced. Then again, for longer."""
    from s2strain.cli import main

    config = {"fsdp2": "t5_large_fsdp", "zero3": "t5_large_deepspeed"}[ENGINE]
    flags = "--model_name_or_path t5 --dataset_name null --output_dir recipe --cache_dir cache --warmup_steps 0"
    flags += " --train_file pairs.jsonl --validation_file pairs.jsonl --test_file pairs.jsonl --max_target_length 16"
    flags += " --per_device_train_batch_size 2 --eval_steps 3 --save_steps 3 --dataloader_pin_memory false"
    with patch("accelerate.PartialState.destroy_process_group"):
        for more in ("", "--num_train_epochs 2", "--num_train_epochs 2 --do_train false"):
            main(["train", str(toys.ROOT / f"configs/{config}.yaml"), *flags.split(), *more.split()])


def terminated():
    trainer("t5", "terminated", callbacks=[Terminate()], save_strategy="steps", max_steps=9).train()


whole_runs, checkpointed = for_each_model(whole_run), for_each_model(checkpoints)

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    ENGINE = sys.argv[2]
    if ENGINE != "ddp":
        pretend()
    hf.logging.disable_progress_bar()
    logging.basicConfig(force=True, format="%(message)s")
    for scenario in sys.argv[3:]:
        faulthandler.dump_traceback_later(600, exit=True)
        print(f"scenario {scenario}", file=sys.stderr)
        Path(f"{scenario}.{RANK}.json").write_text(json.dumps(globals()[scenario]()))
