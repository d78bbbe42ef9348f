import datasets
import jiwer
import numpy as np
import pytest
import sacrebleu
import toys
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer

from s2strain import TextMetrics
from s2strain.config.data import CorpusSettings
from s2strain.metrics import scorers
from s2strain.metrics.normalizer import whisper_normalizer
from s2strain.metrics.scorers import split_sentences

PREDICTIONS = ["The ferry leaves at nine. Dr. Moss is on it.", "It rained all of the week.", "We sold the red boat"]
REFERENCES = ["Dr. Moss is on board. The ferry leaves at nine.", "It rained for the whole week.", "We sold a red boat."]


def test_scores_equal_the_libraries_own(said):
    scores = TextMetrics("bleu", "chrf", "rouge", "wer", "cer").score(PREDICTIONS, REFERENCES)
    assert scores["bleu"] == sacrebleu.corpus_bleu(PREDICTIONS, [REFERENCES]).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(PREDICTIONS, [REFERENCES]).score
    assert (scores["wer"], scores["cer"]) == approx(
        (100 * jiwer.wer(REFERENCES, PREDICTIONS), 100 * jiwer.cer(REFERENCES, PREDICTIONS))
    )
    split = [("Dr. Moss is on board.\nThe ferry leaves at nine.", "The ferry leaves at nine.\nDr. Moss is on it.")]
    split += zip(REFERENCES[1:], PREDICTIONS[1:], strict=True)
    for key in ("rouge1", "rouge2", "rougeL", "rougeLsum"):
        assert scores[key] == approx(100 * np.mean([RougeScorer([key]).score(*pair)[key].fmeasure for pair in split]))
    assert scores["rougeLsum"] > scores["rougeL"]
    assert "tok:13a" in said("BLEU signature")[0]


@pytest.mark.parametrize("extra", [[], [PREDICTIONS[0]]])
def test_rows_that_are_scored_in_parts_give_the_same_scores_and_signatures(extra, monkeypatch):
    references = [[REFERENCES[0], *extra], *REFERENCES[1:]]
    metrics = TextMetrics("bleu", "chrf") if extra else TextMetrics("bleu", "chrf", "wer", "cer")
    whole = metrics.score_with_signatures(PREDICTIONS, references)
    monkeypatch.setattr(scorers, "_ROWS_AT_ONCE", 2)
    assert metrics.score_with_signatures(PREDICTIONS, references) == whole
    assert ("nrefs:var" if extra else "nrefs:1") in whole[1]["bleu"]


def test_tokenised_predictions_get_one_warning(said):
    TextMetrics("bleu").score(["a ."] * 600, ["a."] * 600)
    assert len(said("seem tokenised")) == 1


@pytest.mark.parametrize(
    ("metric", "text", "size"),
    [
        ("rouge", "a " * 7001, "7,001 words"),
        ("wer", "a " * 500_001, "500,001 words"),
        ("cer", "a" * 500_001, "500,001"),
    ],
    ids=["rouge", "wer", "cer"],
)
def test_texts_that_are_too_long_to_align_are_refused(metric, text, size):
    with pytest.raises(ValueError, match=f"{metric} cannot align a prediction of {size}.*the limit"):
        TextMetrics(metric).score([text], [text])


def test_rouge_takes_a_long_text_beside_a_short_one():
    assert TextMetrics("rouge").score(["word"], ["word " * 9999])["rougeL"] == approx(100 * 2 / 10_000)


def test_rows_may_have_different_numbers_of_references():
    references = [REFERENCES[0], [REFERENCES[1], PREDICTIONS[1]], [REFERENCES[2]]]
    scores = TextMetrics("bleu", "rouge").score(PREDICTIONS, references)
    assert scores["bleu"] == sacrebleu.corpus_bleu(PREDICTIONS, [REFERENCES, [None, PREDICTIONS[1], None]]).score
    assert scores["rouge1"] > TextMetrics("rouge").score(PREDICTIONS, REFERENCES)["rouge1"]


@pytest.mark.parametrize("language", [None, "zh_CN", "zho_Hans"])
def test_chinese_gets_its_own_tokenisers(language):
    prediction, reference = ["今天的天气非常好"], ["今天的天气很好"]
    scores = TextMetrics("bleu", "rouge", target_lang=language).score(prediction, reference)
    assert scores["bleu"] == sacrebleu.corpus_bleu(prediction, [reference], tokenize="zh").score > 0
    assert scores["rouge1"] == approx(100 * 2 * 6 / (8 + 7))


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [("Кот спит дома", "кот спит там"), ("बिल्ली घर में", "बिल्ली घर पर"), ("größe ist gut", "Grüße ist gut")],
)
def test_rouge_keeps_the_words_of_any_script(prediction, reference):
    assert TextMetrics("rouge").score([prediction], [reference])["rouge1"] == approx(100 * 2 / 3)


def test_sentences():
    assert split_sentences('He said "Go." She met J. K. Lee at 3.5 km! Why?').split("\n") == [
        'He said "Go."',
        "She met J. K. Lee at 3.5 km!",
        "Why?",
    ]
    assert split_sentences("你好。再见。") == "你好。\n再见。"


def outputs_as_references(rows):
    return [toys.text(ids) + " ¿" for ids in toys.generated(toys.model("flan"), rows, max_length=9)]


