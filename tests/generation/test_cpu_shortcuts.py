"""What a CPU does in another way at real sizes, which the toy models are too small to show."""

import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

from s2strain.generation import cpu_matmul, decoder, maxima
from s2strain.generation.generator import Generator
from s2strain.generation.settings import GenerationSettings


@given(st.integers(0, 999), st.sampled_from([4096, 4100, 5119]), st.booleans())
def test_the_best_tokens_are_those_of_a_plain_search(seed, vocabulary, transposed):
    scores = torch.randn(5, vocabulary, generator=torch.Generator().manual_seed(seed))
    scores[0, -1] = 9
    scores[1, 130:134] = torch.arange(9, 13)
    scores = scores.T.contiguous().T if transposed else scores
    torch.testing.assert_close(maxima.best_tokens(scores, 4), tuple(scores.topk(4)))
    tied = scores.round()
    tied[2] = -torch.inf
    tied[3, seed] = torch.nan
    assert torch.equal(maxima.best_token(tied), tied.argmax(1))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the products are for x86 processors")
def test_intels_products_are_right_for_any_number_of_rows():
    weight = torch.randn(2048, 256)
    for rows in (torch.randn(count, 256) for count in (1, 3, 4, 32, 33, 60)):
        torch.testing.assert_close(cpu_matmul.intel_product(rows, weight), rows @ weight.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("family", "beams"), [("t5", 1), ("bart", 3)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_attention_in_groups_of_like_length_gives_the_same_tokens(family, beams, is_sorted, monkeypatch):
    def counted(*arguments):
        groups.append(cut(*arguments))
        return groups[-1]

    groups, cut = [], decoder.width_groups
    monkeypatch.setattr(decoder, "width_groups", counted)
    monkeypatch.setattr(decoder, "_BYTES_WORTH_A_CALL", 0)
    net, rows = toys.model(family).double(), toys.rows(20)
    rows = sorted(rows, key=lambda row: -len(row["input_ids"])) if is_sorted else rows
    batch = {name: value for name, value in toys.collate(rows).items() if name != "labels"}
    options = {"num_beams": beams, "max_new_tokens": 12}
    found = Generator(net, GenerationSettings.resolve(net, options)).generate(batch).sequences
    assert toys.trimmed(found) == toys.generated(net, rows, **options) and len(groups[0]) > 1
