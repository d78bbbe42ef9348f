"""Time and memory from an Arrow data set to its first batch, and for planning alone, as the rows grow."""

import argparse
import tracemalloc

import common
import datasets
import numpy as np
import pyarrow as pa
import transformers as hf

import s2strain


def arrow_data(count):
    def column(lengths):
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, np.full(offsets[-1], 5, np.int32))

    source, target = common.sentence_lengths(count).T
    table = pa.table({"input_ids": column(source), "labels": column(target)})
    return datasets.Dataset(datasets.table.InMemoryTable(table), fingerprint="benchmark")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    common.describe_machine()
    tokenizer = common.load_tokenizer("random")
    model = hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0))
    sizes = {
        "32 rows": ({"batch_size": 32}, {"sortish_sampler": True, "per_device_train_batch_size": 32}),
        "4,096 tokens": ({"max_tokens": 4096}, {"max_tokens_per_batch": 4096}),
    }
    print(f"\n| rows | batch | planning, s | planning, peak MiB | first batch from Arrow, s |\n{'|---' * 5}|")
    for count in options.rows:
        lengths = common.sentence_lengths(count)
        data = arrow_data(count) if count <= 2_000_000 else None
        for name, (sampler_options, arguments) in sizes.items():
            planning = []
            first = []
            for _ in range(options.rounds):
                began = common.now()
                next(iter(s2strain.SortishSampler(lengths, **sampler_options)))
                planning.append(common.now() - began)
                if data is not None:
                    trainer = common.make_trainer(s2strain, model, tokenizer, data, **arguments)
                    began = common.now()
                    next(iter(trainer.get_train_dataloader()))
                    first.append(common.now() - began)
            tracemalloc.start()
            next(iter(s2strain.SortishSampler(lengths, **sampler_options)))
            mebibytes = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            cells = [f"{count:,}", name, common.spread(planning), f"{mebibytes:.0f}"]
            print(f"| {' | '.join(cells)} | {common.spread(first) if first else '-'} |")


if __name__ == "__main__":
    main()
