import json
import os
import signal

import pytest
import toys

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("S2STRAIN_TEST_KILLS", 6))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    done = toys.python(toys.ROOT / "tests/runs/interrupt.py", tmp_path_factory.mktemp("interrupt"), KILLS)
    return json.loads(done.stdout.splitlines()[-1])


def test_a_killed_run_resumes_to_the_same_end(report):
    print(f"{sum(kill['mid_save'] for kill in report['kills'])} of {KILLS} kills came during a save")
    assert [(kill["killed"], kill["ok"]) for kill in report["kills"]] == [(True, True)] * KILLS


def test_sigterm_to_one_rank_saves_once_and_ends_all_as_terminated(report):
    terminated = -signal.SIGTERM
    assert report["terms"] == [
        [[terminated], ["checkpoint-5"], True],
        [[terminated], ["checkpoint-5"], True],
        [[terminated], ["checkpoint-13"], True],
        [[terminated], ["checkpoint-5"], True],
        [[terminated] * 2, ["checkpoint-5"], True],
        [[terminated] * 2, ["checkpoint-16"], True],
    ]


def test_under_slurm_a_script_still_ends_its_persistent_workers():
    script = """
import multiprocessing, toys
options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
run = toys.trainer(toys.model(layers=1), toys.rows(8), max_steps=2, save_strategy="steps", **options)
run.train()
(worker,) = multiprocessing.active_children()
worker.terminate()
worker.join(60)
print(worker.exitcode)
"""
    assert toys.python("-c", script, SLURM_JOB_ID="1").stdout.splitlines()[-1] == "0"


@pytest.mark.parametrize("case", ["sortish", "stock", "slurm", "stuck"])
def test_no_worker_outlives_a_stopped_run(report, case):
    """One that did would hold rank 0's port, which the job needs when it starts again."""
    assert report["orphans"][case] == {"codes": [-signal.SIGTERM] * 2, "workers": 2, "alive": 0}


@pytest.mark.parametrize("case", ["sortish", "stock", "slurm"])
def test_sigterm_while_a_worker_starts_still_saves(report, case):
    assert report["births"][case] == [[-signal.SIGTERM], ["checkpoint-2"]]


def test_a_loader_that_borrows_the_start_method_has_ordinary_workers():
    script = """
import signal, toys, torch
run = toys.trainer(toys.model(layers=1), toys.rows(8), dataloader_num_workers=1)
context = run.get_train_dataloader().multiprocessing_context
blocked = lambda rows: signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])
print(list(torch.utils.data.DataLoader([0], collate_fn=blocked, num_workers=1, multiprocessing_context=context)))
"""
    assert toys.python("-c", script).stdout.splitlines()[-1] == "[False]"
