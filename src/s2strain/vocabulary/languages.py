"""New languages for a multilingual tokenizer."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from transformers import AddedToken, PreTrainedTokenizerBase

from ..errors import InputError
from ..models.languages import NEW_LANGUAGES, code_for, exact_token, is_multilingual, language_codes, new_languages
from ..models.token_rows import NewRow


class AddedLanguage(NamedTuple):
    """``code`` is what the tokenizer calls it: its own name, or a code that it has taken over."""

    name: str
    like: str
    code: str


def add_languages(
    tokenizer: PreTrainedTokenizerBase, likes: Mapping[str, str], in_use: Collection[str]
) -> tuple[list[AddedLanguage], dict[int, NewRow]]:
    """``in_use`` are the names of all languages that the run has."""
    if "<|startoftranscript|>" in tokenizer.get_added_vocab():
        raise InputError("Whisper can gain no languages. Drop new_languages, and name the related one as language.")
    if not is_multilingual(tokenizer):
        raise InputError("new_languages is for a tokenizer with language codes. For others, use source_prefix.")
    added = []
    rows = {}
    known = new_languages(tokenizer)
    taken = {code_for(tokenizer, "A language", name) for name in in_use if name not in likes} | {*known.values()}
    for name, related in likes.items():
        if name in known:
            continue
        if name in language_codes(tokenizer):
            raise InputError(f"new_languages: the tokenizer has {name} already. Drop it from that key.")
        like = code_for(tokenizer, f"new_languages: {name}", related)
        code = _code_for_new(tokenizer, name, like, taken)
        taken.add(code)
        if code != like:
            rows[_token(tokenizer, code)] = NewRow([_token(tokenizer, like)], is_copy=True)
        added.append(AddedLanguage(name, like, code))
    tokenizer.init_kwargs[NEW_LANGUAGES] = known | {language.name: language.code for language in added}
    return added, rows


def _code_for_new(tokenizer: PreTrainedTokenizerBase, name: str, like: str, taken: Collection[str]) -> str:
    fixed = getattr(tokenizer, "lang_code_to_id", None)
    if fixed is None:
        if exact_token(tokenizer, name) is not None or not name.replace("_", "").isalnum() or len(name) < 6:
            raise InputError(
                f"new_languages: {name!r} could be part of a text. Give the script too, as in {name[:3]}_Latn."
            )
        tokenizer.add_special_tokens(
            {"extra_special_tokens": [AddedToken(name, special=True)]}, replace_extra_special_tokens=False
        )
        return name
    # M2M100's and mBART's classes load with no other codes than their own.
    free = [code for code in (like, *reversed(fixed)) if code not in taken]
    if not free:
        raise InputError(f"new_languages: the run uses all of the tokenizer's codes, so none is left for {name}.")
    return free[0]


def _token(tokenizer: PreTrainedTokenizerBase, code: str) -> int:
    token = exact_token(tokenizer, code)
    assert token is not None
    return token
