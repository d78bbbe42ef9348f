"""Real tokens a second and peak memory in training, for stock's samplers and ours, in turns.

A whole epoch would take hours on a CPU, and its first steps are not typical of any sampler that sorts. So each
contestant plans the whole data set, and is timed on a few of its own batches that match its epoch in real and in padded
tokens. Memory is measured on its most costly batch. Figures are median (least to most).
"""

import argparse
from collections import defaultdict

import common
import numpy as np
import transformers as hf
from torch.utils.data import DataLoader

import s2strain


class Watch(hf.TrainerCallback):
    """Starts after the first step, which warms up and creates the optimizer's state."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.before, self.began = common.reset_peak(), common.now()
        self.seconds, self.mebibytes = common.now() - self.began, (common.peak() - self.before) / 2**20


def sizes(batches):
    """(real, padded) tokens of each batch."""
    real = [int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum()) for batch in batches]
    return np.array([real, [batch["input_ids"].numel() + batch["labels"].numel() for batch in batches]]).T


def typical(batches, count):
    """One batch from each of ``count`` strata of cost, with means as near to the epoch's as some draws get."""
    tokens, rng = sizes(batches), np.random.default_rng(0)
    strata = np.array_split(np.argsort(tokens[:, 1]), min(count, len(batches)))
    draws = ([rng.choice(stratum) for stratum in strata] for _ in range(1000))
    best = min(draws, key=lambda draw: np.abs(tokens[draw].mean(0) / tokens.mean(0) - 1).sum())
    return [batches[number] for number in rng.permutation(best)]


def matching_budget(rows, batch):
    """The smallest budget with no more steps than ``batch`` gives, and so the same mean tokens in a step."""
    lengths = np.array([(len(row["input_ids"]), len(row["labels"])) for row in rows])
    steps = -(-len(rows) // batch)
    budgets = range(max(lengths.sum() // steps, lengths.sum(1).max()), lengths.sum() + 32, 32)
    return next(size for size in budgets if len(s2strain.SortishSampler(lengths, max_tokens=size)) <= steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=30_000)
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each round")
    parser.add_argument("--no-memory", action="store_true", help="leave out the most costly batches")
    options = parser.parse_args()
    common.describe_machine()
    tokenizer, model = common.load_tokenizer(options.model), common.load_model(options.model)
    rows, _ = common.load_rows(options, tokenizer)
    budget = matching_budget(rows, options.batch)
    contestants = {
        "stock": (hf, {}),
        "group_by_length": (hf, {"train_sampling_strategy": "group_by_length"}),
        "batch_rebalance": (hf, {"train_sampling_strategy": "batch_rebalance"}),
        "sortish_sampler": (s2strain, {"sortish_sampler": True}),
        f"max_tokens_per_batch={budget}": (s2strain, {"max_tokens_per_batch": budget}),
    }
    shared = {"per_device_train_batch_size": options.batch, "num_train_epochs": 1, "bf16": options.bf16}
    warm_up = hf.DataCollatorForSeq2Seq(tokenizer)(rows[:2])

    def train(name, batches):
        trainer, watch = common.make_trainer(contestants[name][0], model, tokenizer, rows, **shared), Watch()
        trainer.get_train_dataloader = lambda: DataLoader([warm_up, *batches], batch_size=None)
        trainer.add_callback(watch)
        trainer.train()
        return watch

    padding, samples, memory, speed = {}, {}, {}, defaultdict(list)
    for name, (library, settings) in contestants.items():
        loader = common.make_trainer(library, model, tokenizer, rows, **shared, **settings).get_train_dataloader()
        epoch = [{key: value.cpu() for key, value in batch.items()} for batch in loader]
        real, padded = sizes(epoch).T
        padding[name], samples[name] = 1 - real.sum() / padded.sum(), typical(epoch, options.steps)
        memory[name] = "-" if options.no_memory else f"{train(name, [epoch[padded.argmax()]]).mebibytes:.0f}"
    for _ in range(options.rounds):
        for name, batches in samples.items():
            speed[name].append(sizes(batches)[:, 0].sum() / train(name, batches).seconds)

    print(f"\n| | padding | tokens/s | against stock | against group_by_length | peak MiB |\n{'|---' * 6}|")
    for name in contestants:
        against = " | ".join(common.ratios(speed[name], speed[baseline]) for baseline in ("stock", "group_by_length"))
        print(f"| {name} | {padding[name]:.1%} | {common.spread(speed[name], 0)} | {against} | {memory[name]} |")


if __name__ == "__main__":
    main()
