"""What a model would score that had learnt its targets by heart."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import GenerationConfig

from ..escaping import printable
from ..logs import from_data, get_logger, warn, without_marks
from ..metrics.from_config import ConfigMetrics
from ..models.answer_layout import shared_start
from ..models.decoding import TextDecoder
from ..models.output_rules import Target, breaks, holds, rules_of
from ..reasoning import split_reasoning
from ..transcripts import SILENCE
from ..vocabulary.probes import is_same_text
from .row_format import RowFormat

_SHOWN = 30
_METRIC_NAMES = {"bleu": "BLEU", "chrf": "chrF", "rougeL": "ROUGE-L", "ter": "TER", "wer": "WER", "cer": "CER"}
# Labels say which token comes first, and a penalty makes a target only less likely.
_NOT_SIMULATED = ("forced_bos_token_id", "repetition_penalty")


@dataclass(frozen=True)
class _Cause:
    what: str
    cure: str


@dataclass
class Ceiling:
    """
    Args:
        spelling_cure: What to do about text that the tokenizer does not give back.
        cut_at: The length at which training cuts its targets, if it does.
        limit: The most tokens that are generated.
    """

    row_format: RowFormat
    spelling_cure: str
    cut_at: int | None = None
    limit: int | None = None
    config: GenerationConfig | None = None

    @cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self.row_format.tokenizer, self.config)

    def report(self, targets: Sequence[str], metrics: ConfigMetrics, name: str) -> None:
        """Says nothing if all of them come back."""
        found = self._loss(targets, metrics, name)
        if found is not None:
            line, is_perfect = found
            (get_logger().info if is_perfect else warn)(line)

    def describe(self, targets: Sequence[str], metrics: ConfigMetrics, name: str) -> str:
        found = self._loss(targets, metrics, name)
        if found is not None:
            return without_marks(found[0])
        wanted = [text for text in map(self._as_scored, targets) if text]
        return f"{_would_score(*metrics.quick_score(wanted, wanted))}."

    def _loss(self, targets: Sequence[str], metrics: ConfigMetrics, name: str) -> tuple[str, bool] | None:
        """A line about what does not come back, and whether the score is perfect all the same."""
        wanted = [text for text in map(self._as_scored, targets) if text]
        outcomes = [self._outcome(text) for text in targets if self._as_scored(text)]
        causes = Counter(cause for _, cause in outcomes if cause is not None)
        if not causes:
            return None
        cause, count = causes.most_common(1)[0]
        row = next(row for row, (_, own) in enumerate(outcomes) if own == cause)
        best = _would_score(*metrics.quick_score([text for text, _ in outcomes], wanted))
        is_perfect = best == _would_score(*metrics.quick_score(wanted, wanted))
        line = (
            f"{best}{', but' if is_perfect else ':'} {count:,} of {len(wanted):,} sampled targets of {name} "
            f"{cause.what}. For example, {from_data(_difference(wanted[row], outcomes[row][0]))}. {cause.cure}"
        )
        return printable(line), is_perfect

    def _as_scored(self, target: str) -> str:
        if target == SILENCE:
            return ""
        return split_reasoning(target)[1].strip() if self.row_format.tokenizer.chat_template else target.strip()

    def _outcome(self, target: str) -> tuple[str, _Cause | None]:
        """The best that can come out, and the first reason why it is not the target."""
        text = self._as_scored(target)
        cause = None
        for ids, own in self._stages(self.row_format.target_ids(target)):
            text = self._decoder.texts([ids])[0]
            if cause is None and not is_same_text(text, self._as_scored(target)):
                cause = own
        return text, cause

    def _stages(self, ids: list[int]) -> Iterator[tuple[list[int], _Cause]]:
        yield ids, _Cause("have text that the tokenizer does not give back", self.spelling_cure)
        if self.cut_at is not None and len(ids) > self.cut_at:
            ids = ids[: self.cut_at - 1] + ids[-1:]
            yield ids, _Cause(f"are cut to {self.cut_at} tokens", "Raise max_target_length, or drop that key.")
        config = self.config or GenerationConfig()
        for rule in rules_of(config):
            if rule not in _NOT_SIMULATED and breaks(Target(ids), config, rule):
                ids = _obeying(ids, config, rule)
                yield ids, _Cause(f"are forbidden by {rule}", f"To allow them, turn {rule} off in generation_config.")
        if self.limit is not None and len(ids) > self.limit:
            cure = "generation_max_length sets that, within the model's positions."
            yield ids[: self.limit], _Cause(f"are longer than the {self.limit} tokens that are generated", cure)


def _would_score(key: str, score: float) -> str:
    return f"A perfect model would score {_METRIC_NAMES.get(key, key)} {score:.1f}"


def _obeying(ids: list[int], config: GenerationConfig, rule: str) -> list[int]:
    """A forbidden token is left out, and a text that must go on repeats itself."""
    value = getattr(config, rule)
    *body, end = ids
    if rule in ("min_length", "min_new_tokens"):
        return [*(body * value)[:value], end]
    if rule == "begin_suppress_tokens":
        return [*body[1:], end]
    kept: list[int] = []
    seen = set()
    for token in body:
        if rule == "suppress_tokens":
            is_forbidden = token in value
        elif rule == "bad_words_ids":
            is_forbidden = any(holds([*kept, token][-len(word) :], word) for word in value)
        else:
            last = tuple([*kept[-value:], token][-value:])
            is_forbidden = last in seen
            seen.add(last)
        if not is_forbidden:
            kept.append(token)
    return [*kept, end]


def _difference(wanted: str, found: str) -> str:
    start = max(len(shared_start(wanted, found)) - _SHOWN, 0)

    def part(text: str) -> str:
        end = start + 2 * _SHOWN
        return repr(f"{'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))}")

    return f"{part(wanted)} would come out as {part(found)}"
