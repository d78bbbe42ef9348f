"""What the CUDA tests share."""

import pytest
import torch

NEEDS_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def use_devices(count, monkeypatch):
    """Trainers that are made from here on see so many."""
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} devices")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


def count_replays(monkeypatch):
    """A list that grows by one at each replay of a graph."""
    replays = []
    replay = torch.cuda.CUDAGraph.replay

    def counted(graph):
        replays.append(None)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return replays