@pytest.mark.parametrize("how", ["column", "default column", "list", "by set", "stream"])
def test_raw_references_are_used_rather_than_labels(how):
    rows = toys.rows(9)
    references = outputs_as_references(rows)
    column = {"column": "gold", "default column": "target", "stream": "references"}.get(how, "unused")
    data = [{**row, column: text} for row, text in zip(rows, references, strict=True)]
    data = toys.Stream(data) if how == "stream" else datasets.Dataset.from_list(data)
    given = {"column": "gold", "list": references, "by set": {"other": [], "dev": references}}.get(how)
    run = toys.trainer(
        toys.model("flan"), compute_metrics=TextMetrics("chrf", references=given), predict_with_generate=True
    )
    expected = sacrebleu.corpus_chrf([text[:-2] for text in references], [references]).score
    assert run.evaluate({"dev": data}, max_length=9)["eval_dev_chrf"] == expected > 50


def test_labels_serve_when_there_is_nothing_else_and_under_stock(said):
    rows = toys.rows(9)
    texts = [toys.text(ids) for ids in toys.generated(toys.model(), rows, max_length=9)]
    expected = sacrebleu.corpus_chrf(texts, [[toys.text(row["labels"]) for row in rows]]).score
    for stock in (False, True):
        metrics = TextMetrics("chrf", tokenizer=toys.tokenizer() if stock else None)
        run = toys.trainer(stock=stock, compute_metrics=metrics, predict_with_generate=True)
        assert run.evaluate(rows, max_length=9)["eval_chrf"] == expected
    assert said("decoded labels")


METRIC_SCRIPT = """
import datasets
import evaluate

class Matches(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.Sequence(text)})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"score": sum(p in r for p, r in zip(predictions, references)), "details": [1]}
"""


def test_a_metric_from_evaluate_plugs_in(tmp_path):
    evaluate = pytest.importorskip("evaluate")
    (tmp_path / "matches.py").write_text(METRIC_SCRIPT)
    rows = toys.rows(5)
    right = [toys.text(ids) for ids in toys.generated(toys.model(), rows, max_length=9)]
    data = [
        {**row, "references": ["no", text if n < 3 else "wrong"]}
        for n, (row, text) in enumerate(zip(rows, right, strict=True))
    ]
    run = toys.trainer(compute_metrics=evaluate.load(str(tmp_path / "matches.py")), predict_with_generate=True)
    assert run.evaluate(data, max_length=9)["eval_matches"] == sum(map(bool, right[:3])) > 1


@pytest.mark.parametrize(
    ("metric", "rising"),
    [("bleu", True), ("perplexity", False), ("eval_dev_wer", False), ("cer", False), ("answer", True)],
)
@pytest.mark.parametrize("stock", [False, True])
def test_metrics_know_their_direction(metric, rising, stock):
    args = toys.trainer(metric_for_best_model=metric, stock=stock).args
    assert toys.s2strain.Seq2SeqTrainer(toys.model(), args).args.greater_is_better is rising


@pytest.mark.parametrize("metrics", [None, lambda _: {"mine": 3.0, "other": 4.0}, TextMetrics("chrf", "wer")])
def test_our_keys_never_enter_a_searchs_objective(metrics):
    rows, seen = toys.rows(8), []
    options = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": 1, "eval_strategy": "epoch"}
    run = toys.trainer(
        None, rows, rows, model_init=lambda: toys.model(), compute_metrics=metrics, metric_digits=17, **options
    )

    def space(trial):
        seen.append(trial.study.direction.name)
        return {"label_smoothing_factor": trial.suggest_categorical("smoothing", [0.25])}

    best = run.hyperparameter_search(space, n_trials=1, backend="optuna")
    ready = isinstance(metrics, TextMetrics)
    assert best.objective == (
        7.0 if metrics and not ready else toys.logged(run, "eval_chrf" if ready else "eval_loss")[0]
    )
    assert seen == ["MAXIMIZE" if ready else "MINIMIZE"] and run.label_smoother.epsilon == 0.25


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        (TextMetrics("bleu"), {}, "predict_with_generate=True"),
        (TextMetrics("bleu", references="gold"), {"predict_with_generate": True}, "column 'gold'"),
        (
            TextMetrics("bleu", references=["one"]),
            {"predict_with_generate": True},
            "1 references, but the eval set has 3",
        ),
    ],
)
def test_bad_set_ups_are_named_before_the_first_step(metrics, options, message):
    run = toys.trainer(None, toys.rows(3), toys.rows(3), compute_metrics=metrics, eval_strategy="epoch", **options)
    with pytest.raises(ValueError, match=message):
        run.train()
    assert run.state.global_step == 0


@pytest.mark.parametrize("language", ["hi", "en"])
@pytest.mark.parametrize(("said", "meant"), [("कुली दान", "काला दिन"), ("ป่า ดี", "ป้า ดู"), ("かき はし", "かぎ ばし")])
def test_normalising_merges_no_words(language, said, meant):
    corpus = CorpusSettings.of({"split": "test", "prompt": {"language": language}})
    metrics = TextMetrics("wer", normalize=whisper_normalizer(corpus, {}))
    assert [metrics.score([text], [meant])["wer"] for text in (said, f"{meant}!")] == [100, 0]
