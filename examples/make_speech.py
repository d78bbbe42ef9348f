"""Writes the data of configs/whisper_tiny.yaml: made-up bookings, spoken by espeak-ng, which must be installed.

Usage: python examples/make_speech.py [FOLDER]. The validation clips have voices that training does not hear.
"""

import csv
import random
import subprocess
import sys
from pathlib import Path

NAMES = ["Anna", "Ben", "Carla", "David", "Elena", "Grace", "Hugo", "Iris", "Leo", "Nina", "Oscar", "Rosa"]
VERBS = ["flies", "drives", "sails", "takes the train", "takes the bus"]
CITIES = ["Berlin", "Cairo", "Dublin", "Geneva", "Lima", "Lisbon", "Madrid", "Milan", "Oslo", "Prague", "Tokyo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
SPLITS = {"train": (160, ["m1", "m2", "m3", "f1", "f2", "f3"]), "validation": (40, ["m4", "f4"])}

folder = Path(sys.argv[1] if sys.argv[1:] else "runs/spoken")
(folder / "clips").mkdir(parents=True, exist_ok=True)
for split, (count, voices) in SPLITS.items():
    rng, rows = random.Random(split), [("audio", "transcript")]
    for number in range(count):
        start, end = rng.sample(CITIES, 2)
        text = f"{rng.choice(NAMES)} {rng.choice(VERBS)} from {start} to {end} on {rng.choice(DAYS)}."
        rows.append((clip := f"clips/{split}-{number}.wav", text))
        voice = ["-v", f"en+{rng.choice(voices)}", "-s", str(rng.randint(150, 200))]
        subprocess.run(["espeak-ng", *voice, "-w", folder / clip, text], check=True)
    with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
print(f"The clips and their transcripts are in {folder}.")
