"""How much each micro-batch weighs in its optimizer step."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any, NamedTuple

from torch import Tensor

from ..batching.collate import Tally


class MicroBatch(NamedTuple):
    inputs: Any
    tally: Tally
    counts: bool
    """False for a filler."""
    heft: float = 1.0
    """Its target tokens over those of the sampler's average batch."""


@dataclass
class Step:
    """One optimizer step on one rank.

    Args:
        terms: What the step's loss is a mean over: the real target tokens of all its micro-batches and ranks.
        ranks: How many ranks ``terms`` covers. Their gradients get averaged, so each is scaled up by this.
        num_items: ``terms`` on the device, as upstream's hooks expect it.
        heft: The mean heft of its micro-batches on all ranks, which scales its gradient. Sorting makes steps of few
            tokens, whose noisy means cost quality at full weight. ``None`` if all steps count alike.
    """

    batches: list[MicroBatch]
    terms: int | Tensor
    ranks: int
    num_items: Tensor | None
    heft: Tensor | None = None
    index: int = 0

    @property
    def current(self) -> MicroBatch:
        return self.batches[self.index]

    @property
    def counts(self) -> bool:
        return self.current.counts and self.current.tally.loss_terms > 0

    @property
    def weight(self) -> float | Tensor:
        """Turns the current micro-batch's mean loss into its share of the step's."""
        return self.current.tally.loss_terms * self.ranks / self.terms if self.counts else 0.0


def with_item_count(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Overrides from older tutorials take no ``num_items_in_batch``."""
    parameters = signature(compute_loss).parameters
    if "num_items_in_batch" in parameters or any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values()):
        return compute_loss
    return lambda *args, num_items_in_batch=None, **kwargs: compute_loss(*args, **kwargs)
