"""``s2strain predict``."""

import argparse
import sys
from contextlib import redirect_stdout

from ..data.audio import AUDIO_SUFFIXES
from ..data.inputs import READING_KEYS
from ..errors import InputError
from ..escaping import printable, to_json
from ..inference.predictor import Predictor
from ..inference.run_files import check_files
from ..inference.run_model import RunModel, known_options
from ..logs import current_rank, get_logger, keep_bars_out_of_logs
from .after_training import read_flags

_NOT_SHOWN = {"do_sample": False, "source_prefix": ""}


def main(options: argparse.Namespace) -> None:
    if options.flags and options.flags[0].lower().endswith(AUDIO_SUFFIXES):
        raise InputError('For several clips, put their pattern in quotes, as in "clips/*.wav", or list them in a file.')
    given = read_flags(options.flags, [*known_options(), *READING_KEYS], {"window": int})
    reading = {key: given.pop(key) for key in (*READING_KEYS, "window") if key in given}
    source = RunModel.find(options.run, {**given, "distributed": True})
    if current_rank() == 0:
        check_files(source.saved.run, options.input, options.output)
    keep_bars_out_of_logs()
    with redirect_stdout(sys.stderr):
        predictor = Predictor.from_run_model(source)
    settings = (
        f"{key}={to_json(value)}"
        for key, value in predictor.settings.items()
        if value is not None
        and value != _NOT_SHOWN.get(key)
        and not key.startswith("output_")
        and not key.endswith("_token_id")
    )
    get_logger().info(printable(f"Predicting with {source.saved.name} on {source.device}: {', '.join(settings)}."))
    predictor.predict_file(options.input, options.output, jsonl=options.jsonl, **reading)
