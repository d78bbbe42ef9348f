"""Stock, s2strain and CTranslate2 generate for the same rows, in turns. Figures are median (least to most)."""

import argparse
import tempfile
from collections import defaultdict
from importlib.util import find_spec

import common
import torch
import transformers as hf

import s2strain


def trainer_contestant(library, options, tokenizer, model, with_loss):
    settings = {"per_device_eval_batch_size": options.batch, "predict_with_generate": True, "bf16": options.bf16}
    trainer = common.make_trainer(library, model, tokenizer, **settings)

    def predict(rows):
        if not with_loss:
            rows = [{name: ids for name, ids in row.items() if name != "labels"} for row in rows]
        ids = trainer.predict(rows, num_beams=options.beams, max_length=options.max_target).predictions
        return tokenizer.batch_decode([row[row >= 0] for row in ids], skip_special_tokens=True)

    return predict


def ctranslate2_contestants(options, tokenizer, config):
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(options.model).convert(folder, force=True)
        device = {"device": "cuda"} if common.CUDA else {"intra_threads": torch.get_num_threads()}
        translator = ctranslate2.Translator(folder, compute_type="float32", **device)

    def contestant(batch):
        def predict(rows):
            results = translator.translate_batch(
                [tokenizer.convert_ids_to_tokens(row["input_ids"]) for row in rows],
                max_batch_size=batch,
                beam_size=options.beams,
                max_input_length=0,
                max_decoding_length=options.max_target - 1,
                min_decoding_length=max((config.min_length or 0) - 1, 0),
                no_repeat_ngram_size=config.no_repeat_ngram_size or 0,
                length_penalty=1 if config.length_penalty is None else config.length_penalty,
            )
            ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
            return tokenizer.batch_decode(ids, skip_special_tokens=True)

        return predict

    return {f"CTranslate2, batch {batch}": contestant(batch) for batch in [options.batch, *options.other_batches]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=192)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--other-batches", type=int, nargs="*", default=[], help="more batch sizes for CTranslate2")
    parser.add_argument("--skip", nargs="*", default=[], choices=["stock", "decoding"], help="contestants to leave out")
    options = parser.parse_args()
    common.describe_machine()
    tokenizer, model = common.load_tokenizer(options.model), common.load_model(options.model)
    rows, references = common.load_rows(options, tokenizer)

    contestants = {}
    if "stock" not in options.skip:
        # Its own copy, because stock changes the generation config.
        contestants["stock"] = trainer_contestant(hf, options, tokenizer, common.load_model(options.model), True)
    contestants["s2strain"] = trainer_contestant(s2strain, options, tokenizer, model, True)
    if "decoding" not in options.skip:
        contestants["s2strain, no loss"] = trainer_contestant(s2strain, options, tokenizer, model, False)
        if options.model != "random" and find_spec("ctranslate2"):
            contestants |= ctranslate2_contestants(options, tokenizer, model.generation_config)
        else:
            print("CTranslate2 is left out: it needs `pip install ctranslate2` and a pretrained model.")

    seconds, memory, texts = defaultdict(list), defaultdict(list), {}
    for predict in contestants.values():
        predict(sorted(rows, key=lambda row: len(row["input_ids"]))[:2])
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
