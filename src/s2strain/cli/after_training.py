"""The arguments of predict, compare and export. Their flags are typed as a config's keys are."""

import argparse
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ..config.checks import COLUMN_ALIASES
from .job import Job, checked_delimiter

if TYPE_CHECKING:
    from .values import Values

COMMANDS = ("predict", "compare", "export")
_RUN = "a run's folder, a checkpoint, an adapter, an exported folder, or a model on the Hub"
_AS_IN_CONFIGS = (
    "source_column, target_column, encoding, delimiter, has_header, tsv_quoting, sheet, plain_text, audio_folder, "
    "language_column and task_column"
)
_MODEL_FLAGS = {
    "source_prefix": ("TEXT", "put before each source"),
    "source_lang": ("CODE", "for a multilingual model, and for 'translation' rows"),
    "target_lang": ("CODE", "likewise"),
    "language": ("NAME", "for Whisper: what is spoken"),
    "task": ("NAME", "for Whisper: transcribe or translate"),
    "corpus": ("NAME", "of a mixture, whose prefix and languages to use"),
    "max_source_length": ("N", "in tokens; longer sources are truncated"),
    "max_new_tokens": ("N", "the length limit of an output"),
    "num_beams": ("N", "1 is greedy search"),
    "num_return_sequences": ("N", "the n best, or n samples"),
    "batch_size": ("N", "how many of the longest rows fit in memory; default: the run's, or 16"),
    "device": ("NAME", "such as cpu or cuda:1; default: a GPU if there is one"),
    "dtype": ("NAME", "of the weights: float32 (the default), bfloat16 or float16"),
}
_MODEL_TYPES: dict[str, object] = {
    **dict.fromkeys(("device", "dtype", "autocast", "base_model", "corpus"), str),
    **dict.fromkeys(("batch_size", "seed", "max_new_tokens", "num_beams", "num_return_sequences"), int),
    **dict.fromkeys(("fast_decoding", "cuda_graphs", "do_sample"), bool),
    "generation_config": dict | str,
}
_SPELLINGS = {**COLUMN_ALIASES, "per_device_eval_batch_size": "batch_size"}


class _Flag(argparse.Action):
    """Declared for the help, and so that it may come first. It joins the flags that are not."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        option_string: str | None = None,
    ) -> None:
        words = [f"--{self.dest}={values}"] if isinstance(values, str) else [f"--{self.dest}", *(values or ())]
        namespace.flags = [*namespace.flags, *words]


def _add_flags(parser: argparse.ArgumentParser, flags: Mapping[str, tuple[str, str]]) -> None:
    for name, (value, text) in flags.items():
        count = "+" if value.endswith("...") else None if value else 0
        parser.add_argument(f"--{name}", action=_Flag, nargs=count, metavar=value.rstrip("."), help=text)


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    def command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        parser = add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        parser.set_defaults(flags=[])
        return parser

    others = (
        "The run's own settings are the defaults. After the arguments may come any option of generate, such as "
        "--do_sample --top_p 0.9; seed, autocast, base_model, tokenizer_name, model_revision, cache_dir and "
        f"trust_remote_code; and, as in a config, {_AS_IN_CONFIGS}."
    )
    predict = command("predict", "generate one line for each row of a file, with a run's own settings", others)
    predict.add_argument("run", metavar="RUN", help=_RUN)
    predict.add_argument(
        "input", metavar="INPUT", help="text line by line, any data file, audio files, or - for standard input"
    )
    predict.add_argument("--output", metavar="FILE", help="text, or .jsonl with scores; default: standard output")
    predict.add_argument("--jsonl", action="store_true", help="write JSON Lines, whatever the output is called")
    _add_flags(
        predict, {**_MODEL_FLAGS, "window": ("N", "rows that are sorted at a time; 1 answers each line at once")}
    )

    epilog = f"For references in a data file, as in a config: source_lang, {_AS_IN_CONFIGS}."
    compare = command("compare", "score systems with 95%% intervals, and test each against the first", epilog)
    compare.description = "score systems with 95% intervals, and test each against the first"
    compare.add_argument("systems", nargs="+", metavar="SYSTEM", help="a run's folder, or a file of predictions")
    compare.add_argument(
        "--references",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="text files or a data file; default: the runs' test data",
    )
    compare.add_argument("--json", metavar="FILE", help="also write the result as JSON; - for standard output")
    compare.add_argument("--markdown", metavar="FILE", help="likewise, as Markdown")
    flags = {
        "metrics": ("NAME...", "of bleu, chrf, rouge, wer and cer; default: the first run's, or bleu and chrf"),
        "target_lang": ("CODE", "chooses the metrics' tokenisers"),
        "use_stemmer": ("BOOL", "for ROUGE; default: true"),
        "shown_rows": ("N", "how many of the rows that gained and lost most; default: 3"),
    }
    _add_flags(compare, flags)

    export = command("export", "write a run as a plain Hugging Face model, with a model card", others)
    export.add_argument("run", metavar="RUN", help=_RUN)
    export.add_argument("folder", metavar="FOLDER")
    flags = {
        "average": ("best:N|last:N", "take the mean of that many checkpoints"),
        "metric_for_best_model": ("NAME", "ranks them for best:N; default: the run's"),
        "overwrite": ("", "replace the model and the card in a folder that has files"),
        "validation_file": ("FILE", "to score on; default: the run's"),
        "do_eval": ("BOOL", "false scores nothing"),
    }
    _add_flags(export, {**flags, **_MODEL_FLAGS})


def read_flags(flags: list[str], names: Iterable[str], own: Mapping[str, object]) -> "Values":
    """``names`` have the type that they have in a config, or any. ``own`` are further keys, with their types."""
    from .values import Keys

    known = {**inspect.get_annotations(Job), **_MODEL_TYPES}
    values = Keys({**{name: known.get(name, object) for name in names}, **own}, _SPELLINGS).read_flags(flags)
    return {**values, "delimiter": checked_delimiter(values["delimiter"])} if "delimiter" in values else values
