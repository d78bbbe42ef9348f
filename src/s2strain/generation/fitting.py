"""Generation options and the training targets: what is only inherited gives way, and any other conflict is named."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..batching.targets import longest_target, prepared_rows, stored_rows, targets_of
from ..logs import LogOnce, get_logger
from ..models import adapter_for
from ..models.output_rules import BANS, Target, breaks, holds, rules_of, without_prompt
from ..types import Options
from ..upstream.internals import explicit_generation_options
from .settings import LIMIT_FOR_UNKNOWN_DATA, GenerationSettings
from .timestamps import follow_marks

_SHORTEST_LIMIT = 128
_LIMIT_STEP = 64
_OF_LENGTH = ("min_length", "min_new_tokens")
_SHARE_THAT_LOOKS_CUT = 0.05


def limit_for(longest: int) -> int:
    """With room for longer outputs. In coarse steps, so that a few more rows seldom change it."""
    return max(_SHORTEST_LIMIT, -(-longest * 5 // (4 * _LIMIT_STEP)) * _LIMIT_STEP)


def inherited_options(model: nn.Module) -> list[str]:
    """Those that are still as the model was loaded with. The others are the script's."""
    base = adapter_for(model).model
    own = explicit_generation_options(base.generation_config)
    if not base.name_or_path:
        return []
    with suppress(OSError, ValueError):
        stored = GenerationConfig.from_pretrained(base.name_or_path, local_files_only=True)
        return [name for name, value in own.items() if getattr(stored, name, None) == value]
    return []


def _targets(model: nn.Module, rows: Iterable[object]) -> Iterable[Target]:
    adapter = adapter_for(model)
    for target in targets_of(rows, adapter.decoder_only):
        yield target._replace(ids=without_prompt(target.ids, adapter.model.generation_config))


def fit(model: nn.Module, train: object, inherited: Collection[str], given: Collection[str]) -> bool:
    """Changes the model's generation config, for rows that we have tokenised. Returns whether it had to.

    Args:
        given: The options that the user has set over it.
    """
    inherited = [name for name in inherited if name not in given]
    has_given_way = _give_way(model, train, inherited)
    has_given_way |= follow_marks(adapter_for(model).model.generation_config, train, inherited, given)
    return _lengthen(model, train, inherited, given) or has_given_way


def _give_way(model: nn.Module, train: object, inherited: Collection[str]) -> bool:
    config = adapter_for(model).model.generation_config
    rules = [rule for rule in rules_of(config) if rule in inherited]
    changes = _lift_bans(model, train, [rule for rule in rules if rule in BANS])
    sample = list(_targets(model, prepared_rows(train, sampled=True)))
    others = [rule for rule in rules if rule not in BANS]
    dropped = [rule for rule in others if 2 * sum(breaks(target, config, rule) for target in sample) > len(sample)]
    if not set(_OF_LENGTH).isdisjoint(dropped):
        # It is there to favour the lengths that the base model was trained on.
        dropped += [name for name in ("length_penalty",) if name in inherited]
    if (config.num_beams or 1) > 1 and config.early_stopping is True and "early_stopping" in inherited:
        # It ends a search when enough beams have ended, although the best may not have.
        dropped.append("early_stopping")
    for name in dropped:
        changes.append(f"{name} {getattr(config, name)} is dropped")
        setattr(config, name, None)
    if changes:
        listed = "; ".join(changes)
        get_logger().info(f"The model's own generation options give way to the training targets: {listed}.")
    return bool(changes)


def _lift_bans(model: nn.Module, train: object, rules: list[str]) -> list[str]:
    config = adapter_for(model).model.generation_config
    bans = {rule: getattr(config, rule) for rule in rules}
    # Marian's only one, which is not worth a pass over the rows.
    if bans in ({}, {"bad_words_ids": [[config.pad_token_id]]}):
        return []
    used: set[int] = set()
    first: set[int] = set()
    words = list(bans.get("bad_words_ids", ()))
    for target in _targets(model, prepared_rows(train, sampled=False)):
        used.update(target.ids)
        first.update(target.ids[:1])
        words = [word for word in words if not holds(target.ids[:-1], word)]
    kept = {
        "suppress_tokens": [token for token in bans.get("suppress_tokens", ()) if token not in used],
        "begin_suppress_tokens": [token for token in bans.get("begin_suppress_tokens", ()) if token not in first],
        "bad_words_ids": words,
    }
    lifted = {rule: len(listed) - len(kept[rule]) for rule, listed in bans.items() if len(kept[rule]) < len(listed)}
    vars(config).update({rule: kept[rule] or None for rule in lifted})
    return [f"{rule} loses the {count} that they use" for rule, count in lifted.items()]


def _lengthen(model: nn.Module, train: object, inherited: Collection[str], given: Collection[str]) -> bool:
    base = adapter_for(model).model
    names = ("max_length", "max_new_tokens")
    if any(name in given or (getattr(base.generation_config, name) and name not in inherited) for name in names):
        return False
    settings = GenerationSettings.resolve(model)
    longest = longest_target(train)
    limit = min(limit_for(longest), settings.most_new_tokens(model))
    if min(longest, limit) <= (settings.limit or LIMIT_FOR_UNKNOWN_DATA):
        return False
    vars(base.generation_config).update(max_length=None, max_new_tokens=limit)
    get_logger().info(f"The longest target has {longest:,} tokens, so outputs may have up to {limit:,}.")
    return True


def name_conflicts(
    model: nn.Module, train: object, layers: Sequence[Options], tokenizer: PreTrainedTokenizerBase, log: LogOnce
) -> None:
    """For a script's own rows, with which results stay stock's."""
    sample = [target for target in _targets(model, stored_rows(train, sampled=True)) if target.ids]
    if not sample or not log.is_new("targets and generation"):
        return
    settings = GenerationSettings.resolve(model, *layers)
    config = settings.config
    found = []
    for rule in rules_of(config):
        count = sum(breaks(target, config, rule) for target in sample)
        is_language = rule == "forced_bos_token_id" and hasattr(tokenizer, "src_lang")
        if count > (0 if rule in BANS else len(sample) / 2) and not is_language and rule != "repetition_penalty":
            found.append(f"{count} are forbidden by {rule}, which you can unset in the model's generation_config")
    unended = sum(set(settings.eos_tokens).isdisjoint(target.ids) for target in sample)
    if 2 * unended > len(sample):
        found.append(f"{unended} have no end token, so outputs will run on unless the collator adds it")
    longest, count = max(Counter(len(target.ids) for target in sample).items())
    if longest >= _LIMIT_STEP and max(3, _SHARE_THAT_LOOKS_CUT * len(sample)) < count < len(sample) / 2:
        found.append(f"{count} seem to be cut to {longest} tokens, which teaches the model to stop there")
    if found:
        log.warn(f"Of {len(sample)} sampled training targets, {'; '.join(found)}.")
