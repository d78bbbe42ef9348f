"""The options of generation that can forbid a target."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformers import GenerationConfig


class Target(NamedTuple):
    """``ids`` are what must be generated, with the end token. The rules see a decoder-only model's ``prompt`` too."""

    ids: list[int]
    source: Sequence[int] = ()
    prompt: Sequence[int] = ()


def _ngrams(ids: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(ids[start:] for start in range(size)), strict=False))


def _repeats(target: Target, size: int) -> bool:
    own = _ngrams(target.ids, size)
    return len(set(own)) < len(own) or not set(own).isdisjoint(_ngrams(target.prompt, size))


def _copies(target: Target, size: int) -> bool:
    return not set(_ngrams(target.ids, size)).isdisjoint(_ngrams(target.source or target.prompt, size))


def holds(ids: Sequence[int], part: Sequence[int]) -> bool:
    return part[0] in ids and tuple(part) in _ngrams(ids, len(part))


_RULES: dict[str, Callable[..., bool]] = {
    "min_length": lambda target, least: len(target.ids) < least,
    "min_new_tokens": lambda target, least: len(target.ids) <= least,
    "no_repeat_ngram_size": _repeats,
    "encoder_no_repeat_ngram_size": _copies,
    "repetition_penalty": lambda target, penalty: penalty > 1 and _repeats(target._replace(ids=target.ids[:-1]), 1),
    "forced_bos_token_id": lambda target, token: target.ids[0] != token,
    "suppress_tokens": lambda target, tokens: not set(tokens).isdisjoint(target.ids),
    "begin_suppress_tokens": lambda target, tokens: target.ids[0] in tokens,
    # `generate` never bans an end token.
    "bad_words_ids": lambda target, words: any(holds(target.ids[:-1], word) for word in words),
}
BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
"""These list what they forbid."""


def rules_of(config: GenerationConfig) -> list[str]:
    values = {name: getattr(config, name, None) for name in _RULES}
    # A token's id may be 0, but no other rule's value.
    return [name for name, value in values.items() if value or (value == 0 and name == "forced_bos_token_id")]


def breaks(target: Target, config: GenerationConfig, rule: str) -> bool:
    return bool(target.ids) and _RULES[rule](target, getattr(config, rule))


def without_prompt(labels: list[int], config: GenerationConfig) -> list[int]:
    """Whisper's labels begin with tokens that it is given and does not generate."""
    own = vars(config)
    if "no_timestamps_token_id" not in own:
        return labels
    prompt = {config.decoder_start_token_id, own["no_timestamps_token_id"]}
    prompt.update(*((own.get(table) or {}).values() for table in ("lang_to_id", "task_to_id")))
    start = next((place for place, token in enumerate(labels) if token not in prompt), len(labels))
    return labels[start:]
