"""The rows of the embeddings and of the head that belong to single tokens."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import InputError
from ..upstream import patches
from ..upstream.internals import gathered_for_editing
from .base import Model
from .wrappers import base_model

# As a share of the spread of all rows. It lets a model tell new tokens apart from its first step.
_NOISE = 0.5
_ALIKE = 0.99
_THAWED = "thawed_weights"
_ADDED = "added_tokens"
_TRAINED = "trained_tokens"


class NewRow(NamedTuple):
    """How a token starts: between the tokens that it is ``like`` and the mean of all, or as their copy."""

    like: Sequence[int] = ()
    is_copy: bool = False


def vocabulary_size(model: Model) -> int:
    return cast(nn.Embedding, model.get_input_embeddings()).num_embeddings


def token_weights(model: Model) -> list[nn.Parameter]:
    """The embeddings, and the head unless it is tied to them."""
    embedding = cast(nn.Parameter, model.get_input_embeddings().weight)
    head = cast(nn.Parameter, model.get_output_embeddings().weight)
    return [embedding] if head is embedding else [embedding, head]


def make_room(model: Model, tokens: int, rows: Mapping[int, NewRow]) -> None:
    """For a tokenizer with this many tokens. The same arguments give the same weights on every rank."""
    size = vocabulary_size(model)
    if tokens > size:
        _resize(model, tokens)
    starts = {**dict.fromkeys(range(size, tokens), NewRow()), **rows}
    if not starts:
        return
    weights = token_weights(model)
    with gathered_for_editing(weights), torch.no_grad():
        for weight in weights:
            _start(weight, size, starts)


def _resize(model: Model, tokens: int) -> None:
    # Flan-T5's config claims a tie that its weights lack, and resizing would make that claim true.
    is_tied = len(token_weights(model)) == 1
    with nullcontext() if is_tied else patches.without_tying(model), torch.random.fork_rng(devices=[]):
        try:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        except NotImplementedError as error:
            raise InputError(
                f"The tokenizer has {tokens:,} tokens, but {type(model).__name__} has {vocabulary_size(model):,} and "
                "cannot grow. Drop new_tokens, and set add_missing_characters: false."
            ) from error


def _start(weight: Tensor, size: int, rows: Mapping[int, NewRow]) -> None:
    # A few thousand rows give the statistics, without a float32 copy of them all.
    sample = weight[: size : max(size // 4096, 1)].float()
    mean = sample.mean(0)
    spread = sample.std(0)
    for token, row in rows.items():
        known = [like for like in row.like if like < size]
        start = weight[known].float().mean(0) if known else mean
        if not row.is_copy:
            noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(token))
            start = (start + mean) / 2 + _NOISE * spread * noise.to(mean.device)
        weight[token] = start


def untrained(model: Model, tokens: Collection[int]) -> set[int]:
    """Those that pretraining never saw. It pushed all such rows of the head the same way, so each has a twin."""
    ids = sorted(tokens)
    if not ids:
        return set()
    head = token_weights(model)[-1]
    with gathered_for_editing([head]), torch.no_grad():
        own = nn.functional.normalize(head[ids].float(), dim=1)
        alike = torch.zeros(len(ids), dtype=torch.long, device=head.device)
        for part in head.split(8192):
            alike += (own @ nn.functional.normalize(part.float(), dim=1).T > _ALIKE).sum(1)
    # A row is like itself, unless it is zero.
    return {token for token, count in zip(ids, alike.tolist(), strict=True) if count != 1}


def thaw_token_weights(model: Model) -> None:
    """They train again, but only in the trained tokens' rows once ``mask_gradients`` has been called."""
    frozen = [weight for weight in token_weights(model) if not weight.requires_grad]
    names = [name for name, weight in model.named_parameters() if any(weight is own for own in frozen)]
    for weight in frozen:
        weight.requires_grad_(True)
    setattr(model, _THAWED, names)


def thawed_weights(model: nn.Module) -> list[str]:
    return getattr(base_model(model), _THAWED, [])


def note_trained_tokens(model: nn.Module, tokens: Sequence[int]) -> None:
    setattr(base_model(model), _TRAINED, list(tokens))


def trained_tokens(model: nn.Module) -> list[int]:
    """Those whose rows train although the others are frozen."""
    return getattr(base_model(model), _TRAINED, [])


def note_added_tokens(model: nn.Module, tokens: Collection[int]) -> None:
    setattr(base_model(model), _ADDED, sorted({*added_tokens(model), *tokens}))


def added_tokens(model: nn.Module) -> list[int]:
    """Those that ``prepare_data`` has given a script's model."""
    return getattr(base_model(model), _ADDED, [])


def mask_gradients(model: nn.Module) -> list[RemovableHandle]:
    """The frozen rows get no gradient, and so stay as they are if their weight has no decay."""
    handles = []
    for name in thawed_weights(model):
        weight = base_model(model).get_parameter(name)
        frozen = torch.ones(len(weight), 1, dtype=torch.bool)
        frozen[trained_tokens(model)] = False
        handles.append(weight.register_hook(partial(torch.masked_fill, mask=frozen.to(weight.device), value=0)))
    return handles
