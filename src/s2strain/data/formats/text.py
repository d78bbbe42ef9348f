"""A source for the encoder, and a target for the decoder."""

from ...errors import InputError
from ..columns import Example
from ..row_format import Cells, RowFormat, Tally
from ..token_ids import encode


class TextFormat(RowFormat):
    def check(self, pair: Example) -> None:
        if pair.turns is not None and len(pair.turns) > 1:
            raise InputError(
                f"{pair.where}: a conversation with a system message or several turns needs a decoder-only model."
            )

    def prompts(self, pairs: list[Example], tally: Tally) -> tuple[list[list[int]], list[int]]:
        """The ids, and the rows that were truncated."""
        for pair in pairs:
            self.check(pair)
        return self._encode(
            "source", [self.options.prefix + pair.source for pair in pairs], self.options.max_source, tally
        )

    def columns(self, pairs: list[Example], tally: Tally) -> Cells:
        columns = {"input_ids": self.prompts(pairs, tally)[0]}
        if targets := [pair.references[0] for pair in pairs if pair.references]:
            columns["labels"] = self._encode("target", targets, self.options.max_target, tally)[0]
        return columns

    def _encode(self, side: str, texts: list[str], limit: int, tally: Tally) -> tuple[list[list[int]], list[int]]:
        rows, truncated = encode(self.tokenizer, "text" if side == "source" else "text_target", texts, limit)
        tally.unknown[side].add(self.tokenizer, rows, texts)
        tally.counts[f"{side}(s) truncated to {limit} tokens"] += len(truncated)
        return rows, truncated
