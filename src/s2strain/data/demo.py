"""A task that t5-small learns in a minute: say a travel booking as a sentence. The rows are made up here."""

import random
from collections.abc import Iterator

from .columns import Example

_ROWS = {"train": 960, "validation": 64}
_NAMES = "Anna Ben Carla David Elena Frank Grace Hugo Iris James Kate Leo Maria Nina Oscar Paul Rosa Sam Tina Victor"
_CITIES = "Berlin Boston Cairo Dublin Geneva Lima Lisbon London Madrid Milan Oslo Paris Prague Rome Sydney Tokyo"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_VERBS = {"plane": "flies", "car": "drives", "ship": "sails", "train": "takes the train", "bus": "takes the bus"}


def demo_pairs(split: str) -> Iterator[Example] | None:
    return _pairs(split) if split in _ROWS else None


def _pairs(split: str) -> Iterator[Example]:
    rng = random.Random(split)
    for _ in range(_ROWS[split]):
        name, (start, end), way = rng.choice(_NAMES.split()), rng.sample(_CITIES.split(), 2), rng.choice(list(_VERBS))
        fields, sentence = [f"who: {name}", f"to: {end}", f"by: {way}"], f"{name} {_VERBS[way]}"
        if rng.random() < 0.6:
            fields.append(f"from: {start}")
            sentence += f" from {start}"
        sentence += f" to {end}"
        if rng.random() < 0.6:
            fields.append(f"day: {(day := rng.choice(_DAYS.split()))}")
            sentence += f" on {day}"
        yield Example(", ".join(fields), [f"{sentence}."])
