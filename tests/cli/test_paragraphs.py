"""``predict`` copies columns, and takes paragraphs sentence by sentence."""

import json
from pathlib import Path

import pandas as pd
import project
import pytest
import spellers
import transformers as hf
from project import lines, s2strain

from s2strain import Predictor, run_job


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_columns_are_copied_into_json_lines(name):
    project.create()
    table = pd.DataFrame({"id": [7, 8, 9], "source": ["w5 w6 w7", "", "w8"], "Speaker": ["007", "b", "c"], "more": 1})
    write = {
        "jsonl": lambda: table.to_json(name, orient="records", lines=True),
        "csv": lambda: table.to_csv(name, index=False),
    }
    write.get(name.partition(".")[2], lambda: table.to_parquet(name))()
    s2strain(f"predict model {name} --keep_columns id speaker --max_new_tokens 3 --output new.jsonl")
    rows = list(map(json.loads, lines("new.jsonl")))
    kind = str if name.endswith("csv") else int
    assert [(row["id"], row["speaker"], row["source"]) for row in rows] == [
        (kind(a), c, b) for a, b, c, _ in table.values
    ]
    for flags, message in {
        "ids --jsonl": "no column 'ids'. Did you mean 'id'",
        "id": "needs JSON",
        "score --jsonl": "of its own",
    }.items():
        with pytest.raises(SystemExit, match=message):
            s2strain(f"predict model {name} --keep_columns {flags}")


def test_sentences_are_predicted_alone_and_joined_with_their_line_breaks():
    spellers.save("t5")
    net, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained("base"), spellers.tokenizer("t5")
    sentences = ["Dr. Moss came at 3.15 today.", "The cat sat!", "No more."]
    first, second, third = Predictor(net, tokenizer, max_new_tokens=4)(sentences)
    project.write_rows(
        "rows.jsonl", [{"source": "{}  {}\n\n{}".format(*sentences)}, {"source": " "}, {"source": sentences[1]}]
    )
    s2strain("predict base rows.jsonl --split_sentences --max_new_tokens 4 --output new.jsonl")
    assert [json.loads(line)["prediction"] for line in lines("new.jsonl")] == [
        f"{first} {second}\n\n{third}",
        "",
        second,
    ]
    assert len({first, second, third} - {""}) > 1


def test_outputs_far_shorter_than_the_runs_targets_get_a_hint(said):
    project.create()
    project.write_rows("train.jsonl", [{"source": "w5 " * size, "target": "w6 w7 " * size} for size in range(1, 41)])
    run_job("config.yaml", max_steps=1, do_eval=False, max_target_length=None, metric_for_best_model=None)
    assert project.read("out/s2strain_model.json")["length_ratio"] == pytest.approx(2, rel=0.01)
    Path("long.txt").write_text("The cat sat on the mat. " * 20)
    stopping = {"sequence_bias": [[[1], 99.0]], "max_new_tokens": 9}
    for options, hints in (({"split_sentences": True}, 0), ({}, 1)):
        Predictor.from_pretrained("out", **stopping, **options).predict_file("long.txt", "new.txt")
        assert len(said("pass --split_sentences")) == hints
