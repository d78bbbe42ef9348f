"""The command line's reading and tokenising, for a script."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from .data.inputs import READING_KEYS
from .data.row_format import Tokenising
from .data.sources import DataSpec, find_source, from_rows
from .formats.choice import choose_format, positions
from .models.chat_template import ready_for_chat
from .models.kinds import Kind
from .models.loading import set_languages, set_up_generation
from .models.wrappers import TextProcessor, base_model, tokenizer_of
from .options import DEFAULT_MAX_SOURCE_LENGTH, DEFAULT_MAX_TARGET_LENGTH, check_count, check_names, spec_from
from .types import Options, Row

if TYPE_CHECKING:
    from datasets import Dataset

_KEYS = (*READING_KEYS, "target_file", "source_lang", "target_lang", "language", "task", "cache_dir")


def prepare_data(
    data: str | Path | Iterable[Row],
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
    answer ends. For Whisper, give the trainer a ``SpeechCollator`` too.

    Args:
        data: A data file or a pattern, a list of dicts, or a ``datasets.Dataset``.
        processing_class: The tokenizer, or Whisper's processor.
        split: "train" or "validation". Validation rows keep their texts, and only a conversation's last answer has
            labels.
        max_target_length: By default 128, and for Whisper all its positions.
        keys: The config keys for columns, languages and reading a file, with ``target_file`` and ``cache_dir``.
    """
    from .data.tokenised import load_tokenised

    check_names(keys, _KEYS)
    if split not in ("train", "validation"):
        raise ValueError(f"split must be train or validation, but is {split!r}. For test data, there is Predictor.")
    base, own = base_model(model), dict[str, object](keys)
    kind = Kind.of(base.config, type(base).__name__)
    if max_target_length is None:
        max_target_length = positions(base.config) if kind is Kind.SPEECH else DEFAULT_MAX_TARGET_LENGTH
    check_count("max_source_length", max_source_length)
    check_count("max_target_length", max_target_length)
    if kind is Kind.CHAT:
        ready_for_chat(tokenizer_of(processing_class))
    if hasattr(processing_class, "src_lang"):
        set_languages(processing_class := copy.deepcopy(processing_class), keys, "The model")
    how = Tokenising(source_prefix, max_source_length, max_target_length, None, split != "train", False)
    row_format = choose_format(base.config, processing_class, base.generation_config, how, keys)
    set_up_generation(base, tokenizer_of(processing_class), kind, keys)
    rows = () if isinstance(data, str | Path) else data
    if isinstance(data, str | Path):
        targets = own.get("target_file")
        own |= {
            f"{split}_file": str(data),
            f"{split}_target_file": str(targets) if isinstance(targets, Path) else targets,
        }
    options: Options = {**own, "takes_audio": kind is Kind.SPEECH}
    spec = spec_from(DataSpec, options)
    source = find_source(spec, split) or from_rows(rows, f"The {split} data", spec.columns(split))
    return load_tokenised(source, row_format, spec.cache_dir).dataset
