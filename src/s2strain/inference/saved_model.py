"""Which weights a name stands for, and how their run used them."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import huggingface_hub
import torch
from torch import nn
from transformers import GenerationConfig

from ..config.checks import did_you_mean, spec_from
from ..data.sets import ways_to_ask, with_some_languages
from ..errors import InputError, MissingFileError
from ..logs import warn
from ..models.kinds import Kind
from ..models.loading import ModelSpec, load_config_and_processor, load_model
from ..models.wrappers import TextProcessor
from ..runs import layout
from ..runs.integrity import is_cut_short
from ..runs.layout import find, list_checkpoints, step_of
from ..runs.records import MODEL_INPUT, InputRecord, ModelRecord, weights_checksum
from ..runs.stored_run import StoredRun
from ..types import Options
from ..upstream.internals import as_generation_config

# Not trust_remote_code: a folder from someone else must not give itself that permission.
_INHERITED = (*MODEL_INPUT, "forced_bos_token", "seed", "model_revision")


@dataclass(frozen=True)
class SavedModel:
    """
    Args:
        name: The folder that has the weights, or a model on the Hub.
        run: The folder that says how they are used: that one, or the one above a checkpoint.
    """

    name: str
    run: StoredRun | None
    record: ModelRecord | None
    inputs: InputRecord | None

    @classmethod
    def find(cls, path: str | Path, options: Options) -> "SavedModel":
        """``options`` are the config keys that say how to reach the Hub."""
        name, folder = str(path), Path(path).expanduser()
        if folder.is_file():
            raise InputError(f"{name} is a file. Name a run's output_dir first, or a model on the Hub.")
        if not folder.is_dir():
            # A slip beside other runs need not wait for the network.
            beside_runs = len(folder.parts) > 1 and any(folder.parent.glob(f"*/{layout.HISTORY}"))
            if beside_runs or not _may_be_on_hub(name):
                raise MissingFileError(f"There is no folder {name}. Name a run's output_dir, or a model on the Hub.")
            return cls._on_hub(name, options)
        above = folder.resolve().parent
        is_checkpoint = folder.resolve() in list_checkpoints(above)
        run = StoredRun((folder.parent if folder.parent.resolve() == above else above) if is_checkpoint else folder)
        if not is_checkpoint and not find(folder, *layout.WEIGHTS):
            folder = _in_place_of_model(run)
        if not (files := find(folder, *layout.WEIGHTS)):
            raise InputError(
                f"{folder} has no whole weights. If it holds them in shards, merge them into that folder with "
                "`accelerate merge-weights` or DeepSpeed's zero_to_fp32.py."
            )
        if damaged := next(filter(is_cut_short, files), None):
            raise InputError(f"{damaged} is cut short. Copy it again, or name another checkpoint.")
        return cls(str(folder), run, run.finished, InputRecord.read(folder))

    @classmethod
    def _on_hub(cls, name: str, options: Options) -> "SavedModel":
        hub: Options = {"revision": options.get("model_revision"), "cache_dir": options.get("cache_dir")}

        def folder_with(file: str) -> Path | None:
            with suppress(OSError, huggingface_hub.errors.EntryNotFoundError):
                return Path(huggingface_hub.hf_hub_download(name, file, **hub)).parent
            return None

        if not folder_with("config.json"):
            if not folder_with("adapter_config.json"):
                raise MissingFileError(f"There is no folder {name}, and no such model could be fetched from the Hub.")
            return cls.find(huggingface_hub.snapshot_download(name, ignore_patterns="*/*", **hub), options)
        if folder := folder_with(layout.MODEL_RECORD) or folder_with(layout.INPUT_RECORD):
            return cls(name, None, ModelRecord.read(folder), InputRecord.read(folder))
        return cls(name, None, None, None)

    @property
    def config(self) -> Options:
        return self.run.config if self.run else {}

    @property
    def is_final(self) -> bool:
        """Whether these are the weights that the run ended with."""
        return self.run is not None and Path(self.name) == self.run.path

    @property
    def step(self) -> int:
        return self.record.step if self.record and (self.is_final or not self.run) else step_of(Path(self.name))

    @property
    def base(self) -> str | None:
        """The model that the run began with."""
        if self.run is None:
            return self.name
        name = ModelSpec(self.name).base_name if self.is_adapter else self.config.get("model_name_or_path")
        return name and self.run.locate(name)

    @property
    def is_adapter(self) -> bool:
        return ModelSpec(self.name).lora_folder is not None

    @property
    def base_is_on_hub(self) -> bool:
        was_folder = self.run and self.run.record and self.run.record.base_checksum is not None
        return bool(self.base and _may_be_on_hub(self.base) and not (was_folder or Path(self.base).exists()))

    @property
    def corpora(self) -> dict[str, dict[str, str]] | None:
        """Of a mixture, each one's prefix and languages."""
        if self.inputs is not None:
            return self.inputs.corpora
        return ways_to_ask(self.config) or (self.record.corpora if self.record else None)

    def settings(self, given: Options) -> Options:
        """Config keys: those that are given, over the run's."""
        stored = self.inputs.keys if self.inputs else {**(asdict(self.record) if self.record else {}), **self.config}
        own = {key: stored[key] for key in _INHERITED if stored.get(key) not in (None, "")}
        if (name := given.get("corpus")) is not None:
            if name not in (corpora := self.corpora or {}):
                known = f"It has {', '.join(corpora)}.{did_you_mean(name, corpora)}" if corpora else "It records none."
                raise InputError(f"{self.name} was trained on no corpus {name!r}. {known}")
            own |= {"source_prefix": "", **corpora[name]}
        if size := self.config.get("per_device_eval_batch_size"):
            own["batch_size"] = size
        if given.get("target_lang") is not None:
            own.pop("forced_bos_token", None)
        return {**own, **given}

    def generation_layers(self) -> list[Options]:
        """Release 0.1.0 saved the model without the run's options, and they may have changed since a checkpoint."""
        if self.is_final and self.record is not None:
            return []
        given = self.config.get("generation_config")
        if isinstance(given, str) and self.run is not None:
            given = self.run.locate(given)
        lengths = {"max_length": "generation_max_length", "num_beams": "generation_num_beams"}
        return [
            {"generation_config": as_generation_config(given)},
            {option: self.config.get(key) for option, key in lengths.items()},
        ]

    def at(self, weights: Path) -> "SavedModel":
        return replace(self, name=str(weights))

    def _spec(self, settings: Options) -> ModelSpec:
        folder = Path(self.name)
        spec = spec_from(ModelSpec, {**with_some_languages(self.corpora, settings), "model_name_or_path": self.name})
        if spec.base_model is not None and not spec.lora_folder:
            raise InputError(f"base_model is for an adapter, but {self.name} is a whole model.")
        if spec.lora_folder and spec.base_model is None:
            spec = replace(spec, base_model=self._base_of(spec))
        if spec.tokenizer_name is None and self.run and not find(folder, "tokenizer_config.json"):
            spec = replace(spec, tokenizer_name=self._tokenizer_elsewhere(self.run, spec))
        return spec

    def kind(self, settings: Options) -> Kind:
        return Kind.of(load_config_and_processor(self._spec(settings))[0], self.name)

    def load(self, settings: Options, dtype: torch.dtype) -> tuple[nn.Module, TextProcessor]:
        """On the CPU, with any adapter as it was trained."""
        folder, spec = Path(self.name), self._spec(settings)
        config, processor = load_config_and_processor(spec)
        # PEFT would leave the one beside an adapter unread.
        own = GenerationConfig.from_pretrained(folder) if self.run and find(folder, "generation_config.json") else None
        model = load_model(spec, config, processor, dtype=dtype, generation_config=own)
        return model.eval(), processor

    @staticmethod
    def _tokenizer_elsewhere(run: StoredRun, spec: ModelSpec) -> str | None:
        if find(run.path, "tokenizer_config.json"):
            return str(run.path)
        if name := run.config.get("tokenizer_name") or run.config.get("model_name_or_path"):
            return run.locate(name)
        if spec.lora_folder or find(Path(spec.base_name), *layout.TOKENIZER):
            return spec.base_name
        raise InputError(f"{spec.model_name_or_path} has no tokenizer. Name one with tokenizer_name.")

    def _base_of(self, spec: ModelSpec) -> str:
        assert self.run is not None
        name, record = self.run.locate(spec.base_name), self.run.record
        # The checksum is of what the run began with, which for a continued adapter is that adapter's base too.
        expected = record.base_checksum if record else None
        if not Path(name).is_dir() and (expected is not None or not _may_be_on_hub(name)):
            raise InputError(f"{self.name} is an adapter for {name}, which is not there. Name it with base_model.")
        if expected is not None and weights_checksum(Path(name)) != expected:
            earlier = find(Path(name), f"{layout.EARLIER_RUNS}/*", "checkpoint-*")
            moved = next((f": they are in {path}" for path in earlier if weights_checksum(path) == expected), "")
            raise InputError(
                f"{self.name} is an adapter for {name}, whose weights have changed since. "
                f"Name the original ones with base_model{moved}."
            )
        return name


def _may_be_on_hub(name: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        return False
    return True


def _in_place_of_model(run: StoredRun) -> Path:
    if not run.checkpoints:
        shards = list_checkpoints(run.path)
        raise InputError(f"{run.path} holds no model{' and no whole checkpoint' if shards else ''}.")
    last = run.checkpoints[max(run.checkpoints)]
    best = json.loads((last / layout.TRAINER_STATE).read_bytes()).get("best_global_step")
    chosen = run.checkpoints.get(run.finished.step if run.finished else best, last)
    which = "best" if step_of(chosen) == best else "last"
    warn(f"{run.path} holds no saved model, so its {which} checkpoint is used: {chosen}.")
    return chosen
