"""Targets reach the model whole, generation allows them, and what cannot come back is said at the start."""

import json
import shutil
from pathlib import Path

import jobs
import project
import pytest
import sacrebleu
import spellers
import torch
import toys
import transformers as hf
from project import read
from safetensors.torch import load_file

import s2strain
from s2strain.metrics.defaults import default_metrics

ROWS = [("the cat", "přišli včas, all of them"), ("a dog", "one\ntwo and three more")]
KEYS = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 2}


def write(rows, name="rows.jsonl"):
    project.write_rows(name, ({"source": source, "target": target} for source, target in rows))


def job(rows=ROWS, **keys):
    write(rows)
    return s2strain.run_job({**KEYS, "train_file": "rows.jsonl", "learning_rate": 1e-2, **keys})


def prepared(rows, name, **keys):
    spellers.save(name)
    auto = hf.AutoModelForCausalLM if name == "qwen3" else hf.AutoModelForSeq2SeqLM
    net, tokenizer = auto.from_pretrained("base"), hf.AutoTokenizer.from_pretrained("base")
    rows = [{"source": source, "target": target} for source, target in rows]
    return s2strain.prepare_data(rows, net, tokenizer, cache_dir="cache", **keys), net, tokenizer


def test_no_target_is_cut_and_the_limit_follows_them(said):
    spellers.save("bart")
    job([("a", "b" * 150), ("c", "d" * 300)])
    assert "1 rows; 1 left out for a target over 255 tokens" in said("rows;")[0]
    assert read("out/train_results.json")["tokens_seen"] == 2 * (3 + 152)
    assert read("out/generation_config.json")["max_length"] == 193
    # A limit that was only handed on gives way too.
    job([("a", "b" * 250)], model_name_or_path="out", output_dir="more")
    assert read("more/generation_config.json")["max_length"] == 256


@pytest.mark.parametrize("name", ["bart", "qwen3"])
def test_a_long_source_keeps_its_question(name):
    rows, _, tokenizer = prepared([("Start" + " filler" * 50 + " Why?", "So.")], name, max_source_length=60)
    text = tokenizer.decode(rows[0]["input_ids"], skip_special_tokens=True)
    assert "Start" in text and "Why?" in text and text.count("filler") < 10


def test_the_ceiling_is_the_score_of_targets_that_are_cut(said):
    spellers.save("bart")
    targets = [" ".join(f"w{number}" for number in range(count)) for count in (4, 5, 9, 14)]
    job([("a b c d", target) for target in targets], max_target_length=22)
    score = sacrebleu.corpus_bleu([target[:20] for target in targets], [targets]).score
    (line,) = said("A perfect model")
    assert f"BLEU {score:.1f}: 2 of 4 sampled targets" in line and "max_target_length" in line and "w6 w7" in line


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"add_missing_characters": False}, "add_missing_characters adds"),
        ({"teacher": "base"}, "with a teacher"),
        ({"generation_config": {"min_length": 40}}, "forbidden by min_length"),
        ({"generation_max_length": 6}, "longer than the 5 tokens"),
    ],
)
def test_the_ceiling_names_its_cause(keys, cause, said):
    spellers.save("t5")
    job(**keys)
    assert cause in said("A perfect model would score")[0]


def test_inherited_options_give_way_and_the_users_stand(said):
    banned = spellers.tokenizer("bart").convert_tokens_to_ids(["o", "z"])
    inherited = {"min_length": 56, "no_repeat_ngram_size": 9, "suppress_tokens": banned, "repetition_penalty": 1.2}
    spellers.save("bart", bad_words_ids=[banned[:1], banned], **inherited)
    job(lora_r=2, predict_with_generate=False)
    saved = hf.GenerationConfig.from_pretrained("out")
    assert (saved.min_length, saved.repetition_penalty, saved.no_repeat_ngram_size) == (None, None, 9)
    assert (saved.suppress_tokens, saved.bad_words_ids) == (banned[1:], [banned]) and len(said("give way")) == 1
    job(output_dir="own", generation_config={"min_length": 56, "suppress_tokens": banned})
    saved = hf.GenerationConfig.from_pretrained("own")
    assert (saved.min_length, saved.suppress_tokens) == (56, banned)


def test_a_script_gets_the_same_for_prepared_rows_and_one_line_for_its_own(said):
    spellers.save("bart", min_length=56)
    tokenizer = hf.AutoTokenizer.from_pretrained("base")
    write(ROWS)
    own = [dict(tokenizer(source, text_target=target)) for source, target in ROWS]
    for rows, set_by_script, left in ((None, 56, None), (None, 57, 57), (own, 56, 56)):
        net = hf.AutoModelForSeq2SeqLM.from_pretrained("base")
        net.generation_config.min_length = set_by_script
        rows = rows or s2strain.prepare_data("rows.jsonl", net, tokenizer, cache_dir="cache")
        options = {"processing_class": tokenizer, "data_collator": None, "predict_with_generate": True}
        toys.trainer(net, rows, max_steps=1, **options).train()
        assert net.generation_config.min_length == left
    assert len(said("2 are forbidden by min_length")) == 1


def test_prepare_data_adds_characters_only_when_asked(said):
    _, _, tokenizer = prepared(ROWS, "t5")
    assert "ř" not in tokenizer.get_vocab() and said("A perfect model")
    rows, net, tokenizer = prepared(ROWS, "t5", add_missing_characters=True)
    assert tokenizer.batch_decode(rows["labels"][:], skip_special_tokens=True) == [target for _, target in ROWS]
    toys.trainer(toys.lora(net), rows, max_steps=1, processing_class=tokenizer, data_collator=None).train()
    assert said("trainable_token_indices=list(range(")


