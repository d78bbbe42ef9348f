"""Where sources and targets slip out of line is found, and data that only looks like it raises no alarm."""

import random
import re
from pathlib import Path

import project
import pytest
import spellers
import transformers as hf

from s2strain import UserError, check_data, prepare_data, run_job

KEYS = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 1}
SLIP = r"out of line from about (?:\S+, )?line (\d+), for some (\d+) rows .* the (sources|targets) lack (\d) line"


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
    line, rows, short, distance = slip_in(sources, targets).groups()
    assert abs(int(line) - 1 - start) <= 15 and abs(int(rows) - (500 - start)) <= 25
    assert (int(distance), short) == (abs(shift), "sources" if shift > 0 else "targets")
    assert check_data(KEYS, train_file="train.jsonl")["train"]["shifted"] == int(rows)


def test_the_first_of_two_slips_is_named_and_ends_where_the_files_meet_again(monkeypatch):
    monkeypatch.setattr("s2strain.data.shifts._ROWS_AT_ONCE", 500)
    sources, targets = translations(1500, 0)
    del sources[1100], sources[750], targets[600]
    line, rows, short, _ = slip_in(sources, targets).groups()
    assert abs(int(line) - 601) <= 15 and abs(int(rows) - 150) <= 25 and short == "targets"


def test_training_warns_of_a_slip_in_any_split(said):
    sources, targets = translations(200, 0)
    Path("dev.en").write_text("\n".join(["english", *sources]))
    Path("dev.fr").write_text("\n".join([*targets, "the end"]))
    keys = {"validation_file": "dev.en", "validation_target_file": "dev.fr", "predict_with_generate": False}
    run_job(KEYS, train_file=write("train.jsonl", *translations(200, 1)), **keys)
    assert said("out of line from about dev.en") and not said("out of line from about train.jsonl")


def test_prepare_data_warns_too(said):
    sources, targets = translations(200, 0)
    rows = [{"source": source, "target": target} for source, target in zip(sources[1:], targets, strict=False)]
    prepare_data(rows, hf.AutoModelForSeq2SeqLM.from_pretrained("base"), spellers.tokenizer("t5"), cache_dir="cache")
    assert said("the sources lack 1 line")


@pytest.mark.parametrize(("name", "short"), [("a.en", "sources"), ("a.fr", "targets"), ("b.fr", "targets")])
def test_files_of_unequal_length_are_refused_with_the_place(name, short):
    sources, targets = translations(400, 0)
    for own, lines in {"a.en": sources, "a.fr": targets, "b.fr": targets}.items():
        Path(own).write_text("\n".join(lines[:200] + lines[200 + (own == name) :]))
    with pytest.raises(UserError, match=f"{name} has only 399") as raised:
        check_data(KEYS, validation_file="a.en", validation_target_file=["a.fr", "b.fr"])
    line, _, found, _ = re.search(SLIP, str(raised.value)).groups()
    assert abs(int(line) - 201) <= 15 and found == short


def test_a_shift_too_wide_to_place_gets_no_clean_report():
    sources, targets = translations(200, 0)
    shifted = str(check_data(KEYS, train_file=write("shifted.jsonl", sources, targets[9:])))
    assert "do not follow" in shifted and "odd ratios" not in shifted
    assert "do not follow" not in str(check_data(KEYS, train_file=write("sound.jsonl", sources, targets)))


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
