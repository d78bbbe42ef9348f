"""What a run settles when it begins, and keeps although no key says it."""

from dataclasses import dataclass, field
from pathlib import Path

from .keys import Settings, Values

ROW_RULES = 2
"""Numbers the way in which rows become tokens, so that a stored run can go on as it began.

Under 1, a cut answer keeps its end token and no other target gains one, any token passes for a language, and of a row
only its texts are read. Inherited generation options stand, and of equal scores the earliest wins.
"""


class RunChoices(Settings):
    """
    Args:
        metrics: Those that suited the data, if the config named none.
        generation_limit: What its longest targets needed, if the config set no length.
        has_own_tokenizer: Its tokenizer is no longer the starting model's.
        trained_tokens: Their embeddings train although the others are frozen.
    """

    row_rules: int = ROW_RULES
    metrics: list[str] | None = None
    generation_limit: int | None = None
    has_own_tokenizer: bool = False
    trained_tokens: list[int] | None = None


@dataclass(frozen=True)
class Inheritance:
    """What a job takes over from the run or study that it continues.

    Args:
        handed_on: The keys that the starting model gave it.
        choices: ``None`` if they are to be made again.
        tokenizer: The folder with the run's own.
    """

    handed_on: Values = field(default_factory=dict)
    choices: RunChoices | None = None
    tokenizer: Path | None = None
