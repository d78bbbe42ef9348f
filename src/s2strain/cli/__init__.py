"""The command line. Nothing heavy is imported until a command runs, so that help comes at once."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module

from .. import __version__
from . import after_training
from .job import describe_options

_OVERRIDES = "--key value for any key of the config, such as --learning_rate 1e-4; flags override the file"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "s2strain", description="Fine-tune models for translation, summaries, chat and speech."
    )
    parser.add_argument("--version", action="version", version=f"s2strain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in (
        ("train", "train, evaluate and predict as a config says; run it again to resume"),
        ("sweep", "search for a config's best hyperparameters with Optuna; run it again to resume"),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=describe_options(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("config", metavar="CONFIG", help="a YAML or JSON file")
        command.add_argument("flags", nargs=argparse.REMAINDER, metavar="--key value", help=_OVERRIDES)
    after_training.add_commands(commands.add_parser)
    summary = "run an unmodified script with s2strain's trainer and arguments in place of transformers'"
    run = commands.add_parser("run", help=summary, description=summary)
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("flags", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script")
    summary = "draw the loss, metrics and throughput of one or more runs"
    plot = commands.add_parser("plot", help=summary, description=summary)
    plot.add_argument("folders", nargs="+", metavar="OUTPUT_DIR")
    plot.add_argument("--x", choices=("tokens", "steps", "flos"), default="tokens", help="default: tokens")
    plot.add_argument("--output", metavar="FILE", help="a .png, .svg or .pdf; default: curves.png in the first folder")
    plot.add_argument("--watch", type=float, metavar="SECONDS", help="draw again at this interval, until interrupted")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options, others = parser.parse_known_args(argv)
    if options.command in after_training.COMMANDS:
        options.flags = [*options.flags, *others]
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if options.command in ("train", "sweep") and {"-h", "--help"} & set(options.flags):
        parser.parse_args([options.command, "--help"])
    if options.command == "run":
        # The script's errors are its own, tracebacks included.
        import_module(".run", __name__).main(options)
        return
    with errors_in_one_line():
        # transformers may print as it is imported, and standard output is for results.
        with redirect_stdout(sys.stderr):
            command = import_module(f".{options.command}", __name__)
        command.main(options)


@contextmanager
def errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("S2STRAIN_TRACEBACK"):
            raise
        from ..escaping import printable

        sys.exit(f"s2strain: {printable(' '.join(str(error).splitlines()))}")
    except KeyboardInterrupt:
        sys.exit(130)
