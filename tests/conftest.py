import logging
import os

# Before transformers is imported, so that the suite also runs on the CPU where torch-xla is installed.
os.environ.setdefault("USE_TORCH_XLA", "0")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["WANDB_MODE"] = "offline"

import light_gc  # noqa: F401
import pytest
import torch
from hypothesis import HealthCheck, settings

# The same examples at every run.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Tiny models are several times faster so. Set for each file, as libraries that share OpenMP change it."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said(caplog):
    """The messages of s2strain's logger that contain some text."""
    caplog.set_level(logging.INFO, logger="s2strain")
    return lambda text: [
        r.getMessage() for r in caplog.records if r.name.startswith("s2strain") and text in r.getMessage()
    ]


@pytest.fixture
def fast_rows(monkeypatch):
    """The number of rows in each call of the fast decoder."""
    from s2strain.generation import engine

    sizes, decode = [], engine._decode_rows
    monkeypatch.setattr(engine, "_decode_rows", lambda *args: sizes.append(len(args[1])) or decode(*args))
    return sizes
