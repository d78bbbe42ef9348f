"""``s2strain export``."""

import argparse

from ..data.inputs import READING_KEYS
from ..escaping import printable
from ..inference.export.card import shown
from ..inference.export.exporter import Export, export_model
from ..inference.export.scores import VALIDATION_KEYS
from ..inference.run_model import known_options
from ..logs import current_rank, keep_bars_out_of_logs
from ..metrics.direction import lower_is_better
from .after_training import read_flags

_OWN = {"average": str, "metric_for_best_model": str, "overwrite": bool, "do_eval": bool}


def main(options: argparse.Namespace) -> None:
    given = read_flags(options.flags, [*known_options(), *VALIDATION_KEYS, *READING_KEYS], _OWN)
    if current_rank() != 0:
        return
    keep_bars_out_of_logs()
    export = export_model(options.run, options.folder, **given)
    if export.scores:
        columns = {"unaveraged": export.scores_before, "exported": export.scores}
        columns = {name: scores for name, scores in columns.items() if scores}
        width = max(12, *(len(key) + 1 for key in export.scores))
        print(f"{'validation':<{width}}" + "".join(f"{name:>12}" for name in columns))
        for key in export.scores:
            print(f"{key:<{width}}" + "".join(f"{shown(scores[key]):>12}" for scores in columns.values()))
    if export.scores_before and _is_worse(export):
        cause = f", in {given['dtype']}," if "dtype" in given else ""
        print(f"The mean{cause} scores worse than the run's own model. Without --average, that one is exported.")
    print(printable(f"The model and its card are in {export.folder}."))


def _is_worse(export: Export) -> bool:
    key = next(iter(export.scores)).replace("rouge1", "rougeL")
    change = export.scores[key] - export.scores_before[key]
    return change > 0 if lower_is_better(key) else change < 0
