"""Metrics by name, from ``evaluate`` and from plain functions, in a trainer, a job, ``compare`` and ``export``."""

import sys
from pathlib import Path

import numpy as np
import project
import pytest
import sacrebleu
import toys
from pytest import approx

from s2strain import TextMetrics, UserError, compare_systems, export_model, run_job

PREDICTIONS = ["The ferry leaves at nine, or so.", "It rained all week.", "We sold the red boat", "Yes."]
REFERENCES = ["At nine, the ferry leaves.", "It rained for the whole week.", "We sold a red boat.", "Yes."]
LIKE_COMET = """
import datasets
import evaluate


class Judge(evaluate.Metric):
    def _info(self):
        texts = {name: datasets.Value("string") for name in ("sources", "predictions", "references")}
        return evaluate.MetricInfo(description="", citation="", features=datasets.Features(texts))

    def _compute(self, sources, predictions, references):
        scores = [len(source) / 100 for source in sources]
        return {"mean_score": sum(scores) / len(scores), "scores": scores}
"""


def test_the_built_in_ones_equal_sacrebleus():
    references = [[text, text.upper()] for text in REFERENCES]
    streams = list(zip(*references, strict=True))
    metrics = TextMetrics("ter", "chrf++", "bleu", "exact_match", bleu_tokenizer="char")
    assert metrics.score(PREDICTIONS, references) == {
        "ter": approx(sacrebleu.corpus_ter(PREDICTIONS, streams).score),
        "chrf++": approx(sacrebleu.corpus_chrf(PREDICTIONS, streams, word_order=2).score),
        "bleu": approx(sacrebleu.corpus_bleu(PREDICTIONS, streams, tokenize="char").score),
        "exact_match": 25,
    }
    assert not metrics.greater_is_better


def like_bertscore(predictions, references):
    lengths = np.array([len(text) for text in predictions])
    return {"precision": list(lengths), "f1": 2.0 * lengths, "hashcode": "v1"}


def like_bleu(predictions, references):
    return {"score": len(predictions), "precisions": [1, 2, 3, 4]}


def test_values_for_each_row_give_a_mean_an_interval_and_a_test():
    mean = np.mean(list(map(len, PREDICTIONS)))
    scores = TextMetrics(like_bertscore, like_bleu, confidence=True).score(PREDICTIONS, REFERENCES)
    assert [scores[f"like_bertscore{key}"] for key in ("", "_f1", "_precision")] == approx([2 * mean, 2 * mean, mean])
    assert scores["like_bertscore_low"] < 2 * mean < scores["like_bertscore_high"]
    assert [key for key in scores if "bleu" in key] == ["like_bleu"]
    longer = [f"{text} and more" for text in PREDICTIONS]
    comparison = TextMetrics(like_bleu, like_bertscore).compare({"a": PREDICTIONS, "b": longer}, REFERENCES)
    tested, untested = (comparison.scores["b"][key] for key in ("like_bertscore", "like_bleu"))
    assert (tested.difference, tested.p_value) == approx((18, 1 / 1001))
    assert (untested.score, untested.low, untested.difference, untested.p_value) == (4, None, 0, None)
    assert "+18.00" in str(comparison) and comparison.to_markdown() and comparison.to_json()


def test_no_metric_takes_anothers_key():
    def first(predictions, references, sources=None):
        return {"precision": 1, "f1": 2, "chrf": 3, "gen_len": 4}

    def second(predictions, references):
        return {"f1": 5, "each": [4, 6, 4, 6], "first": 7}

    scores = TextMetrics(first, second, "chrf", confidence=True).score(PREDICTIONS, REFERENCES)
    assert {key: value for key, value in scores.items() if not key.endswith(("_low", "_high"))} == {
        **{"first": 2, "precision": 1, "f1": 2, "first_chrf": 3, "first_gen_len": 4},
        **{"second": 5, "second_f1": 5, "second_first": 7},
        "chrf": approx(sacrebleu.corpus_chrf(PREDICTIONS, [REFERENCES]).score),
    }
    assert "second_f1_low" in scores and "f1_low" not in scores


def test_nan_is_no_significant_difference(said):
    def sometimes(predictions, references):
        return [np.nan if text == "?" else len(text) for text in predictions]

    comparison = TextMetrics(sometimes).compare({"a": PREDICTIONS, "b": ["?", *PREDICTIONS[1:]]}, REFERENCES)
    assert comparison.scores["b"]["sometimes"].p_value is None and said("gave NaN") and str(comparison)


