"""Where one system does worst: which rows, and at which lengths."""

from collections.abc import Sequence

import numpy as np

from .bootstrap import RowStatistics
from .comparison import LengthBand
from .scorers import UnicodeWords

_BANDS = 5
_LEAST_ROWS_IN_A_BAND = 5


def worst_rows(statistics: RowStatistics, key: str, sign: int, count: int) -> list[tuple[int, float]]:
    """Each with what it does to the score. A row's own BLEU is too often 0 to rank by.

    ``sign`` is -1 if lower is better.
    """
    if len(statistics.rows) < 2:
        return []
    totals = statistics.rows.sum(0)
    score = statistics.scores[key]
    effects = np.array([score - statistics.scores_of(totals - row)[key] for row in statistics.rows])
    harm = -sign * effects
    rows = np.argsort(-harm, kind="stable")[:count].tolist()
    return [(row, float(effects[row])) for row in rows if harm[row] > 1e-9]


def by_length(metrics: Sequence[RowStatistics], texts: Sequence[str]) -> list[LengthBand]:
    """In bands of about equally many rows, by the words of ``texts``."""
    words = np.array([len(UnicodeWords(None).tokenize(text)) for text in texts])
    count = min(_BANDS, len(words) // _LEAST_ROWS_IN_A_BAND)
    ends = np.unique(np.quantile(words, np.arange(1, count + 1) / max(count, 1), method="lower"))
    if len(ends) < 2:
        return []
    bands = []
    places = np.searchsorted(ends, words)
    for place, end in enumerate(ends.tolist()):
        rows = places == place
        scores = {key: score for metric in metrics for key, score in metric.of_rows(rows).scores.items()}
        bands.append(LengthBand(int(words[rows].min()), int(end), int(rows.sum()), scores))
    return bands
