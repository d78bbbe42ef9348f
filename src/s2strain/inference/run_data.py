"""A stored run's data files, found from the current folder."""

from collections.abc import Iterable
from glob import glob
from itertools import islice
from pathlib import Path

import numpy as np

from ..config.data import CorpusSettings, Files, PromptSettings
from ..config.job import SPLITS, UNNAMED
from ..data.example import Example
from ..data.fingerprints import are_among, as_asked, source_fingerprint
from ..data.sources import find_source
from ..errors import InputError
from ..evaluation.means import MEAN
from ..metrics.direction import lower_is_better
from ..runs import layout
from ..runs.stored_run import StoredRun
from ..runs.trained_rows import read_trained_rows


def listed(names: Files | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def corpora_of(run: StoredRun, split: str) -> dict[str, CorpusSettings]:
    return {name: _located(run, own) for name, own in run.config.corpora(split).items()}


def _located(run: StoredRun, corpus: CorpusSettings) -> CorpusSettings:
    audio_folder = corpus.reading.audio_folder
    return corpus.updated(
        {
            "file": list(map(run.locate, listed(corpus.file))) or None,
            "target_file": list(map(run.locate, listed(corpus.target_file))) or None,
            "dataset_name": corpus.dataset_name and run.locate(corpus.dataset_name),
            "reading": corpus.reading.updated({"audio_folder": audio_folder and run.locate(audio_folder)}),
        }
    )


def takes_audio(run: StoredRun) -> bool:
    return run.record is not None and run.record.takes_audio


def should_fall(run: StoredRun | None, key: str) -> bool:
    """By the score's name, or because the run says so of the metric that decides in it."""
    values = (run and run.values) or {}
    if values.get("greater_is_better") is not False:
        return lower_is_better(key)
    first = next(iter(listed(values.get("metrics"))), "").rpartition(":")[2].rpartition(".")[2]
    deciding = (run and run.finished and run.finished.chosen_by) or values.get("metric_for_best_model") or first
    return lower_is_better(key) or f"_{deciding}".endswith(f"_{key.removeprefix(f'{MEAN}_')}")


def corpus_with(run: StoredRun, file: str) -> CorpusSettings | None:
    """If this is one of the run's data files, the settings that it was read with."""
    path = Path(file).resolve()
    for corpus in (own for split in SPLITS for own in corpora_of(run, split).values()):
        named = [Path(name).resolve() for name in (*listed(corpus.file), *listed(corpus.target_file))]
        if any(path == name or path.match(str(name)) for name in named):
            return corpus
    return None


def examples_of(corpus: CorpusSettings, is_audio: bool) -> list[Example] | None:
    """The validation or test rows, as a run chooses them."""
    source = find_source(corpus, is_audio)
    if source is None:
        return None
    examples = (example for example in source.read() if example is not None)
    if corpus.split != "test":
        examples = (own for own in examples if own.is_usable)
    return list(islice(examples, corpus.max_samples))


def seen_by(
    runs: Iterable[StoredRun], examples: list[Example], prompt: PromptSettings | None = None
) -> np.ndarray | None:
    """For each example, whether any of the runs has trained on it. ``prompt`` is by default that of their test data."""
    seen = None
    for run in runs:
        trained = read_trained_rows(run.path)
        if trained is not None:
            own = np.fromiter(map(source_fingerprint, examples), np.uint64)
            found = are_among(as_asked(own, prompt or corpora_of(run, "test")[UNNAMED].prompt), trained)
            seen = found if seen is None else seen | found
    return seen


def files_of(corpus: CorpusSettings) -> list[str]:
    """With patterns filled in."""
    return [path for name in (*listed(corpus.file), *listed(corpus.target_file)) for path in (name, *glob(name))]


def data_name(corpora: Iterable[CorpusSettings]) -> str | None:
    """Without the folders, which are nobody else's business."""
    names = (name + " (held out)" * (own.split != own.stored_split) for own in corpora for name in _names(own))
    return ", ".join(names) or None


def _names(corpus: CorpusSettings) -> list[str]:
    if corpus.file:
        return [Path(name).name for name in listed(corpus.file)]
    if corpus.dataset_name:
        folder = Path(corpus.dataset_name)
        name = folder.name if folder.exists() or folder.is_absolute() else corpus.dataset_name
        return [f"{name} ({corpus.stored_split})"]
    return ["made-up travel bookings"] if corpus.demo_data else []


def check_not_data(run: StoredRun, output: str | Path) -> None:
    """Results must not replace what the run was made from."""
    if Path(output).is_file() and corpus_with(run, str(output)):
        raise InputError(f"{output} belongs to the run in {run.path}, and is not overwritten. Name another file.")


def check_not_stored(output: str | Path) -> None:
    """Results must not replace a file of any run or model."""
    path = Path(output).resolve()
    if not (path.is_file() and layout.find(path.parent, *layout.WEIGHTS, layout.HISTORY, layout.CONFIG)):
        return
    stored = (*layout.WEIGHTS, *layout.BESIDE_WEIGHTS, *layout.SCORES, *layout.TRAINING_RESULTS, *layout.LOGS)
    if path in layout.find(path.parent, *stored, "s2strain_*", "*.pt", "*.pth"):
        raise InputError(
            f"{output} belongs to the run or model in {Path(output).parent}, and is not overwritten. Name another file."
        )