def test_a_runs_own_metric_may_fall():
    project.create()
    Path("own_errors.py").write_text("def size(predictions, references):\n    return list(map(len, references))\n")
    keys = {"max_steps": 1, "test_file": "dev.jsonl", "metric_for_best_model": None, "greater_is_better": False}
    run_job("config.yaml", metrics=["own_errors:size"], **keys)
    sizes = [len(own["target"]) for own in project.pairs(project.DEV)]
    for given, worst in ((None, max), (True, min)):
        comparison = compare_systems(["out"], metrics="own_errors:size", greater_is_better=given)
        assert len(comparison.worst[0].reference) == worst(sizes)
    del sys.modules["own_errors"]
    with pytest.raises(UserError, match="own_errors:size would run code"):
        run_job({"output_dir": "out", "test_file": "dev.jsonl"})
    assert "own_errors" not in sys.modules


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda predictions, references: {"note": "fine"}], "gave no number"),
        ([lambda predictions, references: [1, 2]], "no list with one for each of the 4 rows"),
        ([lambda texts: 1], "must take predictions and references"),
        ([lambda predictions, references, sources: 1], "needs the sources"),
        ([like_bleu, like_bleu], "Two metrics are called like_bleu"),
        (["absent_module:score"], "cannot import absent_module"),
        (["json:absent"], "json has no function 'absent'"),
        (["blue"], "Did you mean 'bleu'"),
    ],
)
def test_a_mistake_is_named(metrics, message):
    with pytest.raises(UserError, match=message):
        TextMetrics(*metrics).score(PREDICTIONS, REFERENCES)


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_scripts_sources_are_decoded_for_a_metric_that_asks(family):
    given = []
    rows = (toys.chats if family == "llama" else toys.rows)(5)
    metrics = TextMetrics(lambda predictions, references, sources: given.extend(sources) or 0)
    toys.trainer(toys.model(family), predict_with_generate=True, compute_metrics=metrics).evaluate(rows)
    assert given == [toys.text(toys.prompt_of(row) or row["input_ids"]) for row in rows]


def test_a_config_names_them_and_a_stored_run_imports_nothing(said):
    pytest.importorskip("evaluate")
    project.create()
    Path("judge").mkdir()
    Path("judge/judge.py").write_text(LIKE_COMET)
    Path("own_scores.py").write_text(
        "def words(predictions, references):\n    return [len(r.split()) for r in references]\n"
    )
    pairs = project.pairs(project.DEV)
    right = {"judge": np.mean([len(own["source"]) / 100 for own in pairs])}
    right["words"] = np.mean([len(own["target"].split()) for own in pairs])
    names = ["judge", "own_scores:words"]
    keys = {"max_steps": 2, "save_steps": 1, "test_file": "dev.jsonl", "metric_for_best_model": None}
    scores = run_job("config.yaml", metrics=names, **keys).scores
    assert {key: scores[f"eval_{key}"] for key in right} == approx(right)
    assert project.read("out/s2strain_model.json")["chosen_by"] == "judge"

    del sys.modules["own_scores"]
    assert export_model("out", "stored").scores == approx(right, rel=1e-4)
    assert (
        {*export_model("out", "mean", average="last:2").scores}
        == {*compare_systems(["out"]).scores["out"]}
        == {"bleu", "chrf"}
    )
    assert "own_scores" not in sys.modules and len(said("would run code")) == 2
    assert export_model("out", "named", metrics=names).scores == approx(right)
    assert {key: own.score for key, own in compare_systems(["out"], metrics=names).scores["out"].items()} == approx(
        right
    )
    del sys.modules["own_scores"]


def test_empty_outputs_and_their_length_are_logged_and_shown(capsys):
    rows = [{"input_ids": ids, "labels": [5, 6, 7, 8, toys.EOS]} for ids in ([toys.EOS], *[[9, 4, toys.EOS]] * 3)]
    scores = toys.trainer(toys.model(cls=toys.Copier), predict_with_generate=True).evaluate(rows)
    assert (scores["eval_gen_empty_ratio"], scores["eval_gen_length_ratio"]) == (0.25, 6 / 16)
    assert "(25% empty, 0.38x the references' length)" in capsys.readouterr().out


def test_a_run_that_ends_below_the_untouched_model_says_so(capsys):
    project.create()
    for name, rows, rate in (("worse", "dev.jsonl", 1.0), ("better", "train.jsonl", 0.01)):
        options = {"validation_file": rows, "learning_rate": rate, "output_dir": name}
        run_job("config.yaml", max_steps=5, eval_on_start=True, predict_with_generate=False, **options)
        assert ("scores worse than the untouched model: loss" in capsys.readouterr().out) == (name == "worse")


def test_one_system_shows_its_worst_rows_and_its_scores_by_length():
    references = [" ".join(f"w{row}x{word}" for word in range(4 + row // 5)) for row in range(10)]
    predictions = [*references[:7], "nothing of it", references[8], references[9].replace("x2", "y")]
    comparison = TextMetrics("chrf").compare({"a": predictions}, references, sources=references)
    without = sacrebleu.corpus_chrf(predictions[:7] + predictions[8:], [references[:7] + references[8:]]).score
    assert comparison.worst[0].row == 8
    assert comparison.worst[0].effect == approx(comparison.scores["a"]["chrf"].score - without)
    assert [(band.least, band.most, band.rows, band.scores["chrf"]) for band in comparison.by_length] == [
        (4, 4, 5, 100),
        (5, 5, 5, approx(sacrebleu.corpus_chrf(predictions[5:], [references[5:]]).score)),
    ]
    assert all(
        text in own for text in ("source words", "nothing of it") for own in (str(comparison), comparison.to_markdown())
    )
