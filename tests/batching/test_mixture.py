from collections import Counter

import datasets
import numpy as np
import pytest
import toys
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from s2strain.batching.grouping import Capacity
from s2strain.batching.lengths import Lengths
from s2strain.batching.mixture import Mix
from s2strain.batching.mixture_sampler import MixtureSampler

CORPORA = {"big": toys.rows(30), "small": toys.rows(6, seed=1)}


def samplers(sizes, weights, capacity, ranks, sortish=True, seed=0):
    lengths = np.random.default_rng(seed).integers(1, 40, (sum(sizes), 2))
    mix = Mix(
        {str(at): size for at, size in enumerate(sizes)}, {str(at): w for at, w in enumerate(weights)}, None, seed
    )
    return lengths, [MixtureSampler(mix, Lengths.of(lengths), capacity, sortish, ranks, r, seed) for r in range(ranks)]


def steps_of(ranks, epoch):
    """Each step's real batches."""
    for sampler in ranks:
        sampler.set_epoch(epoch)
    shares = ([[] if own.is_filler(step) else rows for step, rows in enumerate(own)] for own in ranks)
    return [[batch for batch in step if batch] for step in zip(*shares, strict=True)]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from([1, 3, 17, 50, 200]), st.sampled_from([0.5, 1, 4])), min_size=1, max_size=3),
    st.sampled_from([Capacity(1), Capacity(4), Capacity(7), Capacity(80, True), Capacity(300, True)]),
    st.integers(1, 3),
    st.booleans(),
    st.integers(0, 9),
)
def test_no_row_comes_again_before_all_of_its_corpus_have(corpora, capacity, count, sortish, seed):
    sizes, weights = zip(*corpora, strict=True)
    lengths, ranks = samplers(sizes, weights, capacity, count, sortish or capacity.in_tokens, seed)
    seen, starts, epochs = np.zeros(sum(sizes), int), np.cumsum(sizes)[:-1], []
    for epoch in range(3):
        epochs.append(steps_of(ranks, epoch))
        assert len(epochs[-1]) == len(ranks[0])
        for batch in (batch for step in epochs[-1] for batch in step):
            assert len(batch) * (lengths[batch].max(0).sum() if capacity.in_tokens else 1) <= capacity.size
        for step in epochs[-1]:
            np.add.at(seen, [row for batch in step for row in batch], 1)
            assert all(np.ptp(own) <= 1 for own in np.split(seen, starts))
    drawn = [own.sum() for own in np.split(seen, starts)]
    if not capacity.in_tokens:
        assert seen.sum() == 3 * sum(sizes)
        assert drawn == approx(3 * sum(sizes) * np.array(weights) / sum(weights), abs=3 * len(sizes))
    # As after a resume.
    fresh = samplers(sizes, weights, capacity, count, sortish or capacity.in_tokens, seed)[1]
    assert steps_of(fresh, 2) == epochs[2] and steps_of(fresh, 0) == epochs[0]


@pytest.mark.parametrize("capacity", [Capacity(16), Capacity(600, True)])
def test_the_mix_is_the_same_on_any_number_of_ranks_and_is_sorted(capacity):
    found = []
    for count in (1, 2, 5):
        lengths, ranks = samplers([3000, 400], [1, 1], capacity, count)
        batches = [batch for step in steps_of(ranks, 0) for batch in step]
        found.append(Counter(row for batch in batches for row in batch))
        padded = sum(len(batch) * lengths[batch].max(0).sum() for batch in batches)
        assert padded < 1.3 * sum(lengths[batch].sum() for batch in batches)
    assert found[0] == found[1] == found[2] and sum(n for row, n in found[0].items() if row >= 3000) == 1700


@pytest.mark.parametrize(("temperature", "rows"), [(None, [900, 100]), (2, [750, 250]), (float("inf"), [500, 500])])
def test_a_temperature_evens_out_the_sizes(temperature, rows):
    assert Mix({"a": 900, "b": 100}, None, temperature, 0).quotas.tolist() == rows


def test_a_weight_of_zero_leaves_out_and_a_tiny_one_does_not():
    assert Mix({"a": 9, "b": 9, "c": 2}, {"a": 1, "b": 0, "c": 1e-9}, None, 0, multiple=8).quotas.tolist() == [15, 0, 1]


