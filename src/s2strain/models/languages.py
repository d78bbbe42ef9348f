"""A multilingual tokenizer's language codes, and which of them a name stands for."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from ..config.checks import did_you_mean
from ..errors import InputError

if TYPE_CHECKING:
    from langcodes import Language

NEW_LANGUAGES = "new_languages"
"""In a tokenizer's config: each language that was added, with the code that it goes by."""
_TAKES_ANY_TOKEN = "takes_any_token_as_language"
# As in mBART's en_XX and NLLB's eng_Latn.
_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")


def is_multilingual(processor: object) -> bool:
    return hasattr(processor, "src_lang")


def accept_any_token(tokenizer: PreTrainedTokenizerBase) -> None:
    """For weights that were trained with an ordinary token in a language's place. It is not saved."""
    setattr(tokenizer, _TAKES_ANY_TOKEN, True)


def new_languages(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return tokenizer.init_kwargs.get(NEW_LANGUAGES, {})


def language_codes(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    added = tokenizer.get_added_vocab()
    own = {code: token for code, token in added.items() if _CODE.fullmatch(code) or code in new_languages(tokenizer)}
    return {**own, **getattr(tokenizer, "lang_code_to_id", {})}


def exact_token(tokenizer: PreTrainedTokenizerBase, name: str) -> int | None:
    """A language's code, or any token."""
    token = getattr(tokenizer, "lang_code_to_id", {}).get(name)
    if token is None:
        token = tokenizer.convert_tokens_to_ids(name)
    return token if isinstance(token, int) and token != tokenizer.unk_token_id else None


def language_token(tokenizer: PreTrainedTokenizerBase | None, name: str) -> int | None:
    if tokenizer is None:
        raise InputError(f"Looking up the language {name!r} needs a tokenizer: pass processing_class.")
    if not is_multilingual(tokenizer):
        return exact_token(tokenizer, name)
    codes = _codes_for(tokenizer, name)
    return exact_token(tokenizer, codes[0]) if len(codes) == 1 else None


def code_for(tokenizer: PreTrainedTokenizerBase, key: str, name: str) -> str:
    """The tokenizer's code for the like of "de", "de-DE" or "German". ``key`` is for the message."""
    found = _codes_for(tokenizer, name)
    if len(found) > 1:
        raise InputError(f"{key}: {name!r} could be {' or '.join(found)}. Write one of those.")
    if not found:
        near = did_you_mean(name, language_codes(tokenizer))
        raise InputError(
            f"{key}: the tokenizer has no language code for {name!r}.{near} To add a language, name a related one "
            f"that it starts from: `new_languages: {{{name}: CODE}}`."
        )
    return found[0]


def _codes_for(tokenizer: PreTrainedTokenizerBase, name: str) -> list[str]:
    if name in new_languages(tokenizer):
        return [new_languages(tokenizer)[name]]
    codes = language_codes(tokenizer)
    # M2M100 and PLBart write a language's token between underscores.
    for spelling in (name, name.strip("_"), f"__{name}__"):
        if spelling in codes:
            return [spelling]
    if name in tokenizer.get_added_vocab() and name not in tokenizer.special_tokens_map.values():
        return [name]
    if getattr(tokenizer, _TAKES_ANY_TOKEN, False) and exact_token(tokenizer, name) is not None:
        return [name]
    return _same_language(name, list(codes))


def _same_language(name: str, codes: list[str]) -> list[str]:
    wanted = parse_language(name)
    if wanted is None:
        return []
    known = {code: language for code in codes for language in [parse_language(code)] if language is not None}
    found = [code for code, own in known.items() if own.language == wanted.language]
    if not found:
        # Norwegian has no code of its own in NLLB, but its two standards have.
        return [code for code, own in known.items() if _is_part_of(own, wanted)]
    if not wanted.script and not (wanted.territory and len(found) > 1):
        return found
    # Another script is another language to the model.
    return [code for code in found if known[code].maximize().script == wanted.maximize().script]


def _is_part_of(language: "Language", group: "Language") -> bool:
    from langcodes.data_dicts import MACROLANGUAGES

    return MACROLANGUAGES.get(language.language or "") == group.language


def parse_language(name: str) -> "Language | None":
    """From a code or a name."""
    import langcodes

    # mBART has XX where it names no country.
    tag = name.strip().removesuffix("_XX")
    if langcodes.tag_is_valid(tag):
        return langcodes.Language.get(tag).prefer_macrolanguage()
    with suppress(LookupError):
        return langcodes.find(tag).prefer_macrolanguage()
    return None


def same_language(first: str, second: str) -> bool:
    languages = [parse_language(name) for name in (first, second)]
    if languages[0] is None or languages[1] is None:
        return first == second
    return languages[0].language == languages[1].language
