"""What ``model.generate`` would do with some options, and whether our search can do the same."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
)
from transformers.modeling_outputs import BaseModelOutput

from ..errors import checking_input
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
    "WhisperTimeStampLogitsProcessor",
}
# These come last, and do not mind which token a score belongs to.
_WARPERS = {f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")}
_STOPPING_CRITERIA = {"MaxLengthCriteria", "EosTokenCriteria"}
_OPTIONS_OF_THE_LOOP = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate", "streamer"),
    *("assistant_model", "cache", "past_key_values", "token_healing", "low_memory", "stop_strings", "max_time"),
    "adapter_names",
)
_CACHES_THAT_CHANGE_NO_RESULT = (None, "dynamic", "static", "hybrid", "sliding_window")


@dataclass(frozen=True)
class GenerationPlan:
    search: SearchConfig
    processors: Sequence[LogitsProcessor]
    warpers: Sequence[LogitsProcessor]
    config: GenerationConfig


def config_for_search(settings: GenerationSettings) -> GenerationConfig:
    """Raises ``NotApplicable`` for options that need upstream's own loop."""
    config = copy.deepcopy(settings.config)
    for name in _OPTIONS_OF_THE_LOOP:
        if settings.options.get(name, getattr(config, name, None)) not in (None, False):
            raise NotApplicable(f"it does not know the option {name}")
    if config.cache_implementation not in _CACHES_THAT_CHANGE_NO_RESULT:
        raise NotApplicable("it does not know the option cache_implementation")
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "beam_search", "sample"):
        raise NotApplicable(f"it does greedy search, beam search and sampling, and this is {mode.replace('_', ' ')}")
    config.cache_implementation = None
    return config


def plan_from(
    prompt_width: int,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    scored: bool,
) -> GenerationPlan:
    """From what ``generate`` hands to its loop."""
    for part in (*processors, *criteria):
        if type(part).__name__ not in _PROCESSORS | _WARPERS | _STOPPING_CRITERIA:
            raise NotApplicable(f"it does not know {type(part).__name__}")
    if config.return_dict_in_generate or (config.do_sample and config.num_beams > 1):
        raise NotApplicable("it returns tokens alone, and samples without beams")
    eos = token_ids(config.eos_token_id)
    search = SearchConfig(
        prompt_width=prompt_width,
        max_length=config.max_length,
        eos_tokens=eos,
        pad_token=(*token_ids(config.pad_token_id), *eos, 0)[0],
        beams=config.num_beams,
        returned=config.num_return_sequences if config.num_beams > 1 else 1,
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
        top_k=config.top_k if config.do_sample else None,
        scored=scored,
    )
    before: list[LogitsProcessor] = []
    warpers: list[LogitsProcessor] = []
    for processor in processors:
        if warpers or type(processor).__name__ in _WARPERS:
            warpers.append(processor)
        elif isinstance(processor, RepetitionPenaltyLogitsProcessor):
            # Upstream's holds the padding of each row of the batch.
            before.append(RepetitionPenaltyLogitsProcessor(processor.penalty))
        else:
            before.append(processor)
    return GenerationPlan(search, before, warpers, config)


def plan_generation(model: Model, settings: GenerationSettings, device: torch.device) -> tuple[GenerationPlan, Tensor]:
    """For a text encoder-decoder, with its one prompt. Stops ``generate`` on a made-up row, before it decodes."""

    def intercept(
        model: Model,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **_: object,
    ) -> tuple[GenerationPlan, Tensor]:
        plan = plan_from(input_ids.shape[1], logits_processor, stopping_criteria, generation_config, settings.scored)
        return plan, input_ids[:1]

    source = torch.ones(1, 1, dtype=torch.long, device=device)
    encoded = BaseModelOutput(last_hidden_state=torch.zeros(1, 1, model.config.d_model, device=device))
    with warnings.catch_warnings(), with_generation_config(model, config_for_search(settings)), checking_input():
        warnings.filterwarnings("ignore", message="You are calling .generate")
        return model.generate(
            input_ids=source, attention_mask=source, encoder_outputs=encoded, custom_generate=intercept
        )
