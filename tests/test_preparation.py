"""A script with prepare_data trains as the command line does."""

from pathlib import Path

import datasets
import jobs
import pandas as pd
import project
import pytest
import toys
import transformers as hf
from torch.utils.data import ConcatDataset, Subset

from s2strain import Predictor, SpeechCollator, TextMetrics, export_model, prepare_data

OPTIONS = {"max_steps": 2, "learning_rate": 1e-3, "per_device_train_batch_size": 3, "sortish_sampler": True}
OPTIONS |= {"predict_with_generate": True, "output_dir": "script", "compute_metrics": TextMetrics("chrf")}
FLAGS = "--max_steps 2 --metrics chrf --do_predict false"


def assert_as_the_command(run, dev, limit):
    run.train()
    assert project.fingerprint(dict(run.model.named_parameters())) == project.saved()
    scores, right = run.evaluate(dev, max_length=limit), project.read("out/eval_results.json")
    assert [scores["eval_chrf"], scores["eval_loss"]] == pytest.approx([right["eval_chrf"], right["eval_loss"]])


def test_chats_from_a_list_and_a_data_set():
    jobs.create_chat(template=None)
    project.train(FLAGS, config="chat.yaml")
    net, tokenizer = hf.AutoModelForCausalLM.from_pretrained("talker"), hf.AutoTokenizer.from_pretrained("talker")
    rows, keys = [{"messages": chat} for chat in jobs.CHATS], {"max_target_length": 8, "cache_dir": "cache"}
    train = prepare_data(iter(rows), net, tokenizer, **keys)
    dev = prepare_data(datasets.Dataset.from_list(rows), net, tokenizer, split="validation", **keys)
    assert_as_the_command(toys.trainer(net, train, processing_class=tokenizer, data_collator=None, **OPTIONS), dev, 8)
    assert prepare_data(datasets.Dataset.from_list(rows).select([3]), net, tokenizer, **keys)[:] == train[3:4]
    assert Predictor(net, tokenizer, max_new_tokens=8)("q0") == jobs.plain_answers("out", [jobs.turns("q0")])[0]


def test_speech_from_a_file_and_from_samples():
    pytest.importorskip("soundfile")
    jobs.create_speech()
    project.train(FLAGS, config="speech.yaml")
    net, processor = (cls.from_pretrained("listener") for cls in (hf.AutoModelForSpeechSeq2Seq, hf.AutoProcessor))
    train, dev = (
        prepare_data(Path("data/clips.csv"), net, processor, split=split, cache_dir="cache")
        for split in ("train", "validation")
    )
    assert_as_the_command(toys.trainer(net, train, processing_class=processor, data_collator=None, **OPTIONS), dev, 19)
    row = {"audio": {"array": jobs.sound(0), "sampling_rate": 16000}, "text": jobs.CLIPS[0][3]}
    (made,) = prepare_data([row], net, processor, language="en", cache_dir="cache")
    first, second = SpeechCollator(processor)([made, train[0]])["input_features"]
    assert made["labels"] == train[0]["labels"] and first.allclose(second, atol=0.05)


@pytest.mark.parametrize(
    ("data", "keys", "cause"),
    [
        ([{"source": "w4", "target": "w5"}, {"source": "w4"}], {}, "row 2: no column 'target'"),
        ({"train": []}, {}, "Pass one split"),
        ([], {}, "no usable rows"),
        ([], {"language": "fr"}, "are for Whisper"),
        ([], {"split": "test"}, "Test data takes validation"),
        ([], {"source_colum": "a"}, "Did you mean 'source_column'"),
    ],
)
def test_a_mistake_is_named(data, keys, cause):
    with pytest.raises(ValueError, match=cause):
        prepare_data(data, toys.model(), toys.tokenizer(), cache_dir="cache", **keys)


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="a loaded model and its tokenizer"):
        prepare_data([], toys.tokenizer(), toys.model())


PAIRS = [{"source": "w4 w5", "target": "w6"}, {"source": "w7", "target": "w8 w9"}]


def prepared(data=PAIRS, **keys):
    return prepare_data(data, toys.model(), toys.tokenizer(), cache_dir="cache", **keys)


def test_rows_as_people_hold_them():
    right = prepared()[:]
    frame = pd.DataFrame([*PAIRS, {"source": "w4"}])
    renamed = datasets.Dataset.from_list(PAIRS).rename_column("source", "other")
    transformed = renamed.with_transform(lambda batch: {"source": batch["other"], "target": batch["target"]})
    for number, row in enumerate(PAIRS):
        project.write_rows(f"{number}.jsonl", [row])
    for data in (frame, frame.to_dict("records"), transformed, ["0.jsonl", Path("1.jsonl")]):
        assert prepared(data, source_prefix=None)[:] == right
    predictor = Predictor(toys.model(), toys.tokenizer(), max_new_tokens=3)
    assert predictor(frame["target"]) == [*predictor(["w6", "w8 w9"]), ""]
    with pytest.raises(ValueError, match="found a DataFrame"):
        predictor(frame)


def trained(train, net=None, **options):
    run = toys.trainer(net, train, max_steps=1, save_strategy="steps", output_dir="script", **options)
    run.train()
    run.save_model()
    return run


