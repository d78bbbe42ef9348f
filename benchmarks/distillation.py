"""A model, a student with half of its decoder, and that student after an epoch of distillation."""

import common
import sacrebleu
from after_training import in_turns

import s2strain


def main(options):
    tokenizer = common.load_tokenizer(options.model)
    teacher = common.load_model(options.model)
    fresh, student = (s2strain.make_student(teacher, decoder_layers=options.layers) for _ in range(2))
    rows, _ = common.load_rows(options, tokenizer)
    settings = {"per_device_train_batch_size": options.batch, "num_train_epochs": 1, "sortish_sampler": True}
    settings |= {"learning_rate": options.learning_rate, "warmup_steps": 0.05}
    common.make_trainer(s2strain, student, tokenizer, rows, teacher=teacher, **settings).train()

    pairs = common.load_pairs(options, options.test)[: options.test_rows]
    sources, references = ([pair[side] for pair in pairs] for side in ("source", "target"))

    def translating(model):
        limits = {"batch_size": 32, "max_new_tokens": options.max_target}
        return lambda: s2strain.Predictor(model, tokenizer, source_prefix=options.prefix, **limits)(sources)

    models = {"teacher": teacher, "fresh student": fresh, "distilled student": student}
    seconds, outputs = in_turns({name: translating(model) for name, model in models.items()}, options.rounds)
    lines = []
    for name, own, texts in zip(models, seconds, outputs, strict=True):
        bleu = sacrebleu.corpus_bleu(texts, [references]).score
        tokens = sum(map(len, tokenizer(texts).input_ids))
        lines.append(
            [name, f"{bleu:.1f}", f"{tokens / len(texts):.1f}", common.spread(own, 1), common.ratios(seconds[0], own)]
        )
    print(common.table(["", "BLEU", "tokens in an output", "seconds", "speed"], lines))


if __name__ == "__main__":
    parser = common.make_parser(__doc__)
    common.add_data_options(parser, rows=4000)
    parser.add_argument("--test", required=True, help="as --data")
    parser.add_argument("--test-rows", type=int, default=192, help="how many, drawn at random")
    parser.add_argument("--layers", type=int, default=3, help="in the student's decoder")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="at its peak")
    common.describe_machine()
    main(parser.parse_args())
