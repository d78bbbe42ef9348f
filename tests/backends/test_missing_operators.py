"""A device may lack an operator that only a fast path uses, as Apple's MPS lacks ``index_copy_`` in older torch."""

import pytest
import toys
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode


class Without(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self._name = name

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if str(func) == self._name:
            raise NotImplementedError(f"The operator '{func}' is not implemented for this device.\nA long hint.")
        return func(*args, **(kwargs or {}))


# An adapter's step is tried beforehand. GPT-2 has none, so its search meets the gap in the first batch.
@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_the_fast_decoder_falls_back_with_one_line(family, said):
    rows = toys.chats(5) if family == "gpt2" else toys.rows(5)
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 2}
    expected = toys.trainer(toys.model(family), fast_decoding=False, **options).predict(rows, max_new_tokens=4)
    with Without("aten.index_copy_.default"):
        output = toys.trainer(toys.model(family), **options).predict(rows, max_new_tokens=4)
    assert toys.trimmed(output.predictions, skip=0) == toys.trimmed(expected.predictions, skip=0)
    (line,) = said("falls back")
    assert "to model.generate: The operator 'aten.index_copy_" in line and "\n" not in line


@pytest.mark.parametrize("distils", [False, True])
def test_the_lean_loss_falls_back_with_one_line(distils, said):
    def trained(**options):
        teacher = toys.model(seed=1) if distils else None
        return toys.trainer(None, toys.rows(16), max_steps=2, teacher=teacher, **options).train().training_loss

    with Without("aten.scatter_add_.default"):
        loss = trained()
    assert loss == approx(trained(lean_loss=False))
    (line,) = said("falls back")
    assert "to full logits: The operator 'aten.scatter_add_" in line and "\n" not in line


def test_so_does_the_loss_from_the_pass_over_the_prompts(said):
    def evaluated(**options):
        run = toys.trainer(toys.model("llama"), predict_with_generate=True, **options)
        return run.evaluate(toys.chats(5), max_new_tokens=2)["eval_loss"]

    with Without("aten.mm.out"):
        loss = evaluated()
    assert loss == approx(evaluated(lean_loss=False), rel=1e-5) and len(said("falls back to full logits")) == 1
