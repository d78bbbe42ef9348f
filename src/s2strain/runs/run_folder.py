"""The one owner of a run's folder."""

import glob
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainingArguments

from ..backends import Backend
from ..errors import InputError
from ..logs import get_logger, warn
from ..state import FILE_NAME as COUNTERS_FILE
from ..state import TrainerState
from ..types import LogLine
from . import layout
from .archive import RunArchive
from .best import restore_best
from .history import (
    checkpoint_history,
    closing_line,
    evaluations_by_step,
    good_checkpoints,
    is_closing,
    read_history,
    same_run,
)
from .integrity import find_flaw, has_diverged
from .layout import find, list_checkpoints, step_of
from .lock import FolderLock
from .records import ModelRecord, RunRecord, weights_checksum
from .saving import CheckpointSaver
from .staging import Staging


class RunFolder:
    """Every rank must call the methods that choose a checkpoint or change the folder."""

    def __init__(self, path: str | Path, args: TrainingArguments, backend: Backend) -> None:
        self.path, self._args, self._backend = Path(path), args, backend
        # accelerate gives a local index of -1 on XLA devices other than TPUs.
        self.staging = Staging(self.path, backend, writes=args.should_save or args.local_process_index == 0)
        self.lock = FolderLock(self.path, backend)
        self._model_may_go = False
        self._left_in_place: RunArchive | None = None
        self.saver = CheckpointSaver(self.path, args, backend, self.staging)
        self.record: RunRecord | None = None
        """Set by the command line, which writes every model file here. A script may have put its own beside ours."""

    def at(self, path: str) -> "RunFolder":
        """A search's trial has a folder of its own, and scripts change ``output_dir`` between two runs."""
        return self if Path(path) == self.path else RunFolder(path, self._args, self._backend)

    # What it holds

    def history(self) -> list[LogLine]:
        """Empty for a damaged log, which a run then sets aside."""
        try:
            return read_history(self.path)
        except ValueError:
            return []

    def holds_a_run(self) -> bool:
        trained = any("loss" in line or is_closing(line) for line in self.history())
        return trained or bool(list_checkpoints(self.path))

    def holds(self, checkpoint: Path) -> bool:
        """Whether ``checkpoint`` is one of this folder's run, or a copy of one."""
        return self._is_here(checkpoint) or bool(same_run(checkpoint_history(checkpoint), self.history()))

    def _is_here(self, checkpoint: Path) -> bool:
        return checkpoint.absolute().parent.resolve() == self.path.resolve()

    def good_checkpoints(self, history: list[LogLine], up_to: float = float("inf")) -> dict[int, Path]:
        return good_checkpoints(self.path, history, up_to)

    def choose_checkpoint(self, request: str | Path | bool) -> Path:
        """The checkpoint that ``resume_from_checkpoint`` asks for. An error is raised on every rank."""
        if request is True:
            return self._newest_whole_checkpoint()
        checkpoint = Path(str(request))
        flaws = self._backend.gather(find_flaw(checkpoint))
        for rank, flaw in enumerate(flaws):
            if flaw is not None:
                raise InputError(
                    f"Cannot resume from {checkpoint}: {flaw}{'' if all(flaws) else f' on rank {rank}'}. Can't find a "
                    f"valid checkpoint at {checkpoint}; resume_from_checkpoint=True finds the last whole one."
                )
        return checkpoint

    def _newest_whole_checkpoint(self) -> Path:
        flaws = {path.name: find_flaw(path) for path in list_checkpoints(self.path)}
        whole = [self.path / name for name, flaw in flaws.items() if flaw is None]
        if good := self.good_checkpoints(self.history()).values():
            for path in set(whole) - set(good):
                if has_diverged(path):
                    flaws[path.name] = "its weights are not finite"
                # Stock writes no log, so a checkpoint of stock's that disagrees with the log may be the newer one.
                elif (path / COUNTERS_FILE).exists():
                    flaws[path.name] = "it is an earlier run's"
        views = self._backend.gather(flaws)
        # A node that does not save still gets folders, with only its ranks' random states in them.
        has_one = [None in view.values() for view in views]
        if any(has_one) and not all(has_one):
            raise InputError(
                f"Only some nodes have whole checkpoints in {self.path}. Put output_dir on a shared file system, or "
                "copy the checkpoint to every node and set save_on_each_node=True."
            )
        for name in reversed(views[0]):
            flaw = next(filter(None, (view.get(name, "some nodes lack it") for view in views)), None)
            if flaw is None:
                return self.path / name
            warn(f"Passing over {self.path / name}: {flaw}.")
        raise InputError(f"No valid checkpoint found in output directory ({self.path}).")

    # The start of training

    def restore_best(self, state: TrainerState, resumed: Path) -> bool:
        """Returns whether the best checkpoint had to be chosen again. Changes no file."""
        history, step = state.log_history, state.global_step
        origin = RunFolder(resumed.absolute().parent, self._args, self._backend)
        checkpoints = {} if self._is_here(resumed) else origin.good_checkpoints(history, step)
        checkpoints[step] = resumed
        if self.holds(resumed):
            checkpoints |= self.good_checkpoints(history, step)
        return self._choose_best(state, checkpoints)

    def confirm_best(self, state: TrainerState) -> None:
        """Before it is loaded: upstream goes on with the last weights if the best checkpoint has been deleted."""
        best = state.best_model_checkpoint
        if best is not None and self._backend.gather(find_flaw(Path(best)))[0] is not None:
            self._choose_best(state, self.good_checkpoints(state.log_history, state.global_step))

    def _choose_best(self, state: TrainerState, checkpoints: dict[int, Path]) -> bool:
        # Nodes must agree on the steps, as they load the best one together.
        shared = set.intersection(*map(set, self._backend.gather(list(checkpoints))))
        checkpoints = {step: checkpoints[step] for step in shared}
        if self.record is None:
            return restore_best(state, self._args, evaluations_by_step(state.log_history), checkpoints, rescored=False)
        evaluations = self.record.comparable_evaluations(state.log_history)
        return restore_best(state, self._args, evaluations, checkpoints, state.global_step <= self.record.rescored_at)

    def begin(self, state: TrainerState, resumed: Path | None, trains: bool, model_source: str) -> RunArchive:
        """Set aside whatever this call of ``train`` would overwrite or be confused with.

        Args:
            trains: Whether any step is left to take.
            model_source: Where the model was loaded from. Weights that came from this folder stay there too.
        """
        archive, self.saver = RunArchive(self.path), CheckpointSaver(self.path, self._args, self._backend, self.staging)
        in_use = bool(model_source) and Path(model_source).resolve() == self.path.resolve()
        self._model_may_go, self._left_in_place = trains, None
        if resumed is None or not self._backend.gather(self.holds(resumed))[0]:
            # A script that saves no checkpoints endangers none, and may go on to load the earlier ones.
            leaves = self.record is None and self._args.save_strategy == "no"
            self._left_in_place = archive if leaves else None
            self._change(archive, lambda: self._set_run_aside(archive, in_use))
        elif trains or self._backend.gather(self._went_past(state.global_step))[0]:
            self._change(archive, lambda: self._set_later_work_aside(archive, state.global_step, in_use))
        else:
            self._restore_closing_lines(state)
        if self._args.load_best_model_at_end and state.best_model_checkpoint and state.best_global_step:
            state.best_model_checkpoint = str(self._adopt(Path(state.best_model_checkpoint), state.best_global_step))
        return archive

    def _change(self, archive: RunArchive, plan_moves: Callable[[], None]) -> None:
        def move() -> None:
            with archive.together():
                plan_moves()

        self.staging.in_turn(move)

    def _went_past(self, step: int) -> bool:
        return self._args.save_strategy != "no" and any(step_of(path) > step for path in list_checkpoints(self.path))

    def _restore_closing_lines(self, state: TrainerState) -> None:
        """A finished run logged these after its last checkpoint."""
        logged = self._backend.gather(self.history())[0]
        closing = closing_line(logged)
        if closing and closing["step"] == state.global_step and same_run(logged, state.log_history) is not False:
            state.log_history = logged

    def _set_run_aside(self, archive: RunArchive, in_use: bool) -> None:
        owned = self.record is not None and self._backend.rank == 0
        if not self.holds_a_run() and not (owned and find(self.path, *layout.WEIGHTS, *layout.SCORES)):
            return
        checkpoints = [] if self._left_in_place else list_checkpoints(self.path)
        archive.move(find(self.path, layout.CONFIG, layout.RUN_RECORD))
        self._set_model_aside(archive, in_use)
        archive.move([*find(self.path, *layout.TRAINING_RESULTS, *layout.LOGS), *checkpoints])
        extent = f", up to checkpoint-{step_of(checkpoints[-1])}" if checkpoints else ""
        if self._left_in_place and list_checkpoints(self.path):
            extent = ", whose checkpoints stay as this run saves none"
        if archive.used:
            warn(f"{self.path} held an earlier run{extent}. It is now in {archive.path}.")

    def before_checkpoint(self) -> CheckpointSaver:
        """A callback or SIGTERM can make a run save that was set to save nothing."""
        archive, self._left_in_place = self._left_in_place, None

        def set_aside(archive: RunArchive) -> None:
            if earlier := [path for path in list_checkpoints(self.path) if (path / layout.TRAINER_STATE).exists()]:
                archive.move(earlier)
                warn(f"The earlier run's checkpoints are now in {archive.path}.")

        if archive is not None:
            self._change(archive, lambda: set_aside(archive))
        return self.saver

    def _set_later_work_aside(self, archive: RunArchive, step: int, in_use: bool) -> None:
        closing, moved = closing_line(self.history()), []
        if closing is not None and closing["step"] > step:
            warn(f"The run had finished at step {closing['step']}, and now goes back to step {step}.")
        if self._has_finished() and find(self.path, *layout.WEIGHTS):
            archive.copy(find(self.path, layout.CONFIG))
            self._set_model_aside(archive, in_use)
            archive.move(find(self.path, *layout.TRAINING_RESULTS))
            moved.append("the finished model with its results")
        later = [path for path in list_checkpoints(self.path) if step_of(path) > step]
        if later and self._args.save_strategy != "no":
            archive.move(later)
            moved.append(f"the checkpoints after step {step}")
        if moved:
            warn(f"Moved {' and '.join(moved)} to {archive.path}.")

    def _set_model_aside(self, archive: RunArchive, in_use: bool) -> None:
        if found := find(self.path, layout.MODEL_RECORD, *layout.SCORES):
            archive.move([*found, *find(self.path, layout.ALL_RESULTS)])
        if weights := find(self.path, *layout.WEIGHTS):
            (archive.copy if in_use else archive.move)(weights)
            beside = {*find(self.path, *layout.BESIDE_WEIGHTS, *self._files_of_saved_model())} - {*weights}
            (archive.copy if in_use or self.record is None else archive.move)(sorted(beside))

    def _files_of_saved_model(self) -> list[str]:
        try:
            saved = ModelRecord.read(self.path)
        except ValueError:
            return []
        return [glob.escape(Path(name).name) for name in saved.files if (self.path / name).is_file()] if saved else []

    def _adopt(self, best: Path, step: int) -> Path:
        """Copy another folder's best checkpoint, so that this run does not depend on that folder."""
        if self._is_here(best) or self._args.save_strategy == "no":
            return best
        own = self.path / f"checkpoint-{step}"
        with self.staging.checkpoint(own) as staged:
            if self._args.should_save:
                # Nodes may share the file system.
                shutil.copytree(best, staged, dirs_exist_ok=True)
        self.staging.clear()
        return own

    # The saved model

    @contextmanager
    def keeping_finished_model(self, target: str) -> Iterator[None]:
        """Around a script's ``save_model``: other weights that a finished run left here are kept, with their scores."""
        archive, here = RunArchive(self.path), Path(target).resolve() == self.path.resolve()
        at_risk = here and self._args.should_save and not self._model_may_go and self._has_finished()
        if (before := weights_checksum(self.path) if at_risk else None) is not None:
            archive.copy(find(self.path, *layout.WEIGHTS, *layout.BESIDE_WEIGHTS))
        yield
        self._model_may_go = self._model_may_go or here
        if before is not None and before == weights_checksum(self.path):
            shutil.rmtree(archive.path)
        elif before is not None:
            archive.move(find(self.path, layout.MODEL_RECORD, *layout.SCORES))
            warn(f"{self.path} held other weights, from the end of its run. They are now in {archive.path}.")

    def _has_finished(self) -> bool:
        return closing_line(self.history()) is not None or bool(find(self.path, layout.MODEL_RECORD))

    @contextmanager
    def saving_model(self, record: ModelRecord) -> Iterator[Path]:
        """Yields a folder to save the model in. Its files then take the place of those here, which are set aside."""
        self.lock.check_in_place()
        with self.staging.draft("model", f"the model in {self.path}") as staged:
            yield staged
        self.staging.in_turn(lambda: self._publish_model(staged, record))
        self.staging.clear()

    def _publish_model(self, staged: Path, record: ModelRecord) -> None:
        if not (files := find(staged, "*")):
            return
        archive = RunArchive(self.path)
        # Pushing a checkpoint to the Hub leaves a copy of its weights here.
        if find(self.path, layout.MODEL_RECORD) or not self._args.push_to_hub:
            with archive.together():
                self._set_model_aside(archive, in_use=False)
        if archive.used:
            get_logger().info(f"What this model replaces is now in {archive.path}.")
        record.weights_checksum, record.files = weights_checksum(staged), [path.name for path in files]
        for path in files:
            path.replace(self.path / path.name)
        record.write(self.path)
