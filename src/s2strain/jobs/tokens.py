"""A job's tokenizer, grown for its training rows, and the tokens whose rows must train."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from ..batching.targets import used_tokens
from ..config.job import SPLITS, JobConfig
from ..data.needs import needs_of
from ..data.survey import Survey
from ..errors import InputError
from ..logs import warn
from ..models.assembly import TokenPlan, teacher_parts
from ..models.kinds import Kind
from ..models.loading import ModelSpec
from ..models.token_rows import NewRow
from ..models.wrappers import tokenizer_of
from ..vocabulary.growth import Growth, possible_tags


@dataclass(frozen=True)
class JobTokens:
    """
    Args:
        new: As ``TokenPlan`` has them.
        foreign: Tokens that somebody added to the model's own, and may not have trained.
        obstacle: Why the tokenizer could not gain what the rows need.
    """

    has_changed: bool = False
    new: Mapping[int, NewRow] = field(default_factory=dict)
    foreign: frozenset[int] = frozenset()
    obstacle: str | None = None

    def plan(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, size: int, train: object) -> TokenPlan:
        """``size`` is the model's vocabulary's."""
        if not spec.trains_a_part:
            return TokenPlan(self.new)
        used = used_tokens(train)
        beyond = {token for token in used if token >= size}
        added = used.intersection(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}
        return TokenPlan(self.new, sorted({*self.new, *beyond, *(self.foreign & used)}), sorted(added))


def tokens_to_look_for(config: JobConfig, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return sorted({*possible_tags(tokenizer), *(config.model.new_tokens or ())})


def add_new_languages(config: JobConfig, growth: Growth) -> None:
    prompts = [own.prompt for split in SPLITS for own in config.corpora(split).values()]
    names = {name for own in prompts for name in (own.source_lang, own.target_lang) if name}
    growth.add_languages(config.model, names)


def grow(config: JobConfig, spec: ModelSpec, kind: Kind, growth: Growth, surveys: list[Survey]) -> JobTokens:
    """For a run that begins. ``surveys`` are of its training corpora."""
    tokenizer = growth.tokenizer
    foreign = frozenset(token for token in possible_tags(tokenizer).values() if token >= tokenizer.vocab_size)
    settings = config.model
    obstacle = _obstacle(config, spec)
    if obstacle is not None:
        if settings.new_tokens or growth.rows:
            raise InputError(f"There can be no new tokens or languages {obstacle}. Drop them.")
        if spec.teacher:
            growth.follow(tokenizer_of(teacher_parts(spec.teacher, spec)[2]))
    elif kind is Kind.SPEECH:
        if settings.new_tokens:
            warn("Whisper would take new tokens for marks of time, so new_tokens are spelt with its own.")
    else:
        growth.spell(needs_of(surveys, settings))
    has_template = bool(settings.chat_template or settings.chat_template_kwargs)
    return JobTokens(growth.has_changed or has_template, growth.rows, foreign, obstacle)


def _obstacle(config: JobConfig, spec: ModelSpec) -> str | None:
    if spec.teacher:
        return "with a teacher, whose vocabulary the model must share"
    is_sharded = config.values.get("fsdp") or config.values.get("deepspeed")
    if is_sharded and (spec.freeze_embeds or spec.freeze_encoder) and spec.lora_r is None:
        return "with frozen embeddings under FSDP or DeepSpeed, which train a weight whole or not at all"
    return None
