"""Whether a tokenizer gives a text back."""

import unicodedata
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..models.languages import is_multilingual


def ids_of(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """As targets, without the tokens around them."""
    if not texts:
        return []
    # These need a language for a target, and spell it as a source.
    side = "text" if is_multilingual(tokenizer) else "text_target"
    return tokenizer(**{side: list(texts)}, add_special_tokens=False, verbose=False)["input_ids"]


def come_back(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[bool]:
    """As plain transformers would decode them."""
    if not texts:
        return []
    decoded = tokenizer.batch_decode(ids_of(tokenizer, texts), skip_special_tokens=True)
    return [is_same_text(text, back) for text, back in zip(texts, decoded, strict=True)]


def is_same_text(first: str, second: str) -> bool:
    return unicodedata.normalize("NFC", first).strip() == unicodedata.normalize("NFC", second).strip()


def plain_word(tokenizer: PreTrainedTokenizerBase) -> str:
    """To put around what is probed. No accent combines with a q."""
    if all(come_back(tokenizer, ["q q"])):
        return "q"
    words = sorted(word for word in (token.lstrip("▁") for token in tokenizer.get_vocab()) if word.isalnum())
    return next((word for word in words[:100] if all(come_back(tokenizer, [f"{word} {word}"]))), "q")
