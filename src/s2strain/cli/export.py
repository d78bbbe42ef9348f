"""``s2strain export``."""

import argparse

from ..config.inference import ValidationOptions
from ..config.values import types_of
from ..escaping import Alignment, printable, text_table
from ..inference.export.card import shown
from ..inference.export.exporter import export_model
from ..logs import current_rank, say, without_bars_in_logs
from .flags import model_flags, read_flags

_OWN = {"average": str, "metric_for_best_model": str, "overwrite": bool, "do_eval": bool}


def main(options: argparse.Namespace) -> None:
    given = read_flags(options.flags, {**model_flags(), **types_of(ValidationOptions), **_OWN})
    if current_rank() != 0:
        return
    with without_bars_in_logs():
        export = export_model(options.run, options.folder, **given)
    if export.scores:
        columns = {"unaveraged": export.scores_before, "exported": export.scores}
        columns = {name: scores for name, scores in columns.items() if scores}
        rows = [[key, *(shown(scores[key]) for scores in columns.values())] for key in export.scores]
        sides: list[Alignment] = ["left"]
        sides += ["right"] * len(columns)
        say(text_table(["validation", *columns], rows, sides))
    if export.mean_is_worse:
        cause = f", in {given['dtype']}," if "dtype" in given else ""
        say(f"The mean{cause} scores worse than the run's own model. Without --average, that one is exported.")
    say(printable(f"The model and its card are in {export.folder}."))
