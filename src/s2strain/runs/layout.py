"""The names in a run's folder. Anything else there is the user's, and is never moved."""

import json
import re
from pathlib import Path

# Upstream's pushes to the Hub leave out names that begin with an underscore.
LOCK, STAGING, JOURNAL, LAST_CHECKPOINT = "_lock", "_staging", "_moving.json", "_last-checkpoint"
EARLIER_RUNS = "earlier-runs"
CONFIG, RUN_RECORD, MODEL_RECORD = "s2strain_config.yaml", "s2strain_run.json", "s2strain_model.json"
INPUT_RECORD = "s2strain_input.json"
METRICS, HISTORY, PREDICTIONS = "metrics.json", "log_history.jsonl", "predictions"
SPARE_METRICS = "_metrics.json"
TEST_PREDICTIONS, ALL_RESULTS = "generated_predictions.txt", "all_results.json"
TRAINER_STATE = "trainer_state.json"

# Groups of files, as patterns.
WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
)
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "target_vocab.json", "merges.txt", "normalizer.json"),
    *("spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
)
BESIDE_WEIGHTS = (
    *("config.json", "generation_config.json", "training_args.bin", "preprocessor_config.json"),
    *("processor_config.json", INPUT_RECORD, *TOKENIZER),
)
SCORES = (TEST_PREDICTIONS, "eval_results.json", "test_results.json", "predict_results.json")
TRAINING_RESULTS = ("train_results.json", ALL_RESULTS, TRAINER_STATE, "s2strain_state.json")
LOGS = (HISTORY, METRICS, f"{PREDICTIONS}/*-step-*.jsonl", "curves.png")


def find(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def step_of(checkpoint: Path) -> int:
    if numbered := re.fullmatch(r"checkpoint-(\d+)", checkpoint.name):
        return int(numbered[1])
    try:
        return json.loads((checkpoint / TRAINER_STATE).read_bytes())["global_step"]
    except (OSError, ValueError):
        return 0


def list_checkpoints(folder: str | Path) -> list[Path]:
    """Oldest step first."""
    numbered = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in (Path(folder, LAST_CHECKPOINT), *numbered) if path.is_dir()), key=step_of)
