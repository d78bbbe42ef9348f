"""A logger that prints info from rank 0 and warnings from every rank."""

import logging
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_ROOT = "s2strain"
# Characters for private use, which no text of ours has.
_ROW_START, _ROW_END = "\U000f5251", "\U000f5252"
_QUOTED_ROW = re.compile(f"(?s){_ROW_START}(.*?){_ROW_END}")
# Like W&B, these upload what the process prints.
_TRACKERS_OF_CONSOLE = ("clearml", "comet_ml", "neptune", "swanlab")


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
    runtime = sys.modules.get("torch_xla.runtime")
    # Asking sooner would start XLA's runtime, after which no launch is possible.
    if runtime is None or not sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized():  # noqa: SLF001
        return 0
    return runtime.global_ordinal()


def console_is_uploaded() -> bool:
    """Whether a tracker may be sending what this process prints to its server."""
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        return True
    return any(name in sys.modules for name in _TRACKERS_OF_CONSOLE)


def from_data(text: str) -> str:
    """Marks the part of a log message that quotes the user's data. It is left out while the console is uploaded."""
    return f"{_ROW_START}{text}{_ROW_END}"


def without_marks(message: str) -> str:
    """For a message that goes elsewhere than to the log."""
    return _QUOTED_ROW.sub(r"\1", message)


def _prepare(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str) and _ROW_START in record.msg:
        shown = "(not shown, as a tracker records the console)" if console_is_uploaded() else r"\1"
        record.msg = _QUOTED_ROW.sub(shown, record.msg)
    return (record.levelno >= logging.WARNING or current_rank() == 0) and _mark_rank(record)


def _mark_rank(record: logging.LogRecord) -> bool:
    rank = current_rank()
    if rank != 0 and not hasattr(record, "marked_rank"):
        record.msg = f"[rank {rank}] {record.msg}"
        record.marked_rank = rank
    return True


def fitted(text: str, stream: TextIO) -> str:
    """A terminal would break a long line in the middle of a word or a number."""
    if not stream.isatty() or "\n" in text:
        return text
    width = shutil.get_terminal_size().columns
    return textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def write_line(text: str, stream: TextIO) -> None:
    """Above any progress bar. What the stream's encoding lacks is spelt out."""
    from tqdm import tqdm

    encoding = getattr(stream, "encoding", None) or "utf-8"
    tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


def say(text: str) -> None:
    write_line(text, sys.stdout)


class _Terminal(logging.Handler):
    """Prints above any progress bar, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return
        text = self.format(record)
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.capitalize()}: {text}"
        write_line(fitted(text, sys.stderr), sys.stderr)


def get_logger(name: str | None = None) -> logging.Logger:
    """A logger whose ``info`` speaks on world rank 0 only. Warnings and errors come from any rank, marked with it.

    It prints above any progress bar, unless the program has set up logging of its own.

    Args:
        name: Makes it a child of the ``s2strain`` logger.
    """
    logger = logging.getLogger(_ROOT)
    if not any(isinstance(handler, _Terminal) for handler in logger.handlers):
        logger.addHandler(_Terminal())
        logger.setLevel(logger.level or logging.INFO)
    if name is not None:
        logger = logger.getChild(name)
    logger.addFilter(_prepare)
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


@contextmanager
def without_bars_in_logs() -> Iterator[None]:
    """transformers draws its progress bars on every rank, and into files too."""
    from transformers.utils import logging as upstream

    hides = upstream.is_progress_bar_enabled() and (not sys.stderr.isatty() or current_rank() != 0)
    if hides:
        upstream.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            upstream.enable_progress_bar()


def set_up_logging(log_level: str) -> None:
    """Follow the ``log_level`` argument, and mark transformers' warnings on the other ranks."""
    if log_level == "detail":
        log_level = "debug"
    if log_level != "passive":
        get_logger().setLevel(log_level.upper())
    if current_rank() != 0:
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(_mark_rank)
