"""Samples, and the scores of sequences."""

from collections import Counter

import numpy as np
import pytest
import torch
import toys
import transformers as hf
from pytest import approx

ROWS, CHATS = toys.rows(9), toys.chats(9)
GENERATE = {"predict_with_generate": True}
WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
}


def data_for(family):
    return CHATS if family in ("llama", "gpt2") else ROWS


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bart", {"top_k": 0}),
        ("bart", {"temperature": 0.7, "top_k": 5}),
        ("t5", {"temperature": 1.5, "top_k": 0, "top_p": 0.6}),
        ("llama", {"temperature": 2.0, "top_k": 8, "top_p": 0.9, "min_p": 0.2}),
        ("gpt2", {"top_k": 0, "min_p": 0.1, "typical_p": 0.8}),
    ],
)
def test_pairs_of_tokens_follow_upstreams_distribution(family, options, fast_rows):
    net, row, count = toys.model(family), data_for(family)[0], 4000
    prompt = [net.config.decoder_start_token_id] if net.config.is_encoder_decoder else toys.prompt_of(row)

    @torch.no_grad()
    def probabilities(tokens):
        ids = torch.tensor([prompt + tokens])
        source = {"input_ids": torch.tensor([row["input_ids"]]), "decoder_input_ids": ids}
        scores = net(**source if net.config.is_encoder_decoder else {"input_ids": ids}).logits[:, -1]
        scores[:, [toys.PAD, toys.EOS]] = -torch.inf
        for name, warper in WARPERS.items():
            scores = warper(options[name])(ids, scores) if options.get(name) else scores
        return scores.softmax(-1)[0]

    expected = count * torch.stack([p * probabilities([token]) for token, p in enumerate(probabilities([]))]).numpy()
    limits = {"max_new_tokens": 2, "suppress_tokens": [toys.PAD, toys.EOS], "num_return_sequences": count}
    samples = toys.trainer(net, **GENERATE).predict([row], do_sample=True, **limits, **options).predictions[:, -2:]
    seen = np.zeros_like(expected)
    np.add.at(seen, tuple(samples.T), 1)
    assert sum(fast_rows) == count and not seen[expected == 0].any()
    # Pearson's statistic, with rare pairs as one cell. Its mean is the number of cells, and its variance twice that.
    common = expected >= 5
    cells = [(seen[common], expected[common]), (seen[~common].sum(), max(expected[~common].sum(), 1e-9))]
    statistic = sum(np.sum((found - wanted) ** 2 / wanted) for found, wanted in cells)
    assert common.sum() > 5 and abs(statistic - common.sum()) < 4 * (2 * common.sum()) ** 0.5


def test_tokens_that_tie_with_the_kth_stay():
    net = toys.model("bart", tie_word_embeddings=False)
    net.lm_head.weight.data.zero_()
    net.final_logits_bias.copy_(-torch.arange(40.0).clamp(10, 11) - 9 * (torch.arange(40) < 4))
    options = {"do_sample": True, "top_k": 2, "max_new_tokens": 1, "num_return_sequences": 200}
    assert set(toys.trainer(net, **GENERATE).predict(ROWS[:1], **options).predictions[:, 1]) == set(range(4, 11))


@pytest.mark.parametrize("family", ["t5", "llama", "gpt2", "mvp"])
def test_a_rows_samples_depend_on_the_seed_and_the_row_alone(family):
    net, rows = toys.model(family), data_for(family)

    def samples(rows, count=2, run=None, **options):
        run = toys.trainer(net, **GENERATE, **run or {})
        output = run.predict(rows, do_sample=True, max_new_tokens=8, num_return_sequences=count, **options)
        assert len(output.predictions) == count * len(rows)
        found = [tuple(ids) for ids in toys.trimmed(output.predictions, skip=int(net.config.is_encoder_decoder))]
        return [found[place : place + count] for place in range(0, len(found), count)]

    expected = samples(rows)
    assert samples(rows[::-1], run={"per_device_eval_batch_size": 1})[::-1] == expected
    assert samples(rows[3:5]) == expected[3:5]
    assert [own[:2] for own in samples(rows, count=3)] == expected
    assert samples(rows, seed=7) == samples(rows, run={"seed": 7}) != expected
    assert Counter(first != second for first, second in expected)[True] > 5


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["t5", "bart", "llama", "gpt2", "blenderbot-small"])
def test_the_n_best_and_their_scores_are_upstreams(family, fast):
    net, rows = toys.model(family).double(), data_for(family)
    options = {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 9, "length_penalty": 0.7}
    options |= {"output_scores": True, "no_repeat_ngram_size": 2}
    prompts = (torch.tensor([toys.prompt_of(row) if rows is CHATS else row["input_ids"]]) for row in rows)
    expected = torch.cat(
        [net.generate(ids, **options, return_dict_in_generate=True).sequences_scores for ids in prompts]
    )
    seen = {}
    run = toys.trainer(
        net,
        fast_decoding=fast,
        compute_metrics=lambda each: seen.update(scores=each.sequences_scores) or {},
        **GENERATE,
    )
    output = run.predict(rows, **options)
    predictions, _, _ = output
    assert output.sequences_scores == approx(expected.numpy(), rel=1e-5) and len(predictions) == 3 * len(rows)
    assert seen["scores"].tolist() == output.sequences_scores.tolist()
    assert not hasattr(run.predict(rows, max_new_tokens=2), "sequences_scores")


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.5, "num_return_sequences": 2}])
def test_without_beams_a_score_is_the_mean_log_probability(options, fast):
    net = toys.model()
    run = toys.trainer(net, fast_decoding=fast, per_device_eval_batch_size=4, **GENERATE)
    output = run.predict(ROWS, max_new_tokens=9, output_scores=True, suppress_tokens=[toys.PAD], **options)
    sources = np.repeat(ROWS, options.get("num_return_sequences", 1))
    pairs = ({**row, "labels": ids[1:]} for row, ids in zip(sources, toys.trimmed(output.predictions), strict=True))
    assert output.sequences_scores == approx([-toys.token_mean_loss(net, [pair]).item() for pair in pairs], rel=1e-4)
