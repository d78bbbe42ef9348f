"""Need a GPU and no downloads: scripts/gpu runs them."""

import pytest
import torch
import toys
from pytest import approx

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ROWS = toys.rows(24)


@pytest.mark.parametrize("family", toys.FAMILIES)
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_equals_the_cpus(family, beams, said):
    options = {"num_beams": beams, "max_length": 24, "no_repeat_ngram_size": 3}
    expected = toys.generated(toys.model(family).double(), ROWS, **options)
    output = toys.trainer(toys.model(family).double(), use_cpu=False, predict_with_generate=True).predict(
        ROWS, **options
    )
    assert toys.trimmed(output.predictions) == expected and not said("falls back")


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}])
def test_a_step_and_an_evaluation_in_each_precision(precision, said):
    expected = toys.token_mean_loss(toys.model("bart"), ROWS, 0.1).item()
    options = {
        "max_tokens_per_batch": 80,
        "gradient_accumulation_steps": 24,
        "max_steps": 1,
        "label_smoothing_factor": 0.1,
    }
    run = toys.trainer(toys.model("bart"), ROWS, use_cpu=False, predict_with_generate=True, **options, **precision)
    tolerance = 3e-2 if precision else 1e-4
    assert run.evaluate(ROWS)["eval_loss"] == approx(expected, rel=tolerance)
    assert run.train().training_loss == approx(expected, rel=tolerance)
    assert run.state.tokens_seen == toys.real_tokens(ROWS) and not said("falls back")


def test_a_resume_on_the_gpu():
    options = {"use_cpu": False, "sortish_sampler": True, "num_train_epochs": 2, "learning_rate": 1e-2}
    whole = toys.trainer(toys.model(dropout=0.2), ROWS, save_strategy="steps", save_steps=4, **options)
    whole.train()
    resumed = toys.trainer(toys.model(dropout=0.2), ROWS, **options)
    resumed.train("out/checkpoint-4")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=1e-4, rtol=1e-4)
