"""The one record of a run, and the one beside each set of weights. ``migrate`` reads them."""

import json
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from ..config.choices import Inheritance, RunChoices
from ..config.job import JobConfig
from ..config.keys import Settings, Values
from ..config.model import ModelUsage
from ..files import replace_file
from ..types import LogLine
from .history import evaluations_by_step
from .layout import MODEL_RECORD, RUN_RECORD, WEIGHTS, find

FORMAT = 2


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def _write(record: Settings, path: Path) -> None:
    text = json.dumps({"format": FORMAT, **record.model_dump()}, indent=2, ensure_ascii=False)
    replace_file(path, [text, "\n"])


class JobRecord(Settings):
    """What a run from a config knows of itself. A script's run has none of it.

    Args:
        config: The keys that were used. Users edit the copy in YAML, which so cannot say what has changed.
        handed_on: Those of them that came from the model that the run began with.
        base_checksum: Of that model's weights, if they came from a folder.
        teacher_checksum: Likewise, of the teacher's.
        train_checksum: Of the tokenised training rows, whatever their file is called.
        started_from: The checkpoint that was last named to go on from.
        generation_defaults: The model's generation config, before the run's options were saved over it.
        choices: What it settled when it began.
        takes_audio: The sources in its data files name clips.
    """

    config: Values | None = None
    handed_on: Values = Field(default_factory=dict)
    base_checksum: int | None = None
    teacher_checksum: int | None = None
    train_checksum: int | None = None
    started_from: str | None = None
    generation_defaults: Values | None = None
    choices: RunChoices | None = None
    takes_audio: bool = False

    def parsed_config(self) -> JobConfig:
        return JobConfig.parse(self.config or {}, frozenset(self.handed_on), Inheritance(self.handed_on, self.choices))


class RunRecord(JobRecord):
    """Whose run a folder holds.

    Args:
        id: ``None`` for a run that has not trained since runs have ids.
        lineage: The calls of ``train`` whose steps are this run's, as in ``TrainerState``.
        has_script_steps: A script has trained on from where a job left off.
        earlier_weights: The checksum of weights that stayed in the folder because the run was started from them.
        validation: All that the scores which choose the best checkpoint depend on, if that is known.
        rescored_at: The step at which ``validation`` last changed. Logged scores up to it no longer compete.
        rescored: Scores that were made again then, and compete instead.
    """

    id: str | None = None
    lineage: list[Values] = Field(default_factory=list)
    has_script_steps: bool = False
    earlier_weights: int | None = None
    validation: Values | None = None
    rescored_at: int = 0
    rescored: list[LogLine] = Field(default_factory=list)

    def comparable_evaluations(self, history: list[LogLine]) -> dict[int, LogLine]:
        since = {step: line for step, line in evaluations_by_step(history).items() if step > self.rescored_at}
        return {**{line["step"]: line for line in self.rescored}, **since}

    def up_to(self, step: int) -> "RunRecord":
        """As it holds for a run that goes on from ``step``."""
        return self.updated(
            {
                "lineage": [segment for segment in self.lineage if segment["after_step"] < step],
                "rescored_at": min(self.rescored_at, step),
                "rescored": [line for line in self.rescored if line["step"] <= step],
            }
        )

    def write(self, folder: Path) -> None:
        _write(self, folder / RUN_RECORD)


def segment_at(lineage: Sequence[Values], step: int) -> str | None:
    """The id of the call of ``train`` that took ``step``."""
    return next((segment["id"] for segment in reversed(lineage) if segment["after_step"] < step), None)


class ModelRecord(ModelUsage):
    """Which weights lie beside it, and how to use them. It is written after them.

    Args:
        step: Whose weights these are; 0 if they are no run's.
        weights_checksum: ``None`` if it is not known.
        files: All that was saved with the weights, and so is the model's.
        last_step: Where training ended, after ``epoch`` epochs. ``None`` unless this is the model that it ended with.
        chosen_by: The metric by which ``step`` was best, or ``None`` if the last step was kept.
        spent_patience: If the run stopped early, after how many evaluations without a new best.
    """

    run_id: str | None = None
    step: int = 0
    weights_checksum: int | None = None
    files: list[str] = Field(default_factory=list)
    last_step: int | None = None
    epoch: float = 0.0
    chosen_by: str | None = None
    spent_patience: int | None = None

    def describing(self, folder: Path, files: Sequence[str] | None = None) -> "ModelRecord":
        """For the weights that are in ``folder`` now. By default, all its files are the model's."""
        if files is None:
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return self.updated({"weights_checksum": weights_checksum(folder), "files": sorted({*files} - {MODEL_RECORD})})

    def describes(self, checksum: int | None) -> bool:
        return self.weights_checksum in (None, checksum)

    def write(self, folder: Path) -> None:
        _write(self, folder / MODEL_RECORD)


def weights_checksum(folder: Path) -> int | None:
    """``None`` if the folder has no weights."""
    checksum = None
    for path in find(folder, *WEIGHTS):
        if path.suffix != ".json":
            with path.open("rb") as file:
                while block := file.read(2**24):
                    checksum = zlib.crc32(block, checksum or 0)
    return checksum
