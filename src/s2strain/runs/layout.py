"""The names in a run's folder. Anything else there is the user's, and is never moved."""

import json
import re
from pathlib import Path

LOCK = "_lock"
STAGING = "_staging"
JOURNAL = "_moving.json"
LAST_CHECKPOINT = "_last-checkpoint"
EARLIER_RUNS = "earlier-runs"
CONFIG = "s2strain_config.yaml"
RUN_RECORD = "s2strain_run.json"
MODEL_RECORD = "s2strain_model.json"
METRICS = "metrics.json"
HISTORY = "log_history.jsonl"
PREDICTIONS = "predictions"
TEST_PREDICTIONS = "generated_predictions.txt"
ALL_RESULTS = "all_results.json"
TRAINER_STATE = "trainer_state.json"
COUNTERS = "s2strain_state.json"
CARD = "README.md"
# The number is its format's.
TRAINED_ROWS = "s2strain_rows_1.npy"
DROPPED_ROWS = "dropped_rows.jsonl"

# Groups of files, as patterns.
WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
)
MODEL_CONFIGS = (
    *("config.json", "generation_config.json", "training_args.bin", "preprocessor_config.json"),
    *("processor_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "video_preprocessor_config.json"),
)
# Each kind of tokenizer has a few of these. The others may be anybody's.
VOCABULARIES = (
    *("tokenizer.model", "vocab.json", "vocab.txt", "target_vocab.json", "merges.txt", "normalizer.json"),
    *("spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
)
BESIDE_WEIGHTS = (*MODEL_CONFIGS, *VOCABULARIES)
SCORES = (TEST_PREDICTIONS, "eval_results.json", "test_results.json", "predict_results.json")
TRAINING_RESULTS = ("train_results.json", ALL_RESULTS, TRAINER_STATE, COUNTERS)
LOGS = (HISTORY, METRICS, TRAINED_ROWS, DROPPED_ROWS, f"{PREDICTIONS}/*-step-*.jsonl", "curves.png")


def find(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def step_of(checkpoint: Path) -> int:
    numbered = re.fullmatch(r"checkpoint-(\d+)", checkpoint.name)
    if numbered:
        return int(numbered[1])
    try:
        return json.loads((checkpoint / TRAINER_STATE).read_bytes())["global_step"]
    except (OSError, ValueError):
        return 0


def list_checkpoints(folder: str | Path) -> list[Path]:
    """Oldest step first."""
    numbered = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in (Path(folder, LAST_CHECKPOINT), *numbered) if path.is_dir()), key=step_of)


def run_folder_of(folder: Path) -> Path:
    """The folder above a checkpoint, and otherwise ``folder`` itself."""
    above = folder.resolve().parent
    if folder.resolve() not in list_checkpoints(above):
        return folder
    return folder.parent if folder.parent.resolve() == above else above


def is_same_place(first: str | Path, second: str | Path) -> bool:
    return Path(first).resolve() == Path(second).resolve()
