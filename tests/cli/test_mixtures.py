import json
from pathlib import Path

import jobs
import project
import pytest
import toys
from project import DEV, TRAIN, history, lines, load, plain_outputs, read, s2strain, saved, train
from pytest import approx

from s2strain import Predictor, cli, export_model

SOURCES = [pair["source"] for pair in project.pairs(DEV)]


@pytest.fixture(autouse=True)
def mixture(work_in_tmp_path):
    jobs.create_mixture()


def losses(folder):
    sets = {"big": jobs.with_prefix(DEV, "w30"), "small": jobs.with_prefix(TRAIN[20:23], "w31")}
    return {name: project.loss_of(folder, rows) for name, rows in sets.items()}


def test_each_set_has_its_prefix_through_a_resume_predict_and_export(capsys, said):
    whole = train("--output_dir whole --max_steps 8", config="mixture.yaml")
    assert "small   4 rows   50.0% of the mix  3 time(s) an epoch" in said("An epoch is 24 rows")[0]
    assert history("whole")[-1]["tokens_seen_small"] == 3 * toys.real_tokens(jobs.with_prefix(TRAIN[20:], "w31"))
    train("--max_steps 8", kill_at=4, config="mixture.yaml")
    assert train("--max_steps 8", config="mixture.yaml") == {step: whole[step] for step in range(3, 9)}
    scores, right = read("out/eval_results.json"), losses("out")
    assert {name: scores[f"eval_{name}_loss"] for name in right} == approx(right, rel=1e-5)
    assert scores["eval_mean_loss"] == approx(sum(right.values()) / 2, rel=1e-5)
    assert "the best by mean_loss" in capsys.readouterr().out
    s2strain("train out/s2strain_config.yaml")
    assert read("out/eval_results.json")["eval_mean_chrf"] == scores["eval_mean_chrf"]

    assert export_model("out", "published").scores["small_chrf"] == scores["eval_small_chrf"]
    assert export_model("out", "again", average="best:1").scores == approx(export_model("out", "third").scores)
    Path("new.txt").write_text("\n".join(SOURCES))
    for folder in ("out", "published"):
        s2strain(f"predict {folder} new.txt --corpus small --output small.txt")
        assert lines("small.txt") == plain_outputs(load(), SOURCES, "w31 ") != plain_outputs(load(), SOURCES, "w30 ")
        with pytest.raises(SystemExit, match=r"differ in source_prefix.*corpus: big, small"):
            s2strain(f"predict {folder} new.txt")
    with pytest.raises(ValueError, match="differ in source_prefix"):
        export_model("out", "fourth", validation_file="dev.jsonl")
    turned = '{"small":{"file":"small.jsonl","source_prefix":"w31 "},"big":{"file":"big.jsonl","source_prefix":"w30 "}}'
    flags = ["--train_sets", turned, "--dataset_weights", "{big: 9, small: 9}", "--max_steps", "8"]
    cli.main(["train", "mixture.yaml", *flags, "--test_file", "dev.jsonl", "--source_prefix", "w31 "])
    assert lines("out/generated_predictions.txt") == lines("small.txt") == Predictor.from_pretrained("out")(SOURCES)
    with pytest.raises(SystemExit, match="belongs to the run"):
        s2strain("predict out new.txt --corpus big --output small.jsonl")


def test_any_set_chooses_the_best_and_patience_waits_for_it():
    flags = "--learning_rate 0.03 --max_steps 14 --eval_steps 1 --save_steps 1 --pack_batches false"
    train(f"{flags} --metric_for_best_model small_loss --early_stopping_patience 2", config="mixture.yaml")
    by_step = {
        name: {line["step"]: line[key] for line in history() if (key := f"eval_{name}_loss") in line}
        for name in ("big", "small")
    }
    best = {name: min(own, key=own.get) for name, own in by_step.items()}
    assert best["big"] != best["small"] and saved() == saved(f"out/checkpoint-{best['small']}")
    assert read("out/s2strain_model.json")["last_step"] == min(best["small"] + 2, 14)
    assert not train(f"{flags} --metric_for_best_model big_loss --early_stopping_patience 2", config="mixture.yaml")
    assert saved() == saved(f"out/checkpoint-{best['big']}")


def test_each_set_is_read_and_generated_in_its_own_languages():
    net, tokenizer = jobs.multilingual()
    net.save_pretrained("many")
    tokenizer.save_pretrained("many")
    Path("many.yaml").write_text(
        f"""model_name_or_path: many{jobs.COMMON}max_target_length: 8
save_predictions: true
train_sets:
  fr: &first {{file: big.jsonl, source_lang: en_XX, target_lang: fr_XX}}
  ro: {{<<: *first, source_lang: de_DE, target_lang: ro_RO}}
validation_sets: {{fr: dev.jsonl, ro: dev.jsonl}}
"""
    )
    train("--max_steps 2", config="many.yaml")
    exported, texts = export_model("out", "published", average="last:1").scores, []
    for name, source, target in (("fr", "en_XX", "fr_XX"), ("ro", "de_DE", "ro_RO")):
        tokenizer.src_lang = source
        inputs = tokenizer(SOURCES, padding=True, return_tensors="pt")
        outputs = load().generate(**inputs, forced_bos_token_id=tokenizer.convert_tokens_to_ids(target))
        texts.append([text.strip() for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)])
        written = map(json.loads, lines(f"out/predictions/eval_{name}-step-2.jsonl"))
        assert [row["prediction"] for row in written] == texts[-1]
        assert Predictor.from_pretrained("published", corpus=name)(SOURCES) == texts[-1]
        assert exported[f"{name}_chrf"] == approx(read("out/eval_results.json")[f"eval_{name}_chrf"])
    assert texts[0] != texts[1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("  small: {file: small.jsonl, s", "  big: {file: small.jsonl, s", "two sets called big"),
        ("{file: big.jsonl,", "{fiel: big.jsonl,", "train_sets: big: unknown key 'fiel'"),
        ("{file: big.jsonl,", "{weight: 2, file: big.jsonl,", "weights go in one key"),
        ("{file: big.jsonl,", "{", "either file or dataset_name"),
        ("{big: 1, small: 1}", "{big: 1}", "no weight for 'small'"),
        ("big: dev.jsonl", "news: dev.jsonl", "news needs its source_prefix"),
        ("big: dev.jsonl", "mean: dev.jsonl", "cannot name a set"),
        ("use_cpu", "test_file: dev.jsonl\nuse_cpu", "differ in source_prefix"),
        ("use_cpu", "train_file: dev.jsonl\nuse_cpu", "both set"),
        ("best_model: loss", "best_model: news_loss", "mean, big, small"),
    ],
)
def test_a_mistake_is_named(old, new, cause):
    Path("mixture.yaml").write_text(Path("mixture.yaml").read_text().replace(old, new))
    with pytest.raises(SystemExit, match=cause):
        s2strain("train mixture.yaml")
