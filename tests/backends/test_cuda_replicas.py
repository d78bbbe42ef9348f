"""DataParallel, which a script gets on several GPUs without a launcher, against the loss of one row at a time."""

import pytest
import torch
import toys
from on_cuda import NEEDS_CUDA, use_devices
from pytest import approx

import s2strain

pytestmark = NEEDS_CUDA
STEP = {"use_cpu": False, "max_steps": 1, "logging_steps": 1, "metric_digits": 9}
STEP |= {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.fixture(autouse=True)
def two_devices(monkeypatch):
    use_devices(2, monkeypatch)


def rows_for(family, count):
    return toys.chats(count) if family == "llama" else toys.rows(count)


def exact_loss(net, rows):
    total = 0
    count = 0
    for row in rows:
        inputs = {name: torch.tensor([values]) for name, values in row.items()}
        labelled = sum(label != -100 for label in row["labels"])
        if labelled:
            total = total + net(**inputs).loss * labelled
            count += labelled
    return total / count


class PassingTheCount(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class Dividing(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = toys.summed(outputs, inputs["labels"], num_items_in_batch)
        return (loss, outputs) if return_outputs else loss


class OwnStep(PassingTheCount):
    """It passes the count of the whole step."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("t5", "llama")],
        *[(family, {"cls": cls}) for family in ("t5", "llama") for cls in (PassingTheCount, toys.PlainMean)],
        ("t5", {"cls": Dividing}),
        ("t5", {"compute_loss_func": toys.summed}),
        ("llama", {"cls": OwnStep}),
    ],
)
@pytest.mark.parametrize("unlabelled", [0, 2])
def test_the_loss_is_the_mean_over_tokens(family, options, unlabelled):
    rows = rows_for(family, 7)
    # The first replica's rows.
    for row in rows[:unlabelled]:
        row["labels"] = [-100] * len(row["labels"])
    net = toys.model(family)
    loss = exact_loss(net, rows)
    run = toys.trainer(toys.model(family), rows, per_device_eval_batch_size=2, **STEP, **options)
    assert run.evaluate(rows)["eval_loss"] == approx(loss.item(), rel=1e-5)
    run.train()
    assert isinstance(run.model_wrapped, torch.nn.DataParallel)
    assert toys.logged(run, "loss") == approx([loss.item()], rel=1e-5)
    assert toys.logged(run, "grad_norm") == approx([toys.gradient_norm(net, loss)], rel=1e-3)


def test_outputs_that_are_a_tuple_have_the_same_loss():
    rows = toys.rows(4)
    run = toys.trainer(None, rows, **STEP, learning_rate=0)
    run.train()
    loss, *_ = run.model_wrapped(**toys.collate(rows), use_cache=False, return_dict=False)
    assert loss.item() == approx(exact_loss(toys.model(), rows).item(), rel=1e-5)


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_generating_with_a_part_of_one_row(family):
    rows = rows_for(family, 33)
    loss = exact_loss(toys.model(family), rows)
    run = toys.trainer(toys.model(family), use_cpu=False, predict_with_generate=True, metric_digits=9)
    metrics = run.evaluate(rows, max_new_tokens=2)
    assert metrics["eval_loss"] == approx(loss.item(), rel=1e-5)
