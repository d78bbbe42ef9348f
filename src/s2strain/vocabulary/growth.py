"""All that a run's keys and rows do to its tokenizer, each said in one line."""

from collections.abc import Collection
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from ..config.model import TokenizerSettings
from ..escaping import printable
from ..logs import from_data, get_logger, warn
from ..models.decoding import frame_tokens
from ..models.token_rows import NewRow
from .files import become
from .languages import add_languages
from .spelling import Needs, make_spell, new_rows

_LISTED = 12


def possible_tags(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The added tokens that neither the tokenizer nor its template puts into a text."""
    frame = frame_tokens(tokenizer)
    template = str(tokenizer.chat_template or "")
    added = tokenizer.get_added_vocab().items()
    # Whisper's marks of time are its own too.
    is_whisper = "<|startoftranscript|>" in tokenizer.get_added_vocab()
    own = {token: number for token, number in added if number not in frame and token not in template}
    return {token: number for token, number in own.items() if not (is_whisper and token.startswith("<|"))}


@dataclass
class Growth:
    """Changes the tokenizer in place. ``rows`` says how each new token starts in the model."""

    tokenizer: PreTrainedTokenizerBase
    rows: dict[int, NewRow] = field(default_factory=dict)
    has_changed: bool = False

    def add_languages(self, settings: TokenizerSettings, in_use: Collection[str]) -> None:
        if not settings.new_languages:
            return
        added, rows = add_languages(self.tokenizer, settings.new_languages, in_use)
        self.rows |= rows
        self.has_changed = True
        for name, like, code in added:
            stand_in = "" if code == name else f" This tokenizer can have no new codes, so it goes by {code}."
            get_logger().info(printable(f"The new language {name} starts as a copy of {like}.{stand_in}"))

    def spell(self, needs: Needs) -> None:
        if self.tokenizer.clean_up_tokenization_spaces:
            # It would take the space out of French "oui !".
            self.tokenizer.clean_up_tokenization_spaces = False
            self.has_changed = True
        gained = make_spell(self.tokenizer, needs)
        self.rows |= gained.rows
        parts = []
        if gained.characters:
            parts.append(f"{len(gained.characters):,} character(s) that the rows need ({_listed(gained.characters)})")
        if gained.tokens:
            parts.append(f"{len(gained.tokens):,} new token(s)")
        if parts:
            switch = " add_missing_characters: false turns that off." if gained.characters else ""
            get_logger().info(f"The tokenizer gains {' and '.join(parts)}.{switch}")
        if gained.tags:
            get_logger().info(f"The targets have {_listed(gained.tags)}, which the tokenizer now keeps as text.")
        if gained.spelt_out:
            warn(
                f"new_tokens: as one token, this tokenizer would change the spaces beside {_listed(gained.spelt_out)}. "
                "So each is spelt with several."
            )
        self.has_changed = self.has_changed or bool(parts or gained.tags)

    def follow(self, teachers: PreTrainedTokenizerBase) -> None:
        """A teacher whose run has added tokens gives them to its student."""
        own = self.tokenizer.get_vocab()
        theirs = teachers.get_vocab()
        if not own.items() < theirs.items():
            return
        self.rows |= new_rows(self.tokenizer, teachers)
        become(self.tokenizer, teachers)
        self.has_changed = True
        get_logger().info(f"The tokenizer gains the {len(theirs) - len(own):,} token(s) that only the teacher has.")


def _listed(texts: list[str]) -> str:
    more = " ..." if len(texts) > _LISTED else ""
    return from_data(" ".join(map(repr, texts[:_LISTED])) + more)
