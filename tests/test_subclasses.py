"""Subclasses and callbacks as people write them. Each runs on stock and on us, and must give the same."""

import os
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import toys
import transformers as hf
from pytest import approx

import s2strain

ROWS = toys.rows(12)
GENERATE = {"predict_with_generate": True, "generation_max_length": 7, "per_device_eval_batch_size": 4}
STEPS = {"max_steps": 4, "per_device_train_batch_size": 3, "optim": "sgd", "learning_rate": 0.05}
EVALUATING = {**STEPS, "eval_strategy": "steps", "eval_steps": 2}
PROMPTS = [{"input_ids": row["input_ids"][:-1], "labels": row["labels"]} for row in ROWS]


def make(base, cls=None, net=None, train=ROWS, evaluation=ROWS, **options):
    template = toys.trainer(evaluation=ROWS, stock=base is hf.Seq2SeqTrainer, output_dir=base.__module__, **options)
    shared = {name: getattr(template, name) for name in ("data_collator", "processing_class", "compute_metrics")}
    return (cls or base)(net or toys.model(), template.args, train_dataset=train, eval_dataset=evaluation, **shared)


def left_padding():
    tokenizer = toys.tokenizer()
    tokenizer.padding_side = "left"
    return {"processing_class": tokenizer, "data_collator": hf.DataCollatorForSeq2Seq(tokenizer)}


def texts(ids):
    return [toys.text(row) for row in np.asarray(ids).tolist()]


def trained(run, resume=None):
    run.train(resume)
    return approx(torch.cat([weight.flatten() for weight in run.model.parameters()]).tolist(), abs=1e-5)


def blanks_the_prompt(base):
    class Chat(base):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            labels = inputs.pop("labels")
            loss, tokens, _ = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
            tokens[:, : inputs["input_ids"].shape[1]] = toys.PAD
            return loss, tokens, labels

    run = make(base, Chat, toys.model("gpt2"), predict_with_generate=True, **left_padding())
    found = texts(run.predict(PROMPTS, max_new_tokens=4).predictions)
    assert sum(map(bool, found)) > 8
    return found


def slices_the_prompt_off(base):
    class Chat(base):
        def prediction_step(self, model, inputs, *args, **kwargs):
            width, labels = inputs["input_ids"].shape[1], inputs.pop("labels")
            return None, super().prediction_step(model, inputs, *args, **kwargs)[1][:, width:], labels

    run = make(base, Chat, toys.model("gpt2"), predict_with_generate=True, **left_padding())
    return texts(run.predict(PROMPTS, max_new_tokens=4).predictions)


