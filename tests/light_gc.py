"""Keeps what imports leave behind out of garbage collections.

accelerate collects at each ``train()``. With torch and transformers loaded, that is a third of a tiny model's test.
"""

import gc
import sys

_modules = 0


def _freeze_after_imports(phase, info):
    global _modules
    if phase == "stop" and info["generation"] == 2 and len(sys.modules) > _modules + 100:
        _modules = len(sys.modules)
        gc.freeze()


gc.callbacks.append(_freeze_after_imports)
