"""A prediction is scored against its own row's references, or the evaluation says why not. The model copies."""

import json
import math
import random
import tracemalloc
from pathlib import Path

import datasets
import pytest
import sacrebleu
import torch
import toys
import transformers as hf
from pytest import approx

import s2strain
from s2strain import TextMetrics
from s2strain.evaluation import built_rows


def copy_rows(count, seed=0, column=None):
    rng = random.Random(seed)
    sources = [[*rng.sample(range(4, 40), rng.randint(5, 9)), toys.EOS] for _ in range(count)]
    return [{"input_ids": ids, "labels": ids, **({column: toys.text(ids)} if column else {})} for ids in sources]


def sources(rows):
    return [toys.text(row["input_ids"]) for row in rows]


def copier(metrics, evaluation=None, **options):
    net = toys.model(cls=toys.Copier)
    return toys.trainer(net, copy_rows(8), evaluation, compute_metrics=metrics, predict_with_generate=True, **options)


DEV, OTHER = copy_rows(4), copy_rows(4, seed=1)
LONGER = [f"{text} w4 w5 w6" for text in sources(DEV)]
LONGER_BLEU = approx(sacrebleu.corpus_bleu(sources(DEV), [LONGER]).score)


@pytest.mark.parametrize("references", [LONGER, {"eval": LONGER}, "gold"])
def test_a_wrapped_metric_keeps_its_references(references):
    metrics = TextMetrics("bleu", references=references)
    rows = [{**row, "gold": text} for row, text in zip(DEV, LONGER, strict=True)]
    assert copier(lambda p: {**metrics(p), "x": 1}, rows).evaluate()["eval_bleu"] == LONGER_BLEU != 100


@pytest.mark.parametrize("references", [LONGER, {"eval": LONGER, "test": sources(OTHER)}, "gold"])
@pytest.mark.parametrize("as_lists", [False, True])
def test_a_wrapper_may_make_a_prediction_of_its_own(references, as_lists):
    metrics = TextMetrics("bleu", references=references)

    def wrapper(given):
        ids = given.predictions.tolist() if as_lists else given.predictions.copy()
        return metrics(hf.EvalPrediction(ids, given.label_ids))

    run = copier(wrapper, [{**row, "gold": text} for row, text in zip(DEV, LONGER, strict=True)])
    assert run.evaluate()["eval_bleu"] == LONGER_BLEU
    other = [{**row, "gold": text} for row, text in zip(OTHER, sources(OTHER), strict=True)]
    assert run.predict(other).metrics["test_bleu"] == approx(100)


def test_lists_by_name_follow_the_set_and_not_the_default_prefix():
    doubled = [f"{text} {text}" for text in sources(OTHER)]
    doubled_bleu = approx(sacrebleu.corpus_bleu(sources(OTHER), [doubled]).score)
    run = copier(TextMetrics("bleu", references={"eval": LONGER, "test": doubled, "plain": sources(DEV)}), DEV)
    assert run.evaluate(OTHER)["eval_bleu"] == doubled_bleu and run.predict(DEV).metrics["test_bleu"] == LONGER_BLEU
    assert run.evaluate(metric_key_prefix="plain")["plain_bleu"] == approx(100)
    with pytest.raises(ValueError, match="is another set's"):
        run.evaluate([{"input_ids": row["input_ids"]} for row in OTHER])
    run = copier(TextMetrics("bleu", references={"a": LONGER, "b": doubled}), {"a": DEV, "b": OTHER})
    assert run.evaluate("b")["eval_bleu"] == run.evaluate()["eval_b_bleu"] == doubled_bleu
    run = copier(TextMetrics("bleu", references={"dev": LONGER}), {"dev": DEV, "noisy_dev": DEV[::-1]})
    with pytest.raises(ValueError, match="references for dev, and none for eval_noisy_dev"):
        run.evaluate()


@pytest.mark.parametrize("kind", ["list", "arrow", "stream"])
@pytest.mark.parametrize("joined", [True, False])
def test_a_collator_may_sort_its_rows(kind, joined):
    rows, pad = copy_rows(12, column="references"), hf.DataCollatorForSeq2Seq(toys.tokenizer())
    data = rows if kind == "list" else datasets.Dataset.from_list(rows)
    data = data.to_iterable_dataset() if kind == "stream" else data
    run = copier(TextMetrics("bleu"), per_device_eval_batch_size=4, eval_do_concat_batches=joined)
    run.data_collator = lambda batch: pad(sorted(batch, key=lambda row: int(row["labels"][0])))
    output = run.predict(data)
    assert output.metrics["test_bleu"] == approx(100)
    ids = output.predictions if joined else [row for batch in output.predictions for row in batch]
    assert toys.tokenizer().batch_decode(ids, skip_special_tokens=True) == sources(rows)


