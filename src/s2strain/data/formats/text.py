"""A source for the encoder, and a target for the decoder."""

from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedConfig

from ...config.data import MIDDLE
from ...errors import InputError
from ...models.target_end import target_end
from ...types import IGNORED
from ..example import Example
from ..row_format import Cells, RowFormat, Tally
from ..token_ids import encode


@dataclass
class TextFormat(RowFormat):
    """``config`` is the model's, which knows its end token."""

    config: PreTrainedConfig | None = None

    @cached_property
    def _missing_end(self) -> list[int]:
        end = target_end(self.tokenizer, self.config)
        return [] if end.is_appended or self.options.row_rules == 1 else [end.token]

    @property
    def identity(self) -> object:
        return super().identity, self._missing_end

    def check(self, example: Example) -> None:
        if example.turns is not None and len(example.turns) > 1:
            raise InputError(
                f"{example.where}: a row with a system message or several turns needs a decoder-only model. "
                "source_template can join its columns into one source."
            )
        if example.tools or example.answer:
            raise InputError(f"{example.where}: a row with tools or reasoning needs a decoder-only model.")

    def prompts(self, examples: list[Example], tally: Tally) -> tuple[list[list[int]], list[int]]:
        """The ids, and the rows that were truncated."""
        for example in examples:
            self.check(example)
        sources = [self.options.prefix + example.source for example in examples]
        limit = self.options.max_source
        rows, truncated = encode(self.tokenizer, "text", sources, limit, self.options.truncation == MIDDLE)
        tally.unknown["source"].add(self.tokenizer, rows, sources)
        tally.counts[f"source(s) truncated to {limit} tokens"] += len(truncated)
        return rows, truncated

    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        sources = self.prompts(examples, tally)[0]
        targets = [example.references[0] for example in examples if example.references]
        if not targets:
            return {"input_ids": sources}
        limit = self.options.max_target
        labels, long = self._labels(targets, limit)
        tally.unknown["target"].add(self.tokenizer, labels, targets)
        # A test row without a target gives no loss, unless its labels must name the language.
        if not hasattr(self.tokenizer, "src_lang"):
            labels = [ids if text.strip() else [IGNORED] for ids, text in zip(labels, targets, strict=True)]
        if not self.options.skips_long:
            tally.counts[f"target(s) truncated to {limit} tokens"] += len(long)
            return {"input_ids": sources, "labels": labels}
        tally.counts[f"left out for a target over {limit:,} tokens"] += len(long)
        kept = sorted({*range(len(targets))} - {*long})
        return {"input_ids": [sources[row] for row in kept], "labels": [labels[row] for row in kept]}

    def target_ids(self, target: str) -> list[int]:
        return self.tokenizer(text_target=target, verbose=False)["input_ids"] + self._missing_end

    def _labels(self, targets: list[str], limit: int) -> tuple[list[list[int]], list[int]]:
        rows, long = encode(self.tokenizer, "text_target", targets, limit - len(self._missing_end))
        if self._missing_end:
            rows = [row + self._missing_end for row in rows]
        return rows, long
