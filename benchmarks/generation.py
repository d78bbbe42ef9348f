"""Stock, tuned stock, s2strain and CTranslate2 generate for the same rows, in turns.

Tuned stock has its rows sorted by length, its best batch size within the memory of default stock, and a static cache
and torch.compile if they help. Figures are median (least to most).
"""

import tempfile
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import common
import tasks
import torch
import transformers as hf
import tuning

import s2strain
from s2strain.generation import cpu_matmul
from s2strain.models.base import ADAPTERS


class Result(NamedTuple):
    seconds: list
    mebibytes: float
    texts: list


def trainer_contestant(library, task, model, with_loss=True, batch=None, generation=None, **settings):
    options = task.options
    cls = task.stock if library is hf else None
    settings |= {
        "per_device_eval_batch_size": batch or options.batch,
        "predict_with_generate": True,
        "bf16": options.bf16,
    }
    trainer = common.make_trainer(library, model, task.tokenizer, collator=task.collator, cls=cls, **settings)

    def predict(rows):
        if not with_loss:
            rows = list(map(task.without_labels, rows))
        ids = trainer.predict(rows, **task.generation, **generation or {}).predictions
        return task.tokenizer.batch_decode([row[row >= 0] for row in ids], skip_special_tokens=True)

    return predict


def with_mkl(predict):
    """Stock's matrix library, where s2strain would choose oneDNN."""
    return patch.object(cpu_matmul, "_best_product", lambda: cpu_matmul.mkl_product)(predict)


def ctranslate2_contestants(task, config):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(task.options.model).convert(folder, force=True)
        device = {"device": "cuda"} if common.CUDA else {"intra_threads": torch.get_num_threads()}
        generate = task.ctranslate2(ctranslate2, folder, config, compute_type="float32", **device)

    def contestant(batch):
        return lambda rows: task.tokenizer.batch_decode(generate(rows, batch), skip_special_tokens=True)

    return {
        f"CTranslate2, batch {size}": contestant(size) for size in [task.options.batch, *task.options.other_batches]
    }


def make_parser():
    parser = common.make_parser(__doc__)
    common.add_data_options(parser, rows=192)
    parser.add_argument("--task", choices=tasks.TASKS, default="seq2seq")
    parser.add_argument("--sample", action="store_true", help="with top_k=50 and temperature=0.7")
    parser.add_argument("--language", help="of the speech, which is otherwise detected")
    parser.add_argument("--no-adapter", action="store_true", help="treat the model as one that s2strain does not know")
    parser.add_argument("--beams", type=int, default=1, help="1 is greedy search")
    parser.add_argument("--other-batches", type=int, nargs="*", default=[], help="more batch sizes for decoding alone")
    parser.add_argument("--compile-seconds", type=int, default=300, help="tuned stock's time to compile; 0 for no try")
    parser.add_argument(
        "--skip",
        nargs="*",
        default=[],
        choices=["stock", "tuned", "mkl", "decoding"],
        help="contestants to leave out: mkl is s2strain with stock's matrix library, decoding is all without the loss",
    )
    return parser


def find_contestants(task, rows):
    options = task.options
    model = task.model()
    contestants = {}
    if options.no_adapter:
        del ADAPTERS[model.config.model_type]
    # Stock gets its own copy, because it changes the generation config.
    stock = partial(trainer_contestant, hf, task, task.model())
    if "stock" not in options.skip:
        contestants["stock"] = stock()
    if "tuned" not in options.skip:
        contestants["tuned stock"] = tuning.tuned_prediction(stock, rows, options.batch, options.compile_seconds)
    ours = partial(trainer_contestant, s2strain, task, model)
    contestants["s2strain"] = ours()
    if common.CUDA:
        contestants["s2strain, no graphs"] = ours(cuda_graphs=False)
    elif "mkl" not in options.skip and cpu_matmul._best_product() not in (None, cpu_matmul.mkl_product):
        contestants["s2strain, MKL"] = with_mkl(ours())
    if "decoding" not in options.skip:
        for size in [options.batch, *options.other_batches]:
            contestants[f"s2strain, no loss, batch {size}"] = ours(with_loss=False, batch=size)
        if options.model not in common.SHAPES and find_spec("ctranslate2"):
            contestants |= ctranslate2_contestants(task, model.generation_config)
        else:
            print("CTranslate2 is left out: it needs `pip install ctranslate2` and a pretrained model.")
    return contestants


def compare(options):
    """Prints a table, and returns each contestant's result."""
    task = tasks.TASKS[options.task](options)
    rows, references = task.rows()
    contestants = find_contestants(task, rows)
    runs = defaultdict(list)
    # A GPU loads each kernel at its first use, so there the warm-up is a whole batch.
    warm_up = rows[: options.batch] if common.CUDA else sorted(rows, key=lambda row: len(row["labels"]))[:2]
    for predict in contestants.values():
        predict(warm_up)
    for _ in range(options.rounds):
        for name, predict in contestants.items():
            runs[name].append(common.measure(predict, rows))
    results = {
        name: Result([run[1] for run in own], max(run[2] for run in own), own[-1][0]) for name, own in runs.items()
    }

    baselines = [name for name in results if name.endswith("stock")] or list(results)[:1]
    header = ["", "seconds", *(f"speed against {name}" for name in baselines), "peak MiB", "BLEU", "same text"]
    lines = []
    for name, (seconds, mebibytes, texts) in results.items():
        speeds = [common.ratios(results[baseline].seconds, seconds) for baseline in baselines]
        bleu = f"{s2strain.TextMetrics('bleu').score(texts, references)['bleu']:.2f}" if references else "-"
        same = same_share(texts, results[baselines[0]].texts)
        lines.append([name, common.spread(seconds), *speeds, f"{mebibytes:.0f}", bleu, same])
    print(common.table(header, lines))
    theirs = [name for name in results if name.startswith("CTranslate2")]
    for ours in (name for name in results if "no loss" in name):
        for name in theirs:
            print(
                f"Decoding alone, {ours} against {name}: {common.ratios(results[name].seconds, results[ours].seconds)}"
            )
    return results


def same_share(texts, others):
    return f"{sum(a == b for a, b in zip(texts, others, strict=True)) / len(texts):.1%}"


if __name__ == "__main__":
    arguments = make_parser().parse_args()
    common.describe_machine()
    compare(arguments)
