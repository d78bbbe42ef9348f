"""A logger that prints info from rank 0 and warnings from every rank."""

import logging
import os
import shutil
import sys
import textwrap
import warnings
from typing import Any, TextIO

_ROOT = "s2strain"


def current_rank() -> int:
    """The world rank, also before the process group exists. Imports nothing heavy."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if state is not None and "process_index" in state._shared_state:  # noqa: SLF001
        return state._shared_state["process_index"]  # noqa: SLF001
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK") or _xla_rank())


def _xla_rank() -> int:
    # Asking sooner would start XLA's runtime, after which no launch is possible.
    runtime = sys.modules.get("torch_xla.runtime")
    started = runtime is not None and sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized()  # noqa: SLF001
    return runtime.global_ordinal() if runtime and started else 0


def _mark_rank(record: logging.LogRecord) -> bool:
    if (rank := current_rank()) == 0:
        return True
    if not hasattr(record, "marked_rank"):
        record.msg, record.marked_rank = f"[rank {rank}] {record.msg}", rank
    return True


def _rank_zero_or_warning(record: logging.LogRecord) -> bool:
    return (record.levelno >= logging.WARNING or current_rank() == 0) and _mark_rank(record)


def fitted(text: str, stream: TextIO) -> str:
    """A terminal would break a long line in the middle of a word or a number."""
    if not stream.isatty() or "\n" in text:
        return text
    width = shutil.get_terminal_size().columns
    return textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


class _Terminal(logging.Handler):
    """Prints above any progress bar, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            from tqdm import tqdm

            label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
            tqdm.write(fitted(label + self.format(record), sys.stderr), file=sys.stderr)


def get_logger(name: str | None = None) -> logging.Logger:
    """A logger whose ``info`` speaks on world rank 0 only. Warnings and errors come from any rank, marked with it.

    It prints above any progress bar, unless the program has set up logging of its own.

    Args:
        name: Makes it a child of the ``s2strain`` logger.
    """
    root = logging.getLogger(_ROOT)
    if not any(isinstance(handler, _Terminal) for handler in root.handlers):
        root.addHandler(_Terminal())
        root.setLevel(root.level or logging.INFO)
    logger = root if name is None else root.getChild(name)
    logger.addFilter(_rank_zero_or_warning)
    return logger


def warn(message: str) -> None:
    """A warning that every rank reaches, so one says it."""
    if current_rank() == 0:
        get_logger().warning(message)


class LogOnce:
    """Says each thing once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def is_new(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new

    def info(self, message: str, topic: str | None = None) -> None:
        if self.is_new(topic or message):
            get_logger().info(message)

    def warn(self, message: str, topic: str | None = None) -> None:
        if self.is_new(topic or message):
            warn(message)


def keep_bars_out_of_logs() -> None:
    """transformers draws its progress bars on every rank, and into files too."""
    if not sys.stderr.isatty() or current_rank() != 0:
        import transformers

        transformers.logging.disable_progress_bar()


def set_up_logging(log_level: str) -> None:
    """Follow the ``log_level`` argument, and mark transformers' and Python's warnings on the other ranks."""
    if log_level != "passive":
        get_logger().setLevel(logging.DEBUG if log_level == "detail" else log_level.upper())
    if current_rank() == 0:
        return
    for handler in logging.getLogger("transformers").handlers:
        handler.addFilter(_mark_rank)
    if not hasattr(plain := warnings.formatwarning, "marks_rank"):

        def marked(*args: Any, **kwargs: Any) -> str:
            return f"[rank {current_rank()}] {plain(*args, **kwargs)}"

        marked.marks_rank = True  # type: ignore[attr-defined]
        warnings.formatwarning = marked
