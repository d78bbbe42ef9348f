"""``s2strain run``: the one place where transformers is patched, and only in this process."""

import argparse
import runpy
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any


def _patch_transformers() -> None:
    import transformers
    from transformers import hf_argparser, trainer_seq2seq, training_args_seq2seq

    from ..arguments import Seq2SeqTrainingArguments
    from ..trainer import Seq2SeqTrainer

    inherited = {option.name for option in fields(training_args_seq2seq.Seq2SeqTrainingArguments)}
    added = {option.name: option for option in fields(Seq2SeqTrainingArguments) if option.name not in inherited}

    class HfArgumentParser(hf_argparser.HfArgumentParser):
        def __init__(self, dataclass_types: Any = None, **options: Any) -> None:
            # A script may define a flag that we add too, such as overwrite_output_dir. Then it is the script's.
            others: Any = [dataclass_types] if is_dataclass(dataclass_types) else dataclass_types or ()
            for other in others:
                if not issubclass(other, Seq2SeqTrainingArguments):
                    for name in added.keys() & {option.name for option in fields(other)}:
                        added[name].init = False
            super().__init__(dataclass_types, **options)

    replacements = {
        trainer_seq2seq: Seq2SeqTrainer,
        training_args_seq2seq: Seq2SeqTrainingArguments,
        hf_argparser: HfArgumentParser,
    }
    for module, replacement in replacements.items():
        # Some of transformers' imports put a new lazy module in its place, which then looks in the submodules.
        for owner in (module, transformers, sys.modules["transformers"]):
            setattr(owner, replacement.__name__, replacement)


def main(options: argparse.Namespace) -> None:
    script = Path(options.script)
    if not script.is_file():
        sys.exit(f"s2strain: there is no script {script}.")
    _patch_transformers()
    # As under `python SCRIPT`. argparse would swallow a leading "--", so the arguments are taken as they came.
    given = sys.argv[sys.argv.index(options.script) + 1 :] if options.script in sys.argv else options.flags
    sys.argv = [options.script, *given]
    sys.path[0] = str(script.resolve().parent)
    runpy.run_path(options.script, run_name="__main__")
