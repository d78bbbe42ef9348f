"""A source for the encoder, and a target for the decoder."""

from ...errors import InputError
from ..columns import Example
from ..row_format import Cells, RowFormat, Tally
from ..token_ids import encode

_TOKENIZER_ARGUMENTS = {"source": "text", "target": "text_target"}


class TextFormat(RowFormat):
    def check(self, example: Example) -> None:
        if example.turns is not None and len(example.turns) > 1:
            raise InputError(
                f"{example.where}: a conversation with a system message or several turns needs a decoder-only model."
            )

    def prompts(self, examples: list[Example], tally: Tally) -> tuple[list[list[int]], list[int]]:
        """The ids, and the rows that were truncated."""
        for example in examples:
            self.check(example)
        sources = [self.options.prefix + example.source for example in examples]
        return self._encode("source", sources, self.options.max_source, tally)

    def columns(self, examples: list[Example], tally: Tally) -> Cells:
        columns = {"input_ids": self.prompts(examples, tally)[0]}
        targets = [example.references[0] for example in examples if example.references]
        if targets:
            columns["labels"] = self._encode("target", targets, self.options.max_target, tally)[0]
        return columns

    def _encode(self, side: str, texts: list[str], limit: int, tally: Tally) -> tuple[list[list[int]], list[int]]:
        rows, truncated = encode(self.tokenizer, _TOKENIZER_ARGUMENTS[side], texts, limit)
        tally.unknown[side].add(self.tokenizer, rows, texts)
        tally.counts[f"{side}(s) truncated to {limit} tokens"] += len(truncated)
        return rows, truncated
