"""Which columns of each row the loss depends on."""

import operator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..types import IGNORED, Inputs
from ..upstream.internals import changes_in_place

_DECIDING = ("attention_mask", "labels")


@dataclass(frozen=True)
class Runs:
    """For each row, ``lengths`` columns from ``starts`` on, of ``width`` in all."""

    starts: np.ndarray
    lengths: np.ndarray
    width: int

    @property
    def offsets(self) -> np.ndarray:
        """Where each row begins once they lie end to end."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def positions(self) -> np.ndarray:
        """Of each token, within its run."""
        return np.arange(self.lengths.sum()) - np.repeat(self.offsets, self.lengths)

    @property
    def places(self) -> np.ndarray:
        """Of each token, in the flattened batch."""
        return self.positions + np.repeat(np.arange(len(self.starts)) * self.width + self.starts, self.lengths)


@dataclass(frozen=True)
class Extents:
    """
    Args:
        source: The encoder's tokens; ``None`` for a decoder-only model.
        target: The decoder's.
        predicts: For each row and column, whether a label is predicted there.
    """

    source: Runs | None
    target: Runs
    predicts: np.ndarray

    @property
    def padding(self) -> float:
        """The share of the batch that is left out."""
        sides = [self.target] if self.source is None else [self.source, self.target]
        return 1 - sum(int(side.lengths.sum()) for side in sides) / sum(len(side.starts) * side.width for side in sides)


class KnownExtents:
    """As they were found before a batch left the host, with what shows that it has not changed since."""

    def __init__(self, extents: Extents | None, inputs: Inputs) -> None:
        self.extents = extents
        # Held, so that no other tensor can take their place in memory.
        self._tensors = [inputs.get(name) for name in _DECIDING]
        self._versions = _versions(self._tensors)

    def describe(self, inputs: Inputs) -> bool:
        tensors = [inputs.get(name) for name in _DECIDING]
        return all(map(operator.is_, tensors, self._tensors)) and _versions(tensors) == self._versions


def _versions(tensors: list[object]) -> list[int]:
    return [changes_in_place(tensor) for tensor in tensors if isinstance(tensor, Tensor)]


def has_plain_shapes(inputs: Inputs, decoder_only: bool) -> bool:
    ids, mask, labels = (inputs.get(name) for name in ("input_ids", "attention_mask", "labels"))
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor)) or ids.ndim != 2 or labels.ndim != 2:
        return False
    fits = labels.shape == ids.shape if decoder_only else len(labels) == len(ids)
    return fits and (mask is None or getattr(mask, "shape", None) == ids.shape)


def extents_of(inputs: Inputs, decoder_only: bool) -> Extents | None:
    """Reads the labels and the mask. ``None`` unless each row's real tokens are one run, and some have labels."""
    if not has_plain_shapes(inputs, decoder_only):
        return None
    mask = inputs.get("attention_mask")
    real = np.ones(inputs["input_ids"].shape, bool) if mask is None else mask.cpu().numpy()
    if not np.isin(real, (0, 1)).all():
        return None
    real = real.astype(bool)
    predicts = inputs["labels"].cpu().numpy() != IGNORED
    if decoder_only:
        predicts = np.pad(predicts[:, 1:], ((0, 0), (0, 1)))
    has_labels = predicts.any(1)
    starts = real.argmax(1)
    counts = real.sum(1)
    is_one_run = (counts > 0) & (_ends(real) - starts == counts)
    if not has_labels.any() or not is_one_run[has_labels].all():
        return None
    if not decoder_only:
        # A decoder has no mask, so it reads all that comes before a label.
        target = Runs(np.zeros_like(starts), _ends(predicts) * has_labels, predicts.shape[1])
        return Extents(Runs(starts, counts * has_labels, real.shape[1]), target, predicts)
    if (predicts & ~real).any():
        return None
    return Extents(None, Runs(starts, (_ends(predicts) - starts) * has_labels, real.shape[1]), predicts)


def _ends(marks: np.ndarray) -> np.ndarray:
    return marks.shape[1] - marks[:, ::-1].argmax(1)
