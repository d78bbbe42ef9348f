"""What is stored about a run and about the model that it saved."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import Stored
from ..types import LogLine, Options
from .history import evaluations_by_step
from .layout import INPUT_RECORD, MODEL_RECORD, RUN_RECORD, WEIGHTS, find

MODEL_INPUT = (
    "source_prefix",
    "source_lang",
    "target_lang",
    "max_source_length",
    "max_target_length",
    "language",
    "task",
)
"""The config keys that a model must be used with."""


@dataclass
class RunRecord(Stored):
    """Whose run a folder holds.

    Args:
        config: The keys that were used. Users edit the copy in YAML, which so cannot say what has changed.
        base_checksum: Of the weights that the run began with, if they came from a folder.
        teacher_checksum: Likewise, of the teacher's.
        train_checksum: Of the tokenised training rows, whatever their file is called.
        validation: All that the scores which chose the best checkpoint depend on.
        started_from: The checkpoint that was last named to go on from.
        generation_defaults: The model's generation config, before the run's options were saved over it.
        rescored_at: The step at which ``validation`` last changed. Logged scores up to it no longer compete.
        rescored: Scores that were made again then, and compete instead.
        takes_audio: The sources in its data files name clips.
    """

    FILE_NAME = RUN_RECORD
    FORMAT = 1

    config: dict[str, Any]
    base_checksum: int | None
    train_checksum: int | None
    validation: dict[str, object]
    started_from: str | None = None
    generation_defaults: dict[str, object] | None = None
    rescored_at: int = 0
    rescored: list[LogLine] = field(default_factory=list)
    takes_audio: bool = False
    teacher_checksum: int | None = None

    def comparable_evaluations(self, history: list[LogLine]) -> dict[int, LogLine]:
        since = {step: line for step, line in evaluations_by_step(history).items() if step > self.rescored_at}
        return {**{line["step"]: line for line in self.rescored}, **since}


@dataclass
class ModelRecord(Stored):
    """Lies beside the saved model. It is written last, so a run that has one has finished.

    Args:
        step: Whose weights these are.
        last_step: Where training ended, after ``epoch`` epochs.
        chosen_by: The metric by which ``step`` was best, or ``None`` if the last step was kept.
        spent_patience: If the run stopped early, after how many evaluations without a new best.
        seed: For sampling, in an exported folder, which has no config.
        corpora: Of a mixture, each one's prefix and languages.
    """

    FILE_NAME = MODEL_RECORD
    FORMAT = 1

    step: int
    last_step: int
    epoch: float
    chosen_by: str | None = None
    weights_checksum: int | None = None
    files: list[str] = field(default_factory=list)
    source_prefix: str = ""
    source_lang: str | None = None
    target_lang: str | None = None
    max_source_length: int | None = None
    max_target_length: int | None = None
    seed: int | None = None
    spent_patience: int | None = None
    language: str | None = None
    task: str | None = None
    corpora: dict[str, dict[str, str]] | None = None


@dataclass
class InputRecord(Stored):
    """Lies beside a model or a checkpoint that a script trained on rows from ``prepare_data``.

    Args:
        keys: Those of ``MODEL_INPUT`` on which all the rows agree.
        corpora: Of a mixture, each one's prefix and languages.
    """

    FILE_NAME = INPUT_RECORD
    FORMAT = 1

    keys: Options
    corpora: dict[str, dict[str, str]] | None = None


def weights_checksum(folder: Path) -> int | None:
    """``None`` if the folder has no weights."""
    checksum = None
    for path in find(folder, *WEIGHTS):
        if path.suffix != ".json":
            with path.open("rb") as file:
                while block := file.read(2**24):
                    checksum = zlib.crc32(block, checksum or 0)
    return checksum
