"""On a GPU a small model's step is bound by its launches, and each read of the host's empties the queue."""

import pytest
import torch
import toys
import transformers as hf
from operators import Operators
from torch.utils._python_dispatch import _disable_current_modes

from s2strain.batching.collate import TokenCounter
from s2strain.loss import chunked

# Each batch has padding, so that all take the same path through the model.
ROWS = [{"input_ids": [5] * size, "attention_mask": [1] * size, "labels": [6] * size} for size in [4, 5, 6] * 16]


def second_step(family, accumulation, stock, **options):
    class Marks(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append([len(seen.names), seen.reads])

    options |= {"max_steps": 2, "gradient_accumulation_steps": accumulation, "train_sampling_strategy": "sequential"}
    run, marks = toys.trainer(toys.model(family, layers=6), ROWS, stock=stock, callbacks=[Marks()], **options), []
    with Operators() as seen:
        run.train()
    return torch.tensor(marks[1]) - torch.tensor(marks[0])


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_micro_batch_adds_no_operator_and_no_read_to_stocks(family, monkeypatch):
    def on_the_host(*args, own=TokenCounter.count):
        with _disable_current_modes():
            return own(*args)

    # It is part of collating, before a batch goes to the device.
    monkeypatch.setattr(TokenCounter, "count", on_the_host)
    counts = {}
    for name, options in {"stock": {}, "plain": {"lean_loss": False}, "lean": {"pack_batches": False}}.items():
        one, two = (second_step(family, accumulation, name == "stock", **options) for accumulation in (1, 2))
        counts[name] = [*(two - one).tolist(), one[0].item()]
    (stock, stock_reads, stock_step), (plain, plain_reads, plain_step), (lean, lean_reads, _) = counts.values()
    assert 500 < plain <= stock and plain_step <= stock_step
    assert lean <= stock + 24
    assert plain_reads == lean_reads == stock_reads - 2


def test_the_lean_loss_takes_even_chunks_and_larger_ones_off_the_cpu():
    hidden, weight = torch.zeros(1100, 1), torch.zeros(32128, 1)
    with Operators() as seen:
        chunked.summed_cross_entropy(hidden, weight, None, torch.zeros(1100, dtype=torch.long), 0.0)
    assert seen.names.count("mm") == 3 and not seen.reads
    assert [chunked._chunk_rows(4096, vocabulary, "cuda") for vocabulary in (32128, 250_000)] == [2048, 1024]
