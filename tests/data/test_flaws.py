"""A corpus's flaws are found, told and dropped, and a score says which of its rows were trained on."""

import json
import random
from pathlib import Path

import datasets
import jobs
import project
import pytest
import sacrebleu
import spellers
import toys
import transformers as hf
from project import lines, read, s2strain
from pytest import approx

from s2strain import TextMetrics, UserError, check_data, compare_systems, export_model, run_job

KEYS = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 1}
KEYS |= {"train_file": "train.jsonl", "generation_max_length": 5}


def sentence(rng, letters, words):
    return " ".join("".join(rng.choices(letters, k=rng.randint(3, 7))) for _ in range(words))


def translations(count, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(4, 24) for _ in range(count)]
    return [(sentence(rng, "abcdefghijklm", size), sentence(rng, "nopqrstuvwxyz", size)) for size in sizes]


def write(name, pairs):
    project.write_rows(name, ({"source": source, "target": target} for source, target in pairs))
    return name


CLEAN, DEV, TEST = translations(60, 0), translations(6, 1), translations(4, 2)
LEAKS = [(source.upper().replace(" ", "  "), target) for source, target in (*DEV[:3], TEST[0])]
COPIES = [(source, source.title()) for source, _ in translations(5, 3)]
ODD = [(source, target * 4) for source, target in translations(2, 4)]
DIRTY = [*CLEAN, *LEAKS, *COPIES, *ODD, *CLEAN[:7]]


@pytest.fixture
def dirty():
    spellers.save("t5")
    write("train.jsonl", DIRTY)
    keys = {**KEYS, "validation_file": write("dev.jsonl", DEV), "test_file": write("test.jsonl", TEST)}
    Path("config.json").write_text(json.dumps(keys))
    return keys


def test_check_counts_each_kind_and_shows_it_by_line_without_weights(dirty, capsys):
    Path("base/model.safetensors").unlink()
    s2strain("check config.json --json counts.json --bf16 --deepspeed absent.json")
    none = dict.fromkeys(("duplicate", "copy", "ratio", "shifted"), 0)
    assert read("counts.json") == {
        "format": 1,
        "train": {"rows": 78, "leaked": 4, "duplicate": 7, "copy": 5, "ratio": 2, "shifted": 0},
        "validation": {"rows": 6, "leaked": 3, **none},
        "test": {"rows": 4, "leaked": 1, **none},
    }
    report = capsys.readouterr().out
    assert all(f"train.jsonl, line {line}: {DIRTY[line - 1][0][:20]}" in report for line in (61, 65, 70, 72))
    longest = max(len(spellers.tokenizer("t5")(source).input_ids) for source, _ in DEV)
    assert f"longest {longest}" in report and "A perfect model would score BLEU 100.0." in report
    assert "longer than the 4 tokens" in report and not Path("out").exists()
    assert check_data(dirty)["train"] == read("counts.json")["train"]
    with pytest.raises(SystemExit, match="is an input"):
        s2strain("check config.json --json dev.jsonl")


def corrections(rng, source):
    return source if rng.random() < 0.3 else source.replace(source.split()[1], "the", 1)


def summaries(rng, source):
    return " ".join(source.split()[: max(int(rng.lognormvariate(0.7, 0.9)), 1)]) + " so"


def labels(rng, source):
    return rng.choice(["yes", "no", "maybe"])


@pytest.mark.parametrize("target", [corrections, summaries, labels])
def test_what_is_usual_in_a_corpus_raises_no_alarm(target):
    spellers.save("t5")
    rng = random.Random(0)
    write("train.jsonl", [(source, target(rng, source)) for source, _ in translations(300, 0)])
    assert check_data(KEYS)["train"] == {"rows": 300, "leaked": 0, "duplicate": 0, "copy": 0, "ratio": 0, "shifted": 0}


def test_a_source_with_another_prefix_is_no_leak():
    spellers.save("t5")
    sets = {
        name: {"file": write(f"{name}.jsonl", own), "source_prefix": name} for name, own in (("a", CLEAN), ("b", DEV))
    }
    scored = {"a": {"file": "b.jsonl"}, "b": {"file": "b.jsonl"}}
    check = check_data({**KEYS, "train_file": None}, train_sets=sets, validation_sets=scored)
    assert [own["leaked"] for own in check.sets["validation"].values()] == [0, 6]
    assert json.loads(check.to_json())["train"]["sets"]["b"]["leaked"] == check["train"]["leaked"] == 6


def test_filters_drop_those_kinds_and_list_them(dirty, said):
    scores = run_job(dirty, filters=["leaked", "copy", "duplicate"]).scores
    dropped = list(map(json.loads, lines("out/dropped_rows.jsonl")))
    assert [(row["source"], row["target"]) for row in dropped] == [*LEAKS, *COPIES, *CLEAN[:7]]
    assert (dropped[4]["where"], dropped[4]["flaws"]) == ("train.jsonl, line 65", ["copy"])
    assert said("The filters drop 16") and said("filters: [ratio] would drop them") and scores["eval_seen_rows"] == 0
    run_job(dirty, train_file=write("clean.jsonl", [*CLEAN, *ODD]), output_dir="clean")
    assert read("out/s2strain_run.json")["train_checksum"] == read("clean/s2strain_run.json")["train_checksum"]
    # What it has trained on is known, whatever the filters would drop now.
    assert run_job(dirty, filters=["leaked"], do_train=False, test_file="clean.jsonl").scores["test_seen_rows"] == 62
    run_job(dirty, filters=["leaked", "copy", "duplicate"], max_steps=2)
    assert all(
        any(Path("out/earlier-runs").glob(f"*/{name}")) for name in ("dropped_rows.jsonl", "s2strain_rows_1.npy")
    )
    with pytest.raises(UserError, match="would drop all rows"):
        run_job(dirty, filters=["leaked"], validation_file="train.jsonl", output_dir="none")
    with pytest.raises(UserError, match="unknown kind 'leak'"):
        run_job(dirty, filters=["leak"])


