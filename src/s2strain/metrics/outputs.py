"""Two signs of a broken model that a score does not name: empty outputs, and outputs of the wrong length."""

from collections.abc import Sequence

EMPTY = "gen_empty_ratio"
LENGTH = "gen_length_ratio"
OF_OUTPUTS = ("_gen_limit_ratio", f"_{EMPTY}", f"_{LENGTH}")
"""The ends of the keys that are no scores."""


def _size(text: str) -> int:
    return len("".join(text.split()))


def describe_outputs(predictions: Sequence[str], references: Sequence[str] | None) -> dict[str, float]:
    """Lengths are in characters without spaces. An output that should be empty, as for silence, is not counted."""
    if references is None or not any(references):
        return {EMPTY: sum(not text.strip() for text in predictions) / len(predictions)}
    sizes = [(_size(text), _size(reference)) for text, reference in zip(predictions, references, strict=True)]
    wanted = [(own, right) for own, right in sizes if right]
    return {
        EMPTY: sum(not own for own, _ in wanted) / len(predictions),
        LENGTH: sum(own for own, _ in wanted) / max(sum(right for _, right in wanted), 1),
    }
