import json
import shutil
from pathlib import Path

import project
import pytest
import sacrebleu
import toys
from project import TEST, files, lines, read, s2strain

from s2strain import compare_systems
from s2strain.reporting import plot

TARGETS = [pair["target"] for pair in TEST]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {"a": "--confidence --metrics chrf", "b": "--generation_num_beams 1 --max_steps 1"}
    return project.with_runs(tmp_path_factory.mktemp("runs"), **runs, other="--test_file dev.jsonl --max_steps 1")


@pytest.fixture(autouse=True)
def own_copy(work_in_tmp_path, trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    Path("gold.txt").write_text("\n".join(TARGETS) + "\n")


def chrf(run, *references):
    return sacrebleu.corpus_chrf(lines(f"{run}/generated_predictions.txt"), references or [TARGETS]).score


def test_runs_are_scored_on_their_own_test_data_with_the_first_ones_metrics(capsys):
    capsys.readouterr()
    s2strain("compare a b --json result.json --markdown result.md")
    scores, shown = read("result.json")["scores"], capsys.readouterr().out
    assert list(scores["b"]) == ["chrf"] and scores["b"]["chrf"]["difference"] == pytest.approx(chrf("b") - chrf("a"))
    own = read("a/test_results.json")
    assert [scores["a"]["chrf"][key] for key in ("score", "low", "high")] == pytest.approx(
        [chrf("a"), own["test_chrf_low"], own["test_chrf_high"]], rel=1e-3
    )
    for text in (shown, Path("result.md").read_text()):
        assert f"{chrf('b'):.2f}" in text and "chrF2 signature" in text and "most chrf" in text
    s2strain("compare a b --json -")
    assert json.loads(capsys.readouterr().out) == read("result.json")


def test_runs_files_and_kinds_of_references_mix():
    s2strain("predict b test.jsonl --output b.jsonl")
    Path("b.txt").write_text("\n".join(lines("b/generated_predictions.txt")) + "\n\n", "utf-16", newline="\r\n")
    shutil.copy("b.jsonl", "b.out")
    for references in (None, "gold.txt", "test.jsonl"):
        scores = compare_systems(["a", "b", "b.jsonl", "b.txt", "b.out"], references).scores
        assert scores["b"] == scores["b.jsonl"] == scores["b.txt"] == scores["b.out"] and scores["b"][
            "chrf"
        ].score == chrf("b")
    two = compare_systems(["b"], ["gold.txt", "sources.txt"]).scores["b"]
    assert list(two) == ["bleu", "chrf"] and two["chrf"].score == chrf("b", TARGETS, project.SOURCES)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("a other", r"a \(12 rows of test.jsonl\) and other \(6 rows of dev.jsonl\) had different test data"),
        ("a short.txt", "has 12 rows, but short.txt has 11"),
        ("a b --references short.txt", "has 12 rows, but short.txt has 11"),
        ("a b --references reversed.jsonl", "a was given other sources than those in reversed.jsonl"),
        ("gold.txt sources.txt", "Name the references"),
        ("a model", "model has no test predictions"),
        ("a a", "named twice"),
        ("a b --metrics blue", "Unknown metric 'blue'"),
        ("a b --references gold.txt --json gold.txt", "is an input"),
        ("a b --json other/s2strain_run.json", "belongs to the run"),
        ("a b --json b/test_results.json", "belongs to the run"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(command, cause):
    Path("short.txt").write_text("\n".join(TARGETS[:-1]))
    project.write_rows("reversed.jsonl", TEST[::-1])
    before = files(".")
    with pytest.raises(SystemExit, match=cause):
        s2strain(f"compare {command}")
    assert files(".") == before


def test_test_data_that_has_changed_is_not_taken_for_the_runs():
    project.write_rows("test.jsonl", TEST[::-1])
    with pytest.raises(SystemExit, match="has changed since it was tested"):
        s2strain("compare a b")
    project.train("--output_dir c --test_file test.jsonl --max_steps 1")
    with pytest.raises(SystemExit, match="different test data: the sources differ"):
        s2strain("compare a c")


def test_comparing_does_not_wait_for_torch():
    toys.python("-c", "import sys, s2strain.cli as c; c.main(['compare', 'a', 'b']); assert 'torch' not in sys.modules")


def test_plot_draws_the_interval_as_a_band():
    pytest.importorskip("matplotlib")
    logged = [line for line in project.history("a") if "eval_chrf" in line]
    figure = plot.draw({"a": plot.read_curves("a", "steps")}, "steps")
    bands = {panel.get_title("left"): panel.collections for panel in figure.axes}
    assert [title for title in bands if "chrf" in title] == [title for title in bands if bands[title]] == ["eval chrf"]
    corners = set(map(tuple, bands["eval chrf"][0].get_paths()[0].vertices.tolist()))
    assert corners == {(line["step"], line[f"eval_chrf_{end}"]) for line in logged for end in ("low", "high")}


def test_a_row_that_was_skipped_is_left_out_for_every_system():
    Path("gold.txt").write_text("a b c\nd e f\n")
    Path("whole.txt").write_text("a b c\nx y z\n")
    project.write_rows("part.jsonl", [{"prediction": "a b x"}, {"prediction": "", "skipped": True}])
    scores = compare_systems(["whole.txt", "part.jsonl"], references="gold.txt", metrics=["wer"]).scores
    assert [scores[name]["wer"].score for name in ("whole.txt", "part.jsonl")] == pytest.approx([0, 100 / 3])
