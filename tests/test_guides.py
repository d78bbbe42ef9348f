"""Every command of every guide runs, and does what the guide says."""

import re
from pathlib import Path

import guides
import hub
import pytest
import toys
import yaml
from project import lines, load_config, read

PAGES = sorted((toys.ROOT / "docs").rglob("*.md"))


def printed_by(printed, start):
    return next(text for command, text in printed.items() if command.startswith(start))


@pytest.mark.slow
def test_import():
    guides.create_translation()
    guides.follow("import.md")
    stock, same = (lines_of(f"runs/{name}/test.fr") for name in ("stock", "same"))
    assert stock == same and len(stock) == 32
    ours = [Path("runs", name, "metrics.json").exists() for name in ("stock", "same", "fast")]
    assert ours == [False, True, True]
    assert "eval_bleu" in read("runs/scored/metrics.json")["latest"]


def lines_of(path):
    return Path(path).read_text(encoding="utf-8").split("\n")


@pytest.mark.slow
def test_translation():
    guides.create_translation()
    with hub.local_hub("hub-cache") as server:
        variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_XET": "1"}
        printed = guides.follow("translation.md", HF_HUB_DISABLE_UPDATE_CHECK="1", **variables)
    assert "duplicate: 1" in printed_by(printed, "s2strain check")
    assert len(lines("before.fr")) == len(lines("runs/tico/generated_predictions.txt")) == 10
    score = read("runs/tico/test_results.json")["test_chrf"]
    assert re.search(rf"chrf +runs/tico +{score:.2f}", printed_by(printed, "s2strain compare"))
    assert server.files["model.safetensors"] == Path("published/model.safetensors").read_bytes()


@pytest.mark.slow
def test_summaries():
    guides.create_dialogues()
    printed = guides.follow("summaries.md")
    assert re.search(r"rougeL +runs/t5 .*\nrougeL +runs/notes", printed_by(printed, "s2strain compare"))
    assert read("runs/notes/generation_config.json")["no_repeat_ngram_size"] == 3


@pytest.mark.slow
def test_chat():
    guides.create_dialogues()
    printed = guides.follow("chat.md")
    assert "Write the CC section" in printed_by(printed, "s2strain train")
    assert Path("runs/scribe/adapter_model.safetensors").exists() and Path("scribe/model.safetensors").exists()


@pytest.mark.slow
def test_whisper():
    guides.create_recordings()
    guides.follow("whisper.md")
    assert "eval_wer" in read("runs/speech/eval_results.json")
    assert re.match(r"1\n00:00:0\d,\d{3} --> ", Path("talk.srt").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_several_processes_and_slurm():
    """tests/backends/test_xla.py has the commands for a TPU."""
    guides.create_translation()
    guides.install(**guides.SLURM)
    printed = guides.follow("scaling.md", lambda command: "--xla" not in command, MASTER_PORT=str(toys.free_port()))
    assert "2 rank(s)" in printed_by(printed, "torchrun")
    assert "Stopping on SIGTERM" in Path("slurm-1.out").read_text()
    whole, requeued = (Path("runs", name, "model.safetensors").read_bytes() for name in ("many", "slurm"))
    assert requeued == whole


@pytest.mark.parametrize(
    ("guide", "recipe"), [("translation", "t5_tico19"), ("summaries", "t5_mts_dialog"), ("chat", "smollm2_mts_dialog")]
)
def test_a_guide_has_the_config_of_its_recipe(guide, recipe):
    shown = next(block for block in guides.blocks(guides.GUIDES / f"{guide}.md") if block.language == "yaml")
    stored = yaml.safe_load((toys.ROOT / f"configs/{recipe}.yaml").read_text())
    assert {"format": 1, **yaml.safe_load(shown.text)} == stored


def test_every_config_in_the_manual_is_read():
    configs = [block.text for page in PAGES for block in guides.blocks(page) if block.language == "yaml"]
    assert len(configs) > 5
    for text in configs:
        Path("config.yaml").write_text(text, encoding="utf-8")
        assert load_config("config.yaml", [])


def test_the_page_of_keys_has_every_key():
    from s2strain.key_table import key_types

    listed = re.findall(r"^\| `(\w+)`", (toys.ROOT / "docs/reference/keys.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted({*key_types().types} - {"format"})
