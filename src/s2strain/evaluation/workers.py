"""Evaluation's loaders, whose worker processes can outlive one evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar, cast

from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from ..batching.loaders import pins_memory, worker_options
from ..types import Row
from .schedule import EvalSet

T = TypeVar("T")


@dataclass
class Workers:
    """Serves one evaluation prefix. With ``dataloader_persistent_workers`` it keeps the last set's loader."""

    args: TrainingArguments
    persistent: bool
    """As with stock, only for evaluation: workers would otherwise linger after each ``predict``."""
    _serves: tuple[object, ...] = ()
    _loader: DataLoader[Row] | None = None
    # The loader reads this list anew for each pass, so its workers can get other batches.
    _batches: list[list[int]] = field(default_factory=list)
    # Kept alive, so that no other object can take the ids in `_serves`.
    _data: EvalSet | None = None

    @property
    def count(self) -> int:
        return self.args.dataloader_num_workers

    def loader(
        self, data: EvalSet, batches: list[list[int]], collate: Callable[[list[Row]], T], shapes: object = None
    ) -> Iterator[T]:
        """``shapes`` is whatever else, besides the set and the user's collator, decides what ``collate`` does."""
        serves = (id(data.raw), len(data.indexed), id(data.user_collator), shapes)
        if self._loader is not None and serves == self._serves:
            self._batches[:] = batches
            return iter(self._loader)
        keeps = self.persistent and self.args.dataloader_persistent_workers and self.count > 0
        options = {**worker_options(self.args), "persistent_workers": keeps, "pin_memory": pins_memory(self.args)}
        own = list(batches)
        loader = DataLoader(cast(Dataset[Row], data.dataset), batch_sampler=own, collate_fn=collate, **options)
        if keeps:
            self._serves = serves
            self._loader = loader
            self._batches = own
            self._data = data
        return iter(loader)
