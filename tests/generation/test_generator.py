import pytest
import toys

from s2strain.generation.generator import Generator
from s2strain.generation.settings import GenerationSettings


@pytest.mark.parametrize("fast", [True, False])
def test_generation_needs_no_trainer(fast):
    net, rows, options = toys.model("bart"), toys.rows(5), {"num_beams": 2, "max_length": 9}
    generated = Generator(net, GenerationSettings.resolve(net, options), fast=fast).generate(toys.collate(rows))
    assert toys.trimmed(generated.sequences) == toys.generated(net, rows, **options)
    assert (generated.encoded is not None) == fast
