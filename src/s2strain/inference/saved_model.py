"""Which weights a name stands for, and what is recorded of them."""

from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub

from ..config.data import PromptSettings
from ..config.inference import PredictorOptions
from ..config.job import JobConfig
from ..errors import InputError, MissingFileError
from ..logs import warn
from ..models.loading import ModelSpec
from ..runs import layout, migrate
from ..runs.integrity import is_cut_short
from ..runs.layout import find, list_checkpoints, step_of
from ..runs.records import ModelRecord, weights_checksum
from ..runs.stored_run import StoredRun
from ..runs.usage import folder_with_record, hub_has, matching_record, may_be_on_hub
from ..types import Options


@dataclass(frozen=True)
class SavedModel:
    """
    Args:
        name: The folder that has the weights, or a model on the Hub.
        run: The folder in which they were trained, unless it is known to be another run's now.
        record: Unless there is none, or it is of other weights.
        was_downloaded: It is an adapter from the Hub, and ``name`` is its copy.
    """

    name: str
    run: StoredRun | None
    record: ModelRecord | None
    was_downloaded: bool = False

    @classmethod
    def find(cls, path: str | Path, options: PredictorOptions) -> "SavedModel":
        folder = Path(path).expanduser()
        if folder.is_file():
            raise InputError(f"{path} is a file. Name a run's output_dir first, or a model on the Hub.")
        if not folder.is_dir():
            # A slip beside other runs need not wait for the network.
            beside_runs = len(folder.parts) > 1 and any(folder.parent.glob(f"*/{layout.HISTORY}"))
            if beside_runs or not may_be_on_hub(str(path)):
                raise MissingFileError(f"There is no folder {path}. Name a run's output_dir, or a model on the Hub.")
            return cls._on_hub(str(path), options)
        run = StoredRun(layout.run_folder_of(folder))
        if run.path == folder:
            folder = _weights_of_run(run)
        return cls.in_folder(folder, run, options)

    @classmethod
    def in_folder(cls, folder: Path, run: StoredRun, given: PromptSettings) -> "SavedModel":
        files = find(folder, *layout.WEIGHTS)
        if not files:
            raise InputError(
                f"{folder} has no whole weights. If it holds them in shards, merge them into that folder with "
                "`accelerate merge-weights` or DeepSpeed's zero_to_fp32.py."
            )
        for damaged in filter(is_cut_short, files):
            raise InputError(f"{damaged} is cut short. Copy it again, or name another checkpoint.")
        record = matching_record(folder, given)
        if record is None and (folder / layout.MODEL_RECORD).exists():
            return cls(str(folder), None, None)
        if record is not None and folder == run.path and run.record is not None and record.run_id != run.record.id:
            # Another trainer has saved them into this run's folder.
            return cls(str(folder), None, record)
        return cls(str(folder), run, record or _record_of_twin(folder, run))

    @classmethod
    def _on_hub(cls, name: str, options: PredictorOptions) -> "SavedModel":
        hub: Options = {"revision": options.model_revision, "cache_dir": options.cache_dir}
        if not hub_has(name, "config.json", hub):
            if not hub_has(name, "adapter_config.json", hub):
                raise MissingFileError(f"There is no folder {name}, and no such model could be fetched from the Hub.")
            found = cls.find(huggingface_hub.snapshot_download(name, ignore_patterns="*/*", **hub), options)
            return replace(found, was_downloaded=True)
        folder = folder_with_record(name, hub)
        return cls(name, None, matching_record(folder, options) if folder else None)

    @property
    def config(self) -> JobConfig:
        return self.run.config if self.run else JobConfig.parse({})

    @property
    def is_final(self) -> bool:
        """Whether these are the weights that the run ended with."""
        return self.run is not None and Path(self.name) == self.run.path

    @property
    def step(self) -> int:
        return self.record.step if self.record else step_of(Path(self.name))

    @property
    def corpora(self) -> dict[str, PromptSettings]:
        """Of a mixture, each one's prefix and languages."""
        return (self.record and self.record.corpora) or {}

    @property
    def is_adapter(self) -> bool:
        return ModelSpec(model_name_or_path=self.name).lora_folder is not None

    @property
    def base(self) -> str | None:
        """The model that the run began with."""
        if self.is_adapter:
            name = ModelSpec(model_name_or_path=self.name).base_name
        elif Path(self.name).is_dir():
            name = self.config.model.model_name_or_path
        else:
            return self.name
        return self.run.locate(name) if name and self.run else name or None

    @property
    def base_is_on_hub(self) -> bool:
        was_folder = self.run and self.run.record and self.run.record.base_checksum is not None
        return bool(self.base and may_be_on_hub(self.base) and not (was_folder or Path(self.base).exists()))

    def with_base_and_tokenizer(self, spec: ModelSpec) -> ModelSpec:
        """Where the folder lacks them."""
        if spec.base_model is not None and not spec.lora_folder:
            raise InputError(f"base_model is for an adapter, but {self.name} is a whole model.")
        if self.was_downloaded:
            # That was the adapter's revision, which its base model need not have.
            spec = spec.updated({"model_revision": None})
        if self.run is None:
            return spec
        if spec.lora_folder and spec.base_model is None:
            spec = spec.updated({"base_model": self._base_of(self.run, spec)})
        if spec.tokenizer_name is None and not find(Path(self.name), "tokenizer_config.json"):
            spec = spec.updated({"tokenizer_name": _tokenizer_elsewhere(self.run, spec)})
        return spec

    def _base_of(self, run: StoredRun, spec: ModelSpec) -> str:
        name = run.locate(spec.base_name)
        # The checksum is of what the run began with, which for a continued adapter is that adapter's base too.
        expected = run.record.base_checksum if run.record else None
        if not Path(name).is_dir() and (expected is not None or not may_be_on_hub(name)):
            raise InputError(f"{self.name} is an adapter for {name}, which is not there. Name it with base_model.")
        if expected is not None and weights_checksum(Path(name)) != expected:
            earlier = find(Path(name), f"{layout.EARLIER_RUNS}/*", "checkpoint-*")
            moved = next((f": they are in {path}" for path in earlier if weights_checksum(path) == expected), "")
            raise InputError(
                f"{self.name} is an adapter for {name}, whose weights have changed since. "
                f"Name the original ones with base_model{moved}."
            )
        return name


