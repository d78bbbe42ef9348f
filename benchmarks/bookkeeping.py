"""What s2strain's counting, weighting and logging add to a step, and what a log's files cost late in a run.

The difference is far below the noise of a real step. So it is measured with a model that does next to nothing, as
the time of our step minus the time of stock's, and set against a real step of t5-small's shape.
"""

import argparse
import statistics
import tempfile

import common
import torch
import transformers as hf
from training import Watch

import s2strain
from s2strain.reporting.files import RunFiles
from s2strain.runs.archive import RunArchive
from s2strain.runs.migrate import with_kinds


class Idle(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.weight * 2}


def seconds_per_step(library, model, tokenizer, rows, batch, steps):
    options = {"per_device_train_batch_size": batch, "max_steps": steps + 1, "logging_steps": 10}
    trainer = common.make_trainer(library, model, tokenizer, rows, **options)
    watch = Watch()
    trainer.add_callback(watch)
    trainer.train()
    return watch.seconds / steps


def seconds_per_log(step):
    """With a log every 10 steps and an evaluation every 500."""
    line = dict.fromkeys(("loss", "grad_norm", "learning_rate", "tokens_seen", "tokens_per_second", "epoch"), 1234.5)
    evaluation = {f"eval_{key}": 12.345 for key in ("loss", "bleu", "chrf", "perplexity", "gen_len", "runtime")}
    state = s2strain.TrainerState(global_step=step)
    state.log_history = with_kinds([{**(line if at % 500 else evaluation), "step": at} for at in range(10, step, 10)])
    with tempfile.TemporaryDirectory() as folder:
        files = RunFiles(folder)
        files.start(state, None, True, RunArchive(files.folder))
        began = common.now()
        for _ in range(300):
            files.add({**line, "step": step}, None)
        return (common.now() - began) / 300


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=3200)
    options = parser.parse_args()
    common.describe_machine()
    tokenizer = common.load_tokenizer(options.model)
    rows, _ = common.load_rows(options, tokenizer)
    added = []
    early = []
    late = []
    for _ in range(options.rounds):
        ours, stock = (
            seconds_per_step(library, Idle(), tokenizer, rows, options.batch, 300) for library in (s2strain, hf)
        )
        added.append(1000 * (ours - stock))
        early.append(1000 * seconds_per_log(100))
        late.append(1000 * seconds_per_log(100_000))
    step = 1000 * seconds_per_step(s2strain, common.load_model(options.model), tokenizer, rows, options.batch, 2)
    print(f"Added to a step, with a log every 10: {common.spread(added)} ms")
    print(f"A real step: {step:.0f} ms, so the share is {statistics.median(added) / step:.3%}")
    print(f"Writing one log's files: {common.spread(early)} ms at step 100, {common.spread(late)} ms at step 100,000")


if __name__ == "__main__":
    main()
