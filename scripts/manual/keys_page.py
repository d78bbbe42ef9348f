"""The page of config keys, from their declarations."""

import enum
import json
import re

from s2strain.config.job import GROUPS, job_keys
from s2strain.config.keys import Effect
from s2strain.jobs.arguments import JOB_DEFAULTS
from s2strain.key_table import declared_keys, key_types, value_of

HEAD = """# Keys

Every key of a [config](command-line.md#train), made from the declarations by `scripts/docs`. Each is also a flag.
Its kind says [what changing it does](command-line.md#running-again) to a run that has begun.
"""
TITLES = {
    "ModelSettings": "Model",
    "FileSettings": "Files",
    "ReadingSettings": "Reading",
    "PromptSettings": "Prompts",
    "LengthSettings": "Lengths",
    "ScoringSettings": "Scoring",
    "RunSettings": "The run",
}
KINDS = {
    Effect.HARMLESS: "free",
    Effect.SCORING: "scoring",
    Effect.SELECTION: "selection",
    Effect.LENGTH: "length",
    Effect.READING: "rows",
    Effect.TUNING: "tuning",
    Effect.BATCHES: "batches",
    Effect.FIXED: "fixed",
}
# A job works these out, in jobs/arguments.py.
FROM_THE_DATA = {
    "eval_strategy": "With validation data `epoch`, or `steps` if `eval_steps` is set",
    "load_best_model_at_end": "`true` if it evaluates",
    "metric_for_best_model": "The first metric",
    "generation_max_length": "[From the targets](targets.md#lengths)",
    "do_train": "`true` with training data",
    "do_eval": "`true` with validation data",
    "do_predict": "`true` with test data",
    "resume_from_checkpoint": "The folder's newest checkpoint",
    "output_dir": "`trainer_output`",
}
_CODE = r""""?\{.*\}"?|\[\w+\]|[\w.]*[a-z]_[a-z](?:[\w./]*\w)?(?:='\w+')?"""


def shown(value):
    if isinstance(value, enum.Enum):
        value = value.value
    if value in (None, ""):
        return "unset"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def meaning(key):
    """Help is written for a terminal, where neither a key's name nor a bracket needs marks."""
    text = key.help
    if key.aliases:
        text += f" Also spelt {' or '.join(key.aliases)}."
    text = re.sub(_CODE, r"`\g<0>`", text)
    return text.replace("|", "\\|")


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def described(names):
    keys = declared_keys()
    names = sorted(names)
    rows = [(f"`{name}`", shown(value_of({}, name)), KINDS[keys[name].effect], meaning(keys[name])) for name in names]
    return table(["Key", "Default", "Kind", "Meaning"], rows)


def inherited(names):
    rows = []
    for name in sorted(names):
        key = declared_keys()[name]
        in_job = shown(JOB_DEFAULTS[name]) if name in JOB_DEFAULTS else FROM_THE_DATA.get(name, "")
        spellings = ", ".join(f"`{spelling}`" for spelling in (name, *key.aliases))
        rows.append((spellings, shown(value_of({}, name)), in_job, KINDS[key.effect]))
    return table(["Key", "Default", "In a config, if not that", "Kind"], rows)


def page():
    parts = [HEAD.rstrip()]
    for group in GROUPS:
        parts += [f"## {TITLES[group.__name__]}", described(group.declared())]
    arguments = {name: key for name, key in declared_keys().items() if name not in job_keys()}
    parts += [
        "## Added training arguments",
        "These are fields of `Seq2SeqTrainingArguments` too. Old spellings warn, as does `tokenizer=`.",
        described(name for name, key in arguments.items() if key.help),
        "## transformers' training arguments",
        "They mean what they do in [transformers](https://huggingface.co/docs/transformers/main_classes/trainer). "
        "On a CPU, `bf16` needs `use_cpu`. In a script, `run_name` defaults to `output_dir`.",
        inherited(name for name, key in arguments.items() if not key.help and name in key_types().types),
    ]
    return "\n\n".join(parts) + "\n"