def test_references_in_another_order_than_the_rows_are_refused(said):
    rows = copy_rows(12)
    texts = sources(rows)
    with pytest.raises(ValueError, match=r"another order than the eval rows: row 10 .* of row 11"):
        copier(TextMetrics("bleu", references=[*texts[:10], texts[11], texts[10]]), rows).evaluate()
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset().shuffle(seed=1)
    with pytest.raises(ValueError, match="another order"):
        copier(TextMetrics("bleu", references=texts), stream).evaluate()
    copier(TextMetrics("bleu", references=texts), stream.remove_columns("labels")).evaluate()
    assert said("nothing shows that they are in the order")
    # Labels that are classes repeat, and may differ from the references without being another row's.
    classes = [{"input_ids": [5 + row % 2, toys.EOS], "labels": [5 + row % 2, toys.EOS]} for row in range(6)]
    assert copier(TextMetrics("chrf", references=sources(classes)[::-1]), classes).evaluate()["eval_chrf"] < 100


def test_a_sampler_of_the_users_is_named_as_why_a_column_cannot_be_read():
    run = copier(TextMetrics("bleu", references="gold"), copy_rows(4, column="gold"))
    run._get_eval_sampler = torch.utils.data.RandomSampler
    with pytest.raises(ValueError, match="sampler of your own"):
        run.evaluate()


def test_a_saved_score_keeps_its_own_settings():
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "bleu"}
    run = copier(TextMetrics("bleu"), DEV, max_steps=2, save_strategy="steps", **options)
    run.train()
    folder = Path(run.args.output_dir)
    run.train(resume_from_checkpoint=True)
    short, long = (run.evaluate(max_new_tokens=limit) for limit in (3, 30))
    for name, metrics, limit in ("short", short, 3), ("long", long, 30):
        run.save_metrics(name, metrics)
        saved = json.loads((folder / f"{name}_results.json").read_text())
        assert saved["eval_scoring"]["generation"]["max_new_tokens"] == limit
    summary = json.loads((folder / "metrics.json").read_text())
    assert summary["scoring"]["eval"]["generation"]["max_new_tokens"] == 30
    assert summary["best_scoring"]["generation"].get("max_new_tokens") not in (3, 30)


def test_an_empty_cell_of_pandas_is_no_reference():
    assert TextMetrics("chrf").score(["a b", "c"], ["a b", math.nan]) == {"chrf": approx(100), "unscored_rows": 1}


@pytest.mark.parametrize("given_to_trainer", [True, False])
def test_a_list_of_references_is_one_sets(given_to_trainer, said):
    run = copier(TextMetrics("bleu", references=LONGER), DEV if given_to_trainer else None)
    if not given_to_trainer:
        run.evaluate(DEV)
    assert run.predict(OTHER).metrics["test_bleu"] == approx(100) and said("is another set's")
    assert run.predict(datasets.Dataset.from_list(DEV)).metrics["test_bleu"] == LONGER_BLEU
    with pytest.raises(ValueError, match=r"is another set's.*metric_key_prefix"):
        run.predict([{"input_ids": row["input_ids"]} for row in OTHER])


def test_a_list_that_fits_the_test_rows_labels_is_theirs():
    assert copier(TextMetrics("bleu", references=LONGER), OTHER).predict(DEV).metrics["test_bleu"] == LONGER_BLEU


class Reshuffling(toys.Stream):
    def __iter__(self):
        return iter(random.sample(self.rows, len(self.rows)))


class Drawing(toys.OnTheFly):
    def __getitem__(self, row):
        return random.choice(self.rows)


