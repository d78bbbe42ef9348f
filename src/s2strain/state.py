"""``TrainerState`` with token and sample counters."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import transformers

from .errors import InputError
from .types import LogLine

FORMAT = 1
# Stock loads trainer_state.json with `TrainerState(**json)`, so what we add lives in a file beside it.
FILE_NAME = "s2strain_state.json"
_STORED = (
    "source_tokens_seen",
    "target_tokens_seen",
    "samples_seen",
    "samples_per_second",
    "tokens_per_second",
    "data_position",
    "best_evaluation",
    "wandb_run_id",
)
# Where a file lacks one of these, it is not known.
_OPTIONAL = ("corpus_tokens_seen", "run_id", "lineage", "best_criterion", "packs_batches")


class DataPosition(TypedDict):
    settings: dict[str, object]
    epoch: int
    batches: int
    stream_checksum: int


class TrainerState(transformers.TrainerState):
    """``transformers.TrainerState`` with counters for all ranks together. They continue after a resume.

    They are not dataclass fields, which keeps trainer_state.json as stock reads it.

    Attributes:
        run_id: Stays the same through resumes in one folder. The run's checkpoints, logs and models carry it.
        source_tokens_seen, target_tokens_seen: Real tokens trained on, without padding.
        corpus_tokens_seen: In a mixture, each corpus's part of ``tokens_seen``.
        samples_seen: Rows trained on.
        samples_per_second, tokens_per_second: Over the last logging window, without evaluation and saving.
    """

    run_id: str | None = None
    # The calls of `train` that led to this step: each one's `id`, and the step that it began at as `after_step`.
    lineage: Sequence[LogLine] = ()
    source_tokens_seen: int = 0
    target_tokens_seen: int = 0
    # Replaced, never changed in place.
    corpus_tokens_seen: Mapping[str, int] = {}
    samples_seen: int = 0
    samples_per_second: float = 0.0
    tokens_per_second: float = 0.0
    # How the batches were cut and how far they have been read; None in a checkpoint written by stock.
    data_position: DataPosition | None = None
    # The best evaluation's log line at full precision.
    best_evaluation: LogLine | None = None
    # The log key that `best_metric` is of, and whether it should rise.
    best_criterion: tuple[str, bool] | None = None
    wandb_run_id: str | None = None
    # A run that began without packing goes on without, and so with the same draws of dropout.
    packs_batches: bool = False
    # For `on_log`, whose signature has no place for a line's kind and an evaluation's prefix.
    line_being_logged: tuple[str, str] | None = None

    @property
    def tokens_seen(self) -> int:
        """Real source plus real target tokens trained on since the run began."""
        return self.source_tokens_seen + self.target_tokens_seen

    @classmethod
    def from_stock(cls, state: transformers.TrainerState) -> "TrainerState":
        upgraded = cls()
        for name, value in vars(state).items():
            setattr(upgraded, name, value)
        return upgraded

    def save_to_json(self, json_path: str) -> None:
        stored = {"format": FORMAT, "global_step": self.global_step, **{name: getattr(self, name) for name in _STORED}}
        stored |= {name: getattr(self, name) for name in _OPTIONAL if getattr(self, name)}
        Path(json_path).with_name(FILE_NAME).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
        super().save_to_json(json_path)

    @classmethod
    def load_from_json(cls, json_path: str) -> "TrainerState":
        """Read a checkpoint's trainer_state.json, and the counters beside it."""
        state = super().load_from_json(json_path)
        state.load_counters(Path(json_path).parent)
        return state

    def load_counters(self, folder: str | Path) -> None:
        """Read what s2strain stored in a checkpoint folder, if anything."""
        path = Path(folder, FILE_NAME)
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format"] != FORMAT:
                raise InputError(
                    f"{path} has format {stored['format']}, and this is format {FORMAT}: upgrade s2strain."
                )
            # At another step, it was left behind when stock wrote over the folder.
            if stored["global_step"] == self.global_step:
                for name in (*_STORED, *(stored.keys() & _OPTIONAL)):
                    setattr(self, name, stored[name])
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Delete it to resume with the counters at 0.") from error
