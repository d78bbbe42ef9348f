"""What a trainer knows of the weights that it holds, and saving them with their record."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import nn

from ..arguments import Seq2SeqTrainingArguments, hide_token
from ..backends import Backend
from ..config.model import ModelUsage
from ..errors import DivergenceError, InputError
from ..logs import warn
from ..models.wrappers import base_model
from ..runs import migrate
from ..runs.criterion import Criterion
from ..runs.final_model import keep_foreign_config, keeping_finished_model, recording
from ..runs.layout import HISTORY, RUN_RECORD, find, is_same_place, run_folder_of, step_of
from ..runs.lock import FolderLock
from ..runs.records import ModelRecord
from ..runs.run_folder import RunFolder
from ..runs.usage import note_usage, usage_of_model
from ..state import TrainerState
from ..types import Options
from .divergence import own_weights_are_finite
from .run import TrainingRun


class HeldWeights:
    def __init__(self, args: Seq2SeqTrainingArguments, backend: Backend) -> None:
        self._args = args
        self._backend = backend
        self.record: ModelRecord | None = None
        """``None`` until they are trained or chosen."""
        self.has_own_generation = False
        """Their generation options have given way to the targets, so an adapter must be saved with them too."""
        self._own_folder: tuple[Path, str | None] | None = None
        """Where the saved model is this trainer's to replace, and under which run."""

    def begin(self, run: TrainingRun, model: nn.Module) -> None:
        folder = run.folder
        usage = run.usage
        earlier = run.resumed_from and migrate.read_model_record(run.resumed_from)
        if earlier and not run.trains:
            usage = earlier.usage
        elif earlier:
            for key in earlier.differences(usage):
                warn(
                    f"{run.resumed_from} was trained with {key} {getattr(earlier, key)!r}, and these rows have "
                    f"{getattr(usage, key)!r}. The checkpoints so far keep theirs, and no longer compete for the best."
                )
        self.record = ModelRecord.of({**dict(usage), "run_id": folder.record.id})
        note_usage(base_model(model), usage)
        self._own_folder = (folder.path, folder.record.id) if run.trains else None

    def finish(self, state: TrainerState) -> None:
        assert self.record is not None
        ending: dict[str, object] = {
            "step": state.global_step,
            "last_step": state.global_step,
            "epoch": state.epoch or 0,
        }
        criterion = Criterion.of(self._args)
        if self._args.load_best_model_at_end and state.best_model_checkpoint is not None and criterion is not None:
            ending |= {"step": step_of(Path(state.best_model_checkpoint)), "chosen_by": criterion.name}
        self.record = self.record.updated(ending)

    def describe(
        self, model: nn.Module, state: TrainerState, rows: Callable[[], ModelUsage], generation: Options
    ) -> ModelRecord:
        """``rows`` is how the training rows would have it used."""
        record = self.record or self._as_loaded(model, rows())
        if self.record is not None and record.last_step is None:
            record = record.updated({"step": state.global_step, "epoch": state.epoch or 0})
        return record.updated({"generation": generation})

    @staticmethod
    def _as_loaded(model: nn.Module, rows: ModelUsage) -> ModelRecord:
        try:
            loaded = usage_of_model(base_model(model), rows)
        except InputError:
            loaded = None
        return ModelRecord.of(dict(loaded.usage if loaded else rows))

    @contextmanager
    def saving(self, model: nn.Module, record: ModelRecord, target: Path, folder: RunFolder) -> Iterator[None]:
        """Around upstream's save. Waits for no other rank, since scripts also save on one alone."""
        hide_token(self._args)
        is_draft = target.is_relative_to(folder.staging.root)
        folder = folder.at(self._args.output_dir)
        is_here = is_same_place(target, folder.path)
        if not is_draft and not own_weights_are_finite(model):
            raise DivergenceError(f"The weights are NaN or have overflowed, so they were not saved to {target}.")
        with ExitStack() as stack:
            if not is_draft:
                lock = (
                    folder.lock
                    if is_same_place(run_folder_of(target), folder.path)
                    else FolderLock(run_folder_of(target), self._backend)
                )
                stack.enter_context(lock.for_writing())
            if self._args.should_save:
                is_kept = not self._may_replace(folder) if is_here else bool(find(target, HISTORY, RUN_RECORD))
                if is_kept:
                    stack.enter_context(keeping_finished_model(target))
                keep_foreign_config(target)
                stack.enter_context(recording(target, record))
            yield
        if is_here and self._args.should_save:
            self._own_folder = folder.path, _run_id(folder)

    def _may_replace(self, folder: RunFolder) -> bool:
        return self._own_folder == (folder.path, _run_id(folder))


def _run_id(folder: RunFolder) -> str | None:
    try:
        record = folder.stored().record
    except InputError:
        return None
    return record.id if record else None
