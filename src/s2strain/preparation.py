"""The command line's reading and tokenising, for a script."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch import nn
from transformers import PreTrainedTokenizerBase

from .config.checks import check_names
from .config.data import CorpusSettings, LengthSettings, PromptSettings, ReadingSettings
from .config.job import ScoringSettings, with_own_names
from .config.keys import Values
from .config.model import TokenizerSettings
from .config.values import as_data
from .data.alignment import find_slip
from .data.ceiling import Ceiling
from .data.corpus import Corpus, ModelParts
from .data.needs import needs_of, spelling_cure
from .data.provenance import Provenance
from .data.sources import RowSource, columns_of, find_source, from_rows
from .data.survey import Survey, survey_of
from .data.unknown import REPORTED
from .errors import InputError, WrongTypeError
from .logs import warn
from .metrics.defaults import default_metrics
from .metrics.from_config import ConfigMetrics
from .models.kinds import Kind
from .models.loading import check_whisper_keys, set_template, set_up_generation
from .models.token_rows import make_room, note_added_tokens
from .models.wrappers import TextProcessor, base_model, tokenizer_of, unwrap
from .runs.usage import handed_on, usage_of_model
from .types import Row
from .vocabulary.growth import Growth, possible_tags

if TYPE_CHECKING:
    from datasets import Dataset

_LENGTHS = ("max_source_length", "max_target_length", "truncation")
_KEYS = (
    *ReadingSettings.names(),
    *PromptSettings.names(),
    *_LENGTHS,
    *TokenizerSettings.names(),
    "target_file",
    "validation_size",
    "cache_dir",
)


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
    """Text pairs, conversations or clips as a data set for the trainer, read and cached as ``s2strain train`` does.

    It warns of rows that are out of line; ``check_data`` also finds leaks, duplicates, copies and odd ratios.
    A decoder-only model's tokenizer gains a pad token and a chat template if it has none, and the model learns where an
    answer ends. The trainer saves the training rows' prefix and languages with the model, for ``Predictor``.
    The rows carry them in a column called ``s2strain``. A model that was loaded from a run, a checkpoint or an export
    hands on those that it was trained with, unless they are given here.

    Args:
        data: Data files or patterns, a list of dicts, a ``datasets.Dataset`` or a pandas ``DataFrame``.
        processing_class: The tokenizer, or Whisper's processor.
        split: "train", or "validation" for any rows to score. Those keep their texts, and only a conversation's last
            answer has labels.
        max_source_length: By default 1,024.
        max_target_length: By default no target is cut, and a row that the model has no room for is left out.
        keys: The config keys for columns, languages and reading a file, such as ``source_column``, ``target_lang``,
            ``language`` and ``encoding``, with ``truncation``, ``validation_size``,
            ``target_file`` and ``cache_dir``. Those for the
            tokenizer change it and the model in place, so give them first and before any adapter is made:
            ``add_missing_characters``, which is off here, ``new_tokens``, ``new_languages``, ``chat_template`` and
            ``chat_template_kwargs``.
    """
    given = with_own_names({**keys, "source_prefix": source_prefix})
    given |= {"max_source_length": max_source_length, "max_target_length": max_target_length}
    check_names(given, _KEYS)
    if split not in ("train", "validation"):
        raise InputError(f"split must be train or validation, but is {split!r}. Test data takes validation too.")
    tokenizer = tokenizer_of(processing_class)
    if not isinstance(model, nn.Module) or not isinstance(tokenizer, PreTrainedTokenizerBase):
        found = f"{type(model).__name__} and {type(processing_class).__name__}"
        raise WrongTypeError(
            f"After the data come a loaded model and its tokenizer or processor, but these are {found}."
        )
    base = base_model(model)
    kind = Kind.of(base.config, type(base).__name__)
    given = {key: as_data(value) for key, value in given.items() if value is not None}
    inherited = _handed_on(base, given)
    values = {**inherited, **given}
    lengths = LengthSettings.of(values)
    settings = CorpusSettings.of(
        {
            "split": split,
            "file": _file_names(data),
            "target_file": _file_names(values.get("target_file")),
            "reading": ReadingSettings.of(values),
            "prompt": PromptSettings.of(values),
            "validation_size": values.get("validation_size"),
            "handed_on": inherited.keys(),
            "cache_dir": values.get("cache_dir"),
        }
    )
    check_whisper_keys(kind, settings.prompt, "this model")
    changes = TokenizerSettings.of({"add_missing_characters": False, **values})
    set_template(tokenizer, kind, changes)
    source = find_source(settings, kind is Kind.SPEECH)
    if source is None:
        source = from_rows(
            cast(Iterable[Row], data), f"prepare_data's {split} data", columns_of(settings, kind is Kind.SPEECH)
        )
        source = source.held_out(settings)
    survey = _grow(model, tokenizer, kind, changes, settings, source)
    slip = find_slip(source, survey.rows, keep_all=False)
    if slip is not None:
        warn(slip.message)
    corpus = Corpus.of(settings, source, lengths, ModelParts(base.config, processing_class, base.generation_config))
    set_up_generation(base, tokenizer, kind, PromptSettings())
    used = {**settings.prompt.known(), **dict(lengths), "source_template": settings.reading.source_template}
    provenance = Provenance(kind.name, split, {key: value for key, value in used.items() if value})
    dataset = provenance.attach(corpus.rows.dataset)
    REPORTED.add(dataset)
    _report_ceiling(corpus, survey, kind, spelling_cure(changes, None, split == "train"), lengths)
    return dataset


def _grow(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    kind: Kind,
    changes: TokenizerSettings,
    corpus: CorpusSettings,
    source: RowSource,
) -> Survey:
    growth = Growth(tokenizer)
    spells = kind is not Kind.SPEECH and bool(changes.add_missing_characters or changes.new_tokens)
    if (spells or changes.new_languages) and base_model(model) is not unwrap(model):
        raise InputError("An adapter cannot gain tokens. Call prepare_data before get_peft_model.")
    growth.add_languages(changes, list(filter(None, (corpus.prompt.source_lang, corpus.prompt.target_lang))))
    tokens = [*possible_tags(tokenizer), *(changes.new_tokens or ())] if spells else []
    survey = survey_of(source, None, tokens, corpus.cache_dir)
    if spells:
        growth.spell(needs_of([survey], changes))
    if growth.rows:
        make_room(base_model(model), len(tokenizer), growth.rows)
        note_added_tokens(model, growth.rows)
    return survey


def _report_ceiling(corpus: Corpus, survey: Survey, kind: Kind, cure: str, lengths: LengthSettings) -> None:
    names = default_metrics(survey.sources, survey.targets, kind is Kind.SPEECH).names
    # Error rates need a library that a script may lack.
    scoring = ScoringSettings(metrics=["chrf"] if kind is Kind.SPEECH else names)
    ceiling = Ceiling(corpus.format, cure, lengths.max_target_length if corpus.has_length_limit else None)
    ceiling.report(survey.targets, ConfigMetrics(scoring, corpus.settings, None), corpus.source.name)


def _handed_on(model: nn.Module, given: Values) -> Values:
    usage = usage_of_model(model, PromptSettings.of(given))
    return {} if usage is None else handed_on(usage, "the model", given, _KEYS, trains=True)


def _file_names(given: object) -> list[str] | None:
    names = given if isinstance(given, list | tuple) else [given]
    return [str(name) for name in names] if names and all(isinstance(name, str | Path) for name in names) else None
