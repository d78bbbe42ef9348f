"""Stock and s2strain each run a real train() over one small epoch, in turns. Figures are median (least to most).

"Epoch" is timed from the call to the epoch's end, with planning, collating and counting. "Whole" goes on through an
evaluation with generation and a checkpoint. Memory is the epoch's peak, with the gradients and the optimizer's state.
"""

import argparse
import shutil
from collections import defaultdict
from typing import NamedTuple

import common
import numpy as np
import transformers as hf

import s2strain


class Result(NamedTuple):
    epoch: list
    whole: list
    mebibytes: list
    padding: list


class AtEpochEnd(hf.TrainerCallback):
    """Comes before the epoch's evaluation and checkpoint."""

    def on_epoch_end(self, args, state, control, **kwargs):
        self.time = common.now()
        self.peak = common.peak()


def matching_budget(rows, batch):
    """The smallest budget with no more steps than ``batch`` gives, and so the same mean tokens in a step."""
    lengths = np.array([(len(row["input_ids"]), len(row["labels"])) for row in rows])
    steps = -(-len(rows) // batch)
    budgets = range(max(lengths.sum() // steps, lengths.sum(1).max()), lengths.size * lengths.max() + 32, 32)
    return next(size for size in budgets if len(s2strain.SortishSampler(lengths, max_tokens=size)) <= steps)


def padding_of(batches):
    sizes = [
        (
            int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum()),
            batch["input_ids"].numel() + batch["labels"].numel(),
        )
        for batch in batches
    ]
    real, padded = np.sum(sizes, 0)
    return 1 - real / padded


def make_parser():
    parser = common.make_parser(__doc__)
    common.add_data_options(parser, rows=1024)
    parser.add_argument("--eval-rows", type=int, default=64, help="further rows, for the evaluation")
    parser.add_argument("--padding-only", action="store_true", help="count each sampler's padding, and train nothing")
    return parser


def compare(options):
    """Prints a table, and returns each contestant's result."""
    tokenizer = common.load_tokenizer(options.model)
    rows, _ = common.load_rows(
        argparse.Namespace(**{**vars(options), "rows": options.rows + options.eval_rows}), tokenizer
    )
    validation = rows[: options.eval_rows]
    rows = rows[options.eval_rows :]
    budget = matching_budget(rows, options.batch)
    contestants = {
        "stock": (hf, {}),
        "stock, group_by_length": (hf, {"train_sampling_strategy": "group_by_length"}),
        "s2strain": (s2strain, {}),
        "s2strain, sortish_sampler": (s2strain, {"sortish_sampler": True}),
        f"s2strain, max_tokens_per_batch={budget}": (s2strain, {"max_tokens_per_batch": budget}),
    }
    shared = {"per_device_train_batch_size": options.batch, "per_device_eval_batch_size": options.batch}
    shared |= {"num_train_epochs": 1, "eval_strategy": "epoch", "save_strategy": "epoch", "bf16": options.bf16}
    shared |= {"predict_with_generate": True, "generation_max_length": options.max_target}

    def make_trainer(name, rows, validation):
        library, settings = contestants[name]
        model = common.load_model(options.model)
        if options.model in common.SHAPES:
            # So that it still ends its outputs after the epoch.
            model = common.make_count_down(model)
            settings = {**settings, "learning_rate": 1e-7}
        return common.make_trainer(library, model, tokenizer, rows, validation=validation, **shared, **settings)

    if options.padding_only:
        shares = {name: padding_of(make_trainer(name, rows, validation).get_train_dataloader()) for name in contestants}
        return print(common.table(["", "padding"], [[name, f"{share:.1%}"] for name, share in shares.items()]))

    def train(name, rows, validation):
        trainer = make_trainer(name, rows, validation)
        end = AtEpochEnd()
        trainer.add_callback(end)
        before = common.reset_peak()
        began = common.now()
        trainer.train()
        figures = end.time - began, common.now() - began, (end.peak - before) / 2**20
        shutil.rmtree(trainer.args.output_dir)
        return *figures, padding_of(trainer.get_train_dataloader())

    runs = defaultdict(list)
    warm_up = rows[: 2 * options.batch if common.CUDA else 2]
    for name in ("stock", "s2strain, sortish_sampler"):
        train(name, warm_up, warm_up)
    for _ in range(options.rounds):
        for name in contestants:
            runs[name].append(train(name, rows, validation))
    results = {name: Result(*zip(*own, strict=True)) for name, own in runs.items()}

    lines = []
    baselines = [results["stock"], results["stock, group_by_length"]]
    for name, result in results.items():
        epoch = [common.ratios(baseline.epoch, result.epoch) for baseline in baselines]
        whole = [common.ratios(baseline.whole, result.whole) for baseline in baselines]
        times = [common.spread(result.epoch, 1), *epoch, common.spread(result.whole, 1), *whole]
        lines.append([name, f"{result.padding[0]:.1%}", *times, f"{max(result.mebibytes):.0f}"])
    header = [f"{part}{what}" for part in ("epoch", "whole") for what in (", s", " against stock", " against grouped")]
    print(common.table(["", "padding", *header, "peak MiB"], lines))
    return results


if __name__ == "__main__":
    arguments = make_parser().parse_args()
    common.describe_machine()
    compare(arguments)
