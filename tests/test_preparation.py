"""A script with prepare_data trains as the command line does."""

from pathlib import Path

import datasets
import jobs
import project
import pytest
import toys
import transformers as hf

from s2strain import Predictor, SpeechCollator, TextMetrics, prepare_data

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
    own = {"processing_class": processor, "data_collator": SpeechCollator(processor)}
    assert_as_the_command(toys.trainer(net, train, **own, **OPTIONS), dev, 19)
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
        ([], {"split": "test"}, "there is Predictor"),
        ([], {"source_colum": "a"}, "Did you mean 'source_column'"),
    ],
)
def test_a_mistake_is_named(data, keys, cause):
    with pytest.raises(ValueError, match=cause):
        prepare_data(data, toys.model(), toys.tokenizer(), cache_dir="cache", **keys)
