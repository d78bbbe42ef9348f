"""A task that t5-small learns in a minute: say a travel booking as a sentence. The rows are made up here."""

import random
from collections.abc import Iterator

from .example import Example

_ROWS = {"train": 960, "validation": 64}
_NAMES = "Anna Ben Carla David Elena Frank Grace Hugo Iris James Kate Leo Maria Nina Oscar Paul Rosa Sam Tina Victor"
_CITIES = "Berlin Boston Cairo Dublin Geneva Lima Lisbon London Madrid Milan Oslo Paris Prague Rome Sydney Tokyo"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_VERBS = {"plane": "flies", "car": "drives", "ship": "sails", "train": "takes the train", "bus": "takes the bus"}


def demo_examples(split: str) -> Iterator[Example] | None:
    return _examples(split) if split in _ROWS else None


def _examples(split: str) -> Iterator[Example]:
    rng = random.Random(split)
    for _ in range(_ROWS[split]):
        name = rng.choice(_NAMES.split())
        start, end = rng.sample(_CITIES.split(), 2)
        way = rng.choice(list(_VERBS))
        fields = [f"who: {name}", f"to: {end}", f"by: {way}"]
        sentence = f"{name} {_VERBS[way]}"
        if rng.random() < 0.6:
            fields.append(f"from: {start}")
            sentence += f" from {start}"
        sentence += f" to {end}"
        if rng.random() < 0.6:
            day = rng.choice(_DAYS.split())
            fields.append(f"day: {day}")
            sentence += f" on {day}"
        yield Example(", ".join(fields), [f"{sentence}."])