@pytest.mark.parametrize("keys", [{"lora_r": 2}, {"freeze_embeds": True, "weight_decay": 0.1}])
def test_only_the_added_rows_move_and_a_resume_is_exact(keys):
    spellers.save("t5")
    keys = {**keys, "max_steps": 4, "save_steps": 2, "new_tokens": ["<b>"]}
    job(**keys)
    shutil.copytree("out/checkpoint-2", "early")
    with project.watching(kill_at=3):
        job(output_dir="killed", **keys)
    job(output_dir="killed", **keys)
    for folder in ("out", "killed", "early"):
        s2strain.export_model(folder, f"plain-{folder}")
    base, early, whole, resumed = (
        load_file(f"{name}/model.safetensors")["shared.weight"]
        for name in ("base", "plain-early", "plain-out", "plain-killed")
    )
    assert torch.equal(whole, resumed) and torch.equal(whole[: len(base)], base)
    assert len(whole) == len(base) + 5 and (whole != early)[len(base) :].any(1).all()


def test_an_adapter_that_is_trained_on_gains_tokens_and_keeps_its_own():
    spellers.save("t5")
    job(lora_r=2)
    job([("a", "žluťoučký kůň is here")], model_name_or_path="out", output_dir="more", learning_rate=0.0)
    for folder in ("out", "more"):
        s2strain.export_model(folder, f"plain-{folder}")
    first, second = (load_file(f"plain-{name}/model.safetensors") for name in ("out", "more"))
    assert len(second["shared.weight"]) == len(first["shared.weight"]) + 5
    torch.testing.assert_close({name: weight[: len(first[name])] for name, weight in second.items()}, first)


def test_a_run_keeps_its_tokenizer_when_its_rows_change():
    spellers.save("t5")
    job()
    job([("a", "žluťoučký kůň")], max_steps=3, resume_from_checkpoint=True, ignore_data_skip=True)
    assert Path("out/tokenizer.json").read_text().count("ž") == 0


def test_of_equal_scores_the_lowest_loss_wins_and_patience_waits():
    spellers.save("t5")
    keys = {"validation_file": "rows.jsonl", "eval_steps": 1, "max_steps": 4, "learning_rate": 1e-4}
    result = job(**keys, metric_for_best_model="rouge2", early_stopping_patience=2, generation_max_length=2)
    assert result.step == 4 and result.scores["eval_rouge2"] == 0 and "eval_bleu" in result.scores
    assert read("out/metrics.json")["best"]["step"] == 4


@pytest.mark.parametrize(
    ("source", "target", "is_speech", "first"),
    [
        ("one two three four five " * 5, "a short summary of it", False, "rouge"),
        ("Please tell me where the station is today", "请告诉我车站在哪里", False, "bleu"),
        ("สวัสดีครับยินดีต้อนรับทุกท่าน", "hello and welcome to you all", False, "bleu"),
        ("Give the plural.", "otters", False, "chrf"),
        ("a.wav", "今日はいい天気です", True, "cer"),
        ("a.wav", "a fine day", True, "wer"),
    ],
)
def test_the_default_metrics_follow_the_data(source, target, is_speech, first):
    assert default_metrics([source], [target], is_speech).names[0] == first


def test_tags_and_reasoning_in_a_scripts_metric():
    tokenizer = spellers.tokenizer("bart")
    ids = tokenizer(["<who> Ann <where> Rome"], return_tensors="np").input_ids
    metrics = s2strain.TextMetrics("chrf", tokenizer=tokenizer, references=["<who> Ann <where> Rome"])
    assert metrics(hf.EvalPrediction(ids, None)) == {"chrf": 100}
    scores, signatures = metrics.score_with_signatures(["<think>a</think> So."], ["<think>b c</think>So."])
    assert scores == {"chrf": 100} and "reasoning:dropped" in signatures["chrf"]


def test_a_run_of_the_last_release_goes_on_as_it_began(said):
    """Its default cut targets at 128 tokens, and it added no characters."""
    spellers.save("t5")
    rows = [("a", "ř" + " b" * 100)]
    job(rows, max_target_length=128, truncation="end", add_missing_characters=False, save_steps=2)
    for path in Path("out").glob("**/s2strain_model.json"):
        path.write_text(json.dumps({**read(path), "format": 1}))
    record = read("out/s2strain_run.json")
    for key in ("max_target_length", "truncation", "add_missing_characters"):
        del record["config"][key]
    del record["choices"]
    Path("out/s2strain_run.json").write_text(json.dumps({**record, "format": 1}))
    assert job(rows, max_steps=3).step == 3 and len(said("1 target(s) truncated to 128")) == 2
    job(rows, model_name_or_path="out", output_dir="new")
    assert "none truncated" in said("rows;")[-1] and said("gains 1 character")


def test_spec_augment_is_told_where_the_padding_is():
    jobs.create_speech()
    net = hf.WhisperForConditionalGeneration.from_pretrained("listener", apply_spec_augment=True)
    processor = hf.AutoProcessor.from_pretrained("listener")
    rows = s2strain.prepare_data("data/clips.csv", net, processor, cache_dir="cache")
    run = toys.trainer(net, rows, processing_class=processor, data_collator=None)
    assert next(iter(run.get_train_dataloader()))["attention_mask"].sum(1).tolist() == [60] * 6
