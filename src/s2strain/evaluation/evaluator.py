"""What a trainer remembers from one evaluation to the next, and which one is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader
from transformers import TrainingArguments

from ..types import Inputs, Loader, LogLine, Rows
from .evaluation import Evaluation
from .schedule import EvalSet
from .workers import Workers


@dataclass(frozen=True)
class Purpose:
    """Why an evaluation runs, which upstream's signatures have no place for.

    Args:
        scheduled: Training asked for it, so it takes ``eval_subset_size`` rows and competes for the best.
        needs_predictions: They are returned, and so must be kept even with ``batch_eval_metrics``.
    """

    scheduled: bool = False
    needs_predictions: bool = True


class Evaluator:
    def __init__(self, args: TrainingArguments) -> None:
        self._args = args
        self._loaders: dict[str, tuple[Rows, DataLoader[Inputs]]] = {}
        self._workers: dict[str, Workers] = {}
        self.scoring: dict[str, LogLine] = {}
        """For each prefix, what its last evaluation's scores depend on."""
        self.purpose = Purpose()
        self.current: Evaluation | None = None
        self.added_keys: set[str] = set()
        """The keys that s2strain reports besides the user's."""
        self.derived_limit: int | None = None
        """The last length limit that had to be derived from the data."""
        self._sets: WeakKeyDictionary[Loader, EvalSet] = WeakKeyDictionary()

    def workers_for(self, prefix: str) -> Workers:
        return self._workers.setdefault(prefix, Workers(self._args, persistent=prefix.startswith("eval")))

    def with_scoring(self, metrics: LogLine) -> LogLine:
        """For a result file: ``metrics``, and what those of each prefix among them depend on."""
        found = {f"{prefix}_scoring": notes for prefix, notes in self.scoring.items() if f"{prefix}_runtime" in metrics}
        return {**metrics, **found}

    def cached_loader(self, key: str | None, rows: Rows, build: Callable[[], DataLoader[Inputs]]) -> DataLoader[Inputs]:
        """The last loader under ``key`` if it was for these ``rows``, so that a subclass's loop keeps its workers."""
        if key is None:
            return build()
        if key not in self._loaders or self._loaders[key][0] is not rows:
            self._loaders[key] = rows, build()
        return self._loaders[key][1]

    def register(self, loader: Loader, data: EvalSet) -> None:
        """An evaluation that gets this very loader may sort and batch ``data`` in its own way."""
        self._sets[loader] = data

    def data_behind(self, loader: Loader) -> EvalSet | None:
        return next((data for known, data in self._sets.items() if known is loader), None)

    @contextmanager
    def with_purpose(self, **changes: bool) -> Iterator[None]:
        before, self.purpose = self.purpose, replace(self.purpose, **changes)
        try:
            yield
        finally:
            self.purpose = before

    @contextmanager
    def running(self, evaluation: Evaluation) -> Iterator[None]:
        before, self.current = self.current, evaluation
        try:
            yield
        finally:
            self.current = before
        if evaluation.scoring:
            self.scoring[evaluation.prefix] = evaluation.scoring
        self.added_keys |= evaluation.added_keys
        self.derived_limit = evaluation.derived_limit or self.derived_limit
