import datasets
import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from s2strain import DistributedSortishSampler, SortishSampler
from s2strain.batching.buckets import choose_shapes
from s2strain.batching.lengths import LengthReader, Lengths


def sentence_lengths(rng, count):
    source = np.ceil(rng.lognormal(3.2, 0.5, count))
    return np.stack([source, np.ceil(source * rng.lognormal(0.2, 0.15, count))], axis=1).astype(int)


def padded(lengths, batch):
    return len(batch) * lengths[batch].max(0).sum()


LENGTHS = st.lists(st.tuples(st.integers(1, 90), st.integers(0, 90)), min_size=1).map(np.array) | st.builds(
    sentence_lengths, st.integers(0, 99).map(np.random.default_rng), st.sampled_from([37, 400])
)


@given(LENGTHS, st.integers(1, 4), st.none() | st.integers(1, 8), st.floats(1, 6), st.integers(0, 99))
def test_ranks_cover_each_row_once_in_equally_many_steps(lengths, ranks, rows, room, seed):
    budget = int(lengths.sum(1).max() * room)
    size = {"batch_size": rows} if rows else {"max_tokens": budget}
    samplers = [DistributedSortishSampler(lengths, **size, num_replicas=ranks, rank=r, seed=seed) for r in range(ranks)]
    steps = len(samplers[0])
    for epoch in range(3):
        real = []
        for sampler in samplers:
            sampler.set_epoch(epoch)
            batches = list(sampler)
            assert len(batches) == steps and all(batches)
            real += [(step, batch) for step, batch in enumerate(batches) if not sampler.is_filler(step)]
        assert sorted(row for _, batch in real for row in batch) == list(range(len(lengths)))
        assert steps * ranks - len(real) < ranks
        costliest = max(padded(lengths, batch) for _, batch in real)
        assert costliest == max(padded(lengths, batch) for step, batch in real if step == 0)
        assert max(len(batch) for _, batch in real) <= rows if rows else costliest <= budget


@pytest.mark.parametrize("size", [{"batch_size": 32}, {"max_tokens": 2000}])
def test_little_padding_new_batches_each_epoch_and_no_trend(size):
    lengths = sentence_lengths(np.random.default_rng(0), 20_000)
    sampler = SortishSampler(lengths, **size, seed=3)
    first = list(sampler)
    assert 1 - lengths.sum() / sum(padded(lengths, batch) for batch in first) < 0.04
    widths = [lengths[batch].max() for batch in first]
    assert abs(np.corrcoef(widths[1:-1], widths[2:])[0, 1]) < 0.15
    assert first == list(sampler) == list(SortishSampler(lengths, **size, seed=3))
    assert first != list(SortishSampler(lengths, **size, seed=4))
    sampler.set_epoch(1)
    assert len({frozenset(batch) for batch in first} & {frozenset(batch) for batch in sampler}) < 0.1 * len(first)


def test_ranks_get_like_costs():
    lengths = sentence_lengths(np.random.default_rng(0), 8000)
    costs = np.array(
        [[padded(lengths, b) for b in DistributedSortishSampler(lengths, 16, num_replicas=4, rank=r)] for r in range(4)]
    )
    assert costs.mean(0).sum() / costs.max(0).sum() > 0.97


def test_drop_last_drops_other_rows_each_epoch():
    lengths = sentence_lengths(np.random.default_rng(0), 103)
    seen = []
    for epoch in range(6):
        samplers = [DistributedSortishSampler(lengths, 4, num_replicas=2, rank=r, drop_last=True) for r in range(2)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        batches = [batch for sampler in samplers for batch in sampler]
        assert {len(batch) for batch in batches} == {4}
        seen.append({row for batch in batches for row in batch})
    assert {len(rows) for rows in seen} == {96} and len(set.union(*seen)) == 103


def test_every_kind_of_data_set_gives_the_same_lengths():
    rows = toys.rows(50)
    table = datasets.Dataset.from_list(rows)
    order = np.random.default_rng(0).permutation(50)[:30].tolist()
    expected = [[len(rows[row]["input_ids"]), len(rows[row]["labels"])] for row in order]
    picked = table.select(order)
    from torch.utils.data import Subset

    for data in (picked, picked.with_format("torch"), picked.with_transform(dict), Subset(rows, order), list(picked)):
        lengths = LengthReader().measure(data)
        assert np.stack([lengths.source, lengths.target], 1).tolist() == expected
    loader = DataLoader(picked, batch_sampler=SortishSampler(picked, 4), collate_fn=toys.collate)
    assert sum(len(batch["labels"]) for batch in loader) == 30


def test_arrow_rows_are_not_read(monkeypatch):
    table = datasets.Dataset.from_list(toys.rows(20)).shuffle(seed=0)
    monkeypatch.setattr(datasets.Dataset, "_getitem", None)
    assert len(SortishSampler(table, 4)) == 5


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("pairs", [False, True])
def test_length_column_decides_the_groups(kind, pairs):
    rows = [
        {"input_ids": [4 + n, 1], "labels": [5, 1], "size": [n % 2 * 50, 2] if pairs else n % 2 * 50} for n in range(16)
    ]
    run = toys.trainer(train=kind(rows), sortish_sampler=True, length_column_name="size", per_device_train_batch_size=4)
    parities = [set((batch["input_ids"][:, 0] % 2).tolist()) for batch in run.get_train_dataloader()]
    assert [len(parity) for parity in parities] == [1] * 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SortishSampler([], 4), "empty"),
        (lambda: SortishSampler([3, 4], 0), "at least 1"),
        (lambda: SortishSampler([3, 4]), "either batch_size or max_tokens"),
        (lambda: SortishSampler([3, -4], 2), "negative"),
        (lambda: SortishSampler([3, 4], 8, drop_last=True), "leaves nothing of 2 rows"),
        (lambda: SortishSampler([(3, 4), (30, 9)], max_tokens=20), r"Row 1 has 39 tokens \(30 source, 9 target\)"),
        (lambda: SortishSampler([{"text": "a"}], 2), "Tokenise"),
        (lambda: DistributedSortishSampler([3], 1, num_replicas=2, rank=2), "rank must be"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_buckets_find_the_clusters_in_the_data():
    lengths = Lengths.of([(8, 10)] * 32 + [(30, 20)] * 16 + [(90, 70)] * 16)
    assert choose_shapes(lengths, 3) == [(8, 10), (30, 20), (90, 70)]
    assert choose_shapes(lengths, 2) == [(30, 20), (90, 70)]
    assert choose_shapes(lengths, 1) == [(90, 70)]
