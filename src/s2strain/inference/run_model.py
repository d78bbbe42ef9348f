"""A saved model with its run's settings, and the user's over them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from ..backends.inference import choose_device
from ..config.checks import check_names
from ..data.sets import left_open
from ..errors import InputError
from ..generation.options import option_names
from ..generation.settings import GenerationSettings
from ..models.wrappers import TextProcessor, base_model
from ..types import Options
from .saved_model import SavedModel

_LOADING = (
    *("source_lang", "target_lang", "forced_bos_token", "base_model", "tokenizer_name", "model_revision", "cache_dir"),
    *("trust_remote_code", "device", "dtype", "autocast", "language", "task", "corpus"),
)
_PREDICTING = (
    "source_prefix",
    "max_source_length",
    "batch_size",
    "seed",
    "fast_decoding",
    "cuda_graphs",
    "distributed",
)
_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def known_options() -> list[str]:
    return [*_LOADING, *_PREDICTING, *option_names()]


def as_dtype(key: str, given: object) -> torch.dtype:
    if (dtype := _DTYPES.get(str(given).lower().removeprefix("torch."))) is None:
        raise InputError(f"{key} must be float32, bfloat16 or float16, but is {given!r}.")
    return dtype


@dataclass(frozen=True)
class RunModel:
    """``given`` are the options of ``Predictor.from_pretrained``."""

    saved: SavedModel
    given: Options

    @classmethod
    def find(cls, path: str | Path, given: Options) -> "RunModel":
        check_names(given, known_options())
        return cls(SavedModel.find(path, given), {name: value for name, value in given.items() if value is not None})

    @cached_property
    def keys(self) -> Options:
        return self.saved.settings(self.given)

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.given.get("device"))

    def _precision(self, key: str, suffix: str) -> torch.dtype:
        if key in self.given:
            return as_dtype(key, self.given[key])
        # Half precision is slow on most CPUs, so there it needs a run that used it there.
        applies = self.device.type != "cpu" or self.saved.config.get("use_cpu")
        used = (name for name in ("bf16", "fp16") if applies and self.saved.config.get(name + suffix))
        return _DTYPES[next(used, "fp32")]

    @property
    def dtype(self) -> torch.dtype:
        return self._precision("dtype", "_full_eval")

    @property
    def generation(self) -> Options:
        """The options that the user gave."""
        return {name: value for name, value in self.given.items() if name not in (*_LOADING, *_PREDICTING)}

    @property
    def predictor_options(self) -> Options:
        autocast = self._precision("autocast", "")
        own = {name: self.keys[name] for name in _PREDICTING if name in self.keys}
        return {**own, "autocast": None if autocast == torch.float32 else autocast, **self.generation}

    def check_corpus_is_known(self, processor: TextProcessor) -> None:
        if keys := left_open(self.saved.corpora, self.keys, hasattr(processor, "src_lang")):
            raise InputError(
                f"{self.saved.name} was trained on corpora that differ in {keys[0]}. Give that, or name one of them "
                f"as corpus: {', '.join(self.saved.corpora or ())}."
            )

    def load(self, dtype: torch.dtype, weights: Path | None = None) -> tuple[nn.Module, TextProcessor]:
        """On the CPU, with the run's options in its generation config. ``weights`` is another checkpoint of the run."""
        saved = self.saved if weights is None else self.saved.at(weights)
        model, processor = saved.load(self.keys, dtype)
        base_model(model).generation_config = GenerationSettings.resolve(model, *saved.generation_layers()).config
        return model, processor
