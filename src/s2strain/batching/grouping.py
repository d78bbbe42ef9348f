"""Cut rows into batches of like source and target length.

The (source, target) plane is split again and again, along whichever length saves more padding, until each part is one
batch or so uniform that any cut will do. A sort on one length would leave the other free to vary. The number of parts
depends on the spread of the lengths and not on the number of rows, so the time grows about linearly.
"""

from dataclasses import dataclass

import numpy as np

# Relative noise on the sort keys, so that rows with lengths of their own also change neighbours between epochs.
JITTER = 0.008
# A part with less padding than this is not split further.
_UNIFORM = 0.01
# Parts with more batches than this are halved without a search for the best cut.
_SEARCHED_BATCHES = 48
_SOURCE, _TARGET, _SOURCE_KEY, _TARGET_KEY, _ROW = range(5)


@dataclass(frozen=True)
class Capacity:
    """What one batch holds: ``size`` rows, or ``size`` padded tokens."""

    size: int
    in_tokens: bool = False

    def rows(self, width: int) -> int:
        return max(self.size // max(width, 1), 1) if self.in_tokens else self.size

    def cuts(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Where each batch but the first begins, if they are filled in this order."""
        if not self.in_tokens:
            return np.arange(self.size, len(source), self.size)
        cuts = [0]
        while cuts[-1] < len(source):
            start = cuts[-1]
            window = slice(start, start + self.rows(int(source[start] + target[start])))
            cuts.append(start + int(_padded(source[window], target[window]).searchsorted(self.size, side="right")))
        return np.array(cuts[1:-1], dtype=np.int64)


def _padded(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Padded tokens of a batch of the first row, the first two rows, and so on."""
    return (np.maximum.accumulate(source) + np.maximum.accumulate(target)) * np.arange(1, len(source) + 1)


def _sort_keys(lengths: np.ndarray, rng: np.random.Generator, jitter: float) -> np.ndarray:
    """16-bit keys, long rows first. They get a radix sort, which is linear and breaks ties alike on every CPU."""
    keys = lengths.astype(np.float32)
    if jitter:
        keys *= 1 + np.float32(2 * jitter) * (rng.random(len(keys), dtype=np.float32) - np.float32(0.5))
    top = max(float(keys.max()), 1.0)
    return ((top - keys) * (2**15 / top)).astype(np.uint16)


def _sorted(part: list[np.ndarray], key: int) -> list[np.ndarray]:
    order = np.argsort(part[key], kind="stable")
    return [column[order] for column in part]


def _best_cut(part: list[np.ndarray], capacity: Capacity) -> tuple[int, int, list[np.ndarray]]:
    source = part[_SOURCE]
    target = part[_TARGET]
    cuts = capacity.cuts(source, target)
    costs = _padded(source, target)[cuts - 1] + _padded(source[::-1], target[::-1])[len(source) - cuts - 1]
    return int(costs.min()), int(cuts[costs.argmin()]), part


def group(
    source: np.ndarray, target: np.ndarray, capacity: Capacity, rng: np.random.Generator, jitter: float = JITTER
) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, roughly from long to short, and the bounds of the batches in them.

    Without jitter, the shapes of the batches are the same for every ``rng``.
    """
    order = rng.permutation(len(source)).astype(np.int32)
    if not jitter:
        order = order[np.argsort((source.astype(np.int64) << 32 | target)[order], kind="stable")]
    source = source[order]
    target = target[order]
    pending = [[source, target, _sort_keys(source, rng, jitter), _sort_keys(target, rng, jitter), order]]
    finished = []
    bounds = []
    done = 0
    while pending:
        part = pending.pop()
        count = len(part[_ROW])
        widths = int(part[_SOURCE].max()), int(part[_TARGET].max())
        rows = capacity.rows(sum(widths))
        padding = [widths[side] - part[side].sum() / count for side in (_SOURCE, _TARGET)]
        if count <= rows or sum(padding) <= _UNIFORM * sum(widths):
            finished.append(part[_ROW])
            bounds.append(np.arange(done, done + count, rows))
            done += count
            continue
        if count > _SEARCHED_BATCHES * rows:
            part = _sorted(part, _SOURCE_KEY if padding[_SOURCE] > padding[_TARGET] else _TARGET_KEY)
            cut = count // rows // 2 * rows
        else:
            choices = (_best_cut(_sorted(part, key), capacity) for key in (_SOURCE_KEY, _TARGET_KEY))
            _, cut, part = min(choices, key=lambda choice: choice[0])
        pending += [[column[cut:] for column in part], [column[:cut] for column in part]]
    return np.concatenate(finished), np.concatenate([*bounds, [done]])


def split_to_count(bounds: np.ndarray, count: int) -> np.ndarray:
    """Halve the batches with the most rows until there are ``count``, or each has one row."""
    count = min(count, bounds[-1])
    while len(bounds) - 1 < count:
        sizes = np.diff(bounds)
        missing = count - len(sizes)
        largest = np.argsort(-sizes, kind="stable")[:missing]
        bounds = np.union1d(bounds, bounds[largest] + sizes[largest] // 2)
    return bounds
