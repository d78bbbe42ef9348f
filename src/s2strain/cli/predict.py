"""``s2strain predict``."""

import argparse
import sys
from contextlib import redirect_stdout

from ..config.data import ReadingSettings
from ..data.audio import AUDIO_SUFFIXES
from ..errors import InputError
from ..escaping import printable, to_json
from ..inference.predictor import Predictor
from ..inference.run_files import check_files
from ..inference.run_model import RunModel
from ..logs import current_rank, get_logger, without_bars_in_logs
from .flags import model_flags, read_flags

_NOT_SHOWN = {"do_sample": False, "source_prefix": ""}


def main(options: argparse.Namespace) -> None:
    if options.flags and options.flags[0].lower().endswith(AUDIO_SUFFIXES):
        raise InputError('For several clips, put their pattern in quotes, as in "clips/*.wav", or list them in a file.')
    given = read_flags(options.flags, {**model_flags(), "window": int, "keep_columns": list[str]})
    reading = {key: given.pop(key) for key in (*ReadingSettings.names(), "window", "keep_columns") if key in given}
    with without_bars_in_logs(), redirect_stdout(sys.stderr):
        source = RunModel.find(options.run, {**given, "distributed": True})
        if current_rank() == 0:
            check_files(source.saved.run, options.input, options.output)
        predictor = Predictor.from_run_model(source)
    # A model that was trained with marks of time writes them, but they are shown only when asked for.
    shown = {**predictor.settings, "return_timestamps": given.get("return_timestamps")}
    settings = (
        f"{key}={to_json(value)}"
        for key, value in shown.items()
        if value not in (None, _NOT_SHOWN.get(key)) and not key.startswith("output_") and not key.endswith("_token_id")
    )
    get_logger().info(printable(f"Predicting with {source.saved.name} on {source.device}: {', '.join(settings)}."))
    predictor.predict_file(options.input, options.output, jsonl=options.jsonl, **reading)
