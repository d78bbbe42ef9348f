import gzip
import io
import json
import shutil
import sys
from itertools import count, islice
from pathlib import Path

import jobs
import project
import pytest
import torch
import toys
import transformers as hf
from project import SOURCES, files, lines, load, plain_outputs, s2strain

from s2strain import Predictor
from s2strain.generation.generator import Generator


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    sampled = '--generation_num_beams 1 --generation_config {"do_sample":true,"num_return_sequences":2} --seed 7'
    return project.with_runs(tmp_path_factory.mktemp("runs"), out="", lora="--lora_r 2", sampled=sampled)


@pytest.fixture(autouse=True)
def own_copy(work_in_tmp_path, trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def expected(sources=SOURCES, folder="out", **options):
    return plain_outputs(load(folder), sources, "w30 ", 6, **{"num_beams": 2, "max_new_tokens": 8, **options})


def predict(command):
    s2strain(f"predict {command} --output new.txt")
    return lines("new.txt")


def type_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize("run", ["out", "lora", "sampled"])
def test_a_runs_test_sources_give_its_predictions_and_leave_it_as_it_was(run):
    before = files(run)
    assert predict(f"{run} test.jsonl") == lines(f"{run}/generated_predictions.txt")
    assert predict(f"{run} sources.txt --window 5 --batch_size 2") == lines(f"{run}/generated_predictions.txt")
    assert len(set(lines("new.txt"))) > 3 and files(run) == before


def test_the_runs_settings_are_used_and_flags_override_them(fast_rows):
    assert predict("out sources.txt") == expected() and sum(fast_rows) == len(SOURCES)
    assert predict("out/checkpoint-1 sources.txt") == expected(folder="out/checkpoint-1")
    flags = "--source_prefix null --max_source_length 50 --num_beams 1 --max_new_tokens 5 --no_repeat_ngram_size 1"
    changed = plain_outputs(load(), SOURCES, num_beams=1, max_new_tokens=5, no_repeat_ngram_size=1)
    assert predict(f"out sources.txt {flags}") == changed != expected()
    assert predict("model sources.txt --max_new_tokens 4") == plain_outputs(load("model"), SOURCES, max_new_tokens=4)


def test_a_run_is_found_from_another_folder_and_its_base_model_is_checked(monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert predict("../lora ../sources.txt") == lines("../lora/generated_predictions.txt")
    shutil.move("../model", "moved")
    with pytest.raises(SystemExit, match="adapter for model, which is not there"):
        predict("../lora ../sources.txt")
    assert predict("../lora ../sources.txt --base_model moved") == lines("../lora/generated_predictions.txt")


def test_each_input_line_gives_one_line_and_only_results_go_to_standard_output(monkeypatch, capsys, said):
    sources = ["", SOURCES[0], " ", "w5 w6 w7 w8 w9 w10\u2028w11", "", ""]
    type_in(monkeypatch, "\r\n".join(sources) + "\r\n")
    capsys.readouterr()
    s2strain("predict out -")
    first, second = expected([sources[1], sources[3]])
    assert capsys.readouterr().out.split("\n") == ["", first, "", second, "", "", ""]
    long = [row for row, source in enumerate(sources, 1) if len(source.split()) > 4]
    assert said(f"{len(long)} of 6 source(s) were truncated to 6 tokens, the first in row {long[0]}.")
    Path("empty.txt").touch()
    assert predict("out empty.txt") == []


def test_without_a_terminal_progress_comes_in_lines(monkeypatch, said):
    monkeypatch.setattr("s2strain.reporting.predictions._SECONDS_BETWEEN_LINES", -1)
    predict("out sources.txt --window 5")
    steps = [f"{rows} of 12 rows are done." for rows in (5, 10, 12)]
    assert set(steps) <= set(said("rows are done")) and said("rows are done")[-1] == steps[-1]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", "\ufeffid;Source\r\n1;w5 w6\r\n2;\r\n3;w7\r\n".encode(), ""),
        ("a.tsv", b"1\tw5 w6\n2\t\n3\tw7\n", "--source_column 1"),
        ("a.txt", b"id,text\n1,w5 w6\n2,\n3,w7\n", "--source_column text"),
        ("a.json", b'[{"en": "w5 w6"}, {"en": ""}, {"en": "w7"}]', "--source_column en"),
        ("a.txt.gz", gzip.compress(b"w5 w6\n\nw7"), ""),
        ("a.en", "w5 w6\r\n\r\nw7\r\n".encode("utf-16"), ""),
    ],
    ids=range(6),
)
def test_any_data_file_is_an_input(name, content, flags):
    Path(name).write_bytes(content)
    first, second = expected(["w5 w6", "w7"])
    assert predict(f"out {name} {flags}") == [first, "", second]


