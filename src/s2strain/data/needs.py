"""What corpora ask of a tokenizer."""

from collections import defaultdict
from collections.abc import Sequence

from ..config.model import TokenizerSettings
from ..vocabulary.spelling import Needs
from .survey import Survey


def needs_of(surveys: Sequence[Survey], settings: TokenizerSettings) -> Needs:
    tags = defaultdict(set)
    for survey in surveys:
        for tag, spacings in survey.tags.items():
            tags[tag].update(spacings)
    if not settings.add_missing_characters:
        return Needs(tags=tags, tokens=settings.new_tokens or ())
    characters = {character for survey in surveys for character in survey.characters}
    of_sources = {character for survey in surveys for character in survey.source_characters}
    return Needs(characters, of_sources, tags, settings.new_tokens or ())


def spelling_cure(settings: TokenizerSettings, obstacle: str | None, is_training: bool) -> str:
    """What to do about targets that the tokenizer still does not give back."""
    if obstacle is not None:
        return f"add_missing_characters cannot add any {obstacle}."
    if not settings.add_missing_characters:
        return "add_missing_characters adds those of the training targets."
    if is_training:
        return "add_missing_characters cannot mend that in this tokenizer."
    return "add_missing_characters adds only what the training targets have, and what this tokenizer can take."
