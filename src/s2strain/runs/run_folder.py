"""The one owner of a run's folder."""

from collections.abc import Callable
from pathlib import Path

from transformers import TrainingArguments

from ..backends import Backend, decided_by_rank_zero
from ..config.model import ModelUsage
from ..errors import InputError
from ..files import copy
from ..logs import warn
from ..state import TrainerState
from . import layout, migrate
from .archive import RunArchive
from .best import restore_best
from .criterion import Criterion
from .history import closing_line
from .integrity import find_flaw
from .layout import is_same_place, list_checkpoints, step_of
from .lock import FolderLock
from .records import JobRecord, RunRecord, new_id, weights_checksum
from .saving import CheckpointSaver
from .set_aside import SetAside
from .staging import Staging
from .stored_run import StoredRun, asked_alike


class RunFolder:
    """Every rank must call the methods that choose a checkpoint or change the folder."""

    def __init__(self, path: str | Path, args: TrainingArguments, backend: Backend) -> None:
        self.path = Path(path)
        self._args = args
        self._backend = backend
        # accelerate gives a local index of -1 on XLA devices other than TPUs.
        self.staging = Staging(self.path, backend, writes=args.should_save or args.local_process_index == 0)
        self.lock = FolderLock(self.path, backend)
        self.saver = CheckpointSaver(self.path, args, backend, self.staging)
        self.job: JobRecord | None = None
        """Set by a run from a config."""
        self.record = RunRecord()
        """Of the run that is about to begin, or has."""
        self._continues = False
        self._left_in_place: RunArchive | None = None

    def at(self, path: str) -> "RunFolder":
        """A search's trial has a folder of its own, and scripts change ``output_dir`` between two runs."""
        return self if Path(path) == self.path else RunFolder(path, self._args, self._backend)

    def stored(self) -> StoredRun:
        return StoredRun(self.path)

    # Before training. No file changes.

    def open(self, resumed: Path | None) -> None:
        """Work out whose run this is going to be."""
        self.record, self._continues = decided_by_rank_zero(self._backend, lambda: self._record_for(resumed))
        if self.job is not None:
            self.record = self.record.updated(dict(self.job))

    def _record_for(self, resumed: Path | None) -> tuple[RunRecord, bool]:
        if resumed is None:
            return RunRecord(id=new_id()), False
        state = migrate.read_state(resumed)
        here = self.stored()
        origin = StoredRun(resumed.absolute().parent)
        owner = next((run for run in (here, origin) if run.owns(resumed)), None)
        record = (owner and owner.record) or RunRecord()
        record = record.up_to(state.global_step)
        if state.lineage:
            record = record.updated({"lineage": state.lineage})
        if owner is here:
            return record, True
        # A branch of another folder's run is a run of its own.
        of_script = {**dict(JobRecord()), "earlier_weights": None}
        return record.updated({**of_script, "id": new_id()}), is_same_place(origin.path, self.path)

    def rivals(self, resumed: Path, usage: ModelUsage) -> dict[int, Path]:
        """By step, the checkpoints that can be the best of a run that goes on from ``resumed``."""
        last = step_of(resumed)
        found = {last: resumed}
        for run in (StoredRun(resumed.absolute().parent), self.stored()):
            if run.owns(resumed):
                found |= {step: path for step, path in run.checkpoints.items() if step <= last}
        return self._on_all_nodes(asked_alike(found, usage))

    def _on_all_nodes(self, checkpoints: dict[int, Path]) -> dict[int, Path]:
        # Nodes must agree on the steps, as they load the best one together.
        shared = set.intersection(*map(set, self._backend.gather(list(checkpoints))))
        return {step: checkpoints[step] for step in sorted(shared)}

    def restore_best(self, state: TrainerState, checkpoints: dict[int, Path]) -> bool:
        """Returns whether the best checkpoint had to be chosen again."""
        evaluations = self.record.comparable_evaluations(state.log_history)
        rescored = state.global_step <= self.record.rescored_at
        return restore_best(state, self._args, evaluations, checkpoints, rescored)

    def confirm_best(self, state: TrainerState, usage: ModelUsage) -> None:
        """Before it is loaded: upstream goes on with the last weights if the best checkpoint has been deleted."""
        best = state.best_model_checkpoint
        if best is not None and self._backend.gather(find_flaw(Path(best)))[0] is not None:
            self.restore_best(state, self._on_all_nodes(asked_alike(self.stored().checkpoints, usage)))

    # The start of training

    def begin(self, state: TrainerState, trains: bool, model_source: str) -> RunArchive:
        """Set aside whatever this call of ``train`` would overwrite or be confused with, and record the run.

        Args:
            trains: Whether any step is left to take.
            model_source: Where the model was loaded from. Weights that came from this folder stay there too.
        """
        archive = RunArchive(self.path)
        self.saver = CheckpointSaver(self.path, self._args, self._backend, self.staging)
        self._left_in_place = None
        keeps_weights = bool(model_source) and is_same_place(model_source, self.path)
        saves_none = self._args.save_strategy == "no"
        is_job = self.job is not None and self._backend.rank == 0

        def moves(keeps_checkpoints: bool) -> SetAside:
            return SetAside(self.stored(), archive, is_job, keeps_weights, keeps_checkpoints)

        changes = trains or not self._continues or self._backend.gather(self._went_past(state.global_step))[0]
        if not self._continues:
            # A script that saves no checkpoints endangers none, and may go on to load the earlier ones.
            if saves_none and self.job is None:
                self._left_in_place = archive
            self._change(archive, lambda: moves(self._left_in_place is not None).whole_run())
        elif changes:
            self._change(archive, lambda: moves(saves_none).work_after(state.global_step))
        else:
            self._restore_closing_lines(state)
        self._identify(state, trains)
        if changes and self._args.should_save:
            self._note_what_stayed(keeps_weights)
        if self._args.should_save and (changes or self.job is not None):
            self.record.write(self.path)
        if self._args.load_best_model_at_end and state.best_model_checkpoint and state.best_global_step:
            state.best_model_checkpoint = str(self._adopt(Path(state.best_model_checkpoint), state.best_global_step))
        return archive

    def _identify(self, state: TrainerState, trains: bool) -> None:
        if trains:
            segment, run_id = self._backend.gather((new_id(), self.record.id or new_id()))[0]
            lineage = [*self.record.up_to(state.global_step).lineage, {"id": segment, "after_step": state.global_step}]
            self.record = self.record.updated({"id": run_id, "lineage": lineage})
        if trains and self.job is None and self.record.config is not None:
            self.record = self.record.updated({"has_script_steps": True})
        state.run_id = self.record.id
        state.lineage = self.record.lineage
        state.best_criterion = Criterion.of(self._args)

    def _note_what_stayed(self, keeps_weights: bool) -> None:
        if self._continues:
            for checkpoint in self.stored().checkpoints.values():
                migrate.give_record(checkpoint)
        if not keeps_weights:
            return
        self.record = self.record.updated({"earlier_weights": weights_checksum(self.path)})
        try:
            model = migrate.read_model_record(self.path)
        except InputError:
            return
        if model is not None:
            migrate.write_model_record(model.updated({"last_step": None}), self.path)

    def _change(self, archive: RunArchive, plan_moves: Callable[[], None]) -> None:
        def move() -> None:
            with archive.together():
                plan_moves()

        self.staging.in_turn(move)

    def _went_past(self, step: int) -> bool:
        return self._args.save_strategy != "no" and any(step_of(path) > step for path in list_checkpoints(self.path))

    def _restore_closing_lines(self, state: TrainerState) -> None:
        """A finished run logged these after its last checkpoint."""
        logged = self._backend.gather(self.stored().history)[0]
        closing = closing_line(logged)
        if closing and closing["step"] == state.global_step and not migrate.logs_disagree(logged, state.log_history):
            state.log_history = logged

    def _adopt(self, best: Path, step: int) -> Path:
        """Copy another folder's best checkpoint, so that this run does not depend on that folder."""
        if is_same_place(best.absolute().parent, self.path) or self._args.save_strategy == "no":
            return best
        own = self.saver.path_for(step)
        with self.staging.checkpoint(own) as staged:
            if self._args.should_save:
                copy(best, staged)
        self.staging.clear()
        return own

    def before_checkpoint(self) -> CheckpointSaver:
        """A callback or SIGTERM can make a run save that was set to save nothing."""
        archive = self._left_in_place
        self._left_in_place = None
        if archive is not None:
            self._change(archive, lambda: self._set_checkpoints_aside(archive))
        return self.saver

    def _set_checkpoints_aside(self, archive: RunArchive) -> None:
        earlier = [path for path in list_checkpoints(self.path) if (path / layout.TRAINER_STATE).exists()]
        if earlier:
            archive.move(earlier)
            warn(f"The earlier run's checkpoints are now in {archive.path}.")
