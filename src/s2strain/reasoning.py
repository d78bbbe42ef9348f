"""The block in which a chat model thinks before it answers."""

OPEN = "<think>"
CLOSE = "</think>"


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the answer. The opening tag may be missing, since some prompts end with it."""
    reasoning, found, answer = text.partition(CLOSE)
    is_mentioned = reasoning.endswith(" ") and answer.startswith(" ") and OPEN not in reasoning
    if not found or is_mentioned:
        return "", text
    return reasoning.strip().removeprefix(OPEN).strip(), answer.strip()
