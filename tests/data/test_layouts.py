"""What a row says is used, or the file is refused with the key that settles it."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import project
import pytest
import spellers
from jobs import turns

import s2strain
from s2strain.config.job import JobConfig
from s2strain.data.sources import find_source


def examples(file, split="train", **keys):
    config = JobConfig.parse({"train_file" if "validation_size" in keys else f"{split}_file": file, **keys})
    source = find_source(config.corpora(split)[""])
    return [example for example in source.read() if example], source


def write(name, rows):
    if name.endswith(".jsonl"):
        project.write_rows(name, rows)
    elif name.endswith(".parquet"):
        pd.DataFrame(rows).to_parquet(name)
    else:
        with open(name, "w", newline="") as file:
            cells = ([json.dumps(own) if isinstance(own, list) else own for own in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    return name


FILES = pytest.mark.parametrize("file", ["a.jsonl", "a.csv", "a.parquet"])


@FILES
@pytest.mark.parametrize(
    ("row", "keys", "source"),
    [
        ({"instruction": "Plural.", "input": "otter", "output": "x", "id": "7"}, {}, "Plural.\n\notter"),
        (
            {"instruction": "Plural.", "input": "otter", "output": "x"},
            {"source_column": "instruction"},
            "Plural.\n\notter",
        ),
        ({"Instruction": "Why?", "context": "", "Response": "x", "source": "a forum"}, {}, "Why?"),
        ({"prompt": "Why?", "chosen": "x", "rejected": "y"}, {}, "Why?"),
        ({"input": "otter", "output": "x"}, {}, "otter"),
        ({"q": "{p} {0}", "p": "b", "target": "x"}, {"source_template": r"{{{q}}}\n{p}"}, "{{p} {0}}\nb"),
    ],
)
def test_common_layouts_need_no_key(file, row, keys, source):
    (example,), read = examples(write(file, [row]), **keys)
    assert (example.source, example.references, example.turns) == (source, ["x"], None) and not read.remarks
    assert [*read.unused] == [name for name in row if name in ("id", "source", "rejected")]


@FILES
@pytest.mark.parametrize(
    "row",
    [
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
        {"system_prompt": "s", "history": turns("a", "b"), "question": "c", "response": "d"},
        {"prompt": "a", "messages": turns("a", "b", "c", "d", system="s")},
        {"chosen": turns("a", "b", "c", "d", system="s"), "rejected": turns("a", "e")},
    ],
)
def test_system_and_history_make_a_conversation(file, row):
    (example,), _ = examples(write(file, [row]))
    assert (example.turns, example.references) == (turns("a", "b", "c", system="s"), ["d"])


def test_a_context_that_is_not_read_is_named():
    _, read = examples(write("a.jsonl", [{"source": "a", "context": "b", "target": "c"}]))
    assert 'source_template: "{source}\\n\\n{context}"' in read.remarks["context"]


@pytest.mark.parametrize(
    ("name", "text", "keys", "cause"),
    [
        ("a.jsonl", '{"prompt": "a", "question": "b", "answer": "c"}', {}, "source_column, or join"),
        ("a.jsonl", '{"question": "a", "solution": "b", "answer": "c"}', {}, "Name one with target_column"),
        ("a.jsonl", '{"passage": "a", "target": "c"}', {"source_template": "{pasage}"}, "Did you mean {passage}"),
        ("a.jsonl", "{}", {"source_template": "{a"}, "not closed"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", {}, "git lfs pull"),
        ("a.jsonl.gz", "version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS pointer"),
        ("a.txt", '\ufeff<?xml version="1.0"?>\n<seg id="1">Hi</seg>\n', {}, "is XML"),
        ("a.sgm", '<srcset setid="a">\n<seg id="1">Hi</seg>\n', {}, "is XML or SGML"),
        ("a.csv", "<!DOCTYPE html>\n<html>", {}, "a web page"),
        ("a.json", '{"source": {"0": "a"}, "target": {"0": "b"}}', {}, 'orient="records"'),
    ],
)
def test_a_file_that_is_something_else_is_named(name, text, keys, cause):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        examples(name, "test", **keys)


def test_text_may_begin_with_a_tag():
    Path("a.txt").write_text("<b>Hi</b>\n")
    assert examples("a.txt", "test")[0][0].source == "<b>Hi</b>"


def test_a_list_with_bars_keeps_its_quotes():
    Path("metadata.csv").write_text('LJ1|"Go," he said.|"Go," he said.\nLJ2|It is "so|"It is so\n')
    found, _ = examples("metadata.csv", source_column="0", target_column="2")
    assert [(own.source, *own.references) for own in found] == [("LJ1", '"Go," he said.'), ("LJ2", '"It is so')]


def test_an_object_of_rows_by_id_may_be_larger_than_a_row():
    rows = {f"id{number}": {"source": "a" * 60_000, "target": number} for number in range(100)}
    Path("a.json").write_text(json.dumps(rows, indent=1))
    assert [own.references for own in examples("a.json")[0]] == [[str(number)] for number in range(100)]


@pytest.mark.parametrize("size", [0.2, 30])
def test_held_out_rows_go_by_their_source(size):
    rng = random.Random(0)
    rows = [{"source": rng.choice(["Row ", "row  "]) + str(rng.randrange(300)), "target": "t"} for _ in range(600)]

    def sides(count):
        write("a.jsonl", rows[:count])
        found = [examples("a.jsonl", split, validation_size=size)[0] for split in ("train", "validation")]
        assert sum(map(len, found)) == count
        return len(found[1]), *({own.source.split()[1] for own in side} for side in found)

    count, train, validation = sides(300)
    assert train.isdisjoint(validation) and (30 <= count <= 34 if size > 1 else 35 < count < 85)
    _, more_train, more_validation = sides(600)
    assert train <= more_train and (size > 1 or validation <= more_validation)


def test_a_run_holds_out_skips_bad_answers_and_hands_its_template_on(said):
    spellers.save("t5")
    rows = [{"q": f"q{n}", "p": f"p{n}", "output": f"a{n}", "label": n != 0, "id": n} for n in range(9)]
    keys = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 1}
    keys |= {"source_template": "{q}: {p}", "validation_size": 3, "max_target_length": 4}
    assert s2strain.run_job(keys, train_file=write("a.csv", rows)).scores["eval_rows"] == 3
    assert said("a.csv: 5 rows; 1 skipped for a label that is false")[0].endswith("unused columns: id.")
    s2strain.export_model("out", "plain", dtype="bfloat16")
    assert "a.csv (held out)" in Path("plain/README.md").read_text().replace("\\", "")
    predictor = s2strain.Predictor.from_pretrained("plain")
    assert next(predictor.stream({"q": "a", "p": "b"})).source == "a: b"
    for row, source in (({"p": "b", "q": "a"}, "a: b"), ({"source": "c"}, "c")):
        predictor.predict_file(write("new.csv", [row]), "new.jsonl")
        assert project.read("new.jsonl")["source"] == source


@FILES
def test_a_label_of_zero_is_false_in_a_preference_set_and_elsewhere_unused(file):
    judged, _ = examples(write(file, [{"prompt": "a", "completion": "b", "label": label} for label in (0, 1)]))
    classed, source = examples(write(file, [{"source": "a", "target": "b", "label": label} for label in (0, 1)]))
    assert [own.is_rejected for own in (*judged, *classed)] == [True, False, False, False]
    assert list(source.unused) == ["label"]


def test_a_lone_message_is_an_answer_and_two_system_messages_are_joined():
    asked = [{"from": "system", "value": "Two."}, {"from": "human", "value": "a"}]
    row = {"conversations": asked, "system": "One.", "chosen": {"from": "gpt", "value": "b"}}
    (example,), _ = examples(write("a.jsonl", [row]))
    assert (example.turns, example.references) == (turns("a", system="One.\n\nTwo."), ["b"])


def test_an_answer_that_is_not_to_be_trained_is_not():
    chat = turns("a", "b", "c", "d")
    chat[3]["train"] = False
    assert examples(write("a.jsonl", [{"messages": chat}]))[0][0].references == ["b"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"source": "a", "target": {"name": "b"}}, "store it as a string"),
        ({"query": "a", "answers": "b", "tools": [{"name": "c"}]}, "no column 'target'"),
    ],
)
def test_a_target_that_cannot_be_read_is_named(row, message):
    with pytest.raises(s2strain.UserError, match=message):
        examples(write("a.jsonl", [row]))


def test_a_data_set_whose_messages_differ_in_their_keys():
    chat = turns("a", "b")
    chat[1]["reasoning_content"] = "c"
    project.write_rows("set/train.jsonl", [{"messages": chat}, {"messages": turns("d", "007")}])
    corpus = JobConfig.parse({"dataset_name": "set", "cache_dir": "cache"}).corpora("train")[""]
    first, second = find_source(corpus).read()
    assert (first.answer["reasoning"], first.references, second.references) == ("c", ["b"], ["007"])


def test_a_run_is_not_scored_on_rows_that_it_trained_on_and_keeps_its_template():
    spellers.save("t5")
    write("a.jsonl", [{"question": f"a{n}", "passage": "b", "answer": "c"} for n in range(12)])
    keys = {"model_name_or_path": "base", "train_file": "a.jsonl", "output_dir": "out", "cache_dir": "cache"}
    keys |= {"source_template": "{passage} {question}", "use_cpu": True, "max_steps": 1, "generation_max_length": 3}
    s2strain.run_job(keys, validation_size=3)
    assert s2strain.run_job(keys, validation_size=2, do_train=False).scores["eval_rows"] == 2
    with pytest.raises(s2strain.UserError, match="may have trained on the rows"):
        s2strain.run_job(keys, validation_size=4, do_train=False)
    with pytest.raises(s2strain.UserError, match="needs a column 'passage'"):
        s2strain.Predictor.from_pretrained("out")({"question": "a", "context": "b"})
