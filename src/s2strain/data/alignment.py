"""Where a corpus's sources and targets first slip out of line."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..escaping import printable
from .example import Example
from .fingerprints import plain
from .shifts import shifted_stretches
from .sources import RowSource
from .tokenised import usable_examples

_COMPARED_ROWS = 32


class Slip(NamedTuple):
    rows: int
    message: str


def find_slip(source: RowSource, rows: np.ndarray, keep_all: bool) -> Slip | None:
    """``rows`` are its fingerprints. The source is read again only if their lengths show a slip."""
    stretch = next(shifted_stretches(rows["source_size"], rows["target_size"]), None)
    if stretch is None:
        return None
    usable = usable_examples(source, keep_all, Counter())
    examples = list(islice(usable, stretch.start, stretch.start + _COMPARED_ROWS))
    if _follow_on(examples, stretch.shift):
        return None
    where = examples[0].where or f"{source.name}, row {stretch.start + 1:,}"
    return Slip(stretch.rows, printable(f"{stretch.describe(where)} Mend that, and check again."))


def _follow_on(examples: Sequence[Example], shift: int) -> bool:
    """In a dialogue, one row's answer is another's question, so its length fits for a good reason."""
    places = [place for place in range(len(examples)) if 0 <= place + shift < len(examples)]
    targets = [plain((example.references or [""])[0]) for example in examples]
    quoted = sum(targets[place + shift] in plain(examples[place].source) for place in places)
    return 2 * quoted > len(places)