def test_a_test_row_without_a_target_gives_no_loss():
    spellers.save("t5")
    keys = {**KEYS, "train_file": None, "per_device_eval_batch_size": 1}
    first, both = (run_job(keys, test_file=write("test.jsonl", rows)) for rows in (TEST, [*TEST, ("abc", "")]))
    assert both.scores["test_loss"] == approx(first.scores["test_loss"])


def test_a_score_says_when_its_rows_were_trained_on(dirty, said, capsys):
    scores = run_job(dirty, metrics=["chrf"], save_predictions=True, save_steps=1).scores
    assert (
        said("of 78 rows, 4 are also in the validation or test data, 7 repeat")
        and not Path("out/dropped_rows.jsonl").exists()
    )
    rows = list(map(json.loads, lines("out/predictions/eval-step-1.jsonl")))[3:]
    unseen = sacrebleu.corpus_chrf([row["prediction"] for row in rows], [[target for _, target in DEV[3:]]]).score
    assert (scores["eval_seen_rows"], scores["test_seen_rows"], scores["eval_chrf_unseen"]) == (3, 1, approx(unseen))
    assert "on the unseen rows)\n3 of the 6 rows of validation were trained on." in capsys.readouterr().out

    Path("half.txt").write_text("".join(f"{text}\n" for text in (TEST[0][1], "a", "b", "c")))
    Path("gold.txt").write_text("".join(f"{target}\n" for _, target in TEST))
    for references in (None, "test.jsonl", "gold.txt"):
        comparison = compare_systems(["out", "half.txt"], references, metrics="exact_match")
        assert [own.score for own in comparison.scores["half.txt"].values()] == [25, 0]
        assert "1 of them were trained on" in str(comparison)
    for name, options in {"stored": {}, "anew": {"average": "last:1"}}.items():
        assert export_model("out", name, **options).scores["chrf_unseen"] == approx(unseen, rel=1e-4)
        assert "trained on 3 of the 6 rows of dev" in Path(name, "README.md").read_text()
    further = {**dirty, "model_name_or_path": "out", "output_dir": "next", "train_file": write("more.jsonl", DEV[5:])}
    assert run_job(further).scores["eval_seen_rows"] == 4


def test_clips_and_conversations_are_seen_by_what_the_model_is_given():
    pytest.importorskip("av")
    jobs.create_speech()
    jobs.write_clip("other/clips/0.wav", jobs.sound(9))
    jobs.write_table("other/clips.csv", [("clips/0.wav", "a", "en"), ("../data/clips/1.flac", "b", "en")])
    assert check_data("speech.yaml", validation_file="other/clips.csv")["validation"]["leaked"] == 1
    jobs.create_chat()
    project.write_rows(
        "dev.jsonl", [{"messages": jobs.turns(first, "an a", "WHY", "b", system="be")} for first in ("hi", "ho")]
    )
    assert check_data("chat.yaml", validation_file="dev.jsonl")["validation"]["leaked"] == 1


@pytest.mark.parametrize("store", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("name", ["t5", "bart", "qwen3"])
def test_a_scripts_token_ids_do_not_hide_a_leak_behind_case_or_spacing(name, store, said):
    spellers.save(name)
    tokenizer, is_chat = spellers.tokenizer(name), name == "qwen3"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def rows(*sources):
        pairs = [(tokenizer(source).input_ids, tokenizer(source[:3]).input_ids) for source in sources]
        if is_chat:
            return store(
                [{"input_ids": asked + answer, "labels": [-100] * len(asked) + answer} for asked, answer in pairs]
            )
        return store([{"input_ids": asked, "labels": answer} for asked, answer in pairs])

    def ones(predictions, references):
        return [float(reference == "THE") for reference in references]

    net = (hf.AutoModelForCausalLM if is_chat else hf.AutoModelForSeq2SeqLM).from_pretrained("base")
    options = {"processing_class": tokenizer, "data_collator": hf.DataCollatorForSeq2Seq(tokenizer)}
    options |= {"predict_with_generate": True, "generation_max_length": 3, "compute_metrics": TextMetrics(ones)}
    run = toys.trainer(net, rows("a dog", "the cat sat", "no"), **options)
    scores = run.evaluate(rows("THE  Cat sat", "the cat sit", "a dog", "sat the cat", "a do"))
    assert (scores["eval_seen_rows"], scores["eval_ones"], scores["eval_ones_unseen"]) == (2, 0.2, 0)
    assert len(said("2 of the 5 eval rows are also training rows")) == 1
    run.train_dataset = toys.Stream(rows("a dog"))
    assert "eval_seen_rows" not in run.evaluate(rows("a dog"))
