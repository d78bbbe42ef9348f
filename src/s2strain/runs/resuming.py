"""Which checkpoint ``resume_from_checkpoint`` asks for. Every rank must ask, and gets the same answer or error."""

from pathlib import Path

from ..backends import Backend
from ..errors import InputError
from ..logs import warn
from .integrity import find_flaw, has_diverged
from .layout import COUNTERS, list_checkpoints
from .stored_run import StoredRun


def choose_checkpoint(folder: Path, request: str | Path | bool, backend: Backend) -> Path:
    if request is True:
        return _newest_whole(folder, backend)
    checkpoint = Path(str(request))
    flaws = backend.gather(find_flaw(checkpoint))
    for rank, flaw in enumerate(flaws):
        if flaw is not None:
            where = "" if all(flaws) else f" on rank {rank}"
            raise InputError(
                f"Cannot resume from {checkpoint}: {flaw}{where}. Can't find a valid checkpoint at {checkpoint}; "
                "resume_from_checkpoint=True finds the last whole one."
            )
    return checkpoint


def _flaws(folder: Path) -> dict[str, str | None]:
    flaws = {path.name: find_flaw(path) for path in list_checkpoints(folder)}
    whole = {folder / name for name, flaw in flaws.items() if flaw is None}
    run = StoredRun(folder)
    if not run.checkpoints:
        return flaws
    for path in whole:
        if has_diverged(path):
            flaws[path.name] = "its weights are not finite"
        # Stock writes no record, so a checkpoint of stock's that is not the run's may be the newer one.
        elif (path / COUNTERS).exists() and not run.owns(path):
            flaws[path.name] = "it is an earlier run's"
    return flaws


def _newest_whole(folder: Path, backend: Backend) -> Path:
    views = backend.gather(_flaws(folder))
    # A node that does not save still gets folders, with only its ranks' random states in them.
    has_one = [None in view.values() for view in views]
    if any(has_one) and not all(has_one):
        raise InputError(
            f"Only some nodes have whole checkpoints in {folder}. Put output_dir on a shared file system, or "
            "copy the checkpoint to every node and set save_on_each_node=True."
        )
    for name in reversed(views[0]):
        flaw = next(filter(None, (view.get(name, "some nodes lack it") for view in views)), None)
        if flaw is None:
            return folder / name
        warn(f"Passing over {folder / name}: {flaw}.")
    raise InputError(f"No valid checkpoint found in output directory ({folder}).")
