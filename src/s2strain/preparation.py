"""The command line's reading and tokenising, for a script."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch import nn
from transformers import PreTrainedTokenizerBase

from .config.checks import (
    DEFAULT_MAX_SOURCE_LENGTH,
    DEFAULT_MAX_TARGET_LENGTH,
    check_count,
    check_names,
    spec_from,
    with_column_keys,
)
from .data.formats.choice import choose_format, positions
from .data.inputs import READING_KEYS
from .data.provenance import Provenance
from .data.row_format import TokenizerOptions
from .data.sources import DataSpec, find_source, from_rows
from .errors import InputError, WrongTypeError
from .models.chat_template import ready_for_chat
from .models.kinds import Kind
from .models.loading import check_whisper_keys, set_languages, set_up_generation
from .models.wrappers import TextProcessor, base_model, tokenizer_of
from .runs.records import MODEL_INPUT
from .types import Row

if TYPE_CHECKING:
    from datasets import Dataset

_KEYS = (*READING_KEYS, "target_file", "source_lang", "target_lang", "language", "task", "cache_dir")


def prepare_data(
    data: str | Path | Sequence[str | Path] | Iterable[Row],
    model: nn.Module,
    processing_class: TextProcessor,
    *,
    split: str = "train",
    source_prefix: str = "",
    max_source_length: int = DEFAULT_MAX_SOURCE_LENGTH,
    max_target_length: int | None = None,
    **keys: object,
) -> "Dataset":
    """Text pairs, conversations or clips as a data set for the trainer, checked and cached as ``s2strain train`` does.

    A decoder-only model's tokenizer gains a pad token and a chat template if it has none, and the model learns where an
    answer ends. The trainer saves the training rows' prefix and languages with the model, for ``Predictor``.
    The data set carries them through its own methods and torch's ``Subset``, but not into a list, a stream or Parquet.

    Args:
        data: Data files or patterns, a list of dicts, a ``datasets.Dataset`` or a pandas ``DataFrame``.
        processing_class: The tokenizer, or Whisper's processor.
        split: "train" or "validation". Validation rows keep their texts, and only a conversation's last answer has
            labels.
        max_target_length: By default 128, and for Whisper all its positions.
        keys: The config keys for columns, languages and reading a file, such as ``source_column``, ``target_lang``,
            ``language`` and ``encoding``, with ``target_file`` and ``cache_dir``.
    """
    from .data.tokenised import load_tokenised

    check_names(own := with_column_keys(keys), (*_KEYS, "source_prefix", "max_source_length", "max_target_length"))
    if split not in ("train", "validation"):
        raise InputError(f"split must be train or validation, but is {split!r}. For test data, there is Predictor.")
    if not isinstance(model, nn.Module) or not isinstance(tokenizer_of(processing_class), PreTrainedTokenizerBase):
        found = f"{type(model).__name__} and {type(processing_class).__name__}"
        raise WrongTypeError(
            f"After the data come a loaded model and its tokenizer or processor, but these are {found}."
        )
    base = base_model(model)
    kind = Kind.of(base.config, type(base).__name__)
    check_whisper_keys(kind, own, "this model")
    if max_target_length is None:
        max_target_length = positions(base.config) if kind is Kind.SPEECH else DEFAULT_MAX_TARGET_LENGTH
    check_count("max_source_length", max_source_length)
    check_count("max_target_length", max_target_length)
    if kind is Kind.CHAT:
        ready_for_chat(tokenizer_of(processing_class))
    if hasattr(processing_class, "src_lang"):
        set_languages(processing_class := copy.deepcopy(processing_class), own, "The model")
    how = TokenizerOptions(source_prefix or "", max_source_length, max_target_length, None, split != "train", False)
    row_format = choose_format(base.config, processing_class, base.generation_config, how, own)
    set_up_generation(base, tokenizer_of(processing_class), kind, {})
    files = {f"{split}_file": _file_names(data), f"{split}_target_file": _file_names(own.get("target_file"))}
    spec = spec_from(DataSpec, {**own, **files, "takes_audio": kind is Kind.SPEECH})
    source = find_source(spec, split) or from_rows(cast(Iterable[Row], data), f"The {split} data", spec.columns(split))
    dataset = load_tokenised(source, row_format, spec.cache_dir).dataset
    used = {**own, "source_prefix": how.prefix, "max_source_length": int(max_source_length)}
    Provenance(kind.name, split, {key: used[key] for key in MODEL_INPUT if used.get(key)}).attach(dataset)
    return dataset


def _file_names(given: object) -> list[str] | None:
    names = given if isinstance(given, list | tuple) else [given]
    return [str(name) for name in names] if names and all(isinstance(name, str | Path) for name in names) else None
