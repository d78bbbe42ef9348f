"""What may go from a run's folder to the Hub. Upstream sends all that it finds there."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..upstream.patches import uploading_only
from . import layout, migrate
from .layout import find, is_same_place
from .model_files import FolderWatch

SAMPLES_SUFFIX = ".samples"
"""Ends the name of the TensorBoard file that has rows' texts."""
_SCORES = (
    *(f"{split}_results.json" for split in ("train", "eval", "test", "predict", "all")),
    *(layout.METRICS, layout.TRAINER_STATE, "emissions.csv"),
)


class Uploads:
    def __init__(self) -> None:
        self.also: set[str] = set()
        """Files that the trainer has saved besides the usual ones."""

    @contextmanager
    def limited(self, folder: Path, checkpoint: Path | None = None, files: list[str] | None = None) -> Iterator[None]:
        """Around a push of ``folder``, or of one of its checkpoints with the ``files`` that saving it wrote."""
        watch = FolderWatch(folder)

        def allowed(uploaded: Path) -> list[str]:
            if not is_same_place(uploaded, folder):
                return files or []
            # What a subclass or a callback writes for this push is meant for it.
            self.also.update(watch.written())
            if checkpoint is not None:
                _record_copied_weights(checkpoint, folder, watch.written())
            record = migrate.read_model_record(folder)
            model = record.files if record else []
            return [*model, layout.MODEL_RECORD, layout.CARD, *_SCORES, *self.also, *_own_event_files(folder)]

        with uploading_only(allowed):
            yield


def _record_copied_weights(checkpoint: Path, folder: Path, written: list[str]) -> None:
    record = migrate.read_model_record(checkpoint)
    if record is not None:
        migrate.write_model_record(record.updated({"files": sorted({*written} - {layout.MODEL_RECORD})}), folder)


def _own_event_files(folder: Path) -> list[str]:
    """Those of this process. Others are of earlier runs, and may have rows' texts."""
    own = f".{socket.gethostname()}.{os.getpid()}"
    paths = find(folder, "**/events.out.tfevents.*")
    names = [path for path in paths if f"{own}." in f"{path.name}." and not path.name.endswith(SAMPLES_SUFFIX)]
    return [path.relative_to(folder).as_posix() for path in names]
