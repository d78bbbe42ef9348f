import gzip
import json
from pathlib import Path

import project
import pytest
from project import load_config

from s2strain.jobs.config_file import save_config


def aliases(levels, first='"x"'):
    lines = [f"  a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, levels + 1)]
    return "\n".join(["sweep_space:", f"  a0: &a0 {first}", *lines, ""])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", aliases(7)),
        ("a.yaml", aliases(4, "x" * 1000)),
        ("a.yaml", "sweep_space: &a {b: *a}"),
        ("a.yaml", "metrics: " + "[" * 21 + "]" * 21),
        ("a.yaml", "metrics:\n" + "- " * 2000),
        ("a.yaml", "# " + "x" * 1_000_000),
        ("a.json", '{"metrics": ' + "[" * 21 + "]" * 21 + "}"),
        ("a.json", "[" * 100_000),
    ],
    ids=range(8),
)
def test_a_config_past_the_limits_is_refused(name, text):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=rf"{name}(, line 1)? is too large.*1,000,000 characters, 50,000 values"):
        load_config(name, [])


def test_aliases_work_within_the_limits_but_not_as_keys_and_flags_have_the_same_limits():
    Path("a.yaml").write_text(aliases(2))
    assert load_config("a.yaml", [])["sweep_space"]["a2"] == [["x"] * 9] * 9
    with pytest.raises(ValueError, match="--sweep_space is too large"):
        load_config("a.yaml", ["--sweep_space", "&a {b: *a}".join(("{a: ", "}"))])
    Path("a.yaml").write_text(aliases(2) + "*a2 : 1")
    with pytest.raises(ValueError, match=r"a\.yaml, line \d: a key must be text"):
        load_config("a.yaml", [])


def test_a_pasted_no_break_space_is_named():
    Path("a.yaml").write_text("seed:\xa01\nmax_steps: 2\n", "utf-8")
    with pytest.raises(ValueError, match=r"a\.yaml, line 2: not YAML.*no-break space"):
        load_config("a.yaml", [])


def test_a_json_config_keeps_its_text_and_its_lines():
    Path("a.json").write_text('{"run_name": 1.50,\n"source_prefix": "a\\u0085 \\/\u2028", "eval_steps": null}', "utf-8")
    assert load_config("a.json", []) == {"run_name": "1.50", "source_prefix": "a\x85 /\u2028", "eval_steps": None}
    Path("a.json").write_text('{"sweep_space": {"seed": [1]},\n"seed": 1,\n\n"seed": 2}')
    with pytest.raises(ValueError, match=r"line 4: seed is set twice; it is also at a\.json, line 2"):
        load_config("a.json", [])


def test_lists_and_numbers_of_data_keys_survive_saving():
    Path("a.yaml").write_text("train_file: a b, c.csv\nsource_column: 0\ntarget_column: [1, 007]\ndelimiter: tab")
    flags = ["--test_file", "[x].csv", "--validation_file", "a", "b", "--validation_target_file", "[c, d]"]
    expected = {
        "train_file": "a b, c.csv", "source_column": "0", "target_column": ["1", "007"], "delimiter": "tab",
        "test_file": "[x].csv", "validation_file": ["a", "b"], "validation_target_file": ["c", "d"],
    }  # fmt: skip
    assert load_config("a.yaml", flags) == expected
    save_config(expected, Path("b.yaml"))
    assert load_config("b.yaml", []) == expected


def test_a_run_on_shards_without_a_header_warns_once_and_is_finished_when_run_again(said):
    project.create()
    for number, pair in enumerate(project.pairs(project.TRAIN)[:4]):
        Path(f"t-{number}.tsv.gz").write_bytes(gzip.compress(f"{pair['source']}\tw5 kůň\tw6\n".encode()))
    flags = (
        "--train_file t-* --validation_file t-1.tsv.gz t-0.tsv.gz --source_column 0 --target_column 1 2 --max_steps 1"
    )
    assert list(project.train(flags)) == [1]
    assert [line.partition(":")[0] for line in said("unknown to the tokenizer")] == [
        "t-0.tsv.gz and 3 more",
        "t-0.tsv.gz and 1 more",
    ]
    assert json.loads(Path("out/s2strain_run.json").read_text())["config"]["target_column"] == ["1", "2"]
    assert not project.train(config="out/s2strain_config.yaml")
