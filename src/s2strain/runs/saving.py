"""One checkpoint's way into the run's folder, and the removal of older ones."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import TrainingArguments

from ..backends import Backend
from ..files import copy
from ..state import TrainerState
from .integrity import has_weights, is_good, is_trainers_own, mark_weights_elsewhere
from .layout import LAST_CHECKPOINT, TRAINER_STATE, is_same_place, list_checkpoints, step_of
from .staging import Staging, discard


class CheckpointSaver:
    """Every rank must call each method."""

    def __init__(self, folder: Path, args: TrainingArguments, backend: Backend, staging: Staging) -> None:
        self._folder = folder
        self._args = args
        self._backend = backend
        self._staging = staging
        self.saved_step: int | None = None
        self.saved_files: list[str] = []
        """What the last save wrote, as opposed to what lay in its folder before."""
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
    def saving(self, state: TrainerState) -> Iterator[Path]:
        """Yields the folder in which to write ``checkpoint-N``, which is then moved into place."""
        final = self.path_for(state.global_step)
        best = final if state.best_global_step == state.global_step else self._existing(state.best_global_step)
        best_name = str(best) if best else state.best_model_checkpoint
        with self._staging.checkpoint(final) as staged:
            self.is_saving = True
            try:
                yield staged.parent
            finally:
                self.is_saving = False
            state.best_model_checkpoint = best_name
            if self._args.should_save:
                state.save_to_json(str(staged / TRAINER_STATE))
            self._backend.gather(None)
            if self._args.should_save:
                self.saved_files = [path.relative_to(staged).as_posix() for path in staged.rglob("*")]
                self._keep_what_subclasses_wrote(staged, final)
        if self.saved_step == state.global_step and state.global_step in self._unscheduled:
            self._unscheduled.pop()
        self.saved_step = state.global_step

    def _keep_what_subclasses_wrote(self, staged: Path, final: Path) -> None:
        """Into the checkpoint's own folder before the save, or beside the folder that they were given during it."""
        for path in final.rglob("*"):
            own = staged / path.relative_to(final)
            if path.is_file() and not is_trainers_own(path.name) and not own.exists():
                copy(path, own)
        for path in staged.parent.iterdir():
            if path != staged:
                copy(path, self._folder / path.name)
        if not has_weights(staged):
            mark_weights_elsewhere(staged)

    def rotate(self, state: TrainerState) -> None:
        """Keep ``save_total_limit`` checkpoints, and always the newest and the best.

        One that was saved only as the best goes when it is beaten. Then go broken ones, then the oldest.
        """
        beaten = None
        if self._unscheduled and self._unscheduled[0] != state.best_global_step:
            beaten = self.path_for(self._unscheduled.pop(0))
        if self._args.should_save:
            # Another node on the same file system may be doing the same.
            with suppress(FileNotFoundError):
                self._discard_excess(state, beaten)
        self._backend.gather(None)
        self._staging.clear()

    def _discard_excess(self, state: TrainerState, beaten: Path | None) -> None:
        present = list_checkpoints(self._folder)
        kept = self.path_for(state.global_step).name, Path(state.best_model_checkpoint or "").name
        others = [path for path in present if path.name not in kept]
        limit = max(self._args.save_total_limit or 0, 0) or len(present)
        excess = max(len(present) - limit, int(beaten in others))
        if excess:
            others.sort(key=lambda path: (path != beaten, is_good(path), step_of(path)))
            for path in others[:excess]:
                discard(path)

    def finish(self, state: TrainerState) -> None:
        """With ``save_total_limit=1`` scripts take the one ``checkpoint-N`` for the best, so rename the last."""
        if self._args.save_total_limit != 1 or state.best_model_checkpoint is None:
            return
        best = Path(state.best_model_checkpoint)
        if not is_same_place(best.parent, self._folder):
            return
        last = self.path_for(state.global_step)
        renamed = self._folder / LAST_CHECKPOINT
        numbered = self.path_for(step_of(best))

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
