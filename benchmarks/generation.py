"""Stock, s2strain and CTranslate2 generate for the same rows, in turns. Figures are median (least to most)."""

import argparse
import tempfile
from collections import defaultdict
from importlib.util import find_spec

import common
import tasks
import torch
import transformers as hf

import s2strain
from s2strain.models.base import ADAPTERS


def trainer_contestant(library, task, model, with_loss):
    options, cls = task.options, task.stock if library is hf else None
    settings = {"per_device_eval_batch_size": options.batch, "predict_with_generate": True, "bf16": options.bf16}
    trainer = common.make_trainer(library, model, task.tokenizer, collator=task.collator, cls=cls, **settings)

    def predict(rows):
        ids = trainer.predict(
            rows if with_loss else list(map(task.without_labels, rows)), **task.generation
        ).predictions
        return task.tokenizer.batch_decode([row[row >= 0] for row in ids], skip_special_tokens=True)

    return predict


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=192)
    parser.add_argument("--task", choices=tasks.TASKS, default="seq2seq")
    parser.add_argument("--sample", action="store_true", help="with top_k=50 and temperature=0.7")
    parser.add_argument("--language", help="of the speech. Default: detected")
    parser.add_argument("--no-adapter", action="store_true", help="treat the model as one that s2strain does not know")
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--other-batches", type=int, nargs="*", default=[], help="more batch sizes for CTranslate2")
    parser.add_argument("--skip", nargs="*", default=[], choices=["stock", "decoding"], help="contestants to leave out")
    options = parser.parse_args()
    common.describe_machine()
    task = tasks.TASKS[options.task](options)
    model, (rows, references) = task.model(), task.rows()
    if options.no_adapter:
        del ADAPTERS[model.config.model_type]

    contestants = {}
    if "stock" not in options.skip:
        # Its own copy, because stock changes the generation config.
        contestants["stock"] = trainer_contestant(hf, task, task.model(), True)
    contestants["s2strain"] = trainer_contestant(s2strain, task, model, True)
    if "decoding" not in options.skip:
        contestants["s2strain, no loss"] = trainer_contestant(s2strain, task, model, False)
        if options.model != "random" and find_spec("ctranslate2"):
            contestants |= ctranslate2_contestants(task, model.generation_config)
        else:
            print("CTranslate2 is left out: it needs `pip install ctranslate2` and a pretrained model.")

    seconds, memory, texts = defaultdict(list), defaultdict(list), {}
    for predict in contestants.values():
        predict(sorted(rows, key=lambda row: len(row["labels"]))[:2])
    for _ in range(options.rounds):
        for name, predict in contestants.items():
            before, began = common.reset_peak(), common.now()
            texts[name] = predict(rows)
            seconds[name].append(common.now() - began)
            memory[name].append((common.peak() - before) / 2**20)

    first = next(iter(contestants))
    print(f"\n| | seconds | speed against {first} | peak MiB | BLEU | rows identical to {first} |\n{'|---' * 6}|")
    for name in contestants:
        bleu = f"{s2strain.TextMetrics('bleu').score(texts[name], references)['bleu']:.2f}" if references else "-"
        same = sum(a == b for a, b in zip(texts[name], texts[first], strict=True)) / len(rows)
        speed = common.ratios(seconds[first], seconds[name])
        print(
            f"| {name} | {common.spread(seconds[name], 1)} | {speed} | {max(memory[name]):.0f} | {bleu} | {same:.1%} |"
        )
    for name in contestants:
        if name.startswith("CTranslate2"):
            print(f"Decoding alone against {name}: {common.ratios(seconds[name], seconds['s2strain, no loss'])}")


if __name__ == "__main__":
    main()
