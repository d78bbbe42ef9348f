import json
import unicodedata

import numpy as np
import pytest
import sacrebleu
import toys
from pytest import approx
from sacrebleu.significance import PairedTest

from s2strain import TextMetrics

REFERENCES = [toys.text(row["labels"]) for row in toys.rows(30, longest=16)]


def noisy(share, seed):
    rng = np.random.default_rng(seed)
    slips = ("", "other", "two more")
    return [" ".join(rng.choice(slips) if rng.random() < share else w for w in row.split()) for row in REFERENCES]


SYSTEMS = {"base": noisy(0.3, 1), "near": noisy(0.27, 2), "better": noisy(0.1, 3)}


@pytest.mark.parametrize("streams", [[REFERENCES], [REFERENCES, noisy(0.2, 4)]], ids=["one", "two"])
def test_bleu_and_chrf_agree_with_sacrebleus_paired_test(streams):
    streams = [[text.strip() or "other" for text in stream] for stream in streams]
    metrics = {"BLEU": sacrebleu.BLEU(references=streams), "chrF2": sacrebleu.CHRF(references=streams)}
    _, theirs = PairedTest(list(SYSTEMS.items()), metrics, None, test_type="bs", n_samples=1000)()
    ours = TextMetrics("bleu", "chrf").compare(SYSTEMS, list(zip(*streams, strict=True))).scores
    for key, name in (("bleu", "BLEU"), ("chrf", "chrF2")):
        for system, result in zip(SYSTEMS, theirs[name], strict=True):
            own = ours[system][key]
            assert (own.score, (own.high - own.low) / 2) == approx((result.score, result.ci), abs=1e-3)
            assert own.p_value == approx(result.p_value)
        assert ours["better"][key].p_value < 0.01 and ours["near"][key].p_value > 0.05


def test_rouge_and_error_rates_equal_scoring_each_resample_anew():
    jiwer = pytest.importorskip("jiwer")
    from rouge_score.rouge_scorer import RougeScorer

    references, systems = np.array(REFERENCES[:8]), {name: np.array(SYSTEMS[name][:8]) for name in ("base", "near")}
    draws, rouge = np.random.default_rng(12345).choice(8, (1000, 8)), RougeScorer(["rougeL"])
    found = TextMetrics("rouge", "wer", "cer").compare({k: v.tolist() for k, v in systems.items()}, REFERENCES[:8])
    resamples = {}
    for name, texts in systems.items():
        f1 = np.array([rouge.score(*pair)["rougeL"].fmeasure for pair in zip(references, texts, strict=True)])
        resamples[name, "rougeL"] = 100 * f1[draws].mean(1)
        for key in ("wer", "cer"):
            rates = [getattr(jiwer, key)(references[rows].tolist(), texts[rows].tolist()) for rows in draws]
            resamples[name, key] = 100 * np.array(rates)
    for (name, key), scores in resamples.items():
        own = found.scores[name][key]
        assert [own.low, own.high] == approx(np.sort(scores)[[25, 974]])
        if name == "near":
            gaps = abs(scores - resamples["base", key])
            assert own.p_value == approx(((gaps - gaps.mean() > abs(own.difference)).sum() + 1) / 1001)


def test_a_system_does_not_differ_from_itself():
    found = TextMetrics("bleu").compare({"a": SYSTEMS["base"], "b": SYSTEMS["base"]}, REFERENCES)
    assert (found.scores["b"]["bleu"].p_value, found.gained, found.lost) == (1, {"b": []}, {"b": []})


@pytest.mark.parametrize("key", ["bleu", "wer"])
def test_the_rows_that_are_shown_are_those_that_move_the_score_most(key):
    pytest.importorskip("jiwer")
    metrics, base, near, references = TextMetrics(key), SYSTEMS["base"], SYSTEMS["near"], ["", *REFERENCES[1:]]
    before = metrics.score(base, references)[key]
    effects = [metrics.score([*base[:row], near[row], *base[row + 1 :]], references)[key] - before for row in range(30)]
    found = metrics.compare({"base": base, "near": near}, references, shown_rows=2)
    ranked = sorted(effects, reverse=key == "bleu")
    assert [change.effect for change in found.gained["near"] + found.lost["near"]] == approx(
        ranked[:2] + ranked[:-3:-1]
    )
    for change in found.gained["near"] + found.lost["near"]:
        assert (change.effect, change.prediction) == (approx(effects[change.row - 1]), near[change.row - 1])
    assert found.rows == 29


def test_the_table_keeps_names_that_look_like_numbers():
    found = TextMetrics("chrf").compare({"007": ["b"], "1e5": ["a"]}, ["a"])
    assert str(found).splitlines()[:3] == [
        "metric  system   score      95% interval  difference  p",
        "chrf    007       0.00      0.00 to 0.00",
        "chrf    1e5     100.00  100.00 to 100.00     +100.00  0.001 *",
    ]


def test_texts_stay_text():
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable(["table", "strikethrough"])
    text = "a | b <img src=x> **c** [d](e) `f` ~~g~~ &amp; \\| \x1b[2J\nh"
    found = TextMetrics("chrf").compare({"base": ["z"], "<b>|_x_": [text]}, [text])
    assert json.loads(found.to_json())["gained"]["<b>|_x_"][0]["prediction"] == text and "\x1b" not in str(found)
    inline = [token.children for token in markdown.parse(found.to_markdown()) if token.children]
    assert {child.type for children in inline for child in children} == {"text"}
    assert {"<b>|_x_", text.replace("\x1b", r"\x1b").replace("\n", r"\n")} <= {cell[0].content for cell in inline}


@pytest.mark.parametrize(
    ("systems", "cause"),
    [({"a": REFERENCES[1:]}, "a has 29 rows"), ([REFERENCES], "dict of lists"), ({"a": [None] * 30}, "a, row 1")],
)
def test_systems_that_do_not_fit_are_refused(systems, cause):
    with pytest.raises(ValueError, match=cause):
        TextMetrics("bleu").compare(systems, REFERENCES)


def test_confidence_adds_sacrebleus_interval_and_changes_no_score():
    scores = TextMetrics("bleu", confidence=True).score(SYSTEMS["base"], REFERENCES)
    theirs = sacrebleu.BLEU().corpus_score(SYSTEMS["base"], [REFERENCES], n_bootstrap=1000)
    assert scores["bleu_low"] < scores["bleu"] == theirs.score < scores["bleu_high"]
    assert (scores["bleu_high"] - scores["bleu_low"]) / 2 == approx(theirs._ci, abs=1e-3)


@pytest.mark.parametrize(("own", "gold"), [("NFC", "NFC"), ("NFD", "NFC"), ("NFC", "NFD"), ("NFD", "NFD")])
def test_accents_that_are_stored_differently_match(own, gold):
    texts = [[unicodedata.normalize(form, "une fièvre élevée")] for form in (own, gold)]
    scores, signatures = TextMetrics("chrf").score_with_signatures(*texts)
    assert scores == {"chrf": 100} and ("unicode:NFC" in signatures["chrf"]) == ("NFD" in (own, gold))