@pytest.mark.parametrize(
    "options", [{}, {"sortish_sampler": True}, {"max_tokens_per_batch": 50}, {"dataloader_num_workers": 1}]
)
def test_tokens_for_each_corpus_and_an_exact_resume(options, said):
    corpora = {"big": datasets.Dataset.from_list(CORPORA["big"]), "small": [{**r, "id": "x"} for r in CORPORA["small"]]}
    options = {"dataset_weights": {"big": 5, "small": 1}, "per_device_train_batch_size": 5, **options}
    options |= {"num_train_epochs": 2, "logging_steps": 1, "save_strategy": "steps", "save_steps": 5}

    def run(**more):
        return toys.trainer(toys.model(layers=1, dropout=0.1), corpora, **{**options, **more})

    (whole := run()).train()
    tokens = {name: 2 * toys.real_tokens(rows) for name, rows in CORPORA.items()}
    assert whole.state.corpus_tokens_seen == tokens and whole.state.tokens_seen == sum(tokens.values())
    assert toys.logged(whole, "tokens_seen_small")[-1] == tokens["small"]
    assert "small   6 rows   16.7% of the mix  1 time(s) an epoch, 2 in the run" in said("An epoch is 36 rows")[0]
    (resumed := run(output_dir="again")).train("out/checkpoint-10")
    assert toys.same_weights(resumed.model, whole.model) and resumed.state.corpus_tokens_seen == tokens
    with pytest.raises(ValueError, match="the mix was 30 of 30 rows from big, 6 of 6 rows from small and is 18 of"):
        run(output_dir="other", dataset_weights={"big": 1, "small": 1}).train("out/checkpoint-10")


def test_a_step_is_the_mean_over_the_rows_that_the_weights_draw():
    rows = {"big": CORPORA["big"][:6], "small": CORPORA["small"][:2]}
    options = {"max_steps": 1, "logging_steps": 1, "metric_digits": 9, "per_device_train_batch_size": 3}
    run = toys.trainer(None, rows, dataset_weights='{"big": 0, "small": 1}', gradient_accumulation_steps=3, **options)
    run.train()
    assert toys.logged(run, "loss") == approx([toys.token_mean_loss(toys.model(), rows["small"]).item()], rel=1e-5)


def test_the_mean_of_the_validation_sets_chooses_the_best_and_stops_early():
    sets = {"a": CORPORA["big"][:5], "b": CORPORA["small"][:2]}
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 9}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "mean_loss", "greater_is_better": None}
    run = toys.trainer(None, CORPORA, sets, callbacks=[hf.EarlyStoppingCallback(2)], learning_rate=0.0, **options)
    run.train()
    mean = np.mean([toys.token_mean_loss(toys.model(), rows).item() for rows in sets.values()])
    assert (run.state.global_step, run.state.best_global_step) == (3, 1) and run.state.best_metric == approx(mean)
    assert run.evaluate()["eval_mean_loss"] == approx(mean)
    assert "eval_mean_loss" not in toys.trainer(evaluation=sets).evaluate()


@pytest.mark.parametrize(
    ("train", "options", "cause"),
    [
        (CORPORA, {"dataset_weights": {"big": 1, "smal": 1}}, "Did you mean 'small'"),
        (CORPORA, {"dataset_weights": {"big": 1}}, "no weight for 'small'"),
        (CORPORA, {"dataset_weights": {"big": 1, "small": -1}}, "0 or more"),
        (CORPORA, {"dataset_weights": [1, 2]}, "by its name"),
        (CORPORA, {"dataset_weights": {"big": 1, "small": 1}, "sampling_temperature": 2}, "both decide"),
        (CORPORA, {"sampling_temperature": 0}, "above 0"),
        (CORPORA, {"train_sampling_strategy": "sequential"}, "chooses its own rows"),
        (CORPORA["big"], {"sampling_temperature": 2}, "need several corpora"),
        ({**CORPORA, "none": []}, {}, "The none data set is empty"),
        ({**CORPORA, "web": toys.Stream(CORPORA["big"])}, {}, "'web' is not a data set with a length"),
        ({**CORPORA, "bare": [{"input_ids": [5], "labels": [5]}]}, {}, "'bare' lacks it"),
        ({"train": CORPORA["big"], "test": CORPORA["small"]}, {}, "would train on 'test' too"),
        ({"input_ids": [[5]], "labels": [[5]]}, {}, "dict of columns"),
    ],
)
def test_a_mistake_is_named(train, options, cause):
    with pytest.raises(ValueError, match=cause):
        toys.trainer(None, train, **options).train()
