"""A job's data: each split's corpora, found and checked."""

import json
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import datasets
import pyarrow as pa

from ..batching.mixture import check_weight_names
from ..config.data import CorpusSettings, LengthSettings
from ..config.job import SPLITS, UNNAMED, JobConfig
from ..data.corpus import Corpus, ModelParts
from ..data.formats.speech import LANGUAGE
from ..data.sources import RowSource, find_source
from ..data.survey import Survey, survey_of
from ..errors import InputError

Splits = dict[str, dict[str, Corpus]]
"""By split, and by the names of its sets."""
_SWITCHES = dict(zip(SPLITS, ("do_train", "do_eval", "do_predict"), strict=True))


@dataclass
class JobSources:
    """Where each corpus's rows are, by its split and its name. ``tokens`` are what a survey looks for."""

    found: dict[tuple[str, str], tuple[CorpusSettings, RowSource]]
    tokens: Sequence[str]

    def __post_init__(self) -> None:
        self.splits = {split for split, _ in self.found}
        self._surveys: dict[tuple[str, str], Survey] = {}

    def has(self, split: str) -> bool:
        return split in self.splits

    def names(self, split: str) -> list[str]:
        return [name for own, name in self.found if own == split]

    def survey(self, split: str, name: str) -> Survey:
        if (split, name) not in self._surveys:
            own, rows = self.found[split, name]
            tokens = self.tokens if split == "train" else ()
            self._surveys[split, name] = survey_of(rows, own.max_samples, tokens, own.cache_dir, split == "test")
        return self._surveys[split, name]

    def surveys(self, split: str) -> list[Survey]:
        return [self.survey(split, name) for name in self.names(split)]

    def corpora(self, lengths: LengthSettings, model: ModelParts, filtered: Mapping[str, RowSource]) -> Splits:
        """``filtered`` take the place of the training rows."""
        corpora: Splits = {}
        for (split, name), (settings, source) in self.found.items():
            if split == "train":
                source = filtered.get(name, source)
            corpora.setdefault(split, {})[name] = Corpus.of(settings, source, lengths, model)
        return corpora


def find_sources(config: JobConfig, model: ModelParts, takes_audio: bool, tokens: Sequence[str]) -> JobSources:
    """Reads no rows yet."""
    sources = {}
    for split, switch in _SWITCHES.items():
        if config.values.get(switch) is False:
            continue
        for name, settings in config.corpora(split).items():
            source = find_source(settings, takes_audio)
            if source is not None:
                sources[split, name] = settings, source
            elif name != UNNAMED:
                raise InputError(f"{split}_sets: {settings.dataset_name}, named for {name}, has no {split} split.")
            elif config.values.get(switch):
                raise InputError(f"{switch} is set, but there is no {split}_file.")
    if not sources:
        raise InputError("The config names no data: set train_file, validation_file, test_file or dataset_name.")
    _check_sets(config, {split for split, _ in sources}, model.has_language_codes)
    return JobSources(sources, tokens)


def _check_sets(config: JobConfig, splits: Container[str], has_language_codes: bool) -> None:
    weights = config.values.get("dataset_weights")
    prompts = config.prompts()
    if not prompts:
        if "train" in splits and (weights is not None or config.values.get("sampling_temperature") is not None):
            raise InputError("dataset_weights and sampling_temperature need several corpora: name them in train_sets.")
        return
    if isinstance(weights, dict):
        check_weight_names(weights, list(prompts))
    for split in ("validation", "test"):
        for name, own in config.corpora(split).items():
            keys = own.prompt.ambiguous_keys(prompts.values(), has_language_codes)
            if split not in splits or name in prompts or not keys:
                continue
            if name == UNNAMED:
                raise InputError(
                    f"The training sets differ in {keys[0]}. Set it beside them too, for the {split} data."
                )
            raise InputError(f"validation_sets: {name} needs its {keys[0]}, since the training sets differ in it.")


def rows_name_languages(config: JobConfig, model: ModelParts) -> bool:
    """Whether the rows that are scored must tell ``generate`` what to write, since other rows may differ."""
    return (
        model.has_language_codes and not config.model.forced_bos_token and UNNAMED not in config.corpora("validation")
    )


def dataset_of(corpus: Corpus, names_languages: bool) -> datasets.Dataset:
    rows = corpus.rows.dataset
    if not names_languages or corpus.settings.split == "train":
        return rows
    return rows.add_column(LANGUAGE, pa.repeat(corpus.format.tokenizer.tgt_lang, len(rows)))


def checksum_of(corpora: Mapping[str, Corpus]) -> int | None:
    checksums = {name: corpus.rows.checksum for name, corpus in corpora.items()}
    if not checksums or UNNAMED in checksums:
        return checksums.get(UNNAMED)
    if None in checksums.values():
        return None
    return zlib.crc32(json.dumps(checksums, sort_keys=True).encode())
