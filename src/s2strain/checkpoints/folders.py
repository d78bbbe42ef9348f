"""Which checkpoint folders are whole."""

import json
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..backends import Backend
from ..reporting.logger import warn


def list_checkpoints(run_dir: str | Path) -> list[Path]:
    """Oldest step first."""
    found = [path for path in Path(run_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=lambda path: int(path.name.split("-")[1]))


def find_flaw(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, or ``None``. Reads only the files' headers and indexes."""
    if (folder / "checkpoint-is-incomplete.txt").exists():
        return "it is marked as incomplete"
    try:
        # Stock writes this file last.
        json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return "trainer_state.json is missing or cut short"
    if not any(next(folder.glob(pattern), None) for pattern in ("**/*.safetensors", "*model*", "global_step*")):
        return "it has no weights"
    for path in folder.iterdir():
        if path.suffix == ".safetensors":
            try:
                with safe_open(path, "pt"):
                    pass
            except (SafetensorError, OSError):
                return f"{path.name} is cut short"
        elif re.fullmatch(r"(optimizer|scheduler)\.pt|rng_state.*\.pth", path.name) and not zipfile.is_zipfile(path):
            return f"{path.name} is cut short"
    return None


def last_whole_checkpoint(run_dir: str | Path, backend: Backend | None = None) -> str | None:
    """The newest checkpoint that is whole for every rank."""
    flaws = {path.name: find_flaw(path) for path in list_checkpoints(run_dir)}
    views = backend.gather(flaws) if backend else [flaws]
    # A node that does not save still gets folders, with only its ranks' random states in them.
    has_one = [None in view.values() for view in views]
    if any(has_one) and not all(has_one):
        raise ValueError(
            f"Only some nodes have whole checkpoints in {run_dir}. Put output_dir on a shared file system, or copy the "
            "checkpoint to every node and set save_on_each_node=True."
        )
    for name in reversed(flaws):
        flaw = next(filter(None, (view.get(name, "some nodes lack it") for view in views)), None)
        if flaw is None:
            return str(Path(run_dir, name))
        warn(f"Passing over {Path(run_dir, name)}: {flaw}.")
    return None


def warn_of_earlier_checkpoints(run_dir: str) -> None:
    if found := list_checkpoints(run_dir):
        warn(
            f"{run_dir} holds an earlier run's checkpoints, up to {found[-1].name}. This run starts afresh, and will "
            "replace those of the same step or beyond save_total_limit. resume_from_checkpoint=True continues that run."
        )


def choose_checkpoint(request: str | Path | bool, run_dir: str, backend: Backend) -> str:
    if request is True:
        if (found := last_whole_checkpoint(run_dir, backend)) is None:
            raise ValueError(f"No valid checkpoint found in output directory ({run_dir}).")
        return found
    folder = Path(str(request))
    # Every rank raises, so that a script which catches the error goes the same way on all of them.
    flaws = backend.gather(find_flaw(folder) if folder.is_dir() else "there is no such folder")
    for rank, flaw in enumerate(flaws):
        if flaw is not None:
            where = "" if all(flaws) else f" on rank {rank}"
            raise ValueError(
                f"Cannot resume from {folder}: {flaw}{where}. resume_from_checkpoint=True finds the last whole one."
            )
    return str(folder)
