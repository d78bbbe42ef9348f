"""Every text-to-text and speech-to-text architecture that transformers lists, and the most used causal ones."""

import architectures
import pytest
import transformers as hf

DOCUMENTED = f"With transformers {hf.__version__}:" in architectures.PAGE.read_text()
# Every other architecture must step through its own forward.
PATHS = {
    "native": "bart m2m_100 marian mbart mt5 pegasus t5 whisper llama qwen2 qwen3 mistral smollm3",
    "`generate`: it does not generate text": "dia pop2piano",
    "`generate`: it does not know EncoderNoRepeatNGramLogitsProcessor": "blenderbot",
    "`generate`: it has a generation loop of its own": "voxtral_realtime kyutai_speech_to_text vibevoice",
}
PATH_OF = {name: path for path, names in PATHS.items() for name in names.split()}
# Every other one that runs must have the lean loss.
FULL_LOGITS = "encoder-decoder fsmt prophetnet t5gemma canary cohere_asr speech-encoder-decoder gemma2"


@pytest.mark.parametrize("cls", architectures.CLASSES)
def test_the_tokens_and_loss_of_transformers_on_the_expected_path(cls):
    if not DOCUMENTED:
        # Another release may need other sizes for a tiny model, or be unable to run one.
        try:
            net = architectures.build(cls)
            architectures.by_transformers(net, architectures.rows_for(net), max_new_tokens=2)
        except architectures.NotApplicable:
            pass
        except Exception as error:
            pytest.skip(f"transformers {hf.__version__} cannot run this tiny model: {error!r}")
    name = architectures.CLASSES[cls][1]
    generation, loss = architectures.outcome(cls)
    if not DOCUMENTED and f" {name}" not in architectures.PAGE.read_text():
        pytest.skip(f"{name} gives transformers' results, and has no pinned path yet: {generation}, {loss}")
    assert generation == PATH_OF.get(name, "own forward")
    if loss != "not run":
        assert loss == ("full logits" if name in FULL_LOGITS.split() else "lean")


@pytest.mark.skipif(not DOCUMENTED, reason="the table is for another release of transformers")
def test_the_docs_table_is_what_the_tests_found():
    assert architectures.table() in architectures.PAGE.read_text(), "run tests/generation/architectures.py"