@pytest.mark.parametrize("kind", [Reshuffling, Drawing])
@pytest.mark.parametrize("column", ["references", "gold"])
def test_references_travel_with_rows_that_differ_at_each_reading(kind, column, monkeypatch):
    monkeypatch.setattr(built_rows, "_WINDOW_BYTES", 8000)
    metrics = TextMetrics("bleu", references=None if column == "references" else column)
    run = copier(metrics, save_predictions=True, per_device_eval_batch_size=4)
    assert run.evaluate(kind(copy_rows(50, column=column)))["eval_bleu"] == approx(100)
    saved = [json.loads(line) for line in Path("out/predictions/eval-step-0.jsonl").read_text().splitlines()]
    assert len(saved) == 50 and all(row["prediction"] == row["reference"] for row in saved)


@pytest.mark.parametrize("stock", [False, True])
def test_too_few_references_for_a_stream_are_refused(stock):
    metrics = TextMetrics("bleu", references=sources(DEV), tokenizer=toys.tokenizer())
    with pytest.raises(ValueError, match=r"4 references, but the \w+ set has 8 rows"):
        copier(metrics, stock=stock).evaluate(toys.Stream(DEV + OTHER))


def test_blanks_are_no_references():
    long, metrics = "a b c d e f g h i j k l", TextMetrics("bleu", "wer")
    alone = metrics.score(["a b c d"], [long])
    assert alone["bleu"] == approx(100 * math.exp(1 - 12 / 4)) and metrics.score(["a b c d"], [[long, ""]]) == alone
    assert metrics.score(["x", "a b c d", "y", "z"], [" ", long, [], None]) == {**alone, "unscored_rows": 3}


@pytest.mark.parametrize("misleading", [True, False])
def test_the_column_in_use_is_named_once_and_compared_with_the_labels(misleading, said):
    rows = [{**row, "target": "de" if misleading else text} for row, text in zip(DEV, LONGER, strict=True)]
    run = copier(TextMetrics("bleu"), datasets.Dataset.from_list(rows))
    run.evaluate(), run.evaluate()
    assert len(said("taken from the column 'target'")) == 1 and len(said("unlike the labels")) == misleading


def test_the_warning_about_unlike_references_quotes_no_row_while_the_console_is_uploaded(said, monkeypatch):
    monkeypatch.setattr("s2strain.logs.console_is_uploaded", lambda: True)
    copier(TextMetrics("bleu"), datasets.Dataset.from_list([{**row, "target": "private"} for row in DEV])).evaluate()
    (warning,) = said("unlike the labels")
    assert "private" not in warning and warning.count("not shown") == 2


@pytest.mark.parametrize("language", [None, "en"])
@pytest.mark.parametrize("russian", [1, 1000])
def test_rouge_does_not_depend_on_the_order_of_the_scripts(language, russian):
    rows = ["the cat sleeps at home"] * 1000 + ["кот спит дома"] * russian
    assert TextMetrics("rouge", target_lang=language).score(rows, rows)["rougeL"] == 100


def test_one_accent_leaves_the_stemmer_on():
    scores = TextMetrics("rouge", use_stemmer=True).score(["cats walked", "a café"], ["cat walking", "a café"])
    assert scores["rouge1"] == 100


@pytest.mark.parametrize("language", ["chinese", "Chinese (Simplified)", "mandarin", "cn"])
def test_a_language_by_name(language):
    scores = TextMetrics("bleu", "rouge", target_lang=language).score(["今天的天气很好"], ["今天的天气很好"])
    assert (scores["bleu"], scores["rouge2"]) == approx((100, 100))


def test_a_subset_is_the_same_whatever_the_seed_and_says_which_rows_it_has():
    rows, seen = copy_rows(30), []

    def metrics(prediction):
        seen.append(prediction.row_numbers.tolist())
        assert toys.trimmed(prediction.label_ids, skip=0) == [rows[row]["labels"] for row in seen[-1]]
        return {}

    for seed in (1, 2):
        run = copier(metrics, rows, eval_subset_size=5, eval_strategy="steps", eval_steps=1, max_steps=1, seed=seed)
        run.train()
    run.evaluate()
    assert seen[0] == seen[1] != list(range(5)) and seen[2] == list(range(30))
    assert toys.logged(run, "eval_rows") == [5, 30]


