"""Follows a guide as a reader does: saves each file that it shows, and types each command into a shell.

A block whose first or second line is a comment with a file's name is that file. The commands are the lines that
begin with "$ " in console blocks. The models are tiny, and lie in folders that have the real ones' names.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jobs
import spellers
import toys

GUIDES = toys.ROOT / "docs/guides"
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"(?:#!.*\n)?# (\S+\.\w+)\n")
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
WORDS = ["wash", "hands", "fever", "cough", "rest", "water", "home", "mask"]
# What a job of two tasks needs of Slurm. Its first run gets the signal that comes before the time limit.
SLURM = {
    "sbatch": """
        export SLURM_JOB_ID=1 SLURM_NTASKS=2 SLURM_JOB_NODELIST=127.0.0.1
        bash "${@: -1}" > slurm-1.out 2>&1
        [ -e requeued ] && bash "${@: -1}" >> slurm-1.out 2>&1 || { cat slurm-1.out; exit 1; }
    """,
    "scontrol": 'if [ "$1" = requeue ]; then touch requeued; else echo "$3"; fi',
    "srun": """
        while [[ $1 = -* ]]; do shift; done
        for task in 0 1; do
            SLURM_PROCID=$task SLURM_LOCALID=$task "$@" &
            tasks+=($!)
        done
        if [ ! -e requeued ]; then
            until [ -s runs/slurm/log_history.jsonl ] || ! kill -0 "${tasks[0]}"; do sleep 0.02; done
            kill -TERM "${tasks[@]}"
        fi
        wait "${tasks[0]}"
        first=$?
        # As with --kill-on-bad-exit. The other task would wait half an hour for this one.
        [ $first = 1 ] && kill -KILL "${tasks[1]}"
        wait "${tasks[1]}"
        exit $(($? > first ? $? : first))
    """,
}


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        found = _FILE_NAME.match(self.text)
        return found and found[1]

    @property
    def commands(self):
        return _COMMAND.findall(self.text) if self.language == "console" else []


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text(encoding="utf-8"))]


def follow(guide, chosen=lambda command: True, **variables):
    """What each command printed."""
    path = os.pathsep.join([str(Path("bin").absolute()), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = toys.environment(PATH=path, HF_HOME=str(Path("hf").absolute()), **variables)
    printed = {}
    for block in blocks(GUIDES / guide):
        if block.file_name:
            Path(block.file_name).write_text(block.text, encoding="utf-8")
        for command in filter(chosen, block.commands):
            shell = ["bash", "-o", "pipefail", "-c", command]
            done = subprocess.run(shell, env=environment, capture_output=True, text=True, timeout=600)
            printed[command] = done.stdout + done.stderr
            assert done.returncode == 0, f"$ {command}\n{printed[command][-5000:]}"
    return printed


def sentence(number, words=4):
    return " ".join(WORDS[number // len(WORDS) ** place % len(WORDS)] for place in range(words))


def create_translation():
    spellers.save("t5", "google-t5/t5-small", width=16)
    Path("examples").symlink_to(toys.ROOT / "examples")
    pairs = [(sentence(number), sentence(number)[::-1]) for number in range(100)]
    # A duplicate and a copy among the training rows.
    pairs[2] = pairs[1]
    pairs[3] = ("stay home", "stay home")
    unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="fr"><seg>{}</seg></tuv></tu>'
    Path("all.en-fr.tmx").write_text(f"<tmx><body>{''.join(unit.format(*pair) for pair in pairs)}</body></tmx>")
    toys.python("examples/make_tico19.py", "all.en-fr.tmx")


def create_dialogues():
    spellers.save("t5", "google-t5/t5-small", width=16)
    spellers.save("qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct", width=16)
    folder = Path("MTS-Dialog/Main-Dataset")
    folder.mkdir(parents=True)
    splits = {"TrainingSet": range(16), "ValidationSet": range(16, 20), "TestSet-1-MEDIQA-Chat-2023": range(20, 25)}
    for name, numbers in splits.items():
        rows = [(n, "CC", sentence(n), f"Doctor: {sentence(n, 8)}?\nPatient: No.") for n in numbers]
        jobs.write_table(folder / f"MTS-Dialog-{name}.csv", rows, ("ID", "section_header", "section_text", "dialogue"))


def create_recordings():
    """The model hears one second, so the talk is a long recording."""
    spellers.save_whisper("openai/whisper-tiny", width=16)
    for split, numbers in {"train": range(8), "validation": range(8, 10)}.items():
        for number in numbers:
            jobs.write_clip(f"spoken/clips/{split}-{number - numbers[0]}.wav", jobs.sound(number))
        rows = [(f"clips/{split}-{number - numbers[0]}.wav", sentence(number, 2)) for number in numbers]
        jobs.write_table(f"spoken/{split}.csv", rows, ("audio", "transcript"))
    jobs.write_clip("talk.wav", jobs.sound(0, seconds=2.5))


def install(**commands):
    Path("bin").mkdir()
    for name, script in commands.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{script}\n")
        Path("bin", name).chmod(0o755)
