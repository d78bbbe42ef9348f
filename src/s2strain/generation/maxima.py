"""The best tokens of each row. On a CPU, torch vectorises a search for the largest value, but not for its place."""

import torch
from torch import Tensor

_BLOCK = 128
# With fewer blocks than this for each wanted token, one plain search is quicker.
_FEWEST_BLOCKS = 8


def best_token(scores: Tensor) -> Tensor:
    """Of equal scores the first, as ``argmax`` has it."""
    if not _blocks_pay(scores, 1):
        return scores.max(-1).indices
    tokens = _tokens_of(_block_maxima(scores).argmax(1, keepdim=True), scores.shape[1])
    return tokens.gather(1, scores.gather(1, tokens).argmax(1, keepdim=True)).squeeze(1)


def best_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The scores and the tokens, as ``topk`` has them."""
    if not _blocks_pay(scores, count):
        return scores.topk(count)
    tokens = _tokens_of(_block_maxima(scores).topk(count).indices, scores.shape[1])
    best, places = scores.gather(1, tokens).topk(count)
    return best, tokens.gather(1, places)


def _blocks_pay(scores: Tensor, count: int) -> bool:
    return scores.is_cpu and scores.shape[1] >= count * _FEWEST_BLOCKS * _BLOCK


def _block_maxima(scores: Tensor) -> Tensor:
    blocks = scores.shape[1] // _BLOCK
    whole = scores[:, : blocks * _BLOCK]
    # A product may come transposed, and a reduction is quick only in the order of its memory.
    if scores.stride(1) > 1:
        return whole.T.unflatten(0, (blocks, _BLOCK)).amax(1).T
    return whole.unflatten(1, (blocks, _BLOCK)).amax(2)


def _tokens_of(blocks: Tensor, vocabulary: int) -> Tensor:
    """Those of each row's blocks, and then the last few, which fill no block."""
    within = (blocks.unsqueeze(2) * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    rest = torch.arange(vocabulary - vocabulary % _BLOCK, vocabulary)
    return torch.cat([within, rest.expand(len(blocks), -1)], 1)
