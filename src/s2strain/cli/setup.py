"""From a config's values to everything that a trainer needs, with all checks done before the weights load."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import transformers
from torch import nn

from ..arguments import Seq2SeqTrainingArguments
from ..backends import choose_backend
from ..config.checks import spec_from
from ..data.formats.chat import share_positions
from ..data.formats.choice import positions
from ..data.formats.speech import LANGUAGE, SpeechCollator
from ..data.sets import ways_to_ask, with_shared_keys, with_some_languages
from ..errors import InputError
from ..logs import keep_bars_out_of_logs
from ..metrics.from_config import SPEECH_METRICS, ConfigMetrics
from ..metrics.text import TextMetrics
from ..models.kinds import Kind
from ..models.loading import ModelSpec, load_config_and_processor, load_generation_config, load_teacher
from ..models.wrappers import TextProcessor, tokenizer_of
from ..runs.records import weights_checksum
from ..runs.run_folder import RunFolder
from ..types import Options
from .corpora import Corpus, check_sets, checksum_of, datasets_of, find_sources, max_reference
from .job import JOB_KEYS, Job
from .job_arguments import make_arguments, with_defaults
from .values import Values


def make_job(values: Values) -> Job:
    return Job(**{key: value for key, value in values.items() if key in JOB_KEYS})


def model_spec(job: Job) -> ModelSpec:
    keys = vars(job)
    return spec_from(ModelSpec, with_some_languages(ways_to_ask(keys) or ways_to_ask(keys, "validation"), keys))


@dataclass
class Setup:
    values: Values
    """The config with the command line's defaults filled in."""
    job: Job
    args: Seq2SeqTrainingArguments
    config: transformers.PreTrainedConfig
    processor: TextProcessor
    sources: dict[str, dict[str, Corpus]]
    """By split, and by the names of its sets."""
    metrics: TextMetrics | None
    generation_limit: int
    """For a model and a ``generation_config`` that have none."""

    def __post_init__(self) -> None:
        self.backend = choose_backend(self.args, nullcontext)
        self.folder = RunFolder(self.args.output_dir, self.args, self.backend)
        self.spec, self.tokenizer = model_spec(self.job), tokenizer_of(self.processor)
        self.kind = Kind.of(self.config, self.job.model_name_or_path)

    def read_data(self) -> None:
        """All of it, so that a bad row ends the job before any work is spent."""
        for corpora in self.sources.values():
            datasets_of(corpora)

    @property
    def keeps_best(self) -> bool:
        """As ``load_best_model_at_end``, also where this command only scores and so schedules no evaluation."""
        scores_only = "train" not in self.sources and self.values.get("load_best_model_at_end") is not False
        return self.args.load_best_model_at_end or scores_only

    @cached_property
    def base_checksum(self) -> int | None:
        return weights_checksum(Path(self.spec.base_name))

    @cached_property
    def teacher_checksum(self) -> int | None:
        return weights_checksum(Path(self.job.teacher)) if self.job.teacher else None

    def load_teacher(self) -> nn.Module | None:
        return load_teacher(self.job.teacher, self.spec, self.tokenizer) if self.job.teacher else None

    def checksum(self, split: str) -> int | None:
        return checksum_of(self.sources.get(split, {}))

    def trainer_options(self) -> Options:
        return {
            "args": self.args,
            "train_dataset": datasets_of(self.sources.get("train", {})),
            "eval_dataset": datasets_of(self.sources.get("validation", {})),
            "data_collator": SpeechCollator(self.processor) if self.kind is Kind.SPEECH else None,
            "processing_class": self.processor,
            "compute_metrics": self.metrics,
        }


def prepare(values: Values, stand_in: Path | None = None) -> Setup:
    """Reads no rows yet, and changes no file. ``stand_in`` is loaded in place of ``model_name_or_path``."""
    values, elsewhere = dict(with_shared_keys(values)), {"model_name_or_path": str(stand_in)} if stand_in else {}
    spec = model_spec(make_job({**values, **elsewhere}))
    keep_bars_out_of_logs()
    config, processor = load_config_and_processor(spec)
    kind = Kind.of(config, spec.model_name_or_path)
    if kind is Kind.SPEECH:
        values = {"max_target_length": positions(config), **values, "metrics": values.get("metrics") or SPEECH_METRICS}
    job = make_job({**values, **elsewhere})
    keys = {**values, **vars(job)}
    found = find_sources(keys, kind is Kind.SPEECH)
    check_sets(values, found, hasattr(processor, "src_lang"))
    model = config, processor, load_generation_config(spec) if kind is Kind.SPEECH else None
    sources = {
        split: {name: Corpus.of(split, source, own, model) for name, (source, own) in corpora.items()}
        for split, corpora in found.items()
    }
    spellings = getattr(tokenizer_of(processor), "english_spelling_normalizer", None)
    metrics, scored = ConfigMetrics(keys, spellings), sources.get("validation", {})
    metrics.by_prefix = {f"eval_{name}": ConfigMetrics(own.keys, spellings) for name, own in scored.items() if name}
    # A text encoder-decoder's limit counts its start token.
    limit = max_reference(keys, config) + (kind is Kind.TEXT)
    if kind is Kind.CHAT:
        limit = share_positions(job.max_source_length, limit, positions(config))[1]
    values = with_defaults(values, sources, limit)
    args = make_arguments(values, metrics, list(scored), "train" in sources)
    if args.load_best_model_at_end:
        values["load_best_model_at_end"] = True
    if "test" in sources and not args.predict_with_generate:
        raise InputError("Predicting on test data needs predict_with_generate. Turn it on, or set do_predict: false.")
    if any(corpus.names_languages for corpora in sources.values() for corpus in corpora.values()):
        args.target_language_from = args.target_language_from or LANGUAGE
    return Setup(values, job, args, config, processor, sources, metrics if args.predict_with_generate else None, limit)
