"""Frozen weights in half precision, whole modules beside LoRA, and models that also see."""

from pathlib import Path

import jobs
import project
import pytest
import spellers
import torch
import transformers as hf
from safetensors.torch import load_file

import s2strain
from s2strain.jobs import setup

KEYS = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 2}
KEYS |= {"train_file": "rows.jsonl", "validation_file": "rows.jsonl", "generation_max_length": 5, "eval_steps": 2}
KEYS |= {"learning_rate": 1e-2, "save_steps": 1, "metric_for_best_model": "loss"}


@pytest.fixture(autouse=True)
def rows(work_in_tmp_path):
    project.write_rows("rows.jsonl", [{"source": "the cat", "target": "is ř"}, {"source": "a dog", "target": "no"}])


@pytest.mark.parametrize(
    ("name", "keys", "frozen"),
    [
        ("t5", {"bf16": True}, torch.bfloat16),
        ("llama3", {"model_dtype": "bf16", "lora_modules_to_save": ["lm_head", "norm"]}, torch.bfloat16),
        ("gemma", {"bf16": True, "model_dtype": "float32", "lora_modules_to_save": ["lm_head"]}, torch.float32),
        ("t5", {"lora_modules_to_save": ["shared"]}, torch.float32),
        ("flan", {"lora_modules_to_save": ["lm_head"]}, torch.float32),
    ],
)
def test_weights_that_train_stay_in_float32(name, keys, frozen, monkeypatch):
    spellers.save(name)
    loaded, load = [], setup.load_model
    monkeypatch.setattr(setup, "load_model", lambda *args, **named: loaded.append(load(*args, **named)) or loaded[-1])
    result = s2strain.run_job(KEYS, lora_r=2, **keys)
    dtypes = {(weight.requires_grad, weight.dtype) for weight in loaded[0].parameters()}
    assert dtypes == {(True, torch.float32), (False, frozen)}
    with project.watching(kill_at=2):
        s2strain.run_job(KEYS, lora_r=2, output_dir="killed", **keys)
    s2strain.run_job(KEYS, lora_r=2, output_dir="killed", **keys)
    adapters = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("out", "killed"))
    torch.testing.assert_close(*adapters, rtol=0, atol=0)
    assert s2strain.Predictor.from_pretrained("out").model.get_decoder().dtype == frozen
    s2strain.export_model("out", "plain")
    if frozen == torch.float32:
        again = s2strain.run_job(KEYS, model_name_or_path="plain", output_dir="again", do_train=False)
        assert again.scores["eval_loss"] == pytest.approx(
            result.scores["eval_loss"], rel=0.01 if "bf16" in keys else 1e-5
        )
    base, plain = (load_file(f"{folder}/model.safetensors") for folder in ("base", "plain"))
    table = next(key for key in ("lm_head.weight", "shared.weight", "model.embed_tokens.weight") if key in base)
    is_whole = "lora_modules_to_save" in keys
    assert torch.equal(plain[table][: len(base[table])], base[table]) != is_whole


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"load_in_4bit": True}, "needs lora_r"),
        ({"lora_r": 2, "lora_modules_to_save": ["lm_haed"]}, "Did you mean 'lm_head'"),
        ({"model_dtype": "int8"}, "must be float32"),
    ],
)
def test_a_mistake_is_named(keys, cause):
    spellers.save("t5")
    with pytest.raises(s2strain.UserError, match=cause):
        s2strain.run_job(KEYS, **keys)


def save_seer(family):
    tokenizer = spellers.tokenizer("gemma")
    text = {"vocab_size": len(tokenizer) + 4, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    if family == "qwen3_5":
        text["layer_types"] = ["full_attention"]
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4}
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("base/preprocessor_config.json").write_text('{"size": 8}')


@pytest.mark.parametrize(("family", "keys"), [("qwen3_5", {}), ("qwen3_5", {"lora_r": 2}), ("gemma3", {"lora_r": 2})])
def test_a_vision_tower_is_kept_as_it_is(family, keys):
    save_seer(family)
    s2strain.run_job(KEYS, weight_decay=0.1, **keys)
    s2strain.export_model("out", "plain")
    base = load_file("base/model.safetensors")
    for folder in ("plain", *([] if keys else ["out"])):
        saved = load_file(f"{folder}/model.safetensors")
        moved = {name for name in base if not torch.equal(base[name], saved[name])}
        assert moved and not any("vis" in name for name in moved) and any("vis" in name for name in base)
        assert Path(folder, "preprocessor_config.json").read_text() == '{"size": 8}'
    printed = []
    exec(jobs.snippet_of("plain"), {"print": printed.append})
    assert printed == [s2strain.Predictor.from_pretrained("out")("Your text goes here.")]


def save_experts():
    tokenizer = spellers.tokenizer("gemma")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 2}
    config = hf.MixtralConfig(vocab_size=len(tokenizer), num_attention_heads=2, num_key_value_heads=2, **sizes)
    hf.MixtralForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")


@pytest.mark.parametrize("save", [save_experts, lambda: save_seer("gemma3")])
def test_weights_that_are_saved_under_other_names_resume_and_can_be_the_best(save):
    save()
    keys = {**KEYS, "predict_with_generate": False, "max_steps": 3, "eval_steps": 1, "learning_rate": 0.1}
    # So that the validation loss rises.
    project.write_rows("other.jsonl", [{"source": "the cat", "target": "QWERTYUIOPASDFGHJKL"}])
    keys["validation_file"] = "other.jsonl"
    with project.watching() as whole:
        s2strain.run_job(keys, output_dir="whole")
    with project.watching(kill_at=3):
        s2strain.run_job(keys)
    with project.watching() as resumed:
        assert s2strain.run_job(keys).step == 1
    assert resumed == {3: whole[3]} and project.saved() == project.saved("whole/checkpoint-1")


@pytest.mark.parametrize("name", ["qwen3", "llama3"])
def test_an_adapter_with_a_whole_head_gains_tokens_and_keeps_its_shape(name):
    spellers.save(name)
    s2strain.run_job(KEYS, lora_r=2, lora_modules_to_save=["lm_head"])
    further = {**KEYS, "model_name_or_path": "out", "output_dir": "next", "learning_rate": 0.0}
    s2strain.run_job(further, new_tokens=["<new>"], lora_modules_to_save=["lm_head"])
    before, after = (
        s2strain.Predictor.from_pretrained(own).model.get_output_embeddings().weight for own in ("out", "next")
    )
    assert len(after) == len(before) + 1 and torch.equal(after[:-1], before)
    with pytest.raises(s2strain.UserError, match="has norm, which the adapter in out does not train"):
        s2strain.run_job(further, lora_modules_to_save=["norm"], output_dir="other")


def test_an_end_token_that_pretraining_left_out_trains_although_it_pads():
    spellers.save("qwen3")
    net, tokenizer = hf.AutoModelForCausalLM.from_pretrained("base"), hf.AutoTokenizer.from_pretrained("base")
    net.get_input_embeddings().weight.data[tokenizer.eos_token_id] = 0
    net.save_pretrained("base")
    s2strain.run_job(KEYS, lora_r=2)
    (trained,) = project.read("out/adapter_config.json")["trainable_token_indices"].values()
    assert tokenizer.eos_token_id in trained
