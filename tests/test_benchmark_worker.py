"""What lets the GPU benchmark go on after a case has failed."""

import importlib
import os
import signal

import pytest
import toys

AMPLE = 600


@pytest.mark.parametrize(
    ("call", "seconds", "reason"),
    [
        ((int, "no number"), AMPLE, "failed"),
        ((signal.raise_signal, signal.SIGKILL), AMPLE, "failed"),
        ((signal.pause,), 0, "not done after 0 s"),
    ],
)
def test_a_new_process_takes_over_after_a_failure(call, seconds, reason, monkeypatch, capfd):
    monkeypatch.syspath_prepend(toys.ROOT / "benchmarks")
    module = importlib.import_module("worker")
    with module.Worker() as worker:
        first = worker.call(os.getpid, seconds=AMPLE)
        assert worker.call(os.getpid, seconds=AMPLE) == first != os.getpid()
        with pytest.raises(module.CallFailed, match=reason):
            worker.call(*call, seconds=seconds)
        assert worker.call(os.getpid, seconds=AMPLE) != first
    assert ("ValueError" in capfd.readouterr().err) == (call[0] is int)
