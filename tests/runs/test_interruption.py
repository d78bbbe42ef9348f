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
