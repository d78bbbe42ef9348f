import pytest
import toys

from s2strain.errors import InputError, UserError
from s2strain.generation import engine
from s2strain.generation.generator import Generator
from s2strain.generation.settings import GenerationSettings


@pytest.mark.parametrize("fast", [True, False])
def test_generation_needs_no_trainer(fast):
    net, rows, options = toys.model("bart"), toys.rows(5), {"num_beams": 2, "max_length": 9}
    generated = Generator(net, GenerationSettings.resolve(net, options), fast=fast).generate(toys.collate(rows))
    assert toys.trimmed(generated.sequences) == toys.generated(net, rows, **options)
    assert (generated.encoded is not None) == fast


@pytest.mark.parametrize("options", [{"repetition_penalty": -1.0}, {"bad_words_ids": [[10**6]]}])
@pytest.mark.parametrize(("family", "fast"), [("bart", True), ("qwen2", True), ("bart", False)])
def test_an_option_that_transformers_refuses_is_the_users_mistake(family, fast, options):
    net = toys.model(family)
    settings = GenerationSettings.resolve(net, {"max_new_tokens": 3, **options})
    with pytest.raises(InputError, match=r"penalty|vocabulary size"):
        Generator(net, settings, fast=fast).generate(toys.collate(toys.chats(2)))


def test_a_bug_in_our_search_is_not_the_users_mistake(monkeypatch):
    monkeypatch.setattr(engine, "_decode_rows", lambda *_: int("a bug"))
    net = toys.model("qwen2")
    with pytest.raises(ValueError, match="a bug") as caught:
        Generator(net, GenerationSettings.resolve(net, {"max_new_tokens": 3})).generate(toys.collate(toys.chats(2)))
    assert not isinstance(caught.value, UserError)
