"""A model that has learnt its rows by heart returns them, and scores as well as can be.

S2STRAIN_DRAWS=200 draws that many more cases.
"""

import json
import os
import random
import unicodedata
from pathlib import Path

import jobs
import project
import pytest
import spellers
import templates

import s2strain

pytestmark = pytest.mark.slow

AWKWARD = ["přišli včas", "{a: [1]}", "one\ntwo", 'he: "no"', "x²…", "你好，世界", "oui !", "🙂", "cafe\u0301", "a\tb"]
AWKWARD += ["<who> Ann <where> Rome", "10\u00a0km", "a a a a", "काला", "if a:\n\n  b", "<b>hi</b>", "a\r\nb"]
# What these classes of tokenizer cannot keep, whatever is added to them. The ceiling names it.
COLLAPSE_SPACES = ("nllb", "mbart", "marian")
LANGUAGES = {
    "nllb": {"source_lang": "English", "target_lang": "de"},
    "mbart": {"source_lang": "en", "target_lang": "de-DE"},
    "m2m100": {"source_lang": "de", "target_lang": "bar", "new_languages": {"bar": "de"}},
}
SUMMARISER = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "min_length": 56, "max_length": 142}
INHERITED = {"bart": SUMMARISER | {"forced_bos_token_id": 0}, "mbart": {"num_beams": 5, "early_stopping": True}}
INHERITED["qwen3"] = {"repetition_penalty": 1.5}
WEIGHTS = {"all": {}, "lora": {"lora_r": 16}, "embeds": {"freeze_embeds": True}, "encoder": {"freeze_encoder": True}}
MODELS = ["t5", "flan", "bart", "nllb", "mbart", "marian", "m2m100", "endless", "whisper", *templates.FAMILIES]
CASES = [
    *(
        ("t5", "lora"),
        ("m2m100", "embeds"),
        ("flan", "lora"),
        ("bart", "all"),
        ("nllb", "embeds"),
        ("marian", "encoder"),
    ),
    *(("endless", "all"), ("whisper", "lora"), ("qwen3", "lora"), ("gpt-oss", "embeds"), ("r1", "all")),
]
_MORE = random.Random(0)
CASES += [(_MORE.choice(MODELS), _MORE.choice([*WEIGHTS])) for _ in range(int(os.environ.get("S2STRAIN_DRAWS", 0)))]


def draw_targets(name, rng):
    texts = [text for text in AWKWARD if not ("  " in text and name in COLLAPSE_SPACES)]
    if name == "m2m100":
        # Its class can gain no characters.
        texts = ["oui !", "a a a a", "the cat", "no. 1", "Ann: hi", "x y"]
    chosen = iter(rng.sample(texts, 6))
    return [f"{next(chosen)} {rng.choice(['I am it', 'go on so'])} {next(chosen)}" for _ in range(3)]


def write_rows(name, targets, rng):
    sources = ["the cat", "A dog", "my 3 owls"]
    if name == "whisper":
        sources = [f"{number}.wav" for number in range(3)]
        for number, source in enumerate(sources):
            jobs.write_clip(source, jobs.sound(4 * number))
    rows = [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]
    if name in ("qwen3", "gpt-oss", "r1"):
        question, answer = jobs.turns(sources[1], targets[1])
        apart = {**answer, "reasoning_content": "hm"}
        inline = {**answer, "content": f"<think>hm</think>{targets[1]}"}
        rows[1] = {"messages": [question, rng.choice([apart, inline])]}
    project.write_rows("rows.jsonl", rows)
    return sources


def from_card(folder, source):
    """What the card's own code prints, which knows transformers alone."""
    code = jobs.snippet_of(folder).replace('"Your text goes here."', repr(source)).replace('"clip.wav"', repr(source))
    printed = []
    exec(code, {"print": printed.append})
    return printed[0] if isinstance(printed[0], str) else printed[0][0]


@pytest.mark.parametrize(("seed", "name", "weights"), [(seed, *case) for seed, case in enumerate(CASES)])
def test_rows_that_are_learnt_by_heart_come_back(seed, name, weights, said):
    if weights == "encoder" and name in templates.FAMILIES:
        weights = "embeds"
    rng = random.Random(seed)
    targets = draw_targets(name, rng)
    sources = write_rows(name, targets, rng)
    if name == "whisper":
        spellers.save_whisper()
    else:
        spellers.save(name, **INHERITED.get(name, {}))
    keys = {**LANGUAGES.get(name, {}), **WEIGHTS[weights], **({"language": "en"} if name == "whisper" else {})}
    if rng.random() < 0.5 and name != "m2m100":
        keys["new_tokens"] = ["<b>", "</b>"]
    files = dict.fromkeys(("train_file", "validation_file", "test_file"), "rows.jsonl")
    # Fixed sines tell positions apart less well.
    steps = 300 if weights == "lora" and name in ("nllb", "m2m100", "marian") else 120
    schedule = {"max_steps": steps, "eval_steps": steps, "learning_rate": 6e-3, "warmup_steps": 10, "adam_beta2": 0.9}
    config = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True}

    scores = s2strain.run_job({**config, **files, **schedule, **keys}).scores

    wanted = [unicodedata.normalize("NFC", text) for text in targets]

    def composed(texts):
        return [unicodedata.normalize("NFC", text) for text in texts]

    assert scores["eval_loss"] < 0.05, "It has not learnt them."
    assert not said("A perfect model")
    s2strain.Predictor.from_pretrained("out").predict_file("rows.jsonl", "predicted.jsonl")
    predicted = [json.loads(line) for line in Path("predicted.jsonl").read_text().split("\n")[:-1]]
    assert composed(row["prediction"] for row in predicted) == wanted
    assert [row.get("reasoning") for row in predicted] == [
        None,
        "hm" if name in ("qwen3", "gpt-oss", "r1") else None,
        None,
    ]
    perfect = {"wer": 0, "cer": 0} if name == "whisper" else {"bleu": 100, "chrf": 100}
    for split in ("eval", "test"):
        assert {key: scores[f"{split}_{key}"] for key in perfect} == pytest.approx(perfect)
    s2strain.export_model("out", "plain")
    assert composed(from_card("plain", source) for source in sources) == wanted