def test_input_that_is_not_read_as_it_looks_is_remarked_on(monkeypatch, said):
    Path("gaps.csv").write_text("source\nw5\n\nw6\n\n\n")
    assert predict("out gaps.csv") == expected(["w5", "w6"]) and said("1 empty row(s) of the input are skipped")
    assert predict("out sources.txt --source_column text") == expected() and said("has no column 'text'")
    type_in(monkeypatch, '{"source": "w5"}\n')
    assert len(predict("out - --window 1")) == 1 and said("are not read as JSON")


def test_stop_strings_end_an_output():
    predictor = Predictor.from_pretrained("out", num_beams=1)
    # transformers spells this word to learn how tokens join.
    predictor.tokenizer.add_tokens(["abcdef"])
    words = predictor(SOURCES[0]).split()
    assert (
        len(words) > 2 and predictor(SOURCES[0], stop_strings=[words[1]]).split() == words[: words.index(words[1]) + 1]
    )


def test_json_lines_have_upstreams_n_best_and_scores():
    s2strain("predict out sources.txt --output new.jsonl --num_beams 3 --num_return_sequences 3")
    net, rows = load(), list(map(json.loads, lines("new.jsonl")))
    assert [row["source"] for row in rows] == SOURCES
    for row in rows[:5]:
        ids = toys.tokenizer()("w30 " + row["source"]).input_ids
        inputs = {"input_ids": torch.tensor([ids[:3] + ids[3:][-3:]])}
        own = net.generate(
            **inputs, num_beams=3, num_return_sequences=3, output_scores=True, return_dict_in_generate=True
        )
        assert [each["prediction"] for each in row["n_best"]] == list(map(toys.text, own.sequences.tolist()))
        assert [each["score"] for each in row["n_best"]] == pytest.approx(own.sequences_scores.tolist(), abs=1e-4)
        assert row["n_best"][0] == {"prediction": row["prediction"], "score": row["score"]}
        assert row.get("truncated", False) == (len(row["source"].split()) > 4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("out sources.txt --output sources.txt", "is an input"),
        ("out sources.txt --output link.txt", "is an input"),
        ("out sources.txt --output train.jsonl", "belongs to the run"),
        ("out sources.txt --output out/generated_predictions.txt", "belongs to the run"),
        ("out sources.txt --output lora/generated_predictions.txt", "belongs to the run"),
        ("lora sources.txt --output model/model.safetensors", "written as text"),
        ("out sources.txt --output config.yaml", "written as text"),
        ("sources.txt out", "sources.txt is a file"),
        ("out sources.txt --base_model model", "is a whole model"),
        ("out sources.txt --output out", "is a folder"),
        ("out sources.txt --output new.csv", "written as text"),
        ("out missing.txt", "missing.txt"),
        ("out broken.jsonl --output new.txt", "broken.jsonl, line 2"),
        ("./missing sources.txt", "There is no folder"),
        ("cache sources.txt", "holds no model"),
        ("out sources.txt --num_beam 2", "Did you mean 'num_beams'"),
        ("out sources.txt --num_beams 0", "num_beams must be a whole number of at least 1"),
        ("out sources.txt --temperature 0.5", "no effect without sampling"),
        ("out sources.txt --num_return_sequences 3", "needs num_beams=3"),
        ("out sources.txt --dtype int8", "dtype must be"),
        ("out sources.txt --device toaster", "cannot be used"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(command, cause):
    Path("link.txt").symlink_to("sources.txt")
    Path("broken.jsonl").write_text('{"source": "w5"}\n{"source": \n')
    before = files(".")
    with pytest.raises(SystemExit, match=cause):
        s2strain(f"predict {command}")
    assert files(".") == before


def test_an_interruption_leaves_the_earlier_output(monkeypatch):
    Path("new.txt").write_text("earlier\n")
    before, generate, calls = files("."), Generator.generate, count()

    def interrupted(*args, **options):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return generate(*args, **options)

    monkeypatch.setattr(Generator, "generate", interrupted)
    with pytest.raises(SystemExit, match="130"):
        predict("out sources.txt --window 2")
    assert files(".") == before


def test_the_predictor_takes_strings_lists_and_endless_streams():
    predictor, right = Predictor.from_pretrained("out"), expected()
    assert predictor(SOURCES[0]) == right[0] and predictor([]) == []
    assert predictor(SOURCES, num_beams=1) == expected(num_beams=1) != right == predictor(iter(SOURCES))
    endless = (SOURCES[next(read) % len(SOURCES)] for read in [count()] for _ in count())
    assert [each.text for each in islice(predictor.stream(endless, window=4), 6)] == right[:6]
    assert next(endless) == SOURCES[8]
    with pytest.raises(ValueError, match="Row 2: expected text, but found NoneType"):
        predictor(["w5", None])
    with pytest.raises(ValueError, match="found a mapping"):
        predictor({"source": ["w5"]})
    with pytest.raises(ValueError, match="source_prefix is set when the predictor is made"):
        predictor("w5", source_prefix="")


def test_a_model_in_training_predicts_without_dropout_and_is_left_as_it_was():
    net = toys.model("bart", dropout=0.5)
    right, config, state = (
        plain_outputs(net, SOURCES, max_new_tokens=6),
        net.generation_config.to_dict(),
        torch.get_rng_state(),
    )
    assert Predictor(net.train(), toys.tokenizer(), max_new_tokens=6)(SOURCES) == right
    assert all(module.training for module in net.modules()) and net.generation_config.to_dict() == config
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="models that generate"):
        Predictor(net.get_encoder(), toys.tokenizer())


def test_two_ranks_print_one_processs_lines():
    # In the last window, one rank has no row.
    done = toys.python("-m", "s2strain", "predict", "sampled", "sources.txt", "--window", 11, ranks=2)
    assert done.stdout == Path("sampled/generated_predictions.txt").read_text()
    assert done.stderr.count("Predicted 12 row(s)") == 1


@pytest.mark.parametrize(
    ("cls", "option"), [(hf.MBartTokenizer, "decoder_start_token_id"), (hf.MBart50Tokenizer, "forced_bos_token_id")]
)
def test_a_multilingual_run_keeps_its_languages_through_predict_and_export(cls, option):
    net, tokenizer = jobs.multilingual(cls)
    net.save_pretrained("many")
    tokenizer.save_pretrained("many")
    flags = "--source_lang de_DE --target_lang fr_XX --max_steps 1 --learning_rate 1e-4 --test_file test.jsonl"
    s2strain(f"train config.yaml --model_name_or_path many --output_dir de-fr {flags}")
    s2strain("export de-fr published")
    net, tokenizer.src_lang = load("de-fr"), "de_DE"

    def into(language):
        inputs = tokenizer(SOURCES, padding=True, return_tensors="pt")
        outputs = net.generate(**inputs, **{option: tokenizer.convert_tokens_to_ids(language)})
        frame = set(tokenizer.all_special_ids) - {tokenizer.mask_token_id}
        return [tokenizer.decode([own for own in ids if own not in frame]).strip() for ids in outputs.tolist()]

    assert predict("de-fr sources.txt") == lines("de-fr/generated_predictions.txt") == into("fr_XX")
    assert predict("published sources.txt") == into("fr_XX")
    assert predict("published sources.txt --target_lang ro_RO") == into("ro_RO") != into("fr_XX")
    with pytest.raises(SystemExit, match=r"no language code for 'ro_R'. Did you mean 'ro_RO'"):
        predict("published sources.txt --target_lang ro_R")
