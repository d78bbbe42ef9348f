"""A saved model with its recorded settings, and the user's over them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from ..backends.inference import choose_device
from ..config.checks import check_names, did_you_mean
from ..config.data import PromptSettings
from ..config.inference import DecodingOptions, PredictorOptions
from ..config.keys import Values
from ..config.model import dtype_name
from ..config.values import as_data
from ..errors import InputError
from ..generation.options import option_names
from ..generation.settings import GenerationSettings
from ..models.assembly import load_model
from ..models.base_weights import Precision
from ..models.kinds import Kind
from ..models.loading import ModelSpec, load_config_and_processor, set_languages
from ..models.wrappers import TextProcessor, base_model
from ..runs.usage import warn_of_unknown_prefix
from ..types import Options
from ..upstream.internals import as_generation_config
from .saved_model import SavedModel


def known_options() -> list[str]:
    return [*PredictorOptions.names(), *option_names()]


def as_dtype(key: str, given: object) -> torch.dtype:
    return getattr(torch, dtype_name(key, given))


@dataclass(frozen=True)
class RunModel:
    """``given`` are the options of ``Predictor.from_pretrained``."""

    saved: SavedModel
    given: Values

    @classmethod
    def find(cls, path: str | Path, given: Options) -> "RunModel":
        check_names(given, known_options())
        given = {name: value for name, value in given.items() if value is not None}
        given |= {name: as_data(given[name]) for name in given.keys() & PredictorOptions.names()}
        return cls(SavedModel.find(path, PredictorOptions.of(given)), given)

    def at(self, checkpoint: Path) -> "RunModel":
        """Another checkpoint of the same run."""
        assert self.saved.run is not None
        return replace(self, saved=SavedModel.in_folder(checkpoint, self.saved.run, PromptSettings.of(self.given)))

    @cached_property
    def options(self) -> PredictorOptions:
        # Not trust_remote_code: a folder from someone else must not give itself that permission.
        config = self.saved.config
        stored = {
            "model_revision": config.model.model_revision,
            "batch_size": config.values.get("per_device_eval_batch_size"),
        }
        if self.saved.record is not None:
            stored |= self.saved.record.usage.known()
        if "corpus" in self.given:
            stored |= self._corpus(self.given["corpus"]).known()
        if "target_lang" in self.given:
            stored.pop("forced_bos_token", None)
        return PredictorOptions.of({**stored, **self.given})

    @property
    def prompt(self) -> PromptSettings:
        return PromptSettings.of(dict(self.options))

    def _corpus(self, name: str) -> PromptSettings:
        corpora = self.saved.corpora
        if name in corpora:
            return corpora[name]
        known = f"It has {', '.join(corpora)}.{did_you_mean(name, corpora)}" if corpora else "It records none."
        raise InputError(f"{self.saved.name} was trained on no corpus {name!r}. {known}")

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.given.get("device"))

    def _precision(self, key: str, suffix: str, default: str | None = None) -> torch.dtype:
        if key in self.given:
            return as_dtype(key, self.given[key])
        values = self.saved.config.values
        # Half precision is slow on most CPUs, so there it needs a run that used it there.
        applies = self.device.type != "cpu" or values.get("use_cpu")
        used = (name for name in ("bf16", "fp16") if applies and values.get(name + suffix))
        return as_dtype(key, next(used, default or "fp32"))

    @property
    def dtype(self) -> torch.dtype:
        record = self.saved.record
        return self._precision("dtype", "_full_eval", record.model_dtype if record else None)

    @property
    def generation(self) -> Options:
        """The options of ``generate`` that the user gave."""
        return {name: value for name, value in self.given.items() if name not in PredictorOptions.names()}

    @property
    def predictor_arguments(self) -> Options:
        autocast = self._precision("autocast", "")
        return {
            **DecodingOptions.of(dict(self.options)).known(),
            "source_prefix": self.options.prefix,
            "autocast": None if autocast == torch.float32 else autocast,
            **self.generation,
        }

    def ambiguous_keys(self, processor: TextProcessor) -> list[str]:
        return self.prompt.ambiguous_keys(self.saved.corpora.values(), hasattr(processor, "src_lang"))

    def check_prompt_is_known(self, processor: TextProcessor) -> None:
        for key in self.ambiguous_keys(processor):
            raise InputError(
                f"{self.saved.name} was trained on corpora that differ in {key}. Give that, or name one of them "
                f"as corpus: {', '.join(self.saved.corpora)}."
            )
        self.warn_if_prefix_is_unknown(processor)

    def warn_if_prefix_is_unknown(self, processor: TextProcessor) -> None:
        takes_text = not hasattr(processor, "feature_extractor")
        is_unknown = self.saved.record is not None and self.options.source_prefix is None and not self.saved.corpora
        if is_unknown and takes_text:
            warn_of_unknown_prefix(self.saved.name)

    @cached_property
    def _spec(self) -> ModelSpec:
        prompt = self.prompt.with_some_languages(self.saved.corpora.values())
        spec = ModelSpec.of({**self.options.known(), **dict(prompt), "model_name_or_path": self.saved.name})
        if self.saved.record is not None:
            spec = spec.updated({"row_rules": self.saved.record.row_rules})
        return self.saved.with_base_and_tokenizer(spec)

    def kind(self) -> Kind:
        return Kind.of(load_config_and_processor(self._spec)[0], self.saved.name)

    def _generation_layers(self) -> list[Options]:
        """The run's options as they are now, which its checkpoints may be from before."""
        run = self.saved.run
        if run is None or (self.saved.is_final and self.saved.record and self.saved.record.files):
            return []
        values = run.config.values
        given = values.get("generation_config")
        limit = run.config.choices.generation_limit or values.get("generation_max_length")
        return [
            {"generation_config": as_generation_config(run.locate(given) if isinstance(given, str) else given)},
            {"max_length": limit, "num_beams": values.get("generation_num_beams")},
        ]

    def load(self, precision: Precision | None = None) -> tuple[nn.Module, TextProcessor]:
        """With any adapter as it was trained, and with the run's options in its generation config."""
        config, processor = load_config_and_processor(self._spec)
        set_languages(processor, self._spec, self.saved.name)
        precision = precision or Precision(self.dtype, bool(self.options.load_in_4bit), self.device)
        model = load_model(self._spec, config, processor, precision=precision).eval()
        base_model(model).generation_config = GenerationSettings.resolve(model, *self._generation_layers()).config
        return model, processor
