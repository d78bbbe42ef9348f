"""Do packing and sorting cost quality? A small model learns the same rows in each way, from several seeds."""

import argparse
import json
import statistics
from pathlib import Path

import common
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from training import matching_budget

import s2strain


def small_tokenizer(path, size):
    """A vocabulary of its own, so that the model is not nearly all embeddings."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    texts = (text for line in Path(path).read_bytes().splitlines() for text in json.loads(line).values())
    special = ["<pad>", "</s>", "<unk>"]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, special_tokens=special, show_progress=False))
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_input_names=names
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=30_000)
    parser.add_argument("--validation", required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--only", nargs="*", help="samplers to run")
    options = parser.parse_args()
    common.describe_machine()
    tokenizer = small_tokenizer(options.data, 2000)
    rows, held_out = (common.load_rows(options, tokenizer, path)[0] for path in (options.data, options.validation))
    sizes = {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 128, "num_layers": 1, "dropout_rate": options.dropout}
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    schedule = {"learning_rate": 1e-2, "warmup_steps": 0.1, "num_train_epochs": options.epochs}
    samplers = {
        "stock": {},
        "random": {},
        "sortish": {"sortish_sampler": True},
        "unweighed": {"sortish_sampler": True, "weigh_steps_by_tokens": False},
        "budget": {"max_tokens_per_batch": matching_budget(rows, options.batch)},
    }
    print(f"\n| | steps | validation loss, mean ± s.d. | by seed |\n{'|---' * 4}|")
    for name in options.only or samplers:
        losses = []
        for seed in range(options.rounds):
            hf.set_seed(seed)
            settings = {"per_device_train_batch_size": options.batch, "per_device_eval_batch_size": 64, "seed": seed}
            model = hf.T5ForConditionalGeneration(config)
            library = hf if name == "stock" else s2strain
            trainer = common.make_trainer(library, model, tokenizer, rows, **settings, **schedule, **samplers[name])
            trainer.train()
            # Stock's would be a mean of the batches' means.
            losses.append(common.make_trainer(s2strain, model, tokenizer).evaluate(held_out)["eval_loss"])
        mean = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {name} | {trainer.state.global_step} | {mean} | {each} |", flush=True)


if __name__ == "__main__":
    main()
