"""The command line's reading and tokenising, for a script."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch import nn
from transformers import PreTrainedTokenizerBase

from .config.checks import check_names
from .config.data import CorpusSettings, LengthSettings, PromptSettings, ReadingSettings
from .config.job import with_own_names
from .config.keys import Values
from .config.values import as_data
from .data.corpus import Corpus, ModelParts
from .data.formats.choice import positions
from .data.provenance import Provenance
from .data.sources import columns_of, find_source, from_rows
from .data.unknown import REPORTED
from .errors import InputError, WrongTypeError
from .models.chat_template import ready_for_chat
from .models.kinds import Kind
from .models.loading import check_whisper_keys, set_up_generation
from .models.wrappers import TextProcessor, base_model, tokenizer_of
from .runs.usage import handed_on, record_of_loaded
from .types import Row

if TYPE_CHECKING:
    from datasets import Dataset

_LENGTHS = ("max_source_length", "max_target_length")
_KEYS = (*ReadingSettings.names(), *PromptSettings.names(), *_LENGTHS, "target_file", "cache_dir")


def prepare_data(
    data: str | Path | Sequence[str | Path] | Iterable[Row],
    model: nn.Module,
    processing_class: TextProcessor,
    *,
    split: str = "train",
    source_prefix: str | None = None,
    max_source_length: int | None = None,
    max_target_length: int | None = None,
    **keys: object,
) -> "Dataset":
    """Text pairs, conversations or clips as a data set for the trainer, checked and cached as ``s2strain train`` does.

    A decoder-only model's tokenizer gains a pad token and a chat template if it has none, and the model learns where an
    answer ends. The trainer saves the training rows' prefix and languages with the model, for ``Predictor``.
    The rows carry them in a column called ``s2strain``. A model that was loaded from a run, a checkpoint or an export
    hands on those that it was trained with, unless they are given here.

    Args:
        data: Data files or patterns, a list of dicts, a ``datasets.Dataset`` or a pandas ``DataFrame``.
        processing_class: The tokenizer, or Whisper's processor.
        split: "train" or "validation". Validation rows keep their texts, and only a conversation's last answer has
            labels.
        max_source_length: By default 1,024.
        max_target_length: By default 128, and for Whisper all its positions.
        keys: The config keys for columns, languages and reading a file, such as ``source_column``, ``target_lang``,
            ``language`` and ``encoding``, with ``target_file`` and ``cache_dir``.
    """
    given = with_own_names({**keys, "source_prefix": source_prefix})
    given |= {"max_source_length": max_source_length, "max_target_length": max_target_length}
    check_names(given, _KEYS)
    if split not in ("train", "validation"):
        raise InputError(f"split must be train or validation, but is {split!r}. For test data, there is Predictor.")
    tokenizer = tokenizer_of(processing_class)
    if not isinstance(model, nn.Module) or not isinstance(tokenizer, PreTrainedTokenizerBase):
        found = f"{type(model).__name__} and {type(processing_class).__name__}"
        raise WrongTypeError(
            f"After the data come a loaded model and its tokenizer or processor, but these are {found}."
        )
    base = base_model(model)
    kind = Kind.of(base.config, type(base).__name__)
    given = {key: as_data(value) for key, value in given.items() if value is not None}
    inherited = _handed_on(base.name_or_path or "", given)
    values = {**inherited, **given}
    if kind is Kind.SPEECH:
        values.setdefault("max_target_length", positions(base.config))
    lengths = LengthSettings.of(values)
    settings = CorpusSettings.of(
        {
            "split": split,
            "file": _file_names(data),
            "target_file": _file_names(values.get("target_file")),
            "reading": ReadingSettings.of(values),
            "prompt": PromptSettings.of(values),
            "handed_on": inherited.keys(),
            "cache_dir": values.get("cache_dir"),
        }
    )
    check_whisper_keys(kind, settings.prompt, "this model")
    if kind is Kind.CHAT:
        ready_for_chat(tokenizer)
    source = find_source(settings, kind is Kind.SPEECH)
    if source is None:
        source = from_rows(cast(Iterable[Row], data), f"The {split} data", columns_of(settings, kind is Kind.SPEECH))
    corpus = Corpus.of(settings, source, lengths, ModelParts(base.config, processing_class, base.generation_config))
    set_up_generation(base, tokenizer, kind, PromptSettings())
    used = {**settings.prompt.known(), "max_source_length": lengths.max_source_length}
    if "max_target_length" in values:
        used["max_target_length"] = lengths.max_target_length
    provenance = Provenance(kind.name, split, {key: value for key, value in used.items() if value})
    dataset = provenance.attach(corpus.rows.dataset)
    REPORTED.add(dataset)
    return dataset


def _handed_on(name: str, given: Values) -> Values:
    record = record_of_loaded(name, PromptSettings.of(given))
    return {} if record is None else handed_on(record, name, given, _KEYS)


def _file_names(given: object) -> list[str] | None:
    names = given if isinstance(given, list | tuple) else [given]
    return [str(name) for name in names] if names and all(isinstance(name, str | Path) for name in names) else None
