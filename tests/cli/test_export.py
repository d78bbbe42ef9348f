import re
import shutil
import weakref
from pathlib import Path

import project
import pytest
import sacrebleu
import torch
import toys
import transformers as hf
from huggingface_hub import ModelCard
from project import DEV, SOURCES, files, history, lines, load, plain_outputs, read, s2strain
from pytest import approx
from safetensors.torch import load_file

from s2strain import Predictor, export_model
from s2strain.inference.export import exporter

VALIDATION = project.pairs(DEV)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return project.with_runs(tmp_path_factory.mktemp("runs"), out="", lora="--lora_r 2 --learning_rate 0.05")


@pytest.fixture(autouse=True)
def own_copy(work_in_tmp_path, trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def weights_of(checkpoint):
    """With any adapter's product added by hand."""
    if not Path(checkpoint, "adapter_config.json").exists():
        return load(checkpoint).state_dict()
    weights, factors = load("model").state_dict(), load_file(f"{checkpoint}/adapter_model.safetensors")
    config = read(f"{checkpoint}/adapter_config.json")
    for name in (name for name in factors if "lora_A" in name):
        update = factors[name.replace("lora_A", "lora_B")] @ factors[name] * config["lora_alpha"] / config["r"]
        weights[name.removeprefix("base_model.model.").replace(".lora_A", "")] += update
    return weights


def chrf_of(folder):
    texts = plain_outputs(load(folder), [pair["source"] for pair in VALIDATION], "w30 ", 6)
    return sacrebleu.corpus_chrf(texts, [[pair["target"] for pair in VALIDATION]]).score


@pytest.mark.parametrize("run", ["out", "lora"])
def test_the_cards_snippet_generates_the_runs_predictions_from_a_plain_folder(run, capsys):
    before, right = files(run), lines(f"{run}/generated_predictions.txt")
    s2strain(f"export {run} published")
    assert files(run) == before and set(files("published")) == {
        *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("README.md", "s2strain_model.json"),
    }
    shutil.rmtree("model")
    card = ModelCard.load("published/README.md")
    snippet = re.search("```python\n(.*?)```", card.text, re.DOTALL)[1]
    capsys.readouterr()
    exec(snippet.replace('["Your text goes here."]', repr(SOURCES)), {})
    assert capsys.readouterr().out == f"{right}\n" and "s2strain" not in snippet
    assert Predictor.from_pretrained("published")(SOURCES) == right
    scores = {(each.dataset_split, each.metric_type): each.metric_value for each in card.data.eval_results}
    assert scores["validation", "chrf"] == approx(chrf_of("published"), abs=0.01)
    assert scores["test", "chrf"] == read(f"{run}/test_results.json")["test_chrf"]
    assert ("LoRA adapter is merged" in card.text) == (run == "lora")
    assert len({path.stat().st_mode for path in Path("published").iterdir()}) == 1
    assert "BLEU signature" in card.text and "train.jsonl" in card.text and card.data.base_model is None
    assert not any(str(Path.cwd().parent).encode() in content for content in files("published").values())


@pytest.mark.parametrize(("run", "request_"), [("out", "last:3"), ("out", "best:2"), ("lora", "last:4")])
def test_the_average_is_the_mean_of_the_merged_weights(run, request_, monkeypatch):
    models, alive, merged = [], [], exporter.merged

    def counting(model, name):
        plain = merged(model, name)
        models.append(weakref.ref(plain.shared.weight))
        alive.append(sum(each() is not None for each in models))
        return plain

    monkeypatch.setattr(exporter, "merged", counting)
    losses, count = {line["step"]: line["eval_loss"] for line in history(run) if "eval_loss" in line}, int(request_[-1])
    steps = sorted(sorted(losses, key=losses.get if "best" in request_ else lambda step: -step)[:count])
    export = export_model(run, "mean", average=request_)
    each = [weights_of(f"{run}/checkpoint-{step}") for step in steps]
    mean = {name: torch.stack([own[name] for own in each]).mean(0) for name in each[0]}
    torch.testing.assert_close(load("mean").state_dict(), mean, atol=1e-6, rtol=1e-5)
    assert export.steps == steps and max(alive) == 2 and export.scores["chrf"] == approx(chrf_of("mean"))
    assert export.scores_before["chrf"] == approx(read(f"{run}/eval_results.json")["eval_chrf"], rel=1e-3)
    assert {each.dataset_split for each in ModelCard.load("mean/README.md").data.eval_results} == {"validation"}


def test_the_command_prints_the_scores_before_and_after(capsys):
    s2strain("export out mean --average last:4")
    assert re.search(rf"chrf +{chrf_of('out'):.5g} +{chrf_of('mean'):.5g}\n", capsys.readouterr().out)


def test_a_choice_of_dtype_and_of_generation_options():
    export_model("out", "half", dtype="bfloat16", num_beams=1, max_new_tokens=3)
    right = {name: weight.bfloat16() for name, weight in load_file("out/model.safetensors").items()}
    torch.testing.assert_close(load_file("half/model.safetensors"), right, rtol=0, atol=0)
    config = load("half").generation_config
    assert (load("half").dtype, config.num_beams, config.max_new_tokens) == (torch.bfloat16, 1, 3)


def test_a_model_that_overflows_in_float16_is_refused():
    net = toys.model("bart")
    # Each is finite in float16, and their product is not.
    for layer in (net.model.encoder.layers[0].fc1, net.model.encoder.layers[0].fc2):
        layer.weight.data *= 3e4 / layer.weight.abs().max()
    net.model.decoder.layers[0].fc1.weight.data = net.model.encoder.layers[0].fc1.weight.data.clone()
    net.model.decoder.layers[0].fc2.weight.data = net.model.encoder.layers[0].fc2.weight.data.clone()
    net.save_pretrained("loud")
    toys.tokenizer().save_pretrained("loud")
    with pytest.raises(ValueError, match="overflows in float16"):
        export_model("loud", "half", dtype="float16")
    assert not Path("half").exists() and load(export_model("loud", "half", dtype="bfloat16").folder).dtype.itemsize == 2


def test_overwriting_replaces_the_model_and_keeps_other_files():
    load("model").save_pretrained("published", max_shard_size="4KB")
    Path("published/LICENSE").write_text("mine")
    s2strain("export out published --overwrite")
    assert project.saved("published") == project.saved("out") and files("published")["LICENSE"] == b"mine"
    assert [name for name in files("published") if "safetensors" in name] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("out cache", "has files in it"),
        ("out out --overwrite", "holds a run"),
        ("lora model --overwrite", "a model that this one is made from"),
        ("out sources.txt", "is a file"),
        ("out new --average last:5", "has kept 4.*save_total_limit of 5"),
        ("out new --average 3", "best:N or last:N"),
        ("out new --average best:2 --metric_for_best_model wer", "has logged no wer"),
        ("out new --validation_file missing.jsonl", "missing.jsonl"),
        ("out new --dtype int4", "dtype must be"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(command, cause):
    before = files(".")
    with pytest.raises(SystemExit, match=cause):
        s2strain(f"export {command}")
    assert files(".") == before and not Path("new").exists()


def test_an_adapter_that_merging_would_change_is_refused():
    toys.lora(load("model"), target_modules=["lm_head"]).save_pretrained("tied")
    with pytest.raises(ValueError, match="cannot be merged"):
        export_model("tied", "new")


def test_ctranslate2_converts_the_folder_and_gives_its_greedy_text():
    ctranslate2 = pytest.importorskip("ctranslate2")
    # Its converter takes a head's size from the model's width.
    toys.model(d_kv=8).save_pretrained("model")
    toys.lora(load("model")).save_pretrained("adapter")
    export_model("adapter", "published", max_new_tokens=6)
    translator = ctranslate2.Translator(
        ctranslate2.converters.TransformersConverter("published").convert("fast"), intra_threads=1
    )
    tokenizer = hf.AutoTokenizer.from_pretrained("published")
    tokens = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(SOURCES).input_ids]
    results = translator.translate_batch(tokens, beam_size=1, min_decoding_length=0, max_decoding_length=6)
    texts = [toys.text(tokenizer.convert_tokens_to_ids(each.hypotheses[0])) for each in results]
    assert texts == Predictor.from_pretrained("adapter", max_new_tokens=6)(SOURCES)


def test_the_trainers_own_card_has_a_column_for_each_score_and_no_other():
    options = {"eval_strategy": "epoch", "predict_with_generate": True, "generation_max_length": 5}
    trainer = toys.trainer(None, DEV, DEV, compute_metrics=lambda _: {"bleu": 1.5}, num_train_epochs=2, **options)
    trainer.train()
    logged = list(trainer.state.log_history)
    trainer.create_model_card()
    header = next(line for line in lines("out/README.md") if line.startswith("| Training Loss"))
    columns = {cell.strip() for cell in header.strip("|").split("|")}
    assert columns == {"Training Loss", "Epoch", "Step", "Validation Loss", "Perplexity", "Bleu", "Gen Len"}
    assert "Seen" not in Path("out/README.md").read_text() and trainer.state.log_history == logged
