import pickle
from types import SimpleNamespace

import pytest

from s2strain.backends import decided_by_rank_zero
from s2strain.errors import WrongTypeError


class TwoPartError(Exception):
    """Pickles, and cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(
    ("error", "seen_as"),
    [(WrongTypeError("a b"), WrongTypeError), (KeyError("a b"), KeyError), (TwoPartError("a", "b"), RuntimeError)],
)
def test_any_error_of_rank_zero_reaches_the_other_ranks(error, seen_as):
    sent = []

    def gather(value):
        sent.append(pickle.dumps(value))
        return [pickle.loads(sent[0])]

    def decide():
        raise error

    with pytest.raises(type(error)) as caught:
        decided_by_rank_zero(SimpleNamespace(rank=0, gather=gather), decide)
    assert caught.value is error
    with pytest.raises(seen_as, match="a b"):
        decided_by_rank_zero(SimpleNamespace(rank=1, gather=gather), decide)
