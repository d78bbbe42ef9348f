"""T5 ignores source_lang and target_lang, so a run that has only those is told its prefix."""

import project
import pytest
import spellers
import transformers as hf

from s2strain import check_data

PREFIX = "translate English to French: "
TASKS = {
    "summarization": {"prefix": "summarize: "},
    "translation_en_to_de": {"prefix": "translate English to German: "},
    "translation_en_to_fr": {"prefix": PREFIX},
}


@pytest.mark.parametrize(
    ("keys", "source", "warns"),
    [
        ({}, "a b", True),
        ({"source_lang": "English", "target_lang": "fr-CA"}, "a b", True),
        ({"source_prefix": PREFIX}, "a b", False),
        ({"source_prefix": ""}, "a b", False),
        ({"source_template": PREFIX + "{source}"}, "a b", False),
        ({}, PREFIX + "a b", False),
        ({"target_lang": "cs"}, "a b", False),
        ({"source_lang": None}, "a b", False),
    ],
)
def test_languages_without_their_prefix(keys, source, warns, said):
    spellers.save("t5")
    model = hf.AutoConfig.from_pretrained("base")
    model.task_specific_params = TASKS
    model.save_pretrained("base")
    project.write_rows("train.jsonl", [{"source": source, "target": "c d"}])
    config = {"model_name_or_path": "base", "train_file": "train.jsonl", "cache_dir": "cache"}
    check_data({**config, "source_lang": "en", "target_lang": "fr", **keys})
    assert bool(said(f'Set source_prefix: "{PREFIX}"')) == warns
    assert bool(said("told its languages")) == warns
