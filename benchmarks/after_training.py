"""Predictor against trainer.predict, its memory on a long file, and what intervals and comparisons cost."""

import logging
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import common
import transformers as hf

import s2strain


def in_turns(contestants, rounds):
    seconds, results = defaultdict(list), {}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            results[name], taken, _ = common.measure(work)
            seconds[name].append(taken)
    # The first round warms up.
    return [own[1:] for own in seconds.values()], list(results.values())


def predicting(options):
    tokenizer, model = common.load_tokenizer(options.model), common.load_model(options.model)
    sources = [pair["source"] for pair in common.load_pairs(options)]
    settings = {"per_device_eval_batch_size": options.batch, "predict_with_generate": True}
    trainer = common.make_trainer(s2strain, model, tokenizer, **settings)
    generation = {"max_new_tokens": options.max_target}
    predictor = s2strain.Predictor(
        model, tokenizer, source_prefix=options.prefix, batch_size=options.batch, **generation
    )

    def with_trainer():
        rows = [dict(tokenizer(options.prefix + source)) for source in sources]
        ids = trainer.predict(rows, **generation).predictions
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    seconds, texts = in_turns({"trainer": with_trainer, "predictor": partial(predictor, sources)}, options.rounds)
    print(f"Predictor against trainer.predict: {common.ratios(*seconds)}; the same text: {texts[0] == texts[1]}")


def long_files(options):
    """The model does next to nothing, so that the file is what counts."""
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 1, "num_layers": 1, "vocab_size": 512}
    model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))
    predictor = s2strain.Predictor(model, common.load_tokenizer("random-tiny"), batch_size=256, max_new_tokens=2)
    predictor("5")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "source.txt"), Path(folder, "output.txt")
        for count in options.lines:
            with source.open("w") as file:
                file.writelines(f"This is line {line} of a long file.\n" for line in range(count))
            rows, _, mebibytes = common.measure(predictor.predict_file, source, output)
            print(f"{rows:,} lines: {mebibytes:.0f} MiB")


def intervals(options):
    references = [pair["target"] for pair in common.load_pairs(options)]
    predictions = [" ".join(text.split()[1:] + text.split()[:2]) for text in references]
    for names in (["bleu"], ["bleu", "chrf"], ["rouge"], ["wer"]):
        scorers = {on: s2strain.TextMetrics(names, confidence=on).score for on in (False, True)}
        seconds, _ = in_turns(
            {on: partial(own, predictions, references) for on, own in scorers.items()}, options.rounds
        )
        plain, ratio = common.spread(seconds[0]), common.ratios(*seconds[::-1])
        print(f"{' and '.join(names)} on {len(references):,} rows: {plain} s, and {ratio} times that with intervals")


def comparing(options):
    references = [pair["target"] for pair in common.load_pairs(options)]
    # Two systems that drop and repeat different words.
    systems = {
        str(shift): [" ".join(text.split()[shift:] + text.split()[:2]) for text in references] for shift in (1, 2)
    }
    _, seconds, mebibytes = common.measure(s2strain.TextMetrics(options.metrics).compare, systems, references)
    print(f"{' and '.join(options.metrics)} on {len(references):,} rows: {seconds:.0f} s, {mebibytes:.0f} MiB")


if __name__ == "__main__":
    cases = {"predict": predicting, "memory": long_files, "confidence": intervals, "compare": comparing}
    parser = common.make_parser(__doc__)
    parser.add_argument("case", choices=cases)
    common.add_data_options(parser, rows=192)
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000, 1_000_000], help="for memory")
    parser.add_argument("--metrics", nargs="+", default=["bleu", "chrf"], help="for compare")
    arguments = parser.parse_args()
    if arguments.data is None and arguments.case != "memory":
        parser.error(f"{arguments.case} needs --data")
    s2strain.get_logger().setLevel(logging.ERROR)
    common.describe_machine()
    cases[arguments.case](arguments)
