"""All that the plan of a rerun depends on, read from the disk beforehand."""

from dataclasses import dataclass, field
from pathlib import Path

from ..config.job import JobConfig
from ..config.keys import Trait, Values
from ..key_table import value_of, with_trait
from ..runs import layout, migrate
from ..runs.layout import find, list_checkpoints
from ..runs.records import ModelRecord, RunRecord, weights_checksum
from ..runs.stored_run import StoredRun
from .setup import JobSetup


@dataclass(frozen=True)
class ComparableConfig:
    """``folders`` has the real path for each key that names one."""

    config: JobConfig
    folders: dict[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, config: JobConfig) -> "ComparableConfig":
        named = {key: Path(config.values[key]) for key in with_trait(Trait.FOLDER) if config.values.get(key)}
        return cls(config, {key: path.resolve() for key, path in named.items() if path.is_dir()})

    def __getitem__(self, key: str) -> object:
        return value_of(self.config.values, key)

    def _plain(self, key: str) -> object:
        value = self.folders.get(key, self[key])
        if key == "dataset_weights" and isinstance(value, dict):
            return {name: round(weight / sum(value.values()), 12) for name, weight in value.items()}
        return None if value == "" else value

    def changed_keys(self, other: "ComparableConfig") -> list[str]:
        """Writing out a default, scaling the weights, or spelling a folder's path in another way, is no change."""
        keys = {*self.config.values, *other.config.values}
        return sorted(key for key in keys if self._plain(key) != other._plain(key))  # noqa: SLF001


@dataclass(frozen=True)
class RunSnapshot:
    """What a folder holds.

    Args:
        occupied: The real paths of the folder and then of all its checkpoints, whole or not.
        settings: ``None`` unless the run had a config.
        finished: What such a run saved when it ended, if it has.
        intact: Whether the folder still has those weights.
        checkpoints: The run's own whole ones, of which the newest is at ``epoch``.
    """

    path: Path
    occupied: tuple[Path, ...]
    has_weights: bool = False
    settings: ComparableConfig | None = None
    record: RunRecord = field(default_factory=RunRecord)
    finished: ModelRecord | None = None
    intact: bool = False
    checkpoints: dict[int, Path] = field(default_factory=dict)
    epoch: float = 0.0

    @classmethod
    def of_files(cls, path: Path) -> "RunSnapshot":
        """Without the records, which a fresh start does not need and which may be damaged."""
        return cls(path, tuple(each.resolve() for each in (path, *list_checkpoints(path))))

    @classmethod
    def read(cls, run: StoredRun) -> "RunSnapshot":
        finished = run.finished if run.values else None
        newest = run.checkpoints.get(max(run.checkpoints, default=0))
        return cls(
            path=run.path,
            occupied=cls.of_files(run.path).occupied,
            has_weights=bool(find(run.path, *layout.WEIGHTS)),
            settings=ComparableConfig.of(run.config) if run.values else None,
            record=run.record or RunRecord(),
            finished=finished,
            intact=finished is not None and _is_intact(finished, run.path),
            checkpoints=run.checkpoints,
            epoch=migrate.read_state(newest).epoch if newest else 0.0,
        )


def _is_intact(finished: ModelRecord, folder: Path) -> bool:
    checksum = weights_checksum(folder)
    return checksum is not None and finished.describes(checksum)


@dataclass(frozen=True)
class NamedCheckpoint:
    """``source`` is the run that it is of, unless that is the one in ``output_dir``."""

    path: Path
    real_path: Path
    source: RunSnapshot | None


@dataclass(frozen=True)
class JobRequest:
    """What is asked for today.

    Args:
        given: The keys that the user wrote.
        base_folder: The real path of the weights that training starts from.
        engine_restores_optimizer: DeepSpeed's config has an optimizer or a schedule.
    """

    given: Values
    settings: ComparableConfig
    has_training_data: bool
    base_folder: Path | None = None
    is_adapter: bool = False
    base_checksum: int | None = None
    teacher_checksum: int | None = None
    train_checksum: int | None = None
    engine_restores_optimizer: bool = False
    named: NamedCheckpoint | None = None


def take_snapshots(setup: JobSetup, given: Values) -> tuple[RunSnapshot, JobRequest]:
    asked = given.get("resume_from_checkpoint")
    run = setup.folder.stored()
    afresh = asked is False and setup.has_training_data
    named = None
    if isinstance(asked, str):
        path = Path(asked)
        is_here = (
            not setup.has_training_data or layout.is_same_place(path.absolute().parent, run.path) or run.owns(path)
        )
        named = NamedCheckpoint(path, path.resolve(), None if is_here else RunSnapshot.read(StoredRun(path.parent)))
    engine_config = getattr(setup.args.deepspeed_plugin, "deepspeed_config", {})
    request = JobRequest(
        given=given,
        settings=ComparableConfig.of(setup.config),
        has_training_data=setup.has_training_data,
        base_folder=Path(setup.spec.base_name).resolve(),
        is_adapter=setup.spec.is_adapter,
        base_checksum=setup.base_checksum,
        teacher_checksum=setup.teacher_checksum,
        train_checksum=setup.checksum("train"),
        engine_restores_optimizer="optimizer" in engine_config or "scheduler" in engine_config,
        named=named,
    )
    return RunSnapshot.of_files(run.path) if afresh else RunSnapshot.read(run), request
