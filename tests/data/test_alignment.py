"""Where sources and targets slip out of line is found, and data that only looks like it raises no alarm."""

import random
import re
from pathlib import Path

import project
import pytest
import spellers

from s2strain import check_data, run_job

KEYS = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 1}
SLIP = r"out of line from about (\S+), line (\d+)\. For some (\d+) rows, .* target (\d) row\(s\) (later|earlier)"


@pytest.fixture(autouse=True)
def model():
    spellers.save("t5")


def text(rng, size):
    return "".join(rng.choices("abcdefghijklm", k=max(round(size), 1)))


def translations(count, seed):
    """Lengths vary as those of news do."""
    rng = random.Random(seed)
    sizes = [rng.lognormvariate(4.5, 0.55) for _ in range(count)]
    return [text(rng, size) for size in sizes], [text(rng, size * rng.lognormvariate(0.1, 0.15)) for size in sizes]


def write(name, sources, targets):
    project.write_rows(name, ({"source": a, "target": b} for a, b in zip(sources, targets, strict=False)))
    return name


def slip_in(sources, targets):
    return re.search(SLIP, str(check_data(KEYS, train_file=write("train.jsonl", sources, targets))))


@pytest.mark.parametrize("start", [0, 40, 300])
@pytest.mark.parametrize("shift", [1, -1, 2, -3])
def test_a_slip_is_found_near_its_line(start, shift):
    sources, targets = translations(500, start + shift)
    del (sources if shift > 0 else targets)[start : start + abs(shift)]
    _, line, rows, distance, way = slip_in(sources, targets).groups()
    assert abs(int(line) - 1 - start) <= 15 and abs(int(rows) - (500 - start)) <= 25
    assert (int(distance), way) == (abs(shift), "later" if shift > 0 else "earlier")


def test_the_first_of_two_slips_is_named_and_ends_where_the_files_meet_again(monkeypatch):
    monkeypatch.setattr("s2strain.data.alignment._ROWS_AT_ONCE", 500)
    sources, targets = translations(1500, 0)
    del sources[1100], sources[750], targets[600]
    _, line, rows, _, way = slip_in(sources, targets).groups()
    assert abs(int(line) - 601) <= 15 and abs(int(rows) - 150) <= 25 and way == "earlier"


def test_training_warns_of_a_slip_in_any_split(said):
    sources, targets = translations(200, 0)
    Path("dev.en").write_text("\n".join(["english", *sources]))
    Path("dev.fr").write_text("\n".join([*targets, "the end"]))
    keys = {"validation_file": "dev.en", "validation_target_file": "dev.fr", "predict_with_generate": False}
    run_job(KEYS, train_file=write("train.jsonl", *translations(200, 1)), **keys)
    assert said("out of line from about dev.en") and not said("out of line from about train.jsonl")


def dialogue(turns, _):
    return turns, turns[1:]


def dialogue_in_a_template(turns, _):
    return [f"Reply: {turn}" for turn in turns], turns[1:]


def sorted_by_target(sources, targets):
    return sources, sorted(targets, key=len)


def shuffled(sources, targets):
    return sources, random.Random(0).sample(targets, len(targets))


def tasks_in_turn(sources, _):
    rng = random.Random(0)
    sizes = [(200, 20) if row % 2 else (20, 200) for row in range(len(sources))]
    return [text(rng, size) for size, _ in sizes], [text(rng, size) for _, size in sizes]


def in_line(sources, targets):
    return sources, targets


@pytest.mark.parametrize("make", [in_line, dialogue, dialogue_in_a_template, sorted_by_target, shuffled, tasks_in_turn])
def test_other_data_raises_no_alarm(make):
    assert slip_in(*make(*translations(600, 0))) is None
