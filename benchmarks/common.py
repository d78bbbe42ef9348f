"""What the benchmarks share: data, models, and measuring contestants in turns."""

import argparse
import ctypes
import gc
import json
import logging
import platform
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import s2strain

CUDA = torch.cuda.is_available()
hf.logging.disable_progress_bar()
SHAPES = {
    "random": {},
    "random-base": {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12},
    "random-tiny": {"d_model": 256, "d_ff": 64, "num_heads": 4, "num_layers": 1, "vocab_size": 512},
}
"""t5-small's, t5-base's, and one for trying the scripts."""
_SCRATCH = tempfile.TemporaryDirectory()


def make_parser(description):
    class Formatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
        pass

    return argparse.ArgumentParser(description=description, formatter_class=Formatter)


def add_data_options(parser, rows):
    parser.add_argument("--data", help="JSON Lines with 'source' and 'target'; without it, rows are made up")
    parser.add_argument("--model", default="random", help=f"a name, a folder, or an untrained T5: {', '.join(SHAPES)}")
    parser.add_argument("--prefix", default="", help="put before each source")
    parser.add_argument("--rows", type=int, default=rows, help="how many, drawn at random")
    parser.add_argument("--max-source", type=int, default=512, help="in tokens")
    parser.add_argument("--max-target", type=int, default=128, help="in tokens, for labels and outputs")
    parser.add_argument("--batch", type=int, default=32, help="rows in a batch")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each contestant")
    parser.add_argument("--bf16", action="store_true", help="autocast, with float32 weights")


def load_model(name):
    torch.manual_seed(0)
    if name in SHAPES:
        with torch.device("cuda" if CUDA else "cpu"):
            return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **SHAPES[name])).eval()
    return hf.AutoModelForSeq2SeqLM.from_pretrained(name)


def load_tokenizer(name):
    if name not in SHAPES:
        return hf.AutoTokenizer.from_pretrained(name)
    from tokenizers import Tokenizer, models

    words = {
        word: number
        for number, word in enumerate(["<pad>", "</s>", *map(str, range(2, hf.T5Config(**SHAPES[name]).vocab_size))])
    }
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


def counting_rows(options):
    """A source repeats one number, and its target counts down from there to 1, which is the end token."""
    lengths = np.minimum(sentence_lengths(options.rows), [options.max_source, options.max_target - 1]).tolist()
    return [
        {"input_ids": [target + 1] * source, "attention_mask": [1] * source, "labels": list(range(target, 0, -1))}
        for source, target in lengths
    ]


@torch.no_grad()
def make_count_down(model):
    """Set an untrained T5's weights so that it gives the targets of ``counting_rows``, at an untouched cost.

    Left alone it would never end, and all outputs would be equally long. The embeddings are nearly orthogonal, so a
    head whose rows are the next embeddings names the number before. Skipping or repeating one is less likely, which
    gives other beams something to finish.
    """
    for name, weight in model.named_parameters():
        if name.endswith((".o.weight", ".wo.weight")):
            weight.mul_(1e-3)
    embeddings = model.shared.weight
    width = model.config.d_model
    embeddings[0] = 0
    source = model.decoder.block[0].layer[1].EncDecAttention
    identity = torch.eye(width)
    source.v.weight.copy_(identity)
    source.o.weight.copy_(0.1 * identity)
    units = torch.nn.functional.normalize(embeddings)
    head = 30 * (units.roll(-1, 0) + 0.75 * units.roll(-2, 0) + 0.7 * units)
    head[0] = 0
    model.lm_head.weight = torch.nn.Parameter(head)
    return model


def load_pairs(options, path=None):
    pairs = [json.loads(line) for line in Path(path or options.data).read_bytes().splitlines()]
    return [pairs[row] for row in np.random.default_rng(0).permutation(len(pairs))[: options.rows]]


def load_rows(options, tokenizer, path=None):
    """Tokenised rows and their references."""
    path = path or options.data
    if path is None:
        return counting_rows(options), None
    pairs = load_pairs(options, path)
    sources = tokenizer([options.prefix + p["source"] for p in pairs], truncation=True, max_length=options.max_source)
    references = [pair["target"] for pair in pairs]
    labels = tokenizer(text_target=references, truncation=True, max_length=options.max_target).input_ids
    rows = zip(sources.input_ids, sources.attention_mask, labels, strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows], references


def make_trainer(
    library, model, tokenizer, train=None, collator=None, cls=None, validation=None, teacher=None, **options
):
    logging.getLogger("s2strain").setLevel(logging.ERROR)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not CUDA}
    args = library.Seq2SeqTrainingArguments(tempfile.mkdtemp(dir=_SCRATCH.name), **{**quiet, **options})
    collator = collator or hf.DataCollatorForSeq2Seq(tokenizer)
    named = {"processing_class": tokenizer}
    if teacher is not None:
        named["teacher"] = teacher
    trainer = (cls or library.Seq2SeqTrainer)(model, args, collator, train, validation, **named)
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
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return status("VmHWM") if platform.system() == "Linux" else 0


def now():
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(work, *args):
    """(the result, seconds, peak MiB beyond what was in use)."""
    before = reset_peak()
    began = now()
    result = work(*args)
    return result, now() - began, (peak() - before) / 2**20


def measure_resident(work, *args):
    """(the result, seconds, peak MiB of allocated memory, and of all resident memory, which counts mapped files)."""
    reset_resident_peak()
    resident, allocated, began = status("VmRSS"), status("RssAnon"), now()
    most, done = allocated, threading.Event()

    def watch():
        # Linux keeps no peak of allocated memory alone.
        nonlocal most
        while not done.wait(0.01):
            most = max(most, status("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    result = work(*args)
    done.set()
    return result, now() - began, (most - allocated) / 2**20, (status("VmHWM") - resident) / 2**20


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n" + "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def spread(values, digits=2):
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(numerators, denominators):
    """Round by round, so that a slow minute of the machine hits both sides."""
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def describe_machine():
    device = torch.cuda.get_device_name() if CUDA else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}; torch {torch.__version__}, transformers {hf.__version__}, s2strain {s2strain.__version__}")