def test_a_scripts_model_remembers_how_it_is_asked(caplog):
    rows = prepared(source_prefix="w30 ", max_source_length=7)
    trained(ConcatDataset([Subset(rows, [0]), rows.shuffle(0).select([1])]))
    export_model("script", "exported")
    for folder in ("script", "script/checkpoint-1", "exported"):
        predictor = Predictor.from_pretrained(folder)
        assert (predictor.source_prefix, predictor.max_source_length) == ("w30 ", 7)
    project.write_rows("test.jsonl", PAIRS)
    Path("score.yaml").write_text("model_name_or_path: script\noutput_dir: script\ntest_file: test.jsonl\ncache_dir: c")
    project.train("--val_max_target_length 4 --use_cpu true", config="score.yaml")
    sources, asked = [row["source"] for row in PAIRS], Predictor.from_pretrained("exported", max_new_tokens=4)
    bare = Predictor.from_pretrained("exported", max_new_tokens=4, source_prefix="")
    assert Path("script/generated_predictions.txt").read_text().splitlines() == asked(sources) != bare(sources)
    other = prepared(source_prefix="w31 ")
    toys.trainer(train=other, max_steps=2, ignore_data_skip=True).train("script/checkpoint-1")
    assert "source_prefix 'w30 ', and these rows have 'w31 '" in caplog.text
    for train, name in (({"a": rows, "b": other}, "b"), (datasets.concatenate_datasets([rows, other]), "train-2")):
        trained(train)
        assert Predictor.from_pretrained("script", corpus=name).source_prefix == "w31 "
        with pytest.raises(ValueError, match="differ in source_prefix"):
            Predictor.from_pretrained("script")
    trained(toys.rows(2))
    assert Predictor.from_pretrained("script").source_prefix == ""


def test_chats_with_model_init_and_with_slips(caplog):
    jobs.create_chat()
    tokenizer = hf.AutoTokenizer.from_pretrained("talker")
    own = {"model_init": lambda: hf.AutoModelForCausalLM.from_pretrained("talker"), "processing_class": tokenizer}
    pd.DataFrame({"messages": jobs.CHATS}).to_parquet("chats.parquet")
    train = prepare_data(pd.read_parquet("chats.parquet"), own["model_init"](), tokenizer, cache_dir="cache")
    run = trained(train, data_collator=None, predict_with_generate=True, **own)
    assert tokenizer.convert_tokens_to_ids("<|e|>") in project.read("script/generation_config.json")["eos_token_id"]
    run.evaluate(train, max_new_tokens=2)
    assert "prepared for training" in caplog.text
    with pytest.raises(ValueError, match="would replace the labels"):
        trained(train, data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), **own)


def test_a_whisper_keeps_the_language_of_its_training_rows_alone():
    pytest.importorskip("soundfile")
    jobs.create_speech()
    processor = hf.AutoProcessor.from_pretrained("listener")
    collator = SpeechCollator(processor)

    def saved_language(*languages, **own):
        net, keys = hf.AutoModelForSpeechSeq2Seq.from_pretrained("listener"), {"audio_column": "path", "cache_dir": "c"}
        train = {code: prepare_data("data/clips.csv", net, processor, language=code, **keys) for code in languages}
        prepare_data("data/clips.csv", net, processor, split="validation", language="en", **keys)
        trained(train, net, **{"processing_class": processor, **own})
        return project.read("script/generation_config.json").get("language")

    assert saved_language("fr", data_collator=collator, processing_class=processor.tokenizer) == "fr"
    scores = export_model("script", "exported", validation_file="data/clips.csv", transcript_column="sentence").scores
    assert [*scores] == ["wer", "cer"]
    assert saved_language("fr", "en", data_collator=lambda rows: collator(rows)) is None
    for wrong in (SpeechCollator, hf.DataCollatorForSeq2Seq(processor.tokenizer)):
        with pytest.raises(ValueError, match=r"SpeechCollator\(processor\)"):
            saved_language("fr", data_collator=wrong)


def test_a_wrong_collator_is_named_for_the_validation_rows_too():
    pytest.importorskip("soundfile")
    jobs.create_speech()
    net, processor = (cls.from_pretrained("listener") for cls in (hf.AutoModelForSpeechSeq2Seq, hf.AutoProcessor))
    rows = prepare_data("data/clips.csv", net, processor, cache_dir="c")
    with pytest.raises(ValueError, match=r"SpeechCollator\(processor\)"):
        trained(rows, net, evaluation=rows, eval_strategy="steps")


def test_a_whisper_forgets_the_prompt_of_an_earlier_fine_tuning():
    pytest.importorskip("soundfile")
    jobs.create_speech()
    net, processor = (cls.from_pretrained("listener") for cls in (hf.AutoModelForSpeechSeq2Seq, hf.AutoProcessor))
    vars(net.generation_config).update(language="fr", task="translate")
    net.save_pretrained("listener")
    rows, own = prepare_data("data/clips.csv", net, processor, cache_dir="c"), {"data_collator": None}
    trained(rows, net, processing_class=processor, **own)
    project.train("--max_steps 1 --do_eval false --do_predict false", config="speech.yaml")
    for folder in ("script", "out"):
        config = project.read(f"{folder}/generation_config.json")
        assert (config.get("language"), config["task"]) == (None, "transcribe")
    for wrapped in (list(rows), rows.to_iterable_dataset()):
        assert trained(wrapped, net, processing_class=processor, **own).state.samples_seen == len(rows)


def test_language_codes_are_generated_and_saved():
    net, tokenizer = jobs.multilingual()
    sets = {
        code: prepare_data(PAIRS, net, tokenizer, source_lang="fr_XX", target_lang=code, cache_dir="c")
        for code in ("de_DE", "es_XX")
    }
    run = trained(sets["de_DE"], net, processing_class=tokenizer, data_collator=None, predict_with_generate=True)
    saved = project.read("script/generation_config.json")["forced_bos_token_id"]
    assert tokenizer.convert_ids_to_tokens(saved) == "de_DE"
    assert hf.AutoTokenizer.from_pretrained("script").src_lang == "fr_XX"
    for code, rows in sets.items():
        assert tokenizer.convert_ids_to_tokens(run.predict(rows, max_length=4).predictions[:, 1]) == [code] * 2
