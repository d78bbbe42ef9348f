"""``s2strain compare``."""

import argparse
from pathlib import Path

from ..data.outputs import check_output, open_output
from ..errors import InputError
from ..inference.run_data import check_not_data, check_not_stored
from ..inference.systems import compare_systems
from ..runs.stored_run import StoredRun
from .flags import read_flags

_OWN = {
    "source_lang": str,
    "target_lang": str,
    "metrics": list[str] | None,
    "use_stemmer": bool,
    "greater_is_better": bool,
    "shown_rows": int,
    "bleu_tokenizer": str,
}


def main(options: argparse.Namespace) -> None:
    given = read_flags(options.flags, _OWN)
    outputs = [name for name in (options.json, options.markdown) if name is not None]
    if len({Path(name).resolve() for name in outputs}) < len(outputs):
        raise InputError("--json and --markdown name the same file.")
    for output in set(outputs) - {"-"}:
        check_output(output, [*options.systems, *(options.references or ())])
        check_not_stored(output)
        for folder in filter(Path.is_dir, map(Path, options.systems)):
            check_not_data(StoredRun(folder), output)
    comparison = compare_systems(options.systems, options.references, **given)
    texts = {"-": f"{comparison}\n", options.json: comparison.to_json(), options.markdown: comparison.to_markdown()}
    # Files first, since a reader of standard output may leave early.
    for name in sorted(texts.keys() - {None}, key="-".__eq__):
        with open_output(name) as file:
            file.write(texts[name])
