"""What the benchmarks share: data, models, and measuring contestants in turns."""

import ctypes
import gc
import json
import logging
import platform
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import s2strain

CUDA = torch.cuda.is_available()
hf.logging.disable_progress_bar()
_SCRATCH = tempfile.TemporaryDirectory()


def add_data_options(parser, rows):
    parser.add_argument("--data", help="JSON Lines with 'source' and 'target'. Default: synthetic lengths")
    parser.add_argument("--model", default="random", help="a name or a folder; 'random' is t5-small's shape, untrained")
    parser.add_argument("--prefix", default="", help="put before each source")
    parser.add_argument("--rows", type=int, default=rows, help="drawn at random from the file")
    parser.add_argument("--max-source", type=int, default=512)
    parser.add_argument("--max-target", type=int, default=128)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bf16", action="store_true")


def load_model(name):
    torch.manual_seed(0)
    if name == "random":
        return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)).eval()
    return hf.AutoModelForSeq2SeqLM.from_pretrained(name)


def load_tokenizer(name):
    if name != "random":
        return hf.AutoTokenizer.from_pretrained(name)
    from tokenizers import Tokenizer, models

    words = {word: number for number, word in enumerate(["<pad>", "</s>", *map(str, range(2, 32128))])}
    core = Tokenizer(models.WordLevel(words, unk_token="2"))
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_input_names=names
    )


def sentence_lengths(count, seed=0):
    """(source, target) pairs spread like news sentences."""
    rng = np.random.default_rng(seed)
    source = rng.lognormal(3.3, 0.5, count)
    return np.stack([source, source * rng.lognormal(0.1, 0.18, count)], axis=1).astype(np.int32) + 2


def load_pairs(options, path=None):
    pairs = [json.loads(line) for line in Path(path or options.data).read_bytes().splitlines()]
    return [pairs[row] for row in np.random.default_rng(0).permutation(len(pairs))[: options.rows]]


def load_rows(options, tokenizer, path=None):
    """Tokenised rows and their references."""
    rng = np.random.default_rng(0)
    if (path := path or options.data) is None:
        lengths = np.minimum(sentence_lengths(options.rows), [options.max_source, options.max_target])
        ids = [[[*rng.integers(3, 32000, length - 1).tolist(), 1] for length in pair] for pair in lengths]
        rows = [{"input_ids": source, "attention_mask": [1] * len(source), "labels": target} for source, target in ids]
        return rows, None
    pairs = load_pairs(options, path)
    sources = tokenizer([options.prefix + p["source"] for p in pairs], truncation=True, max_length=options.max_source)
    references = [pair["target"] for pair in pairs]
    labels = tokenizer(text_target=references, truncation=True, max_length=options.max_target).input_ids
    rows = zip(sources.input_ids, sources.attention_mask, labels, strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows], references


def make_trainer(library, model, tokenizer, train=None, collator=None, cls=None, **options):
    logging.getLogger("s2strain").setLevel(logging.ERROR)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not CUDA}
    args = library.Seq2SeqTrainingArguments(tempfile.mkdtemp(dir=_SCRATCH.name), **{**quiet, **options})
    collator = collator or hf.DataCollatorForSeq2Seq(tokenizer)
    trainer = (cls or library.Seq2SeqTrainer)(model, args, collator, train, processing_class=tokenizer)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_resident_peak():
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def reset_peak():
    """Returns the bytes in use now. On a CPU this needs Linux, and is the process's resident memory."""
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    if platform.system() != "Linux":
        return 0
    reset_resident_peak()
    return status("VmRSS")


def peak():
    return torch.cuda.max_memory_allocated() if CUDA else status("VmHWM") if platform.system() == "Linux" else 0


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(numerators, denominators):
    """Round by round, so that a slow minute of the machine hits both sides."""
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def describe_machine():
    device = torch.cuda.get_device_name() if CUDA else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}; torch {torch.__version__}, transformers {hf.__version__}, s2strain {s2strain.__version__}")
