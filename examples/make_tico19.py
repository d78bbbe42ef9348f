"""Writes the data of configs/t5_tico19.yaml from the TICO-19 initiative's English-French translation memory (CC0).

Usage: python examples/make_tico19.py all.en-fr.tmx [FOLDER]. That file is in data/TM of
https://github.com/tico-19/tico-19.github.io. The split is not the initiative's: every tenth sentence is for
testing, and every twentieth for validation.
"""

import json
import random
import sys
from pathlib import Path
from xml.etree import ElementTree

LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"

splits = {"train": [], "dev": [], "test": []}
for number, unit in enumerate(ElementTree.parse(sys.argv[1]).iter("tu")):
    split = {0: "test", 10: "test", 19: "dev"}.get(number % 20, "train")
    texts = {variant.get(LANGUAGE): variant.findtext("seg") for variant in unit.iter("tuv")}
    splits[split].append(json.dumps({"translation": texts}, ensure_ascii=False) + "\n")
# So that max_train_samples gives rows of every document.
random.Random(0).shuffle(splits["train"])

folder = Path(sys.argv[2] if sys.argv[2:] else "tico19")
folder.mkdir(parents=True, exist_ok=True)
for split, lines in splits.items():
    (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
    print(f"{folder / split}.jsonl has {len(lines):,} rows.")
