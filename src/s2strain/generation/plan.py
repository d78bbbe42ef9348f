"""What ``model.generate`` would do with some options, and whether the fast decoder can do the same."""

import copy
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutput

from ..models import NotApplicable
from ..models.base import Model, token_ids
from ..upstream.patches import with_generation_config
from .search import SearchConfig
from .settings import GenerationSettings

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
class GenerationPlan:
    search: SearchConfig
    processors: LogitsProcessorList
    config: GenerationConfig


def plan_generation(model: Model, settings: GenerationSettings, device: torch.device) -> GenerationPlan:
    """Let ``generate`` merge and check the options and build its processors, and stop it before it decodes."""
    known, own = vars(GenerationConfig()), copy.copy(settings.config)
    given = {name: value for name, value in settings.options.items() if name != "synced_gpus"}
    unknown = [name for name, value in given.items() if name not in known and value not in (None, False)]
    if unknown:
        raise NotApplicable(f"it does not know the option {unknown[0]}")
    if (mode := own.get_generation_mode().value) not in ("greedy_search", "beam_search"):
        raise NotApplicable(f"it does greedy and beam search, and this is {mode.replace('_', ' ')}")
    for name in ("cache_implementation", "token_healing", "low_memory"):
        if getattr(own, name, None) not in (None, False, "dynamic", "static"):
            raise NotApplicable(f"it does not know the option {name}")
    own.cache_implementation = None

    def intercept(
        model: Model,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **_: object,
    ) -> tuple[list[int], LogitsProcessorList, StoppingCriteriaList, GenerationConfig]:
        return input_ids[0].tolist(), logits_processor, stopping_criteria, generation_config

    source = torch.ones(1, 1, dtype=torch.long, device=device)
    encoded = BaseModelOutput(last_hidden_state=torch.zeros(1, 1, model.config.d_model, device=device))
    with warnings.catch_warnings(), with_generation_config(model, own):
        warnings.filterwarnings("ignore", message="You are calling .generate")
        prompt, processors, criteria, config = model.generate(
            input_ids=source, attention_mask=source, encoder_outputs=encoded, custom_generate=intercept
        )
    for part in (*processors, *criteria):
        if type(part).__name__ not in _PROCESSORS | _STOPPING_CRITERIA:
            raise NotApplicable(f"it does not know {type(part).__name__}")
    eos = token_ids(config.eos_token_id)
    search = SearchConfig(
        prompt=tuple(prompt),
        max_length=config.max_length,
        eos_tokens=eos,
        pad_token=(*token_ids(config.pad_token_id), *eos, 0)[0],
        beams=config.num_beams,
        returned=config.num_return_sequences,
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
    )
    return GenerationPlan(search, processors, config)
