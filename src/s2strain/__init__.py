"""A drop-in subclass of Hugging Face's ``Seq2SeqTrainer``."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .arguments import Seq2SeqTrainingArguments
    from .batching.sampler import DistributedSortishSampler, SortishSampler
    from .data.formats.speech import SpeechCollator
    from .errors import UserError
    from .inference.export.exporter import Export, export_model
    from .inference.predictor import Predictor
    from .inference.systems import compare_systems
    from .jobs.check import DataCheck, check_data
    from .jobs.run import JobResult, run_job
    from .logs import get_logger
    from .metrics import TextMetrics
    from .metrics.comparison import Comparison
    from .models.student import make_student
    from .preparation import prepare_data
    from .reporting.predictions import Prediction
    from .reporting.trackers import init_wandb
    from .state import TrainerState
    from .trainer import Seq2SeqTrainer

__version__ = "0.2.0"
__all__ = [
    "Comparison",
    "DataCheck",
    "DistributedSortishSampler",
    "Export",
    "JobResult",
    "Prediction",
    "Predictor",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "SortishSampler",
    "SpeechCollator",
    "TextMetrics",
    "TrainerState",
    "UserError",
    "check_data",
    "compare_systems",
    "export_model",
    "get_logger",
    "init_wandb",
    "make_student",
    "prepare_data",
    "run_job",
]

# Resolved on first use, so that `s2strain --help` does not wait for torch.
_HOMES = {
    "Comparison": "metrics.comparison",
    "DataCheck": "jobs.check",
    "DistributedSortishSampler": "batching.sampler",
    "Export": "inference.export.exporter",
    "JobResult": "jobs.run",
    "Prediction": "reporting.predictions",
    "Predictor": "inference.predictor",
    "Seq2SeqTrainer": "trainer",
    "Seq2SeqTrainingArguments": "arguments",
    "SortishSampler": "batching.sampler",
    "SpeechCollator": "data.formats.speech",
    "TextMetrics": "metrics",
    "TrainerState": "state",
    "UserError": "errors",
    "check_data": "jobs.check",
    "compare_systems": "inference.systems",
    "export_model": "inference.export.exporter",
    "get_logger": "logs",
    "init_wandb": "reporting.trackers",
    "make_student": "models.student",
    "prepare_data": "preparation",
    "run_job": "jobs.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# torch-xla sets this in the launching process if the user has not. The ranks' processes inherit it.
if "PJRT_DEVICE" in os.environ and import_module("multiprocessing").current_process().name != "MainProcess":
    import_module(".backends.launch", __name__).ready_launched_process()
