"""Compare systems whose predictions are in files or in runs' folders."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..config.checks import check_names
from ..config.data import CorpusSettings, PromptSettings, ReadingSettings
from ..config.job import UNNAMED, JobConfig
from ..config.values import as_data
from ..data.audio import AUDIO_SUFFIXES
from ..data.example import Example, checksums
from ..data.json_rows import read_json
from ..data.outputs import JSON_LINES, SUBTITLES, TABLES
from ..data.sources import find_source
from ..errors import InputError, UserError
from ..logs import warn
from ..metrics.comparison import Comparison
from ..metrics.defaults import default_metrics
from ..metrics.from_config import ConfigMetrics, with_chosen_metrics, without_code
from ..runs import layout
from ..runs.stored_run import StoredRun
from ..textfiles import DataFile
from ..transcripts import SILENCE
from ..types import Options
from .run_data import corpora_of, corpus_with, data_name, examples_of, seen_by, should_fall, takes_audio

Name = str | Path
_PREDICTED = re.compile(r'{"source": ".*", "prediction": "')


@dataclass
class _System:
    """``checksums`` are those of the rows that it was given, as far as they are known."""

    name: str
    texts: list[str]
    run: StoredRun | None = None
    checksums: dict[str, int] = field(default_factory=dict)
    sources: list[str] | None = None
    skipped_rows: Sequence[int] = ()


@dataclass
class _References:
    name: str
    rows: list[list[str]]
    sources: list[str] | None = None
    spoken: bool = False
    examples: list[Example] | None = None


def compare_systems(
    systems: Sequence[Name],
    references: Name | Sequence[Name] | None = None,
    *,
    metrics: str | Sequence[str] | None = None,
    target_lang: str | None = None,
    use_stemmer: bool | None = None,
    bleu_tokenizer: str | None = None,
    greater_is_better: bool | None = None,
    shown_rows: int = 3,
    **reading: object,
) -> Comparison:
    """``TextMetrics.compare`` for files and runs. The first system is the baseline.

    Args:
        systems: Each a text file with one prediction on each line, a ``.jsonl`` file from ``Predictor``, or a run's
            folder, which stands for its test predictions.
        references: A text file for each reference, or one data file with sources and targets. By default the runs'
            test data.
        metrics, target_lang, use_stemmer, bleu_tokenizer: By default the first run's, or else those of
            ``s2strain train``. A metric that is not built in is used only if you name it.
        greater_is_better: Of the first metric, to tell the worst rows from the best. By default as in the first run.
        reading: The config keys that say how to read the references, such as ``target_column`` and ``encoding``.

    Raises:
        ValueError: The systems differ in their number of rows, or were given different test data.
    """
    check_names(reading, [*ReadingSettings.names(), "source_lang"])
    names = _listed(systems)
    if not names:
        raise InputError("Name at least one system.")
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{name} is named twice.")
    found = list(map(_read_system, names))
    _check_same_data(found, "sources")
    runs = [system.run for system in found if system.run is not None]
    reading = {key: as_data(value) for key, value in reading.items()}
    given = {"target_lang": target_lang, "use_stemmer": use_stemmer, "bleu_tokenizer": bleu_tokenizer}
    config = _scored_as(runs).updated({key: value for key, value in given.items() if value is not None})
    if references:
        gold = _read_references(_listed(references), runs, config.prompt.updated(reading), reading)
    else:
        gold = _references_of_runs(found, reading)
    count = _common_count(found, gold)
    _check_references(found, gold)
    sources = gold.sources or next((system.sources for system in found if system.sources), None)
    texts = {system.name: system.texts[:count] for system in found}
    for row in (row for system in found for row in system.skipped_rows):
        gold.rows[row - 1] = []
    targets = [row[0] if row else "" for row in gold.rows[:count]]
    default = default_metrics((sources or [])[:count], targets, gold.spoken).names
    scoring = with_chosen_metrics(config, default).updated({"confidence": False})
    scoring = scoring.updated({"metrics": _listed(metrics)}) if metrics else without_code(scoring, default)
    scorer = ConfigMetrics(scoring, config.corpora("test")[UNNAMED], runs[0].path if runs else None)
    scorer.sources_name_clips = gold.spoken
    if greater_is_better is None:
        greater_is_better = not should_fall(runs[0] if runs else None, scorer.main_key)
    scorer.greater_is_better = greater_is_better
    seen = _seen(runs, gold, count)
    return scorer.compare(
        texts, gold.rows[:count], sources=sources and sources[:count], shown_rows=shown_rows, seen=seen
    )


def _seen(runs: list[StoredRun], references: _References, count: int) -> list[bool] | None:
    examples = references.examples
    if examples is None and runs:
        with suppress(UserError, OSError):
            examples = _test_rows(runs[0], {})
            if examples and checksums(examples)["sources"] != _test_scoring(runs[0]).get("checksums", {}).get(
                "sources"
            ):
                return None
    seen = seen_by(runs, examples[:count]) if examples and len(examples) >= count else None
    return None if seen is None else seen.tolist()


def _test_scoring(run: StoredRun) -> Options:
    return run.results("test").get("test_scoring", {})


def _scored_as(runs: list[StoredRun]) -> JobConfig:
    """The first run's keys. One that has only scored stores them with its results."""
    if not runs:
        return JobConfig.parse({})
    return runs[0].config if runs[0].values else JobConfig.parse(_test_scoring(runs[0]).get("keys", {}))


