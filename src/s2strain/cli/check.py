"""``s2strain check``."""

import argparse

from ..config.job import SPLITS, JobConfig
from ..data.outputs import check_output, open_output
from ..inference.run_data import check_not_stored, files_of
from ..jobs.check import check_config
from ..jobs.config_file import load_config
from ..key_table import key_types


def main(options: argparse.Namespace) -> None:
    values = load_config(options.config, key_types().read_flags(options.flags))
    if options.json not in (None, "-"):
        config = JobConfig.parse(values)
        corpora = (corpus for split in SPLITS for corpus in config.corpora(split).values())
        check_output(options.json, [options.config, *(file for corpus in corpora for file in files_of(corpus))])
        check_not_stored(options.json)
    check = check_config(values)
    texts = {"-": f"{check}\n", options.json: check.to_json()}
    # The file first, since a reader of standard output may leave early.
    for name in sorted(texts.keys() - {None}, key="-".__eq__):
        with open_output(name) as file:
            file.write(texts[name])
