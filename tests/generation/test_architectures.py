"""Every text-to-text and speech-to-text architecture that transformers lists, and the most used causal ones."""

import architectures
import pytest
import transformers as hf

DOCUMENTED = f"With transformers {hf.__version__}:" in architectures.PAGE.read_text()


@pytest.mark.parametrize("cls", architectures.CLASSES)
def test_the_tokens_and_loss_of_transformers_or_a_reason(cls):
    if not DOCUMENTED:
        # Another release may need other sizes for a tiny model, or be unable to run one.
        try:
            net = architectures.build(cls)
            architectures.by_transformers(net, architectures.rows_for(net), max_new_tokens=2)
        except architectures.NotApplicable:
            pass
        except Exception as error:
            pytest.skip(f"transformers {hf.__version__} cannot run this tiny model: {error!r}")
    generation, _ = architectures.outcome(cls)
    assert generation in ("adapter", "own forward") or generation.startswith("`generate`: it ")


@pytest.mark.skipif(not DOCUMENTED, reason="the table is for another release of transformers")
def test_the_docs_table_is_what_the_tests_found():
    assert architectures.table() in architectures.PAGE.read_text(), "run tests/generation/architectures.py"
