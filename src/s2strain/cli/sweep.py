"""``s2strain sweep``."""

import argparse

from accelerate import PartialState

from ..jobs.config_file import load_config
from ..jobs.sweep import run_sweep
from ..key_table import key_types


def main(options: argparse.Namespace) -> None:
    run_sweep(load_config(options.config, key_types().read_flags(options.flags)))
    PartialState().destroy_process_group()