def _test_rows(run: StoredRun, reading: Options) -> list[Example] | None:
    corpus = corpora_of(run, "test")[UNNAMED]
    changes = {"reading": corpus.reading.updated(reading), "prompt": corpus.prompt.updated(reading)}
    examples = examples_of(corpus.updated(changes), takes_audio(run))
    return examples and _with_calls_as_written(examples, [run])


def _with_calls_as_written(examples: list[Example], runs: list[StoredRun]) -> list[Example]:
    """A run scores a call of a tool as its template writes it."""
    saved = [run.path for run in runs if layout.find(run.path, "tokenizer_config.json")]
    if not saved or not any("tool_calls" in (example.answer or ()) for example in examples):
        return examples
    # These bring torch with them, which other comparisons do without.
    from transformers import AutoTokenizer

    from ..data.formats.chat import ChatFormat
    from ..data.row_format import TokenizerOptions

    options = TokenizerOptions("", sys.maxsize, sys.maxsize, None, keep_texts=True, keep_all=True)
    chats = ChatFormat(AutoTokenizer.from_pretrained(saved[0]), options)
    return [example._replace(references=chats.references(example)) for example in examples]


def _listed(names: Name | Sequence[Name]) -> list[str]:
    return [str(names)] if isinstance(names, Name) else list(map(str, names))


def _lines(path: Name, encoding: object = None) -> list[str]:
    file = DataFile(str(path), str(encoding) if encoding else None)
    lines = [line[:-1] for line in file.lines()]
    for remark in file.remarks.values():
        warn(remark)
    return lines


def _read_system(name: str) -> _System:
    if Path(name).is_dir():
        return _read_run(name, StoredRun(Path(name)))
    # `predict --jsonl` writes JSON Lines under any name.
    file = DataFile(name)
    if file.suffix not in (*JSON_LINES, *TABLES, *SUBTITLES) and not _PREDICTED.match(next(file.lines(), "")):
        return _System(name, _lines(name))
    if file.suffix in (*TABLES, *SUBTITLES):
        raise InputError(f"{name}: a system is a text file with one prediction on each line, a .jsonl file, or a run.")
    texts = []
    sources = []
    skipped = []
    for line, row in read_json(file):
        if row is not None:
            if not isinstance(row, dict) or not isinstance(row.get("prediction"), str):
                raise InputError(f'{name}, line {line}: expected text under "prediction", as s2strain predict writes.')
            texts.append(row["prediction"])
            sources.append(row.get("source"))
            if row.get("skipped"):
                skipped.append(len(texts))
    known = [source for source in sources if isinstance(source, str)]
    if len(known) < len(texts):
        return _System(name, texts, skipped_rows=skipped)
    return _System(name, texts, None, {"sources": _checksums(known, None)["sources"]}, known, skipped)


def _read_run(name: str, run: StoredRun) -> _System:
    path = run.path / layout.TEST_PREDICTIONS
    if not path.is_file():
        cure = "Train it again with a test_file, which trains nothing more" if run.finished else "Let it finish"
        cure = f"{cure}, or compare" if run.values else "Compare"
        raise InputError(f"{name} has no test predictions ({path.name}). {cure} a file from `s2strain predict`.")
    stored = _test_scoring(run).get("checksums", {})
    # Where the results lack them, the data as it is today must stand for it.
    if not stored:
        with suppress(UserError, OSError):
            rows = _test_rows(run, {})
            stored = checksums(rows) if rows else {}
    if not stored:
        warn(f"Cannot tell which test data {name} was given, so only its number of rows is checked.")
    return _System(name, _lines(path, "utf-8"), run, stored, skipped_rows=_test_scoring(run).get("skipped_rows", ()))


def _checksums(sources: Sequence[str] | None, references: Sequence[list[str]] | None) -> dict[str, int]:
    count = len(sources or references or ())
    return checksums(map(Example, sources or [""] * count, references or [[]] * count))


def _check_same_data(systems: list[_System], side: str) -> None:
    known = [system for system in systems if side in system.checksums]
    for other in known[1:]:
        if other.checksums[side] != known[0].checksums[side]:
            cure = "Give them the same." if side == "sources" else "Name the references to use."
            described = (f"{each.name} ({len(each.texts):,} rows{_of_data(each)})" for each in (known[0], other))
            raise InputError(f"{' and '.join(described)} had different test data: the {side} differ. {cure}")


