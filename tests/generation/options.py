"""Options of ``generate`` for property tests."""

import toys
from hypothesis import strategies as st


@st.composite
def generation_options(draw):
    beams = draw(st.sampled_from([1, 2, 3, 4]))
    required = {
        "num_beams": st.just(beams),
        draw(st.sampled_from(["max_length", "max_new_tokens"])): st.integers(7, 40),
    }
    if beams > 1:
        required["length_penalty"] = st.sampled_from([1.0, -0.5, 0.0, 0.6, 2.0])
        required["early_stopping"] = st.sampled_from([False, True, "never"])
        required["num_return_sequences"] = st.integers(1, beams)
    optional = {
        draw(st.sampled_from(["min_length", "min_new_tokens"])): st.integers(2, 5),
        "no_repeat_ngram_size": st.integers(2, 3),
        "repetition_penalty": st.sampled_from([0.8, 1.3, 2.0]),
        "forced_bos_token_id": st.just(7),
        "forced_eos_token_id": st.just(toys.EOS),
        "bad_words_ids": st.sampled_from([[[5]], [[5], [9, 9]], [[5], [9, 9], [12, 20]]]),
        "suppress_tokens": st.just([toys.PAD, 6, 11]),
        "begin_suppress_tokens": st.just([toys.EOS, 8]),
        "eos_token_id": st.just([toys.EOS, 13, 21]),
        "renormalize_logits": st.just(True),
    }
    return draw(st.fixed_dictionaries(required, optional=optional))