def returns_a_bare_loss(base):
    class Bare(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    run = make(base, Bare, compute_metrics=lambda p: {"n": len(p.predictions)}, **EVALUATING, **GENERATE)
    return trained(run), toys.logged(run, "eval_n")


def pops_a_column_of_trainings(base):
    class Weighted(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            weight = inputs.pop("weight").mean()
            return weight * model(**inputs).loss

    rows = [{**row, "weight": 0.5} for row in ROWS]
    run = make(base, Weighted, train=rows, remove_unused_columns=False, **STEPS, **GENERATE)
    weights, output = trained(run), run.predict(ROWS[:4])
    return weights, texts(output.predictions), approx(output.metrics["test_loss"], rel=1e-4)


def generates_by_itself_from_the_trainers_options(base):
    class Own(base):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            assert self._gen_kwargs["max_length"] == 7
            tokens = self.model.generate(
                inputs["input_ids"], attention_mask=inputs["attention_mask"], **self._gen_kwargs
            )
            return None, tokens, inputs["labels"]

    config = hf.GenerationConfig(decoder_start_token_id=0, eos_token_id=1, pad_token_id=0, suppress_tokens=[0, 1, 2, 3])
    found = texts(
        make(base, Own, generation_config=config, generation_num_beams=2, **GENERATE).predict(ROWS).predictions
    )
    assert {len(text.split()) for text in found} == {6}
    return found


def changes_each_batch_in_prepare_inputs(base):
    class Prefixing(base):
        def _prepare_inputs(self, inputs):
            inputs = super()._prepare_inputs(inputs)
            for name, value in (("input_ids", 9), ("attention_mask", 1)):
                inputs[name] = torch.nn.functional.pad(inputs[name], (1, 0), value=value)
            return inputs

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs)

    runs = (make(base, Prefixing, **options) for options in ({}, GENERATE))
    return [approx(run.predict(ROWS[:4]).metrics["test_loss"], rel=1e-4) for run in runs]


def has_tuples_for_batches(base):
    class Tuples(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(input_ids=inputs[0], attention_mask=inputs[1], labels=inputs[2]).loss

        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return self.compute_loss(model, inputs).detach(), inputs[0][:, :1], inputs[2]

    def collate(rows):
        batch = toys.collate(rows)
        return batch["input_ids"], batch["attention_mask"], batch["labels"]

    run = make(base, Tuples, data_collator=collate, **STEPS)
    return trained(run), run.predict(ROWS).predictions.tolist()


def carries_text_beside_the_tensors(base):
    class Tagged(base):
        def prediction_step(self, model, inputs, *args, **kwargs):
            numbers = torch.tensor([[int(tag)] for tag in inputs.pop("tag")])
            loss, tokens, _ = super().prediction_step(model, inputs, *args, **kwargs)
            return loss, tokens, numbers

    def collate(rows):
        return {**toys.collate([ROWS[int(row["tag"]) - 1] for row in rows]), "tag": [row["tag"] for row in rows]}

    rows = [{**row, "tag": str(number)} for number, row in enumerate(ROWS, 1)]
    output = make(base, Tagged, data_collator=collate, remove_unused_columns=False, **GENERATE).predict(rows)
    return texts(output.predictions), output.label_ids.tolist()


def adds_a_metric_after_the_loop(base):
    class Extra(base):
        def evaluation_loop(self, dataloader, description, prediction_loss_only=None, ignore_keys=None, **options):
            output = super().evaluation_loop(dataloader, description, False, ignore_keys, **options)
            output.metrics["eval_words"] = sum(len(text.split()) for text in texts(output.predictions))
            output.metrics["eval_batch"] = dataloader.batch_size or dataloader.total_batch_size
            return output

    metrics = make(base, Extra, **GENERATE).evaluate()
    return metrics["eval_words"], metrics["eval_batch"]


def writes_its_own_loop(base):
    class OwnLoop(base):
        def evaluation_loop(self, dataloader, description, **options):
            steps = [self.prediction_step(self.model.eval(), batch, False) for batch in dataloader]
            self.found = [text for _, tokens, _ in steps for text in texts(tokens)]
            return hf.trainer_utils.EvalLoopOutput(None, None, {"eval_n": len(self.found)}, len(self.found))

    (run := make(base, OwnLoop, **GENERATE)).evaluate()
    return run.found


def picks_the_best_by_a_metric_that_is_never_logged(base):
    class Post(base):
        def evaluate(self, *args, **kwargs):
            return {**super().evaluate(*args, **kwargs), "eval_early": -self.state.global_step}

    options = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True, **EVALUATING}
    run = make(base, Post, metric_for_best_model="early", **options)
    return trained(run), Path(run.state.best_model_checkpoint).name


def has_its_own_sampler_optimizer_and_schedule(base):
    class Own(base):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def create_optimizer(self, *args):
            groups = [
                {"params": self.model.encoder.block.parameters(), "lr": 0.1},
                {"params": self.model.decoder.block.parameters()},
            ]
            self.optimizer = torch.optim.SGD(groups, lr=0.01)
            return self.optimizer

        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer.optimizer, 1, 0.5)
            return self.lr_scheduler

    return trained(make(base, Own, **STEPS))


