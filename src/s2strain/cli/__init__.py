"""The command line: parse, call, print. Nothing heavy is imported until a command runs, so that help comes at once."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module

from ..errors import UserError
from .parser import parse


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    if options.command == "run":
        # The script's errors are its own, tracebacks included.
        import_module(".run", __name__).main(options)
        return
    # Trackers upload the command line.
    sys.argv[:] = re.sub(r"(--hub[-_]token[=\0])[^\0]*", r"\1...", "\0".join(sys.argv), flags=re.I).split("\0")
    with _mistakes_in_one_line():
        # transformers may print as it is imported, and standard output is for results.
        with redirect_stdout(sys.stderr):
            command = import_module(f".{options.command}", __name__)
        command.main(options)


@contextmanager
def _mistakes_in_one_line() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    # The system's errors are about the user's disk or network.
    except (UserError, OSError) as error:
        if os.environ.get("S2STRAIN_TRACEBACK"):
            raise
        from ..escaping import printable

        sys.exit(f"s2strain: {printable(' '.join(str(error).splitlines()))}")
    except KeyboardInterrupt:
        sys.exit(130)
