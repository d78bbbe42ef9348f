import pytest
import torch
import toys
import transformers as hf
from pytest import approx
from toys import PlainMean, lora, summed

import s2strain
from s2strain.loss import chunked

ROWS = toys.rows(16)


def first_step(net, batch, **options):
    accumulation = -(-len(ROWS) // batch)
    options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    run = toys.trainer(net, ROWS, max_steps=1, logging_steps=1, metric_digits=9, **options)
    run.train()
    return toys.logged(run, "loss")[0], toys.logged(run, "grad_norm")[0]


def by_hand(net, smoothing=0.0):
    loss = toys.token_mean_loss(net, ROWS, smoothing)
    return approx((loss.item(), toys.gradient_norm(net, loss)), rel=1e-4)


@pytest.mark.parametrize("family", toys.FAMILIES)
@pytest.mark.parametrize(("smoothing", "lean"), [(0.0, True), (0.1, True), (0.0, False), (0.1, False)])
def test_a_step_is_the_mean_over_its_tokens_however_it_is_cut(family, smoothing, lean):
    expected = by_hand(toys.model(family), smoothing)
    for batch, sortish in ((16, False), (3, True)):
        options = {"label_smoothing_factor": smoothing, "lean_loss": lean, "sortish_sampler": sortish}
        assert first_step(toys.model(family), batch, **options) == expected


class OldSignature(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        return super().compute_loss(model, inputs, return_outputs)


class DividesByCount(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return summed(model(**inputs), inputs["labels"], num_items_in_batch)


class OwnTrainingStep(s2strain.Seq2SeqTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize("cls", [PlainMean, OldSignature, DividesByCount, OwnTrainingStep])
def test_each_way_of_overriding_the_loss_gives_the_token_mean(cls):
    assert first_step(toys.model(), 3, cls=cls) == by_hand(toys.model())


def test_compute_loss_func_gets_the_whole_steps_count():
    counts = []

    def loss(outputs, labels, num_items_in_batch):
        counts.append(int(num_items_in_batch))
        return summed(outputs, labels, num_items_in_batch)

    assert first_step(toys.model("m2m100"), 4, compute_loss_func=loss) == by_hand(toys.model("m2m100"))
    assert counts == [sum(len(row["labels"]) for row in ROWS)] * 4


class Gradients(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.flat = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("family", ["t5", "flan", "bart"])
@pytest.mark.parametrize("variant", ["plain", "lora", "bf16", "checkpointing"])
def test_lean_gradients_equal_plain_ones(family, variant, monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_CHUNK", (1, 7))
    found = {}
    for lean in (True, False):
        net = toys.model(family, dropout=0.1)
        # At the toys' full size, the backward pass magnifies one bf16 rounding to several percent.
        net.load_state_dict({name: w * 0.3 if w.ndim > 1 else w for name, w in net.state_dict().items()})
        shapes, gradients = [], Gradients()
        monkeypatch.setattr(torch.nn.functional, "linear", recording(shapes))
        options = {"bf16": variant == "bf16", "gradient_checkpointing": variant == "checkpointing"}
        options["pack_batches"] = False
        net = lora(net) if variant == "lora" else net
        loss, _ = first_step(net, 8, lean_loss=lean, label_smoothing_factor=0.1, callbacks=[gradients], **options)
        assert (len(toys.WORDS) not in shapes) == lean
        found[lean] = loss, gradients.flat
    tolerance = 2e-2 if variant == "bf16" else 1e-5
    assert found[True][0] == approx(found[False][0], rel=tolerance)
    assert (found[True][1] - found[False][1]).norm() <= tolerance * found[False][1].norm()


@pytest.mark.parametrize("weighs", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2}, {"max_tokens_per_batch": 60}, {"train": toys.Stream(ROWS)}]
)
def test_sortish_steps_count_by_their_tokens_so_an_epoch_weighs_every_token_alike(options, weighs):
    steps = []

    class Record(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            steps.append(torch.cat([p.grad.flatten() for p in model.parameters()]))

    settings = {"train": ROWS, "per_device_train_batch_size": 4, "learning_rate": 0, "max_grad_norm": 0, **options}
    settings |= {"max_steps": 4} if "train" in options else {"num_train_epochs": 1}
    settings |= {"sortish_sampler": True, "weigh_steps_by_tokens": weighs, "logging_steps": 1, "metric_digits": 9}
    net = toys.model()
    run = toys.trainer(net, callbacks=[Record()], **settings)
    run.train()
    whole = torch.cat([g.flatten() for g in torch.autograd.grad(toys.token_mean_loss(net, ROWS), net.parameters())])
    assert ((torch.stack(steps).mean(0) - whole).norm() < 1e-4 * whole.norm()) == weighs
    unweighed = toys.trainer(net, **{**settings, "weigh_steps_by_tokens": False})
    unweighed.train()
    for key in ("loss", "grad_norm"):
        assert toys.logged(run, key) == approx(toys.logged(unweighed, key), rel=1e-5)


def recording(widths, linear=torch.nn.functional.linear):
    def record(states, weight, bias=None):
        widths.append(len(weight))
        return linear(states, weight, bias)

    return record


def test_lean_loss_falls_back_for_code_that_needs_logits(said):
    net, seen = toys.model(), []
    net.register_forward_hook(lambda module, inputs, output: seen.append(output.logits.shape[1]))
    assert first_step(net, 4) == by_hand(toys.model())
    assert len(seen) == 4 and min(seen) > 0
    assert len(said("has a forward hook")) == 1
    adapted = lora(toys.model("flan"), target_modules=["lm_head"])
    expected = by_hand(adapted)
    assert first_step(adapted, 4) == expected


@pytest.mark.parametrize("lean", [True, False])
def test_rows_whose_labels_are_all_ignored_weigh_nothing(lean):
    blank = [{**row, "labels": [-100, -100]} for row in toys.rows(2, seed=5)]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 18, "metric_digits": 9}
    run = toys.trainer(toys.model(), ROWS + blank, max_steps=1, logging_steps=1, lean_loss=lean, **options)
    run.train()
    assert (toys.logged(run, "loss")[0], toys.logged(run, "grad_norm")[0]) == by_hand(toys.model())
    assert not toys.logged(run, "nonfinite_losses")


def test_a_filler_weighs_nothing():
    class OneOfTwoRanks(s2strain.Seq2SeqTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(ROWS, batch_sampler=sampler, collate_fn=toys.collate)

    samplers = [s2strain.DistributedSortishSampler(ROWS, 6, num_replicas=2, rank=rank) for rank in range(2)]
    sampler = next(each for each in samplers if any(map(each.is_filler, range(2))))
    (real,) = ([ROWS[row] for row in batch] for step, batch in enumerate(sampler) if not sampler.is_filler(step))
    loss = toys.token_mean_loss(net := toys.model(), real)
    assert first_step(toys.model(), 8, cls=OneOfTwoRanks) == approx(
        (loss.item(), toys.gradient_norm(net, loss)), rel=1e-4
    )


def test_virtual_tokens_make_both_fast_paths_fall_back(said):
    import peft

    net = peft.get_peft_model(
        toys.model(), peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    ).eval()
    run = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=1)
    batches = [toys.collate([row]) for row in ROWS[:3]]
    expected = [
        toys.trimmed(net.generate(input_ids=b["input_ids"], attention_mask=b["attention_mask"], max_length=6))[0]
        for b in batches
    ]
    assert toys.trimmed(run.predict(ROWS[:3], max_length=6).predictions) == expected
    assert len(said("adds virtual tokens")) == 2


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [{"lean_loss": False}, {"lean_loss": False, "label_smoothing_factor": 0.1}, {"cls": toys.PlainMean}, {}],
    ids=["plain", "smoothed", "subclass", "lean"],
)
def test_bf16_weights_get_a_float32_cross_entropy(family, options):
    net, shift = toys.model(family).bfloat16(), int(family == "gpt2")
    getattr(net, "final_logits_bias", torch.zeros(1)).zero_()
    row = toys.rows(1, seed=3)[0]
    row = {**row, "labels": row["input_ids"]} if shift else row
    batch = toys.collate([row])
    smoothing = options.get("label_smoothing_factor", 0.0)

    def expected(training):
        with torch.set_grad_enabled(training):
            logits = net(**batch).logits[0].float()
        labels = batch["labels"][0, shift:]
        return torch.nn.functional.cross_entropy(logits[: len(labels)], labels, label_smoothing=smoothing).item()

    losses = [expected(False), expected(True)]
    run = toys.trainer(net, [row], max_steps=1, **options)
    assert [run.evaluate([row])["eval_loss"], run.train().training_loss] == approx(losses, rel=1e-6)
    assert net(**batch).logits.dtype == torch.bfloat16


def test_float32_logits_cost_a_compiled_model_no_new_graphs():
    graphs = []

    class Counting(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    options = {"max_steps": 4, "torch_compile_backend": "eager", "callbacks": [Counting()]}
    toys.trainer(toys.model("bart", layers=1).bfloat16(), toys.rows(1), **options).train()
    assert graphs[1] == graphs[3] > 0


@pytest.mark.parametrize(
    ("state_size", "weight_size", "labels", "rarity", "temperature"),
    [(300.0, 1e-3, 1, 10, None), (1e-3, 500.0, 3000, 0, None), (1.0, 0.5, 3000, 10, None), (300.0, 1e-3, 1, 0, 8.0)],
)
def test_gradients_in_fp16_neither_overflow_nor_vanish(state_size, weight_size, labels, rarity, temperature):
    generator = torch.Generator().manual_seed(0)
    hidden = state_size * (1 + torch.randn(300, 8, generator=generator))
    weight = weight_size * torch.randn(3000, 8, generator=generator)
    targets = torch.randint(labels, (300,), generator=generator)
    taught = 50 * torch.randn(1, 3000, generator=generator).expand(300, -1)
    # The last token may be so rare that float16 rounds its probability to zero.
    bias = torch.zeros(3000).index_fill(0, torch.tensor(2999), -rarity)
    targets[targets == 2999] = 0
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    logits = hidden @ weight.T + bias
    exact = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    soft = None
    if temperature:
        soft = chunked.SoftTargets(lambda rows, dtype: taught[rows], 0.5, temperature)
        divergence = torch.nn.functional.cross_entropy(logits / temperature, (taught / temperature).softmax(-1))
        exact = 0.5 * exact + 0.5 * temperature**2 * 300 * divergence
    with torch.autocast("cpu", torch.float16):
        loss, _ = chunked.summed_cross_entropy(hidden, weight, bias, targets, 0.0, soft)
    ours, theirs = (torch.autograd.grad(each, leaves) for each in (loss, exact))
    for found, wanted in [*zip(ours, theirs, strict=True), (ours[1][-1], theirs[1][-1])]:
        assert (found - wanted).norm() < 0.02 * wanted.norm()
