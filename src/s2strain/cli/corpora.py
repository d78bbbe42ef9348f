"""A job's data: each split's corpora, found and checked, and then tokenised."""

import copy
import json
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

import datasets
import pyarrow as pa
from transformers import GenerationConfig, PreTrainedConfig

from ..batching.mixture import check_weight_names
from ..config.checks import spec_from
from ..data.formats.choice import Format, choose_format, positions
from ..data.formats.speech import LANGUAGE
from ..data.row_format import TokenizerOptions
from ..data.sets import ROW_LIMITS, UNNAMED, left_open, sets_of, ways_to_ask
from ..data.sources import DataSpec, RowSource, find_source
from ..data.tokenised import Tokenised, load_tokenised
from ..errors import InputError
from ..models.loading import set_languages
from ..models.wrappers import TextProcessor
from ..types import Options

Sources = dict[str, dict[str, tuple[RowSource, Options]]]
"""By split and by name, each corpus's rows and its config keys."""
SWITCHES = {"train": "do_train", "validation": "do_eval", "test": "do_predict"}


def find_sources(config: Options, takes_audio: bool) -> Sources:
    """``config`` has all of a job's keys."""
    found: Sources = {}
    for split, switch in SWITCHES.items():
        for name, keys in sets_of(config, split).items() if config.get(switch) is not False else ():
            if source := find_source(spec_from(DataSpec, {**keys, "takes_audio": takes_audio}), split):
                found.setdefault(split, {})[name] = source, keys
            elif name != UNNAMED:
                raise InputError(f"{split}_sets: {keys['dataset_name']}, named for {name}, has no {split} split.")
        if config.get(switch) and split not in found:
            raise InputError(f"{switch} is set, but there is no {split}_file.")
    if not found:
        raise InputError("The config names no data: set train_file, validation_file, test_file or dataset_name.")
    return found


def check_sets(values: Options, splits: Container[str], has_language_codes: bool) -> None:
    weights, corpora = values.get("dataset_weights"), ways_to_ask(values)
    if "train" in splits and not corpora and (weights is not None or values.get("sampling_temperature") is not None):
        raise InputError("dataset_weights and sampling_temperature need several corpora: name them in train_sets.")
    if corpora and isinstance(weights, dict):
        check_weight_names(weights, list(corpora))
    keys = left_open(corpora, values, has_language_codes)
    for split in ("validation", "test"):
        if keys and split in splits and not values.get(f"{split}_sets"):
            raise InputError(f"The training sets differ in {keys[0]}. Set it beside them too, for the {split} data.")
    for name, own in sets_of(values, "validation").items() if "validation" in splits and corpora else ():
        if name not in (corpora or ()) and (keys := left_open(corpora, own, has_language_codes)):
            raise InputError(f"validation_sets: {name} needs its {keys[0]}, since the training sets differ in it.")


@dataclass
class Corpus:
    source: RowSource
    keys: Options
    format: Format

    @classmethod
    def of(
        cls,
        split: str,
        source: RowSource,
        keys: Options,
        model: tuple[PreTrainedConfig, TextProcessor, GenerationConfig | None],
    ) -> "Corpus":
        config, processor, generation_config = model
        if hasattr(processor, "src_lang") and (keys["train_sets"] or keys["validation_sets"]):
            set_languages(processor := copy.deepcopy(processor), keys, f"{source.name}: the model")
        trains = split == "train"
        max_target = keys["max_target_length"] if trains else max_reference(keys, config)
        limits = keys["max_source_length"], max_target, keys[ROW_LIMITS[split]]
        how = TokenizerOptions(keys["source_prefix"], *limits, not trains, split == "test")
        return cls(source, keys, choose_format(config, processor, generation_config, how, keys))

    @cached_property
    def rows(self) -> Tokenised:
        return load_tokenised(self.source, self.format, self.keys["cache_dir"])

    @property
    def names_languages(self) -> bool:
        """Whether its rows must tell ``generate`` what to write, since other rows may differ."""
        has_codes = hasattr(self.format.tokenizer, "src_lang") and not self.keys["forced_bos_token"]
        return has_codes and bool(self.keys["validation_sets"])

    @cached_property
    def dataset(self) -> datasets.Dataset:
        rows = self.rows.dataset
        if not self.names_languages or not self.format.options.keep_texts:
            return rows
        return rows.add_column(LANGUAGE, pa.repeat(self.keys["target_lang"], len(rows)))


def max_reference(keys: Options, config: PreTrainedConfig) -> int:
    return min(keys["val_max_target_length"] or keys["max_target_length"], positions(config) - 1)


def datasets_of(corpora: Mapping[str, Corpus]) -> datasets.Dataset | dict[str, datasets.Dataset] | None:
    if UNNAMED in corpora:
        return corpora[UNNAMED].dataset
    return {name: corpus.dataset for name, corpus in corpora.items()} or None


def checksum_of(corpora: Mapping[str, Corpus]) -> int | None:
    if not corpora or UNNAMED in corpora:
        return corpora[UNNAMED].rows.checksum if corpora else None
    return zlib.crc32(
        json.dumps({name: corpus.rows.checksum for name, corpus in corpora.items()}, sort_keys=True).encode()
    )
