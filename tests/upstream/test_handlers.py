from dataclasses import dataclass
from datetime import timedelta

import pytest
from accelerate import utils

from s2strain.upstream.handlers import find_defaults_once


@dataclass
class Own(utils.KwargsHandler):
    size: int = 1


KNOWN = [
    lambda: utils.AutocastKwargs(cache_enabled=False),
    lambda: utils.DistributedDataParallelKwargs(find_unused_parameters=True),
    lambda: utils.GradScalerKwargs(init_scale=2.0),
    lambda: utils.GradientAccumulationPlugin(num_steps=4),
    lambda: utils.InitProcessGroupKwargs(timeout=timedelta(seconds=5)),
    utils.TorchDynamoPlugin,
]


@pytest.fixture(autouse=True)
def undo_the_patch(monkeypatch):
    monkeypatch.setattr(utils.KwargsHandler, "to_kwargs", utils.KwargsHandler.to_kwargs)
    # What the environment sets is no default, so it must be passed on.
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")


@pytest.mark.parametrize("build", KNOWN)
def test_a_handler_gives_stocks_options_and_leaves_the_environment_alone(build, monkeypatch):
    expected = build().to_kwargs()
    find_defaults_once()
    removed = []
    with monkeypatch.context() as patches:
        patches.setattr("os.unsetenv", removed.append)
        found = build().to_kwargs()
    assert found == expected != {} and not removed


def test_another_handler_works_as_ever():
    find_defaults_once()
    assert Own(size=2).to_kwargs() == {"size": 2}