def _tokenizer_elsewhere(run: StoredRun, spec: ModelSpec) -> str:
    if find(run.path, "tokenizer_config.json"):
        return str(run.path)
    name = run.config.model.tokenizer_name or run.config.model.model_name_or_path
    if name:
        return run.locate(name)
    if spec.lora_folder or find(Path(spec.base_name), "tokenizer.json", *layout.VOCABULARIES):
        return spec.base_name
    raise InputError(f"{spec.model_name_or_path} has no tokenizer. Name one with tokenizer_name.")


def _record_of_twin(folder: Path, run: StoredRun) -> ModelRecord | None:
    """A script that ends with ``save_pretrained`` writes no record, but a checkpoint may have the same weights."""
    records = [record for record in map(migrate.read_model_record, run.checkpoints.values()) if record]
    if not records:
        return None
    checksum = weights_checksum(folder)
    twin = next((record for record in records if record.weights_checksum == checksum), None)
    return twin or ModelRecord()


def _weights_of_run(run: StoredRun) -> Path:
    """The saved model, or else the best checkpoint."""
    earlier = run.record and run.record.earlier_weights
    if not find(run.path, *layout.WEIGHTS):
        lack = "holds no saved model"
    elif earlier and earlier == weights_checksum(run.path):
        lack = "holds the weights that its run began with, and no saved model of that run"
        if not run.checkpoints:
            warn(f"{run.path} {lack}.")
            return run.path
    else:
        return run.path
    if not run.checkpoints:
        raise InputError(
            f"{run.path} holds no model{' and no whole checkpoint' if list_checkpoints(run.path) else ''}."
        )
    last = run.checkpoints[max(run.checkpoints)]
    best = migrate.read_state(last).best_global_step
    chosen = run.checkpoints.get(run.finished.step if run.finished else best or 0, last)
    which = "best" if step_of(chosen) == best else "last"
    warn(f"{run.path} {lack}, so its {which} checkpoint is used: {chosen}.")
    return chosen
