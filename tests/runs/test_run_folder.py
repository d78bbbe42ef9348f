"""What a script gets of the folder's care."""

import math
import shutil
import threading
from pathlib import Path

import project
import pytest
import torch
import toys
import transformers as hf
from project import files, saved, watching
from pytest import approx

import s2strain

ROWS = toys.rows(24)


def make(scores=(1, 9, 2, 3, 4, 5), **options):
    """Evaluates every second step, with these scores. ``other`` rises with the step."""

    def metrics(_):
        return {"score": scores[run.state.global_step // 2 - 1], "other": run.state.global_step + 0.5}

    defaults = {"max_steps": 8, "learning_rate": 1e-2, "sortish_sampler": True, "logging_steps": 1}
    defaults |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    defaults |= {"metric_for_best_model": "score", "load_best_model_at_end": True, "compute_metrics": metrics}
    run = toys.trainer(options.pop("net", None) or toys.model(layers=1), ROWS, ROWS[:2], **{**defaults, **options})
    return run


def train(run, resume=None, kill_at=None):
    with watching(kill_at) as steps:
        run.output = run.train(resume)
    return steps


def weights(run):
    return project.fingerprint(dict(run.model.named_parameters()))


def checkpoints(folder="out"):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def test_a_run_that_saves_nothing_leaves_the_earlier_checkpoints_until_it_does():
    train(make())
    before, unsaved = files("out/checkpoint-4"), {"save_strategy": "no", "load_best_model_at_end": False}
    train(make(learning_rate=1e-3, **unsaved))
    assert files("out/checkpoint-4") == before

    class SavesAtFour(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 4

    train(make(learning_rate=1e-4, callbacks=[SavesAtFour()], **unsaved))
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-4"]
    assert files("out/earlier-runs/2/checkpoint-4") == before != files("out/checkpoint-4")


def test_a_best_between_two_saves_is_loaded():
    steps = train(run := make((1, 2, 9, 3), save_steps=4))
    assert weights(run) == steps[6] and checkpoints() == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]


@pytest.mark.parametrize("folder", ["out", "copy"])
def test_a_finished_script_trains_nothing_again_and_goes_on_from_its_last_step(folder):
    steps = train(first := make(save_total_limit=1))
    first.save_model()
    shutil.copytree("out", "copy")
    before = files(folder)
    assert not train(again := make(save_total_limit=1, output_dir=folder), True) and files(folder) == before
    assert weights(again) == steps[4] and checkpoints(folder) == ["checkpoint-4"]
    assert again.output.training_loss == approx(first.output.training_loss, rel=1e-4)
    assert list(train(make(save_total_limit=1, output_dir=folder, max_steps=10), True)) == [9, 10]
    assert saved(f"{folder}/earlier-runs/1") == steps[4] and checkpoints(folder) == ["checkpoint-4"]
    assert folder == "out" or files("out") == before


def test_a_fresh_start_leaves_what_the_script_saved_for_itself():
    train(first := make())
    first.save_model()
    old = files()
    steps = train(make(max_steps=4, learning_rate=1e-3))
    assert files("out/earlier-runs/1") == old and hf.AutoTokenizer.from_pretrained("out").eos_token == "</s>"
    assert not train(again := make(max_steps=4, learning_rate=1e-3), True) and weights(again) == steps[4]


@pytest.mark.parametrize(
    ("options", "deleted", "best"),
    [({"metric_for_best_model": "other"}, None, 8), ({"greater_is_better": False}, None, 2), ({}, 4, 8)],
)
@pytest.mark.parametrize("stock", [False, True])
def test_the_best_is_chosen_again(options, deleted, best, stock):
    steps = train(make(stock=stock), kill_at=7)
    if deleted:
        shutil.rmtree(f"out/checkpoint-{deleted}")
    steps |= train(run := make(**options), True)
    assert weights(run) == steps[best] and run.state.best_model_checkpoint == f"out/checkpoint-{best}"


def test_a_second_job_is_refused_while_the_first_trains():
    errors = []

    def second_job():
        with pytest.raises(OSError, match="out is in use") as error:
            make().train()
        errors.append(error)

    class Intruder(hf.TrainerCallback):
        def on_save(self, *args, **kwargs):
            (thread := threading.Thread(target=second_job)).start()
            thread.join()

    assert len(train(make(callbacks=[Intruder()], max_steps=4))) == 4 and len(errors) == 2
    assert checkpoints() == ["checkpoint-2", "checkpoint-4"] and not Path("out/earlier-runs").exists()


def test_weights_that_are_not_finite_are_never_saved():
    class Poison(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 4:
                model.shared.weight.data[5, 0] = math.nan

    options = {"save_total_limit": 1, "eval_strategy": "no", "load_best_model_at_end": False, "max_steps": 10}
    with (
        watching() as steps,
        pytest.raises(FloatingPointError, match=r"at step 5.*last good checkpoint is out/checkpoint-4"),
    ):
        make(callbacks=[Poison()], **options).train()
    assert checkpoints() == ["checkpoint-4"] and saved("out/checkpoint-4") == steps[4]
    assert min(train(make(**options), True)) == 5
    train(run := make(callbacks=[Poison()], output_dir="other", save_strategy="no", **options))
    with pytest.raises(FloatingPointError, match="not saved"):
        run.save_model()
    assert not project.all_weights("other")


@pytest.mark.parametrize("schedule", ["linear", "constant", "reduce_lr_on_plateau"])
def test_changed_optimizer_settings_are_applied(schedule, said):
    train(make(lr_scheduler_type=schedule), kill_at=5)
    run = make(lr_scheduler_type=schedule, learning_rate=1e-5, weight_decay=0.1, adam_beta2=0.9)
    train(run, True)
    shares = [0.5, 0.375, 0.25, 0.125] if schedule == "linear" else [1] * 4
    assert toys.logged(run, "learning_rate")[4:] == approx([1e-5 * share for share in shares])
    assert [(group["weight_decay"], group["betas"][1]) for group in run.optimizer.param_groups] == [
        (0.1, 0.9),
        (0, 0.9),
    ]
    assert said("learning_rate was 0.01 and is 1e-05")


def test_a_schedule_that_cannot_follow_a_new_rate_is_refused():
    class Cyclic(s2strain.Seq2SeqTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(
                self.optimizer.optimizer, self.args.learning_rate, 9
            )

    whole = train(make(cls=Cyclic))
    before = files()
    with pytest.raises(ValueError, match="OneCycleLR cannot follow"):
        make(cls=Cyclic, learning_rate=1e-5).train("out/checkpoint-4")
    assert files() == before and train(make(cls=Cyclic), "out/checkpoint-4")[8] == whole[8]


def test_without_an_optimizer_the_schedule_still_goes_on(said):
    class Check(hf.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            assert said("The optimizer starts again")

    train(whole := make(save_only_model=True, warmup_steps=3))
    train(run := make(save_only_model=True, warmup_steps=3, callbacks=[Check()]), "out/checkpoint-4")
    assert toys.logged(run, "learning_rate") == toys.logged(whole, "learning_rate")


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("patiences", [[3], [5, 3]])
def test_early_stopping_ends_a_resumed_run_at_the_same_step(restores, patiences):
    def stopping():
        callbacks = [hf.EarlyStoppingCallback(patience) for patience in patiences]
        options = {"max_steps": 20, "restore_callback_states_from_checkpoint": restores}
        return make((9, 1, 1, 1, 1, 1, 1, 1, 1, 1), callbacks=callbacks, **options)

    assert max(train(stopping())) == 8 and not train(stopping(), True)
    assert list(train(stopping(), "out/checkpoint-6")) == [7, 8]


def test_a_checkpoint_at_an_epochs_end_holds_that_epochs_evaluation():
    options = {"eval_strategy": "epoch", "save_steps": 3, "load_best_model_at_end": False}
    train(make(**options), kill_at=4)
    train(run := make(**options), True)
    assert [line["step"] for line in run.state.log_history if "eval_score" in line] == [3, 6, 8]


@pytest.mark.parametrize("limit", [None, 7])
def test_a_saved_model_generates_as_it_was_evaluated(limit):
    options = {"generation_num_beams": 3, "generation_max_length": limit, "predict_with_generate": True}
    run = toys.trainer(generation_kwargs={"min_new_tokens": 30 if limit is None else 3}, **options)
    expected = toys.trimmed(run.predict(ROWS[:4]).predictions)
    run.save_model()
    assert toys.generated(project.load(), ROWS[:4]) == expected and project.load().config.use_cache


def test_saving_over_a_finished_runs_other_weights_keeps_them():
    steps = train(first := make())
    first.save_model()
    train(same := make(), True)
    same.save_model()
    assert not any(Path("out/earlier-runs").glob("*"))
    shutil.rmtree("out/checkpoint-4")
    train(other := make(), True)
    other.save_model()
    assert (saved(), saved("out/earlier-runs/1")) == (steps[8], steps[4])
