"""The commands' arguments, and their help."""

import argparse
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .. import __version__
from ..config.data import ReadingSettings
from ..config.job import GROUPS

AddParser = Callable[..., argparse.ArgumentParser]
_OVERRIDES = "--key value for any key of the config, such as --learning_rate 1e-4; flags override the file"
_RUN = "a run's folder, a checkpoint, an adapter, an exported folder, or a model on the Hub"
_AS_IN_CONFIGS = ", ".join(ReadingSettings.names())
_MODEL_FLAGS = {
    "source_prefix": ("TEXT", "put before each source"),
    "source_lang": ("CODE", "for a multilingual model, and for 'translation' rows"),
    "target_lang": ("CODE", "likewise"),
    "language": ("NAME", "for Whisper: what is spoken"),
    "task": ("NAME", "for Whisper: transcribe or translate"),
    "corpus": ("NAME", "of a mixture, whose prefix and languages to use"),
    "max_source_length": ("N", "in tokens; longer sources are truncated"),
    "truncation": ("PART", "what they lose: middle or end"),
    "max_new_tokens": ("N", "the length limit of an output"),
    "num_beams": ("N", "1 is greedy search"),
    "num_return_sequences": ("N", "the n best, or n samples"),
    "batch_size": ("N", "how many of the longest rows fit in memory; default: the run's, or 16"),
    "device": ("NAME", "such as cpu or cuda:1; default: a GPU if there is one"),
    "dtype": ("NAME", "of the weights: float32 (the default), bfloat16 or float16"),
}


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
        count = "+" if value.endswith("...") else {"": 0}.get(value)
        parser.add_argument(f"--{name}", action=_Flag, nargs=count, metavar=value.rstrip("."), help=text)


def _describe_keys() -> str:
    lines = ["config keys, besides every field of Seq2SeqTrainingArguments:"]
    for group in GROUPS:
        for name, key in group.declared().items():
            text = key.help
            if group.model_fields[name].default:
                text += f" Default: {group.model_fields[name].default}."
            if key.aliases:
                text += f" Also spelt {' or '.join(key.aliases)}."
            lines.append(textwrap.fill(text, 80, initial_indent=f"  {name:<24}", subsequent_indent=" " * 26))
    return "\n".join(lines)


def _add_training(add_parser: AddParser) -> None:
    for name, summary in (
        ("train", "train, evaluate and predict as a config says; run it again to resume"),
        ("sweep", "search for a config's best hyperparameters with Optuna; run it again to resume"),
    ):
        layout = argparse.RawDescriptionHelpFormatter
        command = add_parser(name, help=summary, description=summary, epilog=_describe_keys(), formatter_class=layout)
        command.add_argument("config", metavar="CONFIG", help="a YAML or JSON file")
        command.add_argument("flags", nargs=argparse.REMAINDER, metavar="--key value", help=_OVERRIDES)


def _add_after_training(add_parser: AddParser) -> None:
    def command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        parser = add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        parser.set_defaults(flags=[])
        return parser

    check = command("check", "find leaks, duplicates and other flaws in a config's data; loads no weights", _OVERRIDES)
    check.add_argument("config", metavar="CONFIG", help="a YAML or JSON file")
    check.add_argument("--json", metavar="FILE", help="also write the counts as JSON; - for standard output")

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
    predict.add_argument(
        "--output",
        metavar="FILE",
        help="text, .jsonl with scores, or subtitles as .srt or .vtt; default: standard output",
    )
    predict.add_argument("--jsonl", action="store_true", help="write JSON Lines, whatever the output is called")
    flags = {
        "return_timestamps": ("", "for Whisper: give each segment's times, as marks in text or as keys in JSON"),
        "window": ("N", "rows that are sorted at a time; 1 answers each line at once"),
        "keep_columns": ("NAME...", "of the input, to copy into .jsonl output"),
        "split_sentences": ("", "predict sentence by sentence, and join the outputs"),
    }
    _add_flags(predict, {**_MODEL_FLAGS, **flags})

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
        "metrics": ("NAME...", "as in a config; default: the first run's, or those that suit the data"),
        "bleu_tokenizer": ("NAME", "one of sacreBLEU's; default: the first run's, or the language's"),
        "target_lang": ("CODE", "chooses the metrics' tokenisers"),
        "use_stemmer": ("BOOL", "for ROUGE; default: true"),
        "greater_is_better": ("BOOL", "of a first metric of your own; default: as in the first run, or true"),
        "shown_rows": ("N", "how many of the rows that gained and lost most, or are worst; default: 3"),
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


def _add_others(add_parser: AddParser) -> None:
    summary = "run an unmodified script with s2strain's trainer and arguments in place of transformers'"
    run = add_parser("run", help=summary, description=summary)
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("flags", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script")
    summary = "draw the loss, metrics and throughput of one or more runs"
    plot = add_parser("plot", help=summary, description=summary)
    plot.add_argument("folders", nargs="+", metavar="OUTPUT_DIR")
    plot.add_argument("--x", choices=("tokens", "steps", "flos"), default="tokens", help="default: tokens")
    plot.add_argument("--output", metavar="FILE", help="a .png, .svg or .pdf; default: curves.png in the first folder")
    plot.add_argument("--watch", type=float, metavar="SECONDS", help="draw again at this interval, until interrupted")


def parse(argv: list[str] | None) -> argparse.Namespace:
    description = "Fine-tune models for translation, summaries, chat and speech."
    parser = argparse.ArgumentParser("s2strain", description=description)
    parser.add_argument("--version", action="version", version=f"s2strain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_add_training, _add_after_training, _add_others):
        add(commands.add_parser)
    options, others = parser.parse_known_args(argv)
    if options.command == "check" and others and not Path(options.config).is_file():
        parser.error(f"there is no config {options.config}. Name it first: s2strain check CONFIG [--key value ...]")
    if options.command in ("check", "predict", "compare", "export"):
        options.flags = [*options.flags, *others]
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if options.command in ("train", "sweep") and {"-h", "--help"} & set(options.flags):
        parser.parse_args([options.command, "--help"])
    return options
