"""Kills real training processes and resumes them. They are forked from this one, which imports only once.

Usage: interrupt.py FOLDER KILLS. Prints what happened as JSON.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import psutil
import torch
import toys
import transformers as hf
from toys import free_port

import s2strain
from s2strain.runs.integrity import find_flaw
from s2strain.runs.layout import list_checkpoints

ROWS = toys.rows(37)
STEPS = 16


class Killer(hf.TrainerCallback):
    """Signals its own process a moment after some step begins or, to hit the save, ends."""

    def __init__(self, event, step, delay, number):
        self.event, self.step, self.delay, self.number = event, step, delay, number

    def fire(self, event, step):
        if (event, step) == (self.event, self.step) and self.delay:
            threading.Timer(self.delay, os.kill, (os.getpid(), self.number)).start()
        elif (event, step) == (self.event, self.step):
            if "SLURM_JOB_ID" in os.environ:
                for worker in multiprocessing.active_children():
                    os.kill(worker.pid, self.number)
            # The group that `job` made for this rank, as torchrun would.
            os.killpg(os.getpid(), self.number)

    def on_step_begin(self, args, state, control, **kwargs):
        self.fire("begin", state.global_step + 1)

    def on_step_end(self, args, state, control, **kwargs):
        self.fire("end", state.global_step)


class WorkerLister(Killer):
    """Stops the run in the middle of an epoch, and writes down its loader's workers."""

    def __init__(self, freezes):
        super().__init__("begin", 2, 0, signal.SIGTERM)
        self.freezes = freezes

    def on_save(self, args, state, control, **kwargs):
        workers = [worker.pid for worker in multiprocessing.active_children()]
        Path("workers.json").write_text(json.dumps(workers))
        if self.freezes:
            os.kill(workers[0], signal.SIGSTOP)


class KillerAtFork(hf.TrainerCallback):
    """Signals a worker and its rank before the worker has run any code of its own."""

    def on_train_begin(self, args, state, control, **kwargs):
        def terminate():
            signal.raise_signal(signal.SIGTERM)

        os.register_at_fork(after_in_child=terminate, after_in_parent=terminate)


def train(folder, killer, **options):
    settings = {"max_steps": STEPS, "learning_rate": 1e-2, "per_device_train_batch_size": 3, "logging_steps": 1}
    settings |= {"sortish_sampler": True, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, **options}
    net = toys.model(dropout=0.2, layers=1)
    run = toys.trainer(net, ROWS, output_dir=folder, callbacks=[killer] if killer else [], **settings)
    run.train(bool(list_checkpoints(folder)))
    if run.is_world_process_zero():
        torch.save((net.state_dict(), run.state.tokens_seen), f"{folder}/final.pt")


def job(folder, killer=None, ranks=1, slurm=False, **options):
    """The exit code of each rank; the last rank gets the signal."""
    port, children = free_port(), []
    for rank in range(ranks):
        if (pid := os.fork()) == 0:
            try:
                os.setpgrp()
                os.dup2(2, 1)
                if slurm:
                    os.environ["SLURM_JOB_ID"] = "1"
                if ranks > 1:
                    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                    os.environ.update({name: str(value) for name, value in place.items()})
                    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                signal.alarm(120)
                train(folder, killer if rank == ranks - 1 else None, **options)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        children.append(pid)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]


def same_end(folder, reference):
    (weights, tokens), (expected, expected_tokens) = (torch.load(f"{each}/final.pt") for each in (folder, reference))
    history = [json.loads(line) for line in Path(folder, "log_history.jsonl").read_text().splitlines()]
    steps = [line["step"] for line in history if "loss" in line]
    same = all(torch.equal(weights[name], expected[name]) for name in expected)
    return same and tokens == expected_tokens and steps == list(range(1, STEPS + 1))


def orphans(folder, freezes=False, **options):
    codes = job(folder, WorkerLister(freezes), ranks=2, dataloader_num_workers=2, save_steps=100, **options)
    workers = json.loads(Path("workers.json").read_text())
    alive = [pid for pid in workers if psutil.pid_exists(pid)]
    return {"codes": codes, "workers": len(workers), "alive": len(alive)}


def stopped_at_fork(folder, **options):
    codes = job(folder, KillerAtFork(), dataloader_num_workers=1, save_steps=100, **options)
    return [codes, [path.name for path in list_checkpoints(folder)]]


def main(kills):
    report = {"kills": [], "terms": []}
    loaders = {"sortish": {}, "stock": {"sortish_sampler": False}, "slurm": {"slurm": True}}
    report["orphans"] = {name: orphans(f"orphans-{name}", **own) for name, own in loaders.items()}
    report["orphans"]["stuck"] = orphans("orphans-stuck", freezes=True)
    report["births"] = {name: stopped_at_fork(f"births-{name}", **own) for name, own in loaders.items()}
    for ranks in (1, 2):
        assert job(f"whole{ranks}", ranks=ranks) == [0] * ranks
    for number in range(kills):
        rng, folder, ranks = random.Random(number), f"kill{number}", 2 if number % 4 == 3 else 1
        moment = ("begin", rng.randint(1, 11)) if number % 3 == 2 else ("end", 2 * rng.randint(1, 5))
        killed = job(folder, Killer(*moment, rng.uniform(0.002, 0.03), signal.SIGKILL), ranks)
        mid_save = Path(folder, "_staging").exists()
        whole = all(find_flaw(path) is None for path in list_checkpoints(folder))
        finished = job(folder, ranks=ranks) == [0] * ranks and same_end(folder, f"whole{ranks}")
        report["kills"].append(
            {"killed": killed[-1] == -signal.SIGKILL, "mid_save": mid_save, "ok": whole and finished}
        )
    one_worker = {"dataloader_num_workers": 1}
    under_slurm = {**one_worker, "slurm": True}
    unsorted = {**under_slurm, "sortish_sampler": False}
    assert job("unsorted", **unsorted) == [0]
    cases = [(1, 4, {}), (1, 4, under_slurm), (1, 12, one_worker), (1, 4, unsorted), (2, 4, {}), (2, STEPS, {})]
    for number, (ranks, step, own) in enumerate(cases):
        folder, options = f"term{number}", {"save_steps": 100, **own}
        whole = "unsorted" if own is unsorted else f"whole{ranks}"
        codes = job(folder, Killer("begin", step, 0, signal.SIGTERM), ranks, **options)
        left = sorted(
            path.name for path in Path(folder).iterdir() if path.name.startswith(("checkpoint", "final", "_"))
        )
        finished = job(folder, ranks=ranks, **options) == [0] * ranks and same_end(folder, whole)
        report["terms"].append([codes, left, finished])
    return report


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ.pop("SLURM_JOB_ID", None)
    assert s2strain.Seq2SeqTrainer and toys.model()
    print(json.dumps(main(int(sys.argv[2]))))
