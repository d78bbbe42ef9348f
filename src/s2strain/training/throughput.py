"""Counts what a run has trained on, and how fast."""

import time
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..backends import Backend
from ..batching.collate import BatchStats
from ..state import TrainerState
from ..types import LogLine
from .nonfinite import NonfiniteLosses
from .step import StepTotals

THROUGHPUT_KEYS = (
    "tokens_seen",
    "samples_seen",
    "samples_per_second",
    "tokens_per_second",
    "seconds_per_sample",
    "padding_ratio",
)
CORPUS_TOKENS = "tokens_seen_"
_STEPS_BETWEEN_READS = 8


def padding_ratio(stats: BatchStats) -> float:
    if not stats.padded_tokens:
        return 0.0
    return 1 - (stats.source_tokens + stats.target_tokens) / stats.padded_tokens


class ThroughputMeter:
    """Keeps the logging window apart from the totals of this call of ``train`` and those in the state."""

    def __init__(self, state: TrainerState, backend: Backend, corpora: Sequence[str] = ()) -> None:
        self._state = state
        self._backend = backend
        self._corpora = corpora
        self.total = BatchStats()
        self._total_seconds = 0.0
        self._running_since: float | None = None
        self._unread: StepTotals | None = None
        self.stop_requested = False
        """Some rank had been told to stop when a step began. All ranks learn it at the same step."""
        self._open_window()

    def _open_window(self) -> None:
        self._window = BatchStats()
        self._seconds = 0.0
        self._steps = 0
        self.nonfinite = NonfiniteLosses(self._backend)
        self._scalars: dict[str, tuple[float | Tensor, float | Tensor]] = {}

    def run(self) -> None:
        if self._running_since is None:
            self._running_since = time.perf_counter()

    def pause(self) -> None:
        """Stop the clock, and make the state's counters exact."""
        if self._running_since is not None:
            self._backend.synchronize()
            self._seconds += time.perf_counter() - self._running_since
            self._running_since = None
        self._read_totals()

    def add_step(self, totals: StepTotals) -> None:
        self._steps += 1
        # So that a request to stop need not wait for the next log. The device has finished with the earlier steps.
        if self._steps % _STEPS_BETWEEN_READS == 0:
            self._read_totals()
        self._unread = totals if self._unread is None else self._unread + totals
        if totals.on_host:
            self._read_totals()

    def _read_totals(self) -> None:
        if self._unread is None:
            return
        totals = self._unread.read()
        self._unread = None
        stats = totals.stats
        self.stop_requested = self.stop_requested or totals.stop_requested
        self._window = BatchStats.total((self._window, stats))
        self.total = BatchStats.total((self.total, stats))
        self._state.samples_seen += stats.rows
        self._state.source_tokens_seen += stats.source_tokens
        self._state.target_tokens_seen += stats.target_tokens
        seen = dict(self._state.corpus_tokens_seen)
        for name, tokens in zip(self._corpora, totals.corpus_tokens, strict=True):
            seen[name] = seen.get(name, 0) + tokens
        self._state.corpus_tokens_seen = seen

    def add_scalars(self, values: Mapping[str, float | Tensor], weight: float | Tensor = 1.0) -> None:
        for name, value in values.items():
            total, count = self._scalars.get(name, (0.0, 0))
            mean = value.detach().float().mean() if isinstance(value, Tensor) else float(value)
            self._scalars[name] = total + mean * weight, count + weight

    def close_window(self) -> tuple[LogLine, float]:
        """The window's log keys, and the share of its loss that was finite. Every rank must call this."""
        self.pause()
        if not self._steps:
            return {}, 1.0
        own = {name: (float(total), float(count)) for name, (total, count) in self._scalars.items()}
        shares = self._backend.gather((self._seconds, self.nonfinite.read(), own))
        seconds, nonfinite, scalars = zip(*shares, strict=True)
        logs = self._rates(self._window, max(seconds))
        self._state.samples_per_second = logs["samples_per_second"]
        self._state.tokens_per_second = logs["tokens_per_second"]
        for name in dict.fromkeys(name for rank in scalars for name in rank):
            totals, counts = zip(*(rank[name] for rank in scalars if name in rank), strict=True)
            logs[name] = sum(totals) / sum(counts)
        count, weight = map(sum, zip(*nonfinite, strict=True))
        if count:
            logs["nonfinite_losses"] = round(count)
        finite_share = 1 - weight / (self._steps * self._backend.world_size)
        self._total_seconds += max(seconds)
        self._open_window()
        return logs, finite_share

    def summary(self) -> LogLine:
        """The same keys over all closed windows."""
        return self._rates(self.total, self._total_seconds)

    def _rates(self, stats: BatchStats, seconds: float) -> LogLine:
        seconds = max(seconds, 1e-9)
        return {
            "tokens_seen": self._state.tokens_seen,
            **{f"{CORPUS_TOKENS}{name}": tokens for name, tokens in self._state.corpus_tokens_seen.items()},
            "samples_seen": self._state.samples_seen,
            "samples_per_second": stats.rows / seconds,
            "tokens_per_second": (stats.source_tokens + stats.target_tokens) / seconds,
            "seconds_per_sample": seconds / max(stats.rows, 1),
            "padding_ratio": padding_ratio(stats),
        }