def takes_a_second_backward_pass(base):
    class Adversarial(base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            super().training_step(model, {**inputs, "input_ids": inputs["input_ids"].flip(0)}, num_items_in_batch)
            return loss

    return trained(make(base, Adversarial, **STEPS))


def logs_from_compute_loss(base):
    class Logging(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.log({"width": inputs["labels"].shape[1]})
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    run = make(base, Logging, logging_steps=2, **STEPS)
    return trained(run), toys.logged(run, "width"), approx(toys.logged(run, "loss"), rel=1e-4)


def swaps_the_training_data_each_epoch(base):
    rows = list(ROWS)

    class Curriculum(hf.TrainerCallback):
        def on_epoch_begin(self, args, state, control, **kwargs):
            rows[:] = toys.rows(12, seed=state.global_step)

    run = make(base, train=rows, **{**STEPS, "max_steps": 8})
    run.add_callback(Curriculum)
    return trained(run)


def writes_into_the_checkpoint_first(base):
    class Projector(base):
        def _save_checkpoint(self, model, trial):
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(exist_ok=True)
            (folder / "projector.bin").write_text(str(self.state.global_step))
            super()._save_checkpoint(model, trial)

    run = make(base, Projector, save_strategy="steps", save_steps=1, save_total_limit=2, **STEPS)
    run.train()
    return sorted(path.read_text() for path in Path(run.args.output_dir).rglob("projector.bin"))


def saves_its_weights(where):
    def pattern(base):
        class Own(base):
            def _save(self, output_dir=None, state_dict=None):
                os.makedirs(output_dir, exist_ok=True)
                where(Path(output_dir)).parent.mkdir(exist_ok=True)
                torch.save(self.model.state_dict(), where(Path(output_dir)))

            def _load_from_checkpoint(self, checkpoint, model=None):
                self.model.load_state_dict(torch.load(where(Path(checkpoint))))

        make(base, Own, save_strategy="steps", save_steps=2, **{**STEPS, "lr_scheduler_type": "constant"}).train()
        return trained(
            run := make(base, Own, lr_scheduler_type="constant", **{**STEPS, "max_steps": 6}), True
        ), run.state.global_step

    return pattern


def predicts_in_a_callback(base):
    found = []

    class Predict(hf.TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            found.append(len(run.predict(ROWS).predictions))

    run = make(base, **EVALUATING, **GENERATE)
    run.args.eval_subset_size = 4
    run.add_callback(Predict)
    return trained(run), found


def evaluates_the_training_set_in_a_callback(base):
    class OnTrain(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                self.metrics = run.evaluate(ROWS[:4], metric_key_prefix="train")

    run, callback = make(base, **STEPS), OnTrain()
    run.add_callback(callback)
    run.train()
    line = next(line for line in run.state.log_history if "train_runtime" in line)
    assert "samples_seen" not in line and len(toys.logged(run, "train_runtime")) == 2
    assert callback.metrics["train_samples_per_second"] * callback.metrics["train_runtime"] == approx(4, rel=0.05)
    return line["step"], approx(line["train_loss"], rel=1e-4)


def reads_the_loader_in_a_callback(base):
    class Peek(hf.TrainerCallback):
        def on_prediction_step(self, args, state, control, eval_dataloader, **kwargs):
            self.seen = len(eval_dataloader.dataset), texts(next(iter(eval_dataloader))["input_ids"])

    run, callback = make(base, **GENERATE), Peek()
    run.add_callback(callback)
    return texts(run.predict(ROWS).predictions), callback.seen


def counts_the_rows_that_are_built(base):
    rows = toys.OnTheFly(ROWS)
    run = make(base, evaluation=rows, compute_metrics=lambda p: {}, **GENERATE)
    run.evaluate()
    return texts(run.predict(rows).predictions), sorted(rows.read)


def counts_the_rows_that_are_transformed(base):
    built = []

    def transform(batch):
        built.extend(batch["number"])
        return {name: [ROWS[number][name] for number in batch["number"]] for name in ROWS[0]}

    rows = datasets.Dataset.from_dict({"number": range(12)}).with_transform(transform)
    return texts(make(base, remove_unused_columns=False, **GENERATE).predict(rows).predictions), sorted(built)


class NamesItsWorker(toys.OnTheFly):
    def __getitem__(self, row):
        Path(f"worker-{os.getpid()}").touch()
        return {name: torch.tensor(ids) if name != "labels" else ids for name, ids in self.rows[row].items()}


def keeps_its_workers(stored):
    def collate(rows):
        if stored and torch.utils.data.get_worker_info():
            Path(f"worker-{os.getpid()}").touch()
        return toys.collate(rows)

    def pattern(base):
        before, options = set(os.listdir()), {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        run = make(base, evaluation=ROWS[:8] if stored else NamesItsWorker(ROWS[:8]), data_collator=collate, **options)
        losses = [run.evaluate()["eval_loss"] for _ in range(3)]
        return approx(losses, rel=1e-4), sum(name.startswith("worker") for name in set(os.listdir()) - before)

    return pattern


PATTERNS = {
    **{
        pattern.__name__: pattern
        for pattern in (
            blanks_the_prompt,
            slices_the_prompt_off,
            returns_a_bare_loss,
            pops_a_column_of_trainings,
            generates_by_itself_from_the_trainers_options,
            changes_each_batch_in_prepare_inputs,
            has_tuples_for_batches,
            carries_text_beside_the_tensors,
            adds_a_metric_after_the_loop,
            writes_its_own_loop,
            picks_the_best_by_a_metric_that_is_never_logged,
            has_its_own_sampler_optimizer_and_schedule,
            takes_a_second_backward_pass,
            logs_from_compute_loss,
            swaps_the_training_data_each_epoch,
            writes_into_the_checkpoint_first,
            predicts_in_a_callback,
            evaluates_the_training_set_in_a_callback,
            reads_the_loader_in_a_callback,
            counts_the_rows_that_are_built,
            counts_the_rows_that_are_transformed,
        )
    },
    "saves_its_weights_under_another_name": saves_its_weights(lambda folder: folder / "lora.pt"),
    "saves_its_weights_beside_the_checkpoint": saves_its_weights(
        lambda folder: folder.parent / f"own/{folder.name}.bin"
    ),
    "keeps_the_workers_that_collate": keeps_its_workers(stored=True),
    "keeps_the_workers_that_build_rows": keeps_its_workers(stored=False),
}


def plain(value):
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return getattr(value, "expected", value)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_gives_what_it_gives_on_stock(name):
    assert plain(PATTERNS[name](s2strain.Seq2SeqTrainer)) == PATTERNS[name](hf.Seq2SeqTrainer)


def test_a_loss_that_fails_in_evaluation_is_mentioned_once(said):
    pops_a_column_of_trainings(s2strain.Seq2SeqTrainer)
    assert len(said("KeyError('weight')")) == 1


@pytest.mark.parametrize("display", [hf.ProgressCallback, hf.PrinterCallback])
def test_removing_either_of_upstreams_displays_silences_ours(display, capsys):
    run = toys.trainer(None, ROWS, ROWS, logging_steps=1, **EVALUATING)
    run.remove_callback(display)
    run.train()
    assert capsys.readouterr().out == ""


def test_a_training_log_with_upstreams_token_count_is_no_closing_line(capsys):
    toys.trainer(None, ROWS, logging_steps=1, include_num_input_tokens_seen=True, **STEPS).train()
    assert capsys.readouterr().out.count("Trained to step") == 1


def test_evaluation_loop_gets_its_options_by_name():
    described = []

    class Own(s2strain.Seq2SeqTrainer):
        def evaluation_loop(self, dataloader, **named):
            described.append(named["description"])
            return super().evaluation_loop(dataloader, **named)

    run = toys.trainer(toys.model(), toys.rows(4), toys.rows(4), cls=Own)
    run.evaluate()
    run.predict(toys.rows(4))
    assert described == ["Evaluation", "Prediction"]
