"""A drop-in subclass of Hugging Face's ``Seq2SeqTrainer``."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .arguments import Seq2SeqTrainingArguments
    from .batching.sampler import DistributedSortishSampler, SortishSampler
    from .logs import get_logger
    from .metrics import TextMetrics
    from .reporting.trackers import init_wandb
    from .state import TrainerState
    from .trainer import Seq2SeqTrainer

__version__ = "0.2.0"
__all__ = [
    "DistributedSortishSampler",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "SortishSampler",
    "TextMetrics",
    "TrainerState",
    "get_logger",
    "init_wandb",
]

# Resolved on first use, so that `s2strain --help` does not wait for torch.
_HOMES = {
    "DistributedSortishSampler": "batching.sampler",
    "Seq2SeqTrainer": "trainer",
    "Seq2SeqTrainingArguments": "arguments",
    "SortishSampler": "batching.sampler",
    "TextMetrics": "metrics",
    "TrainerState": "state",
    "get_logger": "logs",
    "init_wandb": "reporting.trackers",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
