import project
import pytest
from project import files, history, read, saved, train

FLAGS = "--max_steps 30 --eval_steps 2 --save_steps 5 --predict_with_generate false"


@pytest.fixture(autouse=True)
def own_project(work_in_tmp_path):
    project.create()


def first_stop(patience):
    """The step that ends a run which is read from its log, and its best one."""
    best = None
    for step, loss in {line["step"]: line["eval_loss"] for line in history("whole") if "eval_loss" in line}.items():
        best = min(best or (loss, step), (loss, step))
        if step - best[1] == 2 * patience:
            return step, best[1]


def test_a_run_stops_where_its_log_says_through_a_kill_and_goes_on_with_more_patience(capsys):
    whole = train(f"{FLAGS} --output_dir whole")
    (last, best), (later, _) = first_stop(3), first_stop(5)
    assert last < later < 30
    train(f"{FLAGS} --early_stopping_patience 3", kill_at=last)
    resumed = train(f"{FLAGS} --early_stopping_patience 3")
    assert min(resumed) > best and max(resumed) == last and resumed.items() <= whole.items()
    assert f"stopped early, at step {last}, after 3 evaluation(s)" in capsys.readouterr().out
    assert saved() == saved(f"out/checkpoint-{best}") and read("out/eval_results.json")["step"] == best

    before = files()["model.safetensors"], history()
    for same in ("--early_stopping_patience 3", "--early_stopping_patience 2 --max_steps 50"):
        assert not train(f"{FLAGS} {same}") and "stopped early" in capsys.readouterr().out
    assert (files()["model.safetensors"], history()[: len(before[1])]) == before

    assert train(f"{FLAGS} --early_stopping_patience 5") == {at: whole[at] for at in range(last + 1, later + 1)}
    capsys.readouterr()
    assert train(FLAGS) == {at: whole[at] for at in range(later + 1, 31)}
    assert saved() == saved("whole") and "stopped early" not in capsys.readouterr().out


def test_a_kill_after_the_last_checkpoint_trains_no_further_step(monkeypatch):
    def killed(*args):
        raise project.Killed

    flags = f"{FLAGS} --early_stopping_patience 1 --load_best_model_at_end false"
    with monkeypatch.context() as patch:
        patch.setattr("s2strain.jobs.trainer.JobTrainer.publish", killed)
        last = max(train(flags))
    assert last < 30 and not train(flags)
    assert read("out/s2strain_model.json")["spent_patience"] == 1 and saved() == saved(f"out/checkpoint-{last}")


def test_patience_needs_evaluations():
    with pytest.raises(SystemExit, match="early_stopping_patience needs evaluations"):
        train("--early_stopping_patience 2 --eval_strategy no")
