"""The options of predicting and exporting that are no config keys."""

from typing import Annotated

from .data import PromptSettings
from .keys import AtLeastOne, Settings
from .model import LoadingSettings


class DecodingOptions(Settings):
    """Passed on to ``Predictor``, where they are set."""

    max_source_length: int | None = None
    truncation: str | None = None
    batch_size: int | None = None
    seed: int | None = None
    split_sentences: bool | None = None
    fast_decoding: bool | None = None
    cuda_graphs: bool | None = None
    distributed: bool | None = None


class PredictorOptions(LoadingSettings, PromptSettings, DecodingOptions):
    """What ``Predictor.from_pretrained`` takes, besides the options of ``generate``."""

    corpus: str | None = None
    base_model: str | None = None
    load_in_4bit: bool | None = None
    # A name, or torch's own object.
    device: object = None
    dtype: object = None
    autocast: object = None


class ValidationOptions(Settings):
    """Other data or metrics than the run's, to score an export with."""

    validation_file: str | list[str] | None = None
    validation_target_file: str | list[str] | None = None
    max_eval_samples: Annotated[int | None, AtLeastOne] = None
    metrics: list[str] | None = None
    bleu_tokenizer: str | None = None
