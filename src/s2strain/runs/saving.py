"""One checkpoint's way into the run's folder, and the removal of older ones."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import TrainingArguments

from ..backends import Backend
from ..state import TrainerState
from .integrity import has_weights, is_good, is_trainers_own, mark_diverged, mark_weights_elsewhere
from .layout import LAST_CHECKPOINT, TRAINER_STATE, list_checkpoints, step_of
from .staging import Staging, discard


class CheckpointSaver:
    """Every rank must call each method."""

    def __init__(self, folder: Path, args: TrainingArguments, backend: Backend, staging: Staging) -> None:
        self._folder, self._args, self._backend, self._staging = folder, args, backend, staging
        self.saved_step: int | None = None
        self.is_saving = False
        # Steps that have a checkpoint only because they were the best.
        self._unscheduled: list[int] = []

    def path_for(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def wants_best(self, step: int, scheduled: bool) -> bool:
        """Whether to save a new best. Upstream saves only on its schedule, and then loads other weights as the best."""
        wanted = self._args.load_best_model_at_end and self._args.save_strategy in ("steps", "epoch")
        if wanted and not scheduled and step != self.saved_step:
            self._unscheduled.append(step)
        return wanted

    @contextmanager
    def saving(self, state: TrainerState, finite: bool) -> Iterator[Path]:
        """Yields the folder in which to write ``checkpoint-N``, which is then moved into place."""
        final, earlier_best = self.path_for(state.global_step), state.best_model_checkpoint
        best = final if state.best_global_step == state.global_step else self._existing(state.best_global_step)
        with self._staging.checkpoint(final) as staged:
            self.is_saving = True
            try:
                yield staged.parent
            finally:
                self.is_saving = False
            state.best_model_checkpoint = str(best) if best else earlier_best
            if self._args.should_save:
                state.save_to_json(str(staged / TRAINER_STATE))
                if not finite:
                    mark_diverged(staged)
            self._backend.gather(None)
            if self._args.should_save:
                self._keep_what_subclasses_wrote(staged, final)
        if self.saved_step == state.global_step and state.global_step in self._unscheduled:
            self._unscheduled.pop()
        self.saved_step = state.global_step

    def _keep_what_subclasses_wrote(self, staged: Path, final: Path) -> None:
        """Into the checkpoint's own folder before the save, or beside the folder that they were given during it."""
        for path in final.rglob("*"):
            if (
                path.is_file()
                and not is_trainers_own(path.name)
                and not (own := staged / path.relative_to(final)).exists()
            ):
                own.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, own)
        for path in staged.parent.iterdir():
            if path != staged and path.is_dir():
                shutil.copytree(path, self._folder / path.name, dirs_exist_ok=True)
            elif path != staged:
                shutil.copy2(path, self._folder)
        if not has_weights(staged):
            mark_weights_elsewhere(staged)

    def rotate(self, state: TrainerState) -> None:
        """Keep ``save_total_limit`` checkpoints, and always the newest, the best and the newest good one.

        One that was saved only as the best goes when it is beaten. Then go broken and diverged ones, then the oldest.
        """
        is_beaten = self._unscheduled and self._unscheduled[0] != state.best_global_step
        beaten = self.path_for(self._unscheduled.pop(0)) if is_beaten else None
        newest, best = self.path_for(state.global_step), Path(state.best_model_checkpoint or "")
        # Another node on the same file system may be doing the same.
        with suppress(FileNotFoundError):
            present = list_checkpoints(self._folder) if self._args.should_save else []
            good = next((path for path in reversed(present) if is_good(path)), newest)
            others = [path for path in present if path.name not in (newest.name, good.name, best.name)]
            limit = max(self._args.save_total_limit or 0, 0) or len(present)
            if excess := max(len(present) - limit, beaten in others):
                others.sort(key=lambda path: (path != beaten, is_good(path), step_of(path)))
                for path in others[:excess]:
                    discard(path)
        self._backend.gather(None)
        self._staging.clear()

    def finish(self, state: TrainerState) -> None:
        """With ``save_total_limit=1`` scripts take the one ``checkpoint-N`` for the best, so rename the last."""
        if self._args.save_total_limit != 1 or state.best_model_checkpoint is None:
            return
        best, last = Path(state.best_model_checkpoint), self.path_for(state.global_step)
        if best.parent.resolve() != self._folder.resolve():
            return
        renamed, numbered = self._folder / LAST_CHECKPOINT, self.path_for(step_of(best))

        def rename() -> None:
            with suppress(FileNotFoundError):
                if best.name == renamed.name and not numbered.exists():
                    renamed.rename(numbered)
                if last != numbered and not renamed.exists():
                    last.rename(renamed)

        self._backend.gather(None)
        self._staging.in_turn(rename)
        state.best_model_checkpoint = str(numbered)

    def remove_all(self) -> None:
        def remove() -> None:
            for path in list_checkpoints(self._folder):
                discard(path)

        self._staging.in_turn(remove)
        self._staging.clear()

    def _existing(self, step: int | None) -> Path | None:
        return next((path for path in reversed(list_checkpoints(self._folder)) if step_of(path) == step), None)
