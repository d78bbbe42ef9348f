"""The keys of a config that are not training arguments."""

import textwrap
from dataclasses import dataclass, field, fields
from typing import TypeVar

from ..config.checks import DEFAULT_MAX_SOURCE_LENGTH, DEFAULT_MAX_TARGET_LENGTH
from ..errors import InputError

T = TypeVar("T")


def _key(default: T, description: str) -> T:
    return field(default=default, metadata={"help": description})


@dataclass
class Job:
    model_name_or_path: str = _key("", "A model on the Hub or in a folder. Required.")
    tokenizer_name: str | None = _key(None, "If not the model's.")
    model_revision: str | None = _key(None, "A branch, tag or commit on the Hub.")
    trust_remote_code: bool = _key(False, "Run the model repository's own code.")
    cache_dir: str | None = _key(None, "For downloads and tokenised data.")

    train_file: str | list[str] | None = _key(
        None, ".jsonl, .json, .csv, .tsv, .xlsx or .parquet; or sources line by line. Also .gz, a pattern or a list."
    )
    validation_file: str | list[str] | None = _key(None, "As train_file.")
    test_file: str | list[str] | None = _key(None, "As train_file; references are optional.")
    train_target_file: str | list[str] | None = _key(None, "Targets line by line, beside train_file.")
    validation_target_file: str | list[str] | None = _key(
        None, "Beside validation_file; a list for several references."
    )
    test_target_file: str | list[str] | None = _key(None, "As validation_target_file, beside test_file.")
    train_sets: dict[str, object] | None = _key(
        None, "Instead of train_file, corpora to mix: name: {file: ..., source_prefix: ..., target_lang: ...}."
    )
    validation_sets: dict[str, object] | None = _key(None, "As train_sets. Each is scored, and so is their mean.")
    encoding: str | None = _key(None, "Of text files. Default: UTF-8, UTF-16 or Windows-1252, as found.")
    has_header: bool | None = _key(None, "Whether a table whose columns are given by number starts with a header.")
    delimiter: str | None = _key(None, "Between a table's cells: one character, or tab. Default: as found.")
    tsv_quoting: bool | None = _key(None, "Whether quotes in a TSV wrap cells or are text. Default: as the file shows.")
    sheet: str | None = _key(None, "Of a workbook. Default: the one that has the columns, or the split's name.")
    plain_text: bool = _key(False, "Read text files line by line even if they look like a table or JSON.")
    dataset_name: str | None = _key(None, "A data set on the Hub or in a folder, for the splits without a file.")
    dataset_config_name: str | None = _key(None, "Its configuration.")
    demo_data: bool = _key(False, "Use made-up travel bookings instead of files.")
    source_column: str | None = _key(
        None, "A name, or a number from 0. Default: source, messages or audio. Also spelt text_column or audio_column."
    )
    target_column: str | list[str] | None = _key(
        None,
        "As source_column; a list for several references. Default: target. Also summary_column or transcript_column.",
    )
    source_lang: str | None = _key(None, "For 'translation' rows and multilingual tokenizers.")
    target_lang: str | None = _key(None, "As source_lang; also chooses the metrics' tokenisers.")
    audio_folder: str | None = _key(None, "Where paths of clips begin. Default: the data file's folder, or this one.")
    language: str | None = _key(None, "For Whisper: what is spoken, such as en or French.")
    task: str | None = _key(None, "For Whisper: transcribe (the default), or translate into English.")
    language_column: str | None = _key(None, "Gives each row's language. Default: language, unless that key is set.")
    task_column: str | None = _key(None, "As language_column.")
    forced_bos_token: str | None = _key(None, "First generated token. Default: target_lang, if the model needs it.")
    source_prefix: str = _key("", "Put before each source, as T5 expects.")
    max_source_length: int = _key(DEFAULT_MAX_SOURCE_LENGTH, "In tokens; longer sources are truncated.")
    max_target_length: int = _key(
        DEFAULT_MAX_TARGET_LENGTH,
        "In tokens; longer targets are truncated. Whisper has all its positions, and skips longer ones.",
    )
    val_max_target_length: int | None = _key(None, "For validation and test. Default: max_target_length.")
    max_train_samples: int | None = _key(None, "Use only the first rows.")
    max_eval_samples: int | None = _key(None, "Use only the first rows.")
    max_predict_samples: int | None = _key(None, "Use only the first rows.")

    metrics: list[str] | None = _key(
        None, "Of bleu, chrf, rouge, wer and cer. Default: bleu and chrf; for Whisper, wer and cer."
    )
    whisper_normalizer: bool = _key(
        False, "Score without case and punctuation, and English with unified spellings and numbers."
    )
    use_stemmer: bool = _key(True, "Stem English words for ROUGE.")
    confidence: bool = _key(False, "Add a 95% interval to each score.")
    early_stopping_patience: int | None = _key(None, "End the run after this many evaluations without a new best.")
    teacher: str | None = _key(None, "A model or a finished run to distil, with the same vocabulary.")
    student_encoder_layers: int | None = _key(None, "Keep this many of the model's, evenly spaced.")
    student_decoder_layers: int | None = _key(None, "As student_encoder_layers.")
    dropout: float | None = _key(None, "Overrides the model's.")
    attention_dropout: float | None = _key(None, "Overrides the model's.")
    activation_dropout: float | None = _key(None, "Overrides the model's.")
    freeze_encoder: bool = _key(False, "Train none of the encoder's weights, shared embeddings included.")
    freeze_embeds: bool = _key(False, "Train no token or position embeddings.")
    lora_r: int | None = _key(None, "Train LoRA adapters of this rank instead of the model.")
    lora_alpha: int | None = _key(None, "Default: twice lora_r.")
    lora_dropout: float = _key(0.0, "On the adapters' inputs.")
    lora_target_modules: list[str] | None = _key(None, "Default: every linear layer but the output's.")
    xla_launch: bool = _key(False, "Start one process for each XLA device, with torch_xla.launch.")

    sweep_trials: int = _key(20, "Trials in a sweep, over all its runs.")
    sweep_space: dict[str, object] | None = _key(None, "key: [choices] or key: {low, high, log}.")

    def __post_init__(self) -> None:
        if not self.model_name_or_path:
            raise InputError("model_name_or_path is missing: name a model on the Hub, or a folder.")
        for option in fields(self):
            value = getattr(self, option.name)
            if type(value) is int and value < 1 and not option.name.endswith("dropout"):
                raise InputError(f"{option.name} must be at least 1, but is {value}.")
            if option.name.endswith("dropout") and value is not None and not 0 <= value < 1:
                raise InputError(f"{option.name} must be at least 0 and below 1, but is {value}.")
            if value == [] and option.name.endswith(("_file", "_column")):
                raise InputError(f"{option.name} is an empty list. Name at least one, or set it to null.")
        self.delimiter = checked_delimiter(self.delimiter)
        for split in ("train", "validation", "test"):
            if getattr(self, f"{split}_target_file") and not getattr(self, f"{split}_file"):
                raise InputError(f"{split}_target_file needs {split}_file, with the sources line by line.")
            if getattr(self, f"{split}_sets", None) and getattr(self, f"{split}_file"):
                raise InputError(f"{split}_file and {split}_sets are both set. Make that file one of the sets.")


def checked_delimiter(given: str | None) -> str | None:
    if given in ("tab", r"\t"):
        return "\t"
    if given is not None and (len(given) != 1 or given in '" \r\n'):
        raise InputError(f"delimiter must be one character such as ; or the word tab, but is {given!r}.")
    return given


JOB_KEYS = {option.name for option in fields(Job)}


def describe_options() -> str:
    lines = ["config keys, besides every field of Seq2SeqTrainingArguments:"]
    for option in fields(Job):
        shown = f" Default: {option.default}." if option.default else ""
        indent = f"  {option.name:<24}"
        lines.append(
            textwrap.fill(option.metadata["help"] + shown, 80, initial_indent=indent, subsequent_indent=" " * 26)
        )
    return "\n".join(lines)
