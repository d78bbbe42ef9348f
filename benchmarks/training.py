"""Real tokens a second and peak memory of one epoch, for stock's samplers and ours, in turns.

Figures are median (least to most). Every contestant trains on the same rows, after a warm-up.
"""

import argparse
from collections import defaultdict

import common
import datasets
import transformers as hf

import s2strain


class Watch(hf.TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        self.before, self.began = common.reset_peak(), common.now()

    def on_epoch_end(self, *args, optimizer, **kwargs):
        self.seconds = common.now() - self.began
        # The optimizer's state and the gradients appear during the epoch, and are the same for all.
        held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
        held += sum(parameter.nbytes for parameter in optimizer.state)
        self.mebibytes = (common.peak() - self.before - held) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=1024)
    parser.add_argument("--skip", nargs="*", default=[], help="contestants to leave out")
    options = parser.parse_args()
    common.describe_machine()
    tokenizer = common.load_tokenizer(options.model)
    rows, _ = common.load_rows(options, tokenizer)
    lengths = [(len(row["input_ids"]), len(row["labels"])) for row in rows]
    tokens, steps = sum(map(sum, lengths)), -(-len(rows) // options.batch)
    # The smallest budget with no more steps than the others, and so the same mean tokens in a step.
    budgets = range(max(tokens // steps, *map(sum, lengths)), tokens + 1, 16)
    budget = next(size for size in budgets if len(s2strain.SortishSampler(lengths, max_tokens=size)) <= steps)
    contestants = {
        "stock": (hf, {}),
        "group_by_length": (hf, {"train_sampling_strategy": "group_by_length"}),
        "batch_rebalance": (hf, {"train_sampling_strategy": "batch_rebalance"}),
        "sortish": (s2strain, {"sortish_sampler": True}),
        "budget": (s2strain, {"max_tokens_per_batch": budget}),
    }
    contestants = {name: entry for name, entry in contestants.items() if name not in options.skip}
    print(f"{len(rows)} rows, {tokens} real tokens, {steps} steps; the budget is {budget} tokens")

    def epoch(name, data):
        library, settings = contestants[name]
        settings = {
            "per_device_train_batch_size": options.batch,
            "num_train_epochs": 1,
            "bf16": options.bf16,
            **settings,
        }
        model, watch = common.load_model(options.model), Watch()
        # Weights that are still mapped from their file would count as the run's memory once touched.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        trainer = common.make_trainer(library, model, tokenizer, datasets.Dataset.from_list(data), **settings)
        trainer.add_callback(watch)
        trainer.train()
        return watch

    speed, memory = defaultdict(list), defaultdict(list)
    for name in contestants:
        epoch(name, sorted(rows, key=lambda row: len(row["input_ids"]))[: options.batch])
    for _ in range(options.rounds):
        for name in contestants:
            watch = epoch(name, rows)
            speed[name].append(tokens / watch.seconds)
            memory[name].append(watch.mebibytes)

    baselines = [name for name in ("stock", "group_by_length") if name in contestants]
    header = ["", "tokens/s", *(f"against {name}" for name in baselines), "peak MiB beyond model and optimizer"]
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name in contestants:
        against = [common.ratios(speed[name], speed[baseline]) for baseline in baselines]
        print(f"| {' | '.join([name, common.spread(speed[name], 0), *against, common.spread(memory[name], 0)])} |")


if __name__ == "__main__":
    main()
