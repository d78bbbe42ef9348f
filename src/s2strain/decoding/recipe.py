"""What ``model.generate`` would do with some options, and whether the fast decoder can do the same."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from .. import _compat
from .search import Rules


class NotApplicable(Exception):
    """A fast path cannot promise the ordinary path's answer. The message says why."""


# Each treats a row on its own, and so does not mind rows leaving the batch.
_PROCESSORS = {
    "ExponentialDecayLengthPenalty",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
    "SuppressTokensLogitsProcessor",
}
_STOPPING_CRITERIA = {"MaxLengthCriteria", "EosTokenCriteria"}


@dataclass(frozen=True)
class Recipe:
    rules: Rules
    processors: Any
    config: Any


def read_recipe(model: Any, options: Mapping[str, Any], device: torch.device) -> Recipe:
    """Let ``generate`` merge and check the options and build its processors, and stop it before it decodes."""
    known = vars(GenerationConfig())
    if unknown := [name for name, value in options.items() if name not in known and value not in (None, False)]:
        raise NotApplicable(f"it does not know the option {unknown[0]}")
    mode = model.generation_config.get_generation_mode().value
    if mode not in ("greedy_search", "beam_search"):
        raise NotApplicable(f"it does greedy and beam search, and this is {mode.replace('_', ' ')}")
    for name in ("cache_implementation", "token_healing", "low_memory"):
        if getattr(model.generation_config, name, None) not in (None, False, "dynamic", "static"):
            raise NotApplicable(f"it does not know the option {name}")

    def intercept(
        model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any
    ) -> Any:
        return input_ids[0].tolist(), logits_processor, stopping_criteria, generation_config

    source = torch.ones(1, 1, dtype=torch.long, device=device)
    encoded = BaseModelOutput(last_hidden_state=torch.zeros(1, 1, model.config.d_model, device=device))
    with warnings.catch_warnings(), _compat.shadow(model.generation_config, cache_implementation=None):
        warnings.filterwarnings("ignore", message="You are calling .generate")
        prompt, processors, criteria, config = model.generate(
            input_ids=source, attention_mask=source, encoder_outputs=encoded, custom_generate=intercept
        )
    for part in (*processors, *criteria):
        if type(part).__name__ not in _PROCESSORS | _STOPPING_CRITERIA:
            raise NotApplicable(f"it does not know {type(part).__name__}")
    eos = token_ids(config.eos_token_id)
    rules = Rules(
        prompt=tuple(prompt),
        max_length=config.max_length,
        eos_tokens=eos,
        pad_token=(*token_ids(config.pad_token_id), *eos, 0)[0],
        beams=config.num_beams,
        returned=config.num_return_sequences,
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
    )
    return Recipe(rules, processors, config)


def token_ids(setting: Any) -> tuple[int, ...]:
    """A setting that may be ``None``, one id or several."""
    return () if setting is None else tuple(torch.as_tensor(setting).flatten().tolist())
