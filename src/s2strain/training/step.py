"""How much each micro-batch weighs in its optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..backends import Backend
from ..batching.collate import BatchStats
from ..packing.extents import KnownExtents
from ..types import Inputs

T = TypeVar("T")
ItemCount = Tensor | int | None
"""Upstream's ``num_items_in_batch``."""
# The collective adds integers, so step weights travel in these fractions of 1.
_WEIGHT_UNIT = 2**20


class MicroBatch(NamedTuple):
    inputs: Inputs
    stats: BatchStats
    is_filler: bool
    step_weight: float = 1.0
    """Its target tokens over those of the sampler's average batch."""
    corpus_tokens: Sequence[int] = ()
    """In a mixture, its real tokens from each corpus."""
    extents: KnownExtents | None = None


class StepTotals:
    """Sums over all ranks, from the one collective of a step. On XLA they stay on the device until a log reads them."""

    _FIELDS = (*BatchStats._fields, "batches", "stream_checksum", "step_weight", "stop_requested")

    def __init__(self, values: Tensor) -> None:
        self._values = values

    @classmethod
    def gather(cls, batches: list[MicroBatch], stream_checksum: int, stop: bool, backend: Backend) -> "StepTotals":
        weight = round(_WEIGHT_UNIT * sum(batch.step_weight for batch in batches))
        corpora = map(sum, zip(*(batch.corpus_tokens for batch in batches), strict=True))
        return cls(backend.sum_counts([*real_stats(batches), len(batches), stream_checksum, weight, stop, *corpora]))

    def __add__(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(self._values + other._values)

    def _get(self, name: str) -> Tensor:
        return self._values[self._FIELDS.index(name)]

    @property
    def on_host(self) -> bool:
        return self._values.device.type == "cpu"

    def read(self) -> "StepTotals":
        return StepTotals(self._values.cpu())

    @property
    def global_loss_terms(self) -> int | Tensor:
        terms = self._get("loss_terms")
        return int(terms) if self.on_host else terms

    @property
    def mean_step_weight(self) -> Tensor:
        return self._get("step_weight") / self._get("batches") / _WEIGHT_UNIT

    # These wait for the device, so ``read`` once first.

    @property
    def stats(self) -> BatchStats:
        return BatchStats(*self._values.tolist()[: len(BatchStats._fields)])

    @property
    def corpus_tokens(self) -> list[int]:
        return self._values.tolist()[len(self._FIELDS) :]

    @property
    def batches(self) -> int:
        return int(self._get("batches"))

    @property
    def stream_checksum(self) -> int:
        return int(self._get("stream_checksum"))

    @property
    def stop_requested(self) -> bool:
        return bool(self._get("stop_requested"))


def real_stats(batches: list[MicroBatch]) -> BatchStats:
    return BatchStats.total(batch.stats for batch in batches if not batch.is_filler)


@dataclass
class OptimizerStep:
    """One optimizer step on one rank.

    Args:
        loss_terms: What the step's loss is a mean over: the real target tokens of all its micro-batches and ranks.
        ranks: How many ranks ``loss_terms`` covers. Their gradients get averaged, so each is scaled up by this.
        num_items: ``loss_terms`` on the device, as upstream's hooks expect it.
        step_weight: Scales the gradient. Sorting makes steps of few tokens, whose noisy means cost quality at full
            weight. ``None`` if all steps count alike.
        trainer_weighs: The trainer's own ``training_step`` is running, and will weigh what ``compute_loss`` returns.
        labels_as_counted: No subclass can have changed the labels since they were counted.
    """

    batches: list[MicroBatch]
    totals: StepTotals
    loss_terms: int | Tensor
    ranks: int
    num_items: Tensor
    step_weight: Tensor | None = None
    index: int = 0
    trainer_weighs: bool = False
    labels_as_counted: bool = False

    @property
    def current(self) -> MicroBatch:
        return self.batches[self.index]

    @property
    def has_targets(self) -> bool:
        return not self.current.is_filler and self.current.stats.loss_terms > 0

    @property
    def known_target_tokens(self) -> int | None:
        if not self.labels_as_counted:
            return None
        return self.current.stats.target_tokens or None

    def known_extents(self, inputs: Inputs) -> KnownExtents | None:
        """``inputs`` are the current micro-batch, as they have reached the loss."""
        known = self.current.extents
        return known if known is not None and (self.labels_as_counted or known.describe(inputs)) else None

    @property
    def share(self) -> float | Tensor:
        """Turns the current micro-batch's mean loss into its share of the step's."""
        return self.share_of(self.loss_terms)

    def share_of(self, loss_terms: int | Tensor) -> float | Tensor:
        if not self.has_targets:
            return 0.0
        return self.current.stats.loss_terms * self.ranks / loss_terms

    @property
    def rank_scale(self) -> float:
        """For a loss that is already divided by the whole step's count."""
        return float(self.ranks) if self.has_targets else 0.0


def with_item_count(compute_loss: Callable[..., T]) -> Callable[..., T]:
    """Overrides from older tutorials take no ``num_items_in_batch``."""
    parameters = signature(compute_loss).parameters
    if "num_items_in_batch" in parameters or any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values()):
        return compute_loss
    return lambda *args, num_items_in_batch=None, **kwargs: compute_loss(*args, **kwargs)
