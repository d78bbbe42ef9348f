"""Two ranks under torch_xla.launch, as threads and as processes. launched.py says what stands in for a TPU."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
import toys
import transformers as hf
from pytest import approx

from s2strain.runs.integrity import find_flaw
from s2strain.runs.layout import list_checkpoints

if find_spec("torch_xla") is None:
    pytest.skip("needs torch-xla: run scripts/test-xla", allow_module_level=True)

ROWS = toys.rows(13)
RECIPE = f"""train {toys.ROOT}/configs/tpu_t5_wmt16.yaml --xla_spmd false --xla_launch --model_name_or_path model
    --dataset_name null --train_file pairs.jsonl --cache_dir cache --output_dir out --xla_buckets 1
    --per_device_train_batch_size 4 --eval_strategy no --logging_steps 1 --lora_r 2""".split()


@contextmanager
def job(ranks_are, *arguments):
    toys.save_job(toys.model(layers=1), ROWS)
    devices = "2" if ranks_are == "threads" else "1"
    variables = {"USE_TORCH_XLA": "1", "PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": devices, "RANKS_ARE": ranks_are}
    command = [sys.executable, toys.ROOT / "tests/backends/launched.py", *arguments]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=toys.environment(**variables), **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ended(process):
    """What the job said. The pipe closes only when all its processes have ended."""
    return process.communicate(timeout=300)[1]


def wait_for(process, path):
    deadline = time.monotonic() + 300
    while not Path(path).exists() or (Path(path).suffix and not Path(path).stat().st_size):
        assert process.poll() is None and time.monotonic() < deadline, ended(process)[-5000:]
        time.sleep(0.1)


def test_threads_of_an_unseeded_script_train_one_model_with_one_voice():
    import peft

    with job("threads", "script") as process:
        said = ended(process)
    assert process.returncode == 0, said[-5000:]
    first, second = (json.loads(Path(f"script.{rank}.json").read_text()) for rank in range(2))
    assert first == second and first["tied"] and first["patched"] == "function"
    assert first["removed variables"] == []
    before, after = (
        peft.PeftModel.from_pretrained(toys.model(layers=1), name, is_trainable=True).eval()
        for name in ("first", "last")
    )
    loss = toys.token_mean_loss(before, ROWS)
    expected = [loss.item(), loss.item(), toys.gradient_norm(before, loss), toys.real_tokens(ROWS)]
    assert first["step"] == approx(expected, rel=1e-4)
    assert first["ids"] == toys.generated(after, ROWS, max_length=6)
    # All ranks' source tokens, as padded to one bucket of 4 rows by 12.
    assert first["flos"] == 4 * 4 * 12
    assert said.count("said once") == 1 and len(list(Path("wandb").glob("offline-run-*"))) == 1


def test_a_script_saves_when_its_launcher_is_terminated():
    with job("threads", "endless") as process:
        wait_for(process, "stepping")
        process.terminate()
        said = ended(process)
    (checkpoint,) = list_checkpoints("out")
    assert find_flaw(checkpoint) is None and said.count("Stopping on SIGTERM") == 1
    assert not Path("went on").exists() and not Path("out/_lock").exists()


def test_the_command_passes_sigterm_on_and_then_resumes():
    with job("processes", *RECIPE, "--max_steps", "100000") as process:
        wait_for(process, "out/log_history.jsonl")
        process.terminate()
        process.wait(300)
        (checkpoint,) = list_checkpoints("out")
        assert process.returncode == -signal.SIGTERM and "Traceback" not in ended(process)
    steps = int(checkpoint.name.split("-")[1]) + 1
    with job("threads", *RECIPE, "--max_steps", str(steps)) as process:
        said = ended(process)
    assert process.returncode == 0 and f"Resuming from {checkpoint}" in said, said[-5000:]
    assert "from here on" not in said
    assert json.loads(Path("out/s2strain_model.json").read_text())["step"] == steps
    assert hf.AutoModelForSeq2SeqLM.from_pretrained("out").peft_config["default"].r == 2


@pytest.mark.parametrize("ranks_are", ["threads", "processes"])
def test_an_error_on_one_rank_is_printed_and_ends_the_job(ranks_are):
    with job(ranks_are, "failure") as process:
        said = ended(process)
    assert process.returncode == 1 and "[rank 1] Traceback" in said and "KeyError: 'only on rank 1'" in said
