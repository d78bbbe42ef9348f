"""Curves from log_history.jsonl, which can be read while a run writes it."""

import os
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import MissingFileError, MissingLibraryError, checking_input
from ..files import replacing, writing
from ..metrics.outputs import OF_OUTPUTS
from ..reporting.records import FLOS_SERIES, interval_of, is_end_of_interval
from ..runs.history import KIND, LineKind
from ..runs.layout import HISTORY
from ..runs.migrate import read_history

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = {"tokens": ("tokens_seen", "tokens seen"), "steps": ("step", "optimizer steps"), "flos": (FLOS_SERIES, "FLOPs")}
_TRAINING = {"loss": "training loss", "tokens_per_second": "tokens per second"}
_NOT_DRAWN = ("_runtime", "_per_second", "_preparation_time", "_perplexity", "_rows", *OF_OUTPUTS)
Curves = dict[str, list[tuple[float, ...]]]
"""A point is x and y, and then the ends of its interval if it has one."""


def read_curves(folder: str, axis: str) -> Curves:
    if not Path(folder, HISTORY).is_file():
        raise MissingFileError(f"{folder} has no {HISTORY}. Name the output_dir of a run.")
    history = read_history(folder)
    curves: Curves = defaultdict(list)
    x_key = _AXES[axis][0]
    # Evaluations carry no FLOPs; they grow in step with the tokens, near enough, between two training logs.
    known = [line for line in history if line.get(FLOS_SERIES) and line.get("tokens_seen")]
    for line in history:
        x = line.get(x_key)
        if x is None and axis == "flos" and known and "tokens_seen" in line:
            near = min(known, key=lambda other: abs(other["tokens_seen"] - line["tokens_seen"]))
            x = near[FLOS_SERIES] * line["tokens_seen"] / near["tokens_seen"]
        keys = _TRAINING if line[KIND] == LineKind.TRAINING else {}
        if line[KIND] == LineKind.EVALUATION:
            keys = {
                key: key.replace("_", " ", 1)
                for key in line
                if key.startswith("eval_") and not key.endswith(_NOT_DRAWN) and not is_end_of_interval(key, line)
            }
        for key, title in keys.items():
            if x is not None and isinstance(line.get(key), int | float):
                curves[title].append((x, line[key], *(interval_of(key, line) or ())))
    return curves


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def draw(runs: dict[str, Curves], axis: str) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    titles = list(dict.fromkeys(title for curves in runs.values() for title in curves))
    titles.sort(key=lambda title: (title != "training loss", title == "tokens per second"))
    columns = min(len(titles), 2 if len(titles) == 4 else 3)
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(max(3.6 * columns, 5), 2.6 * rows + 0.5), layout="constrained")
    first = None
    for number, title in enumerate(titles, 1):
        panel = figure.add_subplot(rows, columns, number, sharex=first)
        first = first or panel
        for colour, curves in enumerate(runs.values()):
            points = curves.get(title)
            if points:
                marker = "o" if len(points) <= 25 else None
                xs, ys = ([point[side] for point in points] for side in (0, 1))
                panel.plot(xs, ys, color=f"C{colour}", marker=marker, markersize=3, linewidth=1.4)
                band = [(x, *ends) for x, _, *ends in points if ends]
                if band:
                    places, lows, highs = zip(*band, strict=True)
                    panel.fill_between(places, lows, highs, color=f"C{colour}", alpha=0.15, linewidth=0.8)
        panel.set_title(_literal(title), loc="left", fontsize=11)
        panel.set_xlabel(_AXES[axis][1] if number > len(titles) - columns else "")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.locator_params(nbins=5)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        if title == "tokens per second":
            panel.set_ylim(bottom=0)
    handles = [Line2D([], [], color=f"C{colour}") for colour in range(len(runs))]
    figure.legend(
        handles, list(map(_literal, runs)), loc="outside upper center", ncols=min(len(runs), 4), frameon=False
    )
    return figure


def _labels(folders: list[str]) -> list[str]:
    paths = [os.path.abspath(folder) for folder in folders]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def plot_runs(folders: list[str], axis: str, output: Path) -> bool:
    """Returns whether anything has been logged to draw."""
    if find_spec("matplotlib") is None:
        raise MissingLibraryError("plot needs matplotlib: pip install matplotlib")
    runs = {label: read_curves(folder, axis) for label, folder in zip(_labels(folders), folders, strict=True)}
    if not any(runs.values()):
        return False
    figure = draw(runs, axis)
    with writing(output), replacing(output) as draft, checking_input():
        figure.savefig(draft, format=output.suffix[1:] or "png", dpi=110)
    return True