def _of_data(system: _System) -> str:
    name = system.run and data_name(corpora_of(system.run, "test").values())
    return f" of {name}" if name else ""


def _of_examples(name: str, examples: list[Example]) -> _References:
    return _References(
        name,
        [example.references or [] for example in examples],
        [example.source for example in examples],
        any(example.clip for example in examples),
        examples,
    )


def _references_of_runs(systems: list[_System], reading: Options) -> _References:
    _check_same_data(systems, "references")
    why = "None of the systems is a trained run that names its test data."
    for system in systems:
        try:
            examples = system.run and _test_rows(system.run, reading)
        except (UserError, OSError) as error:
            why = f"The test data of {system.name} cannot be read. {error}"
            continue
        if examples and checksums(examples) != (system.checksums or checksums(examples)):
            why = f"The test data of {system.name} has changed since it was tested."
        elif examples and not any(example.references for example in examples):
            why = f"The test data of {system.name} has no references."
        elif examples:
            return _of_examples(f"the test data of {system.name}", examples)
    raise InputError(f"{why} Name the references with --references.")


def _read_references(names: list[str], runs: list[StoredRun], prompt: PromptSettings, keys: Options) -> _References:
    is_data = DataFile(names[0]).suffix in (*JSON_LINES, *TABLES) and not keys.get("plain_text")
    if len(names) == 1 and (is_data or keys.get("target_column") is not None):
        known = next(filter(None, (corpus_with(run, names[0]) for run in runs)), None)
        reading = (known.reading if known else ReadingSettings()).updated(keys)
        corpus = CorpusSettings(split="validation", file=names[0], reading=reading, prompt=prompt)
        if known:
            corpus = corpus.updated({"row_rules": known.row_rules})
        return _read_texts_or_clips(corpus, runs)
    if is_data:
        raise InputError(f"{names[0]} is a data file, and must hold all the references: list them as target_column.")
    streams = [_System(name, _lines(name, keys.get("encoding"))) for name in names]
    count = _common_count(streams[1:], _References(names[0], [[text] for text in streams[0].texts]))
    count = max(count, min(len(stream.texts) for stream in streams))
    rows = [[stream.texts[row] for stream in streams] for row in range(count)]
    # For a run on speech, a blank line is a clip's empty transcript.
    tested = [len(_lines(run.path / layout.TEST_PREDICTIONS, "utf-8")) for run in runs if _scores_silence(run)]
    for row in rows[: min(tested, default=0)]:
        if not "".join(row).strip():
            row[:] = [SILENCE]
    return _References(names[0], rows)


def _scores_silence(run: StoredRun) -> bool:
    return takes_audio(run) and run.config.row_rules > 1


def _read_texts_or_clips(corpus: CorpusSettings, runs: list[StoredRun]) -> _References:
    try:
        texts = _read_data_file(corpus, runs, is_audio=False)
    except InputError as error:
        with suppress(InputError):
            return _read_data_file(corpus, runs, is_audio=True)
        raise error from None
    names = [source.strip().lower() for source in texts.sources or () if source.strip()]
    if any(map(takes_audio, runs)) or (names and all(name.endswith(AUDIO_SUFFIXES) for name in names)):
        return _read_data_file(corpus, runs, is_audio=True)
    return texts


def _read_data_file(corpus: CorpusSettings, runs: list[StoredRun], is_audio: bool) -> _References:
    source = find_source(corpus, is_audio)
    assert source is not None
    examples = [example for example in source.read() if example is not None]
    for remark in source.remarks.values():
        warn(remark)
    return _of_examples(source.name, _with_calls_as_written(examples, runs))


def _common_count(systems: list[_System], references: _References) -> int:
    """Editors add blank lines at the end, and these count only where another file has text."""
    texts = {references.name: list(map("".join, references.rows))} | {each.name: each.texts for each in systems}
    filled = {
        name: next((row for row in range(len(own), 0, -1) if own[row - 1].strip()), 0) for name, own in texts.items()
    }
    longest = max(filled, key=filled.__getitem__)
    shortest = min(texts, key=lambda name: len(texts[name]))
    if len(texts[shortest]) < filled[longest]:
        raise InputError(
            f"{longest} has {filled[longest]:,} rows, but {shortest} has {len(texts[shortest]):,}. They must match "
            "row for row."
        )
    return filled[longest]


def _check_references(systems: list[_System], references: _References) -> None:
    for system in systems:
        rows = len(system.texts)
        given = _checksums(references.sources and references.sources[:rows], references.rows[:rows])
        if references.sources and system.checksums.get("sources", given["sources"]) != given["sources"]:
            raise InputError(f"{system.name} was given other sources than those in {references.name}.")
        blank = _checksums([""] * rows, None)["references"]
        if system.checksums.get("references", blank) not in (blank, given["references"]):
            warn(f"{system.name} was tested against other references than {references.name}.")
