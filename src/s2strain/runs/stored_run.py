"""A run's folder as it is read afterwards, to predict, compare or export. Nothing here writes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import yaml

from ..config.checks import spec_from
from ..data.columns import Example
from ..data.sets import ROW_LIMITS, UNNAMED, sets_of
from ..data.sources import DataSpec, find_source
from ..errors import InputError
from ..types import LogLine, Options
from . import layout
from .history import checkpoint_history, evaluations_by_step, good_checkpoints, read_history
from .records import ModelRecord, RunRecord

_FILE_KEYS = [f"{split}{side}_file" for split in ("train", "validation", "test") for side in ("", "_target")]


@dataclass(frozen=True)
class StoredRun:
    """Any folder: what it does not record is empty."""

    path: Path

    @cached_property
    def record(self) -> RunRecord | None:
        return RunRecord.read(self.path)

    @cached_property
    def finished(self) -> ModelRecord | None:
        return ModelRecord.read(self.path)

    @cached_property
    def config(self) -> Options:
        if self.record is not None:
            return self.record.config
        if not (path := self.path / layout.CONFIG).is_file():
            return {}
        # Release 0.1.0 kept no record. It quoted every text, so YAML's own types serve.
        try:
            return dict(yaml.safe_load(path.read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged. Restore it or delete it.") from error

    @cached_property
    def checkpoints(self) -> dict[int, Path]:
        last = self.finished.last_step if self.finished else float("inf")
        return good_checkpoints(self.path, read_history(self.path), last)

    @cached_property
    def evaluations(self) -> dict[int, LogLine]:
        """By step, those whose scores compare."""
        history = read_history(self.path)
        if not history and self.checkpoints:
            history = checkpoint_history(self.checkpoints[max(self.checkpoints)])
        return self.record.comparable_evaluations(history) if self.record else evaluations_by_step(history)

    def results(self, prefix: str) -> LogLine:
        try:
            return json.loads((path := self.path / f"{prefix}_results.json").read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it or delete it.") from error

    def locate(self, name: str) -> str:
        """A path in the config is relative to where the run was started, which its ``output_dir`` gives away."""
        inner, here = Path(self.config.get("output_dir") or "."), self.path.absolute()
        if inner.parts and not inner.is_absolute() and here.parts[-len(inner.parts) :] == inner.parts:
            start = here.parents[len(inner.parts) - 1]
            if start != Path.cwd() and not Path(name).is_absolute():
                found = (start / name).exists() or next(start.glob(name), None)
                return str(start / name) if found else name
        return name

    def data_keys(self, split: str) -> dict[str, Options]:
        """For each of the split's sets, its config keys with its files found from the current folder."""
        found: dict[str, Options] = {}
        for name, keys in sets_of(self.config, split).items():
            located = {key: list(map(self.locate, _listed(keys[key]))) for key in _FILE_KEYS if keys.get(key)}
            folders = {key: self.locate(keys[key]) for key in ("audio_folder", "dataset_name") if keys.get(key)}
            found[name] = {**keys, **located, **folders, "takes_audio": bool(self.record and self.record.takes_audio)}
        return found

    def keys_for(self, file: str) -> Options | None:
        """If this is one of the run's data files, the keys that it was read with."""
        path = Path(file).resolve()
        for split in ROW_LIMITS:
            for keys in self.data_keys(split).values():
                names = (name for side in ("", "_target") for name in keys.get(f"{split}{side}_file") or ())
                if any(path == Path(name).resolve() or path.match(str(Path(name).resolve())) for name in names):
                    return keys
        return None

    def check_not_data(self, output: str | Path) -> None:
        """Results must not replace what the run was made from."""
        if Path(output).is_file() and self.keys_for(str(output)):
            raise InputError(f"{output} belongs to the run in {self.path}, and is not overwritten. Name another file.")

    def rows(self, split: str, name: str = UNNAMED, /, **changes: object) -> list[Example] | None:
        """The validation or test rows, as the run chose them. ``changes`` are config keys."""
        keys = {**self.data_keys(split).get(name, self.data_keys("test")[UNNAMED]), **changes}
        if (source := find_source(spec_from(DataSpec, keys), split)) is None:
            return None
        pairs = (pair for pair in source.read() if pair is not None)
        if split != "test":
            pairs = (pair for pair in pairs if pair.source.strip() and any(map(str.strip, pair.references or ())))
        return list(islice(pairs, keys.get(ROW_LIMITS[split])))

    def data_name(self, split: str, only: str | None = None) -> str | None:
        """Of all the split's sets, or ``only`` one. Without the folders, which are nobody else's business."""
        sets = (keys for name, keys in sets_of(self.config, split).items() if only in (None, name))
        return ", ".join(filter(None, (self._data_name(keys, split) for keys in sets))) or None

    def _data_name(self, keys: Options, split: str) -> str | None:
        if names := keys.get(f"{split}_file"):
            return ", ".join(Path(name).name for name in _listed(names))
        if name := keys.get("dataset_name"):
            return f"{Path(name).name if Path(self.locate(name)).exists() else name} ({split})"
        return "made-up travel bookings" if keys.get("demo_data") else None


def check_not_stored(output: str | Path) -> None:
    """Results must not replace a file of any run or model."""
    path = Path(output).resolve()
    if not (path.is_file() and layout.find(path.parent, *layout.WEIGHTS, layout.HISTORY, layout.CONFIG)):
        return
    stored = (*layout.WEIGHTS, *layout.BESIDE_WEIGHTS, *layout.SCORES, *layout.TRAINING_RESULTS, *layout.LOGS)
    if path in layout.find(path.parent, *stored, "s2strain_*", "*.pt", "*.pth"):
        raise InputError(
            f"{output} belongs to the run or model in {Path(output).parent}, and is not overwritten. Name another file."
        )


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
