"""A config's train_sets and validation_sets, each as the keys of a config with that one corpus."""

from collections.abc import Iterable

from ..types import Options

HOW_TO_ASK = ("source_prefix", "source_lang", "target_lang", "language", "task")
"""What tells a model which of its corpora an input is like."""
_COLUMNS = ("source_column", "target_column", "language_column", "task_column")
_READING = ("encoding", "has_header", "delimiter", "tsv_quoting", "sheet", "plain_text", "audio_folder")
SET_KEYS = (*HOW_TO_ASK, *_COLUMNS, *_READING, "dataset_name", "dataset_config_name")
"""Besides file, target_file and max_samples."""
ROW_LIMITS = {"train": "max_train_samples", "validation": "max_eval_samples", "test": "max_predict_samples"}
UNNAMED = ""


def sets_of(config: Options, split: str) -> dict[str, Options]:
    """By name. Without sets, the config itself is the one that is ``UNNAMED``."""
    own_names = {"file": f"{split}_file", "target_file": f"{split}_target_file", "max_samples": ROW_LIMITS[split]}
    sets: dict[str, Options] = {}
    for name, own in (config.get(f"{split}_sets") or {}).items():
        trained = (config.get("train_sets") or {}).get(name, {})
        shared = {key: trained[key] for key in (*HOW_TO_ASK, *_COLUMNS) if key in trained}
        named = {own_names.get(key, key): value for key, value in own.items()}
        sets[name] = {**config, "dataset_name": None, "demo_data": False, **shared, **named}
    return sets or {UNNAMED: config}


def ways_to_ask(config: Options, split: str = "train") -> dict[str, dict[str, str]] | None:
    """For each set, its prefix and languages."""
    sets = sets_of(config, split) if config.get(f"{split}_sets") else {}
    return {name: {key: own[key] for key in HOW_TO_ASK if own.get(key)} for name, own in sets.items()} or None


def agreed_keys(corpora: Iterable[Options]) -> Options:
    first, *others = corpora
    return {key: value for key, value in first.items() if all(own.get(key) == value for own in others)}


def with_shared_keys(config: Options) -> Options:
    """What all training sets agree on holds for other data too."""
    agreed = agreed_keys((ways_to_ask(config) or {UNNAMED: {}}).values())
    return {**config, **{key: value for key, value in agreed.items() if not config.get(key)}}


def left_open(corpora: dict[str, dict[str, str]] | None, keys: Options, has_language_codes: bool) -> list[str]:
    """The keys in which the training sets differ, which the model needs, and which ``keys`` do not settle."""
    needed = ("source_prefix", *(("source_lang", "target_lang") if has_language_codes else ()))
    differ = (key for key in needed if len({own.get(key) for own in (corpora or {}).values()}) > 1)
    return [key for key in differ if keys.get(key) is None]


def with_some_languages(corpora: dict[str, dict[str, str]] | None, keys: Options) -> Options:
    """A multilingual tokenizer cannot be loaded without any, so the first training set's stand in."""
    first = next(iter((corpora or {}).values()), {})
    return {**keys, **{key: keys.get(key) or first.get(key) for key in ("source_lang", "target_lang")}}


def for_other_data(config: Options) -> set[str]:
    """The keys that every training set has for itself, so that the config's own do not touch training."""
    sets = (config.get("train_sets") or {}).values()
    return {key for key in HOW_TO_ASK if sets and all(key in own for own in sets)}
