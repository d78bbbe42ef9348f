"""Generated sequences: their padding and their lengths."""

import numpy as np
import torch
from torch import Tensor

from .settings import GenerationSettings


def join_rows(parts: list[Tensor], pad_token_id: int) -> Tensor:
    width = max(part.shape[1] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1]), value=pad_token_id) for part in parts])


def pad_after_end(sequences: Tensor, settings: GenerationSettings, pad_token_id: int) -> Tensor:
    """Upstream's beam search fills with EOS when the padding token is 0, which would count towards lengths."""
    ends = torch.isin(sequences, torch.tensor(settings.eos_tokens, dtype=sequences.dtype, device=sequences.device))
    ends[:, : settings.prompt_tokens] = False
    return sequences.masked_fill(ends.cumsum(1) - ends.long() > 0, pad_token_id)


def generated_lengths(sequences: np.ndarray, settings: GenerationSettings, pad_token_id: int) -> np.ndarray:
    """Tokens that were generated for each row, its EOS included."""
    body = sequences[:, settings.prompt_tokens :]
    if body.shape[1] == 0:
        return np.zeros(len(body), dtype=int)
    ends = np.isin(body, settings.eos_tokens)
    last_real = ((body != pad_token_id) * np.arange(1, body.shape[1] + 1)).max(1)
    # Whisper's outputs have no EOS, and are padded with it.
    ended = ends.any(1) & (settings.hidden_prompt_tokens == 0)
    return np.where(ended, ends.argmax(1) + 1, last_real)


def without_spare_columns(ids: np.ndarray, pad_token_id: int, keep_one: bool) -> np.ndarray:
    """As wide as the longest row, so that the shape does not depend on the batches. ``keep_one`` if padding is EOS."""
    width = np.flatnonzero((ids != pad_token_id).any(0)).max(initial=0) + 1
    return ids[:, : width + int(keep_one)]
