"""Makes a tokenizer spell what the training rows hold."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..models.languages import language_codes
from ..models.token_rows import NewRow
from .edits import Additions, Edit, edits_for
from .files import become
from .probes import come_back, ids_of, plain_word

SPACES = "  "
"""Stands among characters for a run of spaces."""


@dataclass(frozen=True)
class Needs:
    """
    Args:
        characters: Of the targets.
        source_characters: Are added only where they would be unknown, and not where they are read as others.
        tags: The tokens that targets spell out, each with the spacings that it has there, as in " {}" and "{} ".
        tokens: Are to become one token each.
    """

    characters: Collection[str] = ()
    source_characters: Collection[str] = ()
    tags: Mapping[str, Collection[str]] = field(default_factory=dict)
    tokens: Sequence[str] = ()


class Spelling(NamedTuple):
    """What a tokenizer has gained. ``spelt_out`` are new tokens that would have changed the spaces beside them."""

    characters: list[str]
    tokens: list[str]
    tags: list[str]
    spelt_out: list[str]
    rows: dict[int, NewRow]


def make_spell(tokenizer: PreTrainedTokenizerBase, needs: Needs) -> Spelling:
    """Changes it in place, as little as will do."""
    vocabulary = tokenizer.get_vocab()
    tokens = [token for token in dict.fromkeys(needs.tokens) if token not in vocabulary]
    word = plain_word(tokenizer)
    probes = {character: [f"{word}{character}{word}"] for character in needs.characters if character != " "}
    probes |= {character: [f"{word}{character}{word}"] for character in _unknown(tokenizer, needs, word)}
    for tag, spacings in needs.tags.items():
        probes[tag] = [f"{word}{spacing.replace('{}', tag)}{word}" for spacing in spacings]
    wanted = {key: probes[key] for key in _failing(tokenizer, probes)} | {key: probes.get(key, []) for key in tokens}
    additions = Additions(
        characters=tuple(sorted(key for key in wanted if len(key) == 1)),
        tokens=tuple(tokens),
        tags=tuple(sorted(tag for tag in wanted if tag in needs.tags and tag in vocabulary)),
    )
    edited, failing = _best_edit(tokenizer, additions, wanted)
    gained = [key for key in wanted if key not in failing]
    rows = new_rows(tokenizer, edited)
    become(tokenizer, edited)
    return Spelling(
        characters=sorted(key for key in gained if key not in (*additions.tags, *tokens)),
        tokens=[token for token in tokens if token in gained],
        tags=[tag for tag in additions.tags if tag in gained],
        spelt_out=[token for token in tokens if token in failing],
        rows=rows,
    )


def _unknown(tokenizer: PreTrainedTokenizerBase, needs: Needs, word: str) -> list[str]:
    characters = list(needs.source_characters)
    if not characters:
        return []
    rows = tokenizer([word + character for character in characters], add_special_tokens=False)["input_ids"]
    return [character for character, ids in zip(characters, rows, strict=True) if tokenizer.unk_token_id in ids]


def _failing(tokenizer: PreTrainedTokenizerBase, probes: Mapping[str, list[str]]) -> set[str]:
    keys = [key for key, texts in probes.items() for _ in texts]
    passes = come_back(tokenizer, [text for texts in probes.values() for text in texts])
    return {key for key, comes_back in zip(keys, passes, strict=True) if not comes_back}


def _best_edit(
    tokenizer: PreTrainedTokenizerBase, additions: Additions, probes: Mapping[str, list[str]]
) -> tuple[PreTrainedTokenizerBase, set[str]]:
    """With the keys of the probes that it fails."""
    best = tokenizer
    failing = set(probes)
    best_edit: Edit | None = None
    for edit in edits_for(tokenizer):
        if not failing:
            break
        try:
            edited = edit(tokenizer, additions)
        except ValueError:
            # T5's class wants all its sentinels to be special.
            continue
        own = _failing(edited, probes)
        if len(own) < len(failing) and tokenizer.get_vocab().items() <= edited.get_vocab().items():
            best = edited
            failing = own
            best_edit = edit
    if best_edit is None or failing.isdisjoint((*additions.characters, *additions.tokens)):
        return best, failing
    # What it cannot give back gets no token.
    fewer = replace(
        additions,
        characters=tuple(key for key in additions.characters if key not in failing),
        tokens=tuple(key for key in additions.tokens if key not in failing),
    )
    return best_edit(tokenizer, fewer), failing


def new_rows(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> dict[int, NewRow]:
    """Each token that only ``new`` has starts near those that ``old`` spelt it with, as "ř" does near "r"."""
    if new is old:
        return {}
    known = {*old.get_vocab().values(), *language_codes(old).values()}
    added = {number: token for token, number in new.get_vocab().items() if number not in known}
    spellings = ids_of(old, [unicodedata.normalize("NFKD", token.replace("▁", " ")) for token in added.values()])
    bare = [old.convert_tokens_to_ids(unicodedata.normalize("NFKD", token)[0]) for token in added.values()]
    rows = {}
    for (number, token), spelt, letter in zip(added.items(), spellings, bare, strict=True):
        like = _without_blanks(old, [letter]) if len(token) == 1 else []
        rows[number] = NewRow(like or _without_blanks(old, spelt))
    return rows


def _without_blanks(tokenizer: PreTrainedTokenizerBase, ids: Iterable[object]) -> list[int]:
    blanks = (tokenizer.unk_token_id, tokenizer.convert_tokens_to_ids("▁"))
    return [token for token in ids if isinstance(token, int) and token not in blanks]
