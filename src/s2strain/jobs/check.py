"""``check_data``: what a config's data holds, without loading any weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import GenerationConfig

from ..config.data import FLAWS
from ..config.job import SPLITS, UNNAMED
from ..config.keys import Values
from ..data.alignment import Slip
from ..data.ceiling import Ceiling
from ..data.corpus import Corpus
from ..data.example import Example
from ..data.flaws import has_unrelated_lengths
from ..data.needs import spelling_cure
from ..escaping import printable, to_json
from ..key_table import key_types
from ..logs import without_bars_in_logs
from ..models.kinds import Kind
from ..types import IGNORED
from .config_file import Config, load_config
from .findings import Checked, described
from .inheritance import complete_config
from .setup import JobSetup, set_up_job

_FORMAT = 1
_SHIFTED = "shifted"
_EXAMPLES = 3
_SHOWN_CHARACTERS = 70
Counts = dict[str, int]


@dataclass(frozen=True)
class DataCheck(Mapping[str, Counts]):
    """What ``check_data`` found. Print it for the report, or read it by split: ``check["train"]["leaked"]``.

    Attributes:
        sets: By split and then by set: its ``rows``, and how many are ``leaked``, ``duplicate``, ``copy``,
            ``ratio`` and ``shifted``. A split without named sets has one, called "".
        report: With lengths, ceilings and examples.
    """

    sets: dict[str, dict[str, Counts]]
    report: str

    def __getitem__(self, split: str) -> Counts:
        return {key: sum(own[key] for own in self.sets[split].values()) for key in ("rows", *FLAWS, _SHIFTED)}

    def __iter__(self) -> Iterator[str]:
        return iter(self.sets)

    def __len__(self) -> int:
        return len(self.sets)

    def __str__(self) -> str:
        return self.report

    def to_json(self) -> str:
        """The counts under each split's name, with those of any named ``sets``, and ``"format": 1``."""
        splits = {
            split: {**self[split], **({} if UNNAMED in own else {"sets": own})} for split, own in self.sets.items()
        }
        return to_json({"format": _FORMAT, **splits}) + "\n"


def check_data(config: Config, /, **overrides: object) -> DataCheck:
    """Does what ``s2strain check`` does: reads and tokenises a config's data, and finds its flaws.

    Args:
        config, overrides: As for ``run_job``.
    """
    return check_config(load_config(config, key_types().read_mapping(overrides, "check_data")))


def check_config(given: Values) -> DataCheck:
    # Neither the machine nor the launcher of the run need be this one.
    for_devices = ("bf16", "fp16", "tf32", "bf16_full_eval", "fp16_full_eval", "deepspeed", "fsdp", "fsdp_config")
    here = {key: value for key, value in given.items() if key not in for_devices and not key.startswith("xla_")}
    with without_bars_in_logs():
        setup = set_up_job(complete_config({**here, "use_cpu": True, "resume_from_checkpoint": False}))
        setup.datasets  # noqa: B018
    sets = {split: setup.findings.of_split(split) for split in SPLITS if split in setup.splits}
    parts = []
    counts: dict[str, dict[str, Counts]] = {split: {} for split in sets}
    for split, own in sets.items():
        for name, checked in own.items():
            slip = setup.findings.slip(split, name)
            parts.append("\n".join(_describe(setup, split, name, checked, slip)))
            counts[split][name] = {**checked.flaws.counts(), _SHIFTED: slip.rows if slip else 0}
    check = DataCheck(counts, "")
    left = [kind for kind in FLAWS if "train" in check and check["train"][kind] and kind not in setup.findings.filters]
    if left:
        parts.append(f"filters: [{', '.join(left)}] drops those kinds from training.")
    return DataCheck(counts, "\n\n".join(parts))


def _describe(setup: JobSetup, split: str, name: str, checked: Checked, slip: Slip | None) -> Iterator[str]:
    corpus = setup.splits[split][name]
    counts = checked.flaws.counts()
    yield printable(f"{split}{f' {name}' if name else ''}: {checked.source.name}, {counts['rows']:,} rows")
    for side, lengths in _lengths(corpus, setup.kind).items():
        middle, most = np.quantile(lengths, [0.5, 0.95], method="higher").tolist()
        yield f"  {side} tokens: median {middle:,}, 95% up to {most:,}, longest {lengths.max():,}"
    if any(checked.survey.targets):
        yield f"  {_ceiling(setup, split, name, checked)}"
    for kind in FLAWS:
        if not counts[kind]:
            continue
        is_dropped = split == "train" and kind in setup.findings.filters
        yield f"  {kind}: {counts[kind]:,} {described(kind, split)}{', and are dropped' * is_dropped}"
        rows = checked.flaws.examples(checked.source, [kind], split == "test")
        for example, _ in islice(rows, min(_EXAMPLES, counts[kind])):
            yield f"    {_shown(example)}"
    is_clean = not any(counts[kind] for kind in FLAWS)
    if slip is not None:
        yield f"  {slip.message}"
    elif has_unrelated_lengths(checked.survey.rows):
        yield "  The targets' lengths do not follow the sources'. Translations would then be out of line."
        if is_clean:
            yield "  No leaks, duplicates or copies."
    elif is_clean:
        yield "  No leaks, duplicates, copies or odd ratios of lengths."


def _lengths(corpus: Corpus, kind: Kind) -> dict[str, np.ndarray]:
    """As the model gets them."""
    table = corpus.rows.dataset.data.table
    names = {"source": "input_ids", "target": "labels"}
    lengths = {
        side: pc.list_value_length(table[own]).to_numpy() for side, own in names.items() if own in table.schema.names
    }
    if kind is Kind.CHAT and "target" in lengths:
        lengths["target"] = np.concatenate([_labelled(chunk) for chunk in table["labels"].chunks])
        lengths["source"] = lengths["source"] - lengths["target"]
    return lengths


def _labelled(labels: pa.ListArray) -> np.ndarray:
    counts = np.append(0, np.cumsum(labels.values.to_numpy() != IGNORED))
    return np.diff(counts[labels.offsets.to_numpy()])


def _ceiling(setup: JobSetup, split: str, name: str, checked: Checked) -> str:
    config = setup.config
    given = setup.args.generation_config
    users = given if isinstance(given, GenerationConfig) else None
    limit = None
    if split != "train":
        limit = (setup.args.generation_max_length or setup.generation_limit) - (setup.kind is Kind.TEXT)
    cure = spelling_cure(config.model, setup.tokens.obstacle, split == "train")
    ceiling = Ceiling(setup.splits[split][name].format, cure, config.lengths.max_target_length, limit, users)
    metrics = setup.metrics.by_prefix.get(f"eval_{name}", setup.metrics)
    return ceiling.describe(checked.survey.targets, metrics, checked.source.name)


def _shown(example: Example) -> str:
    texts = (example.source, *(example.references or ())[:1])
    short = (text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..." for text in texts)
    return printable(f"{example.where or 'A row'}: {'  ->  '.join(short)}")
