"""``s2strain train``."""

import argparse

from accelerate import PartialState

from ..jobs.config_file import load_config
from ..jobs.run import run_config
from ..key_table import key_types


def main(options: argparse.Namespace) -> None:
    values = load_config(options.config, key_types().read_flags(options.flags))
    run_config(values)
    if not values.get("xla_launch"):
        PartialState().destroy_process_group()
