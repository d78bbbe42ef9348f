"""The token that ends an encoder-decoder's target."""

from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError
from .base import token_ids
from .languages import is_multilingual


class TargetEnd(NamedTuple):
    token: int
    is_appended: bool
    """By the tokenizer itself."""


def target_end(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig | None) -> TargetEnd:
    # These cannot tokenise a target before they have a language, and all of them end it.
    if is_multilingual(tokenizer):
        return TargetEnd(tokenizer.eos_token_id, True)
    known = [*token_ids(getattr(config, "eos_token_id", None)), tokenizer.eos_token_id, tokenizer.sep_token_id]
    ends = [token for token in known if token is not None]
    if not ends:
        raise InputError("Neither the model nor its tokenizer has an end token, so outputs cannot stop. Set eos_token.")
    last = tokenizer(text_target="a")["input_ids"][-1:]
    if last and last[0] in ends:
        return TargetEnd(last[0], True)
    return TargetEnd(ends[0], False)
