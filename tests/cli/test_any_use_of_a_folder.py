"""Sequences of what users do to a run's folder. S2STRAIN_TEST_SEQUENCES draws more of them."""

import io
import os
import re
import shutil
import tempfile
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from unittest.mock import patch

import project
import pytest
import toys
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from project import all_weights, files, read, saved
from pytest import approx

from s2strain import Predictor

CHANGES = [
    *(("max_steps", steps) for steps in (4, 6, 8, 9)),
    *(("learning_rate", rate) for rate in (0.03, 0.2)),
    *(("metric_for_best_model", key) for key in ("loss", "chrf")),
    *(("load_best_model_at_end", choice) for choice in ("true", "false")),
    *(("save_total_limit", limit) for limit in (1, "null")),
    *(("num_beams", beams) for beams in (1, 2)),
    ("save_steps", 5),
    ("eval_steps", 3),
    ("save_only_model", "true"),
    ("per_device_train_batch_size", 4),
]
KILLS = st.none() | st.tuples(st.just("step"), st.integers(1, 8)) | st.tuples(st.just("rename"), st.integers(1, 45))


class User(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=self.root))
        project.create()
        self.keys = {"max_steps": 6, "eval_steps": 2, "save_steps": 2, "learning_rate": 0.2, "test_file": "dev.jsonl"}
        self.folder, self.names = "out", (f"out{number}" for number in count())
        self.step_of = {}
        self.precious = set()
        self.left_behind = {}
        self.finished_at = None

    def command(self, flags="", kill=None):
        """Returns the steps that were trained, and whether the command came to its end."""
        before, printed, renames = files(self.folder), io.StringIO(), count(1)
        flags += "".join(f" --{key} {value}" for key, value in self.keys.items())

        def fatal(rename):
            def renaming(source, target):
                if self.folder in Path(source).parts and kill == ("rename", next(renames)):
                    raise project.Killed
                return rename(source, target)

            return renaming

        ended = False
        with (
            project.watching(kill[1] if kill and kill[0] == "step" else None) as steps,
            patch.object(Path, "rename", fatal(Path.rename)),
            patch.object(Path, "replace", fatal(Path.replace)),
            redirect_stdout(printed),
        ):
            try:
                project.s2strain(f"train config.yaml --output_dir {self.folder} {flags}")
                ended = True
            except SystemExit as refusal:
                # Only a move that a kill cut short is finished first.
                assert (files(self.folder) == before or "_moving.json" in before) and not steps, refusal
                return {}, False
        self.step_of |= {weights: step for step, weights in steps.items()}
        self.check_results(printed.getvalue() if ended else "")
        return steps, ended

    def check_results(self, printed):
        folder = Path(self.folder)
        if summary := re.search(r"is that of step (\d+)", printed):
            assert self.step_of[saved(folder)] == int(summary[1])
            assert (folder / "generated_predictions.txt").read_text().splitlines() == project.outputs_of(
                project.load(folder)
            )
        for path in folder.glob("**/s2strain_model.json"):
            if "_staging" not in path.parts and path.with_name("model.safetensors").exists():
                assert read(path)["step"] == self.step_of[saved(path.parent)]
        if not (folder / "s2strain_model.json").exists():
            return
        self.precious.add(saved(folder))
        for split in ("eval", "test"):
            if (folder / f"{split}_results.json").exists():
                results = read(folder / f"{split}_results.json")
                assert results["step"] == self.step_of[saved(folder)]
                assert results[f"{split}_loss"] == approx(project.loss_of(folder), rel=1e-4)

    def checkpoints(self):
        return sorted(Path(self.folder).glob("*checkpoint*"))

    @initialize(kill=KILLS, limit=st.sampled_from([1, "null"]))
    def train(self, kill, limit):
        self.keys["save_total_limit"] = limit
        self.run_again(kill, False)

    @rule(kill=KILLS, consent=st.booleans())
    def run_again(self, kill, consent):
        journal = Path(self.folder, "_moving.json")
        leaving = [name for name, _ in read(journal)] if journal.exists() else []
        done = max((self.step_of[saved(path)] for path in self.checkpoints() if path.name not in leaving), default=0)
        steps, ended = self.command("--resume_from_checkpoint true" if consent else "", kill)
        assert min(steps, default=99) > max(done, self.finished_at or 0)
        if ended:
            assert read(f"{self.folder}/s2strain_model.json")["last_step"] == self.keys["max_steps"]
        if ended or not Path(self.folder, "s2strain_model.json").exists():
            self.finished_at = self.keys["max_steps"] if ended else None

    @rule(change=st.sampled_from(CHANGES), kill=KILLS, consent=st.booleans())
    def change_a_key(self, change, kill, consent):
        self.keys[change[0]] = change[1]
        self.run_again(kill, consent)

    @rule(change=st.sampled_from(CHANGES), kill=KILLS)
    def start_afresh(self, change, kill):
        self.keys[change[0]] = change[1]
        earlier = all_weights(self.folder)
        steps, ended = self.command("--resume_from_checkpoint false", kill)
        assert earlier <= all_weights(self.folder) and min(steps, default=1) == 1 and (ended or kill)
        self.finished_at = self.keys["max_steps"] if ended else None

    @rule(resume=st.booleans(), saves=st.booleans(), kill_at=st.none() | st.integers(1, 9))
    def run_a_script(self, resume, saves, kill_at):
        """With a job's settings, but in a trainer of its own. A job then has to start afresh."""
        earlier = all_weights(self.folder) if not resume else set()
        options = {"max_steps": 10, "eval_steps": 2, "save_steps": 2, "learning_rate": 0.1, "ignore_data_skip": True}
        options |= {"eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}
        run = toys.trainer(project.load("model"), project.TRAIN, project.DEV, output_dir=self.folder, **options)
        with project.watching(kill_at) as steps:
            try:
                run.train(resume)
            except ValueError as refusal:
                assert resume and "No valid checkpoint" in str(refusal)
                return
            if saves:
                run.save_model()
        self.step_of |= {weights: step for step, weights in steps.items()}
        self.check_results("")
        assert earlier <= all_weights(self.folder) and (resume or min(steps, default=1) == 1)
        if kill_at is None:
            weights = project.fingerprint(dict(Predictor.from_pretrained(self.folder).model.named_parameters()))
            assert weights == project.fingerprint(dict(run.model.named_parameters())) or not steps
        self.start_afresh(CHANGES[0], None)

    @rule()
    def score_only(self):
        assert not self.command("--do_train false")[0]

    @rule(copy=st.booleans())
    def move_or_copy(self, copy):
        if Path(self.folder).exists():
            old, self.folder = self.folder, next(self.names)
            (shutil.copytree if copy else shutil.move)(old, self.folder)
            self.left_behind[old] = files(old)

    @rule(which=st.integers(0, 3))
    def delete_a_checkpoint(self, which):
        if present := self.checkpoints():
            shutil.rmtree(present[which % len(present)])

    @invariant()
    def no_saved_model_is_gone_and_no_other_folder_is_touched(self):
        assert self.precious <= all_weights(self.folder)
        assert {folder: files(folder) for folder in self.left_behind} == self.left_behind


@pytest.mark.slow
def test_no_sequence_of_actions_loses_or_swaps_a_model(tmp_path):
    User.root = tmp_path
    options = settings(
        max_examples=int(os.environ.get("S2STRAIN_TEST_SEQUENCES", 12)),
        stateful_step_count=8,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(User, settings=options)
