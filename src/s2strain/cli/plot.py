"""``s2strain plot``."""

import argparse
import time
from pathlib import Path

from ..errors import InputError
from ..logs import say
from ..reporting.plot import plot_runs


def main(options: argparse.Namespace) -> None:
    if options.watch is not None and options.watch <= 0:
        raise InputError(f"--watch must be a positive number of seconds, but is {options.watch}.")
    output = Path(options.output or Path(options.folders[0], "curves.png"))
    while not plot_runs(options.folders, options.x, output):
        if options.watch is None:
            raise InputError(f"Nothing has been logged yet in {', '.join(options.folders)}.")
        time.sleep(options.watch)
    say(f"Wrote {output}")
    while options.watch is not None:
        time.sleep(options.watch)
        plot_runs(options.folders, options.x, output)
