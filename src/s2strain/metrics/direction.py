"""Whether a metric should fall or rise."""

import re

_FALLING = ("loss", "perplexity", "wer", "cer", "ter", "gen_limit_ratio", "gen_empty_ratio")


def lower_is_better(key: str) -> bool:
    """``key`` may carry a prefix, as in ``eval_dev_wer``, and name an end of an interval."""
    key = re.sub("(_unseen)?(_low|_high)?$", "", key)
    return any(key == name or key.endswith(f"_{name}") for name in _FALLING)
