"""Peak memory of a job with each way to load its model. QLoRA needs bitsandbytes."""

import argparse
import contextlib
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import torch
import transformers as hf

import s2strain

LORA = {"lora_r": 16}
CHOICES = {
    "LoRA": LORA,
    "LoRA, `bf16`": {**LORA, "bf16": True},
    "The same, `lora_modules_to_save: [lm_head]`": {**LORA, "bf16": True, "lora_modules_to_save": ["lm_head"]},
    "LoRA, `load_in_4bit`": {**LORA, "load_in_4bit": True},
    "LoRA, `load_in_4bit`, `bf16`": {**LORA, "bf16": True, "load_in_4bit": True},
}


def save_model(folder, options):
    tokenizer = hf.AutoTokenizer.from_pretrained(options.tokenizer)
    shape = {"hidden_size": options.width, "intermediate_size": options.width * 11 // 4, "num_attention_heads": 16}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=options.layers, **shape)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text(json.dumps({"source": "Say hello.", "target": "Hello there."}))
    return model.num_parameters()


def peak_of_job(folder, number, keys):
    files = {"model_name_or_path": folder / "model", "train_file": folder / "rows.jsonl", "cache_dir": folder}
    settings = {"output_dir": folder / str(number), "max_steps": 2, "save_strategy": "no", "use_cpu": not common.CUDA}
    run_job = s2strain.run_job
    config = {**files, **settings, **keys, "log_level": "error"}
    with contextlib.redirect_stdout(sys.stderr):
        if common.CUDA:
            return f"{common.measure(run_job, config)[2]:,.0f}"
        *_, allocated, resident = common.measure_resident(run_job, config)
        return f"{allocated:,.0f} ({resident:,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--layers", type=int, default=24)
    options = parser.parse_args()
    common.describe_machine()
    # Each in a new process, which holds nothing of the others.
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_workers": 1}
    with tempfile.TemporaryDirectory() as name:
        with ProcessPoolExecutor(**fresh) as pool:
            print(f"{pool.submit(save_model, Path(name), options).result():,} weights\n\n| | Peak MiB |\n|---|---|")
        for number, (title, keys) in enumerate(CHOICES.items()):
            with ProcessPoolExecutor(**fresh) as pool:
                print(f"| {title} | {pool.submit(peak_of_job, Path(name), number, keys).result()} |", flush=True)


if __name__ == "__main__":
    main()
