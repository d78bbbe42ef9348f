"""Stock's predict as an expert would set it up. Each idea is tried on the rows themselves, and kept if it helps."""

import signal
from contextlib import contextmanager

import common
import numpy as np
import transformers as hf

# Two measurements of the same run differ by about this much.
_SAME_MEMORY = 1.1


class OutOfTime(BaseException):
    """Not an ``Exception``, which the compiler would take for a failure of its own."""


@contextmanager
def time_limit(seconds):
    def stop(*_):
        raise OutOfTime(f"not done after {seconds} s")

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def by_length(predict):
    def in_order(rows):
        order = np.argsort([-len(row.get("input_ids", row["labels"])) for row in rows], kind="stable")
        texts = predict([rows[row] for row in order])
        return [texts[place] for place in np.argsort(order)]

    return in_order


def tuned_prediction(stock, rows, batch, compile_seconds):
    """``stock(batch=, generation=)`` makes a contestant. Compiling is left out of its time."""
    trials = {}

    def attempt(name, size, generation=None, warm_up_seconds=0):
        predict = by_length(stock(batch=size, generation=generation))
        try:
            with time_limit(warm_up_seconds):
                predict(rows if warm_up_seconds else rows[:2])
            _, seconds, mebibytes = common.measure(predict, rows)
        except (Exception, OutOfTime) as error:
            if generation is None:
                raise
            print(f"Tuning, {name}: {type(error).__name__}, {str(error).strip().partition(chr(10))[0][:200]}")
            return False
        # The longest rows set the peak, and default stock has them in a batch of the first size too.
        fits = not trials or mebibytes <= _SAME_MEMORY * next(iter(trials.values()))["mebibytes"]
        print(f"Tuning, {name}: {seconds:.2f} s, {mebibytes:.0f} MiB{'' if fits else ', which is more memory'}")
        if fits:
            trials[name] = {"seconds": seconds, "mebibytes": mebibytes, "size": size, "predict": predict}
        return fits

    def best():
        return min(trials, key=lambda name: trials[name]["seconds"])

    size = batch
    while attempt(f"sorted, batch {size}", size) and size < len(rows):
        size *= 2
    # A smaller batch ends sooner, which pays only where arithmetic is the limit.
    if not common.CUDA and batch > 1:
        attempt(f"sorted, batch {batch // 2}", batch // 2)
    name = best()
    size = trials[name]["size"]
    attempt(f"{name}, static cache", size, {"cache_implementation": "static", "disable_compile": True})
    if compile_seconds:
        config = hf.CompileConfig(dynamic=True, mode="reduce-overhead" if common.CUDA else "default")
        config._compile_all_devices = True
        compiled = {"cache_implementation": "static", "compile_config": config}
        attempt(f"{name}, static cache, torch.compile", size, compiled, compile_seconds)
    print(f"Tuned stock is: {best()}.")
    return trials[best()]["predict"]