def test_a_long_prompt_cuts_only_its_own_answer():
    config = hf.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=1, n_head=2, n_positions=32, eos_token_id=1, pad_token_id=0
    )
    net, rows = hf.GPT2LMHeadModel(config), [{"input_ids": [5] * 28}, {"input_ids": [6] * 3}]
    for batch in (1, 2):
        run = toys.trainer(net, predict_with_generate=True, per_device_eval_batch_size=batch)
        output = run.predict(rows, max_new_tokens=20, suppress_tokens=[toys.EOS, toys.PAD])
        assert (output.predictions != toys.PAD).sum(1).tolist() == [4, 20]
        assert output.metrics["test_gen_limit_ratio"] == 1


@pytest.mark.parametrize("own_step", [False, True])
def test_labels_that_are_the_answer_alone_are_told_by_their_content(own_step):
    class Watching(s2strain.Seq2SeqTrainer):
        def prediction_step(self, *args, **kwargs):
            return super().prediction_step(*args, **kwargs)

    net, prompt = toys.model("gpt2"), [5, 6, 7, 8]
    answer = net.generate(torch.tensor([prompt]), max_new_tokens=4, suppress_tokens=[0, 1, 2, 3])[0, 4:].tolist()
    options = {"predict_with_generate": True, "compute_metrics": TextMetrics("chrf")}
    run = toys.trainer(net, cls=Watching if own_step else s2strain.Seq2SeqTrainer, **options)
    output = run.predict([{"input_ids": prompt, "labels": answer}], max_new_tokens=4, suppress_tokens=[0, 1, 2, 3])
    assert output.predictions.tolist() == [prompt * own_step + answer] and "test_loss" not in output.metrics
    assert (output.metrics["test_chrf"], output.metrics["test_gen_len"]) == (100, 4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_routers_loss_is_not_in_the_perplexity(smoothing):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    router = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    net = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=40, num_key_value_heads=2, **sizes, **router))
    ids = torch.tensor(DEV[0]["input_ids"])
    tokens_alone = torch.nn.functional.cross_entropy(net(ids[None]).logits[0, :-1], ids[1:]).item()
    metrics = toys.trainer(net, label_smoothing_factor=smoothing).evaluate(DEV[:1])
    assert metrics["eval_perplexity"] == approx(math.exp(tokens_alone), rel=1e-4)
    assert smoothing or metrics["eval_loss"] > tokens_alone + 0.5


def test_the_loss_of_a_spectrogram_gives_no_perplexity():
    shape = (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in shape}
    sizes |= {"speech_decoder_prenet_units": 8, "speech_decoder_postnet_units": 8, "use_guided_attention_loss": False}
    net = hf.SpeechT5ForTextToSpeech(hf.SpeechT5Config(hidden_size=8, num_mel_bins=4, **sizes))
    rows = [{"input_ids": torch.tensor([4, 5, 2]), "labels": torch.randn(6, 4)}] * 2
    metrics = toys.trainer(net, data_collator=hf.default_data_collator).evaluate(rows)
    assert math.isfinite(metrics["eval_loss"]) and "eval_perplexity" not in metrics


def test_the_result_files_say_what_the_scores_depend_on():
    rows = copy_rows(4, column="target")
    run = copier(TextMetrics("bleu", "rouge", use_stemmer=True), rows, generation_num_beams=2)
    run.save_metrics("eval", run.evaluate())
    scoring = json.loads(Path("out/eval_results.json").read_text())["eval_scoring"]
    assert json.loads(Path("out/metrics.json").read_text())["scoring"] == {"eval": scoring}
    assert "tok:13a" in scoring["signatures"]["bleu"] and "stemmer:yes" in scoring["signatures"]["rouge"]
    assert scoring["references"] == "the column 'target'"
    assert (scoring["generation"]["num_beams"], scoring["generation"]["max_new_tokens"]) == (2, 64)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_subset_reads_only_its_own_rows():
    table = datasets.Dataset.from_dict(
        {name: [row[name]] * 50_000 for row in copy_rows(1, column="target") for name in row}
    )
    run = copier(TextMetrics("chrf"), table.shuffle(seed=0), eval_subset_size=8)
    run._evaluator.purpose = type(run._evaluator.purpose)(scheduled=True)
    run.evaluate()
    assert peak_bytes(run.evaluate) < 1_500_000


def test_one_long_output_costs_one_array():
    rows = [*copy_rows(1) * 2000, {"input_ids": [5] * 500, "labels": [5]}]
    run = copier(None, per_device_eval_batch_size=64)
    run.predict(rows[:2])
    assert peak_bytes(lambda: run.predict(rows)) < 1.4 * len(rows) * 501 * 8
