"""A tokenizer gains what the rows need, and plain transformers loads it so."""

import pytest
import sentencepiece
import spellers
import torch
import transformers as hf

from s2strain.models import token_rows
from s2strain.models.languages import code_for
from s2strain.vocabulary.charsmap import sparing
from s2strain.vocabulary.growth import Growth
from s2strain.vocabulary.languages import add_languages
from s2strain.vocabulary.spelling import Needs, make_spell


def reloaded(tokenizer):
    tokenizer.save_pretrained("saved")
    return hf.AutoTokenizer.from_pretrained("saved")


def back(tokenizer, text):
    return tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["t5", "nllb", "mbart", "marian"])
def test_characters_keep_their_spacing_and_old_text_keeps_its_ids(name):
    text = "přišli včas {x}\nand² … ř"
    tokenizer = spellers.tokenizer(name)
    vocabulary, ids = tokenizer.get_vocab(), tokenizer("the cat, 12!").input_ids
    gained = make_spell(tokenizer, Needs(set(text)))
    assert gained.characters == sorted("řšč{}\n²…")
    assert gained.rows[tokenizer.convert_tokens_to_ids("ř")].like == [vocabulary["r"]]
    tokenizer = reloaded(tokenizer)
    assert back(tokenizer, text) == text and tokenizer("the cat, 12!").input_ids == ids
    assert vocabulary.items() < tokenizer.get_vocab().items() and len(tokenizer.get_vocab()) == len(vocabulary) + 8


def test_t5_keeps_its_class_if_it_can_and_its_words_after_a_line_break():
    tokenizer = spellers.tokenizer("t5")
    make_spell(tokenizer, Needs("ř", tokens=["<b>"], tags={"<b>": ["{}"]}))
    assert type(reloaded(tokenizer)) is hf.T5Tokenizer and tokenizer.tokenize("a<b>a") == ["▁", "a", "<b>", "a"]
    make_spell(tokenizer, Needs("\n"))
    assert reloaded(tokenizer).tokenize("the\ncat") == ["▁the", "\n", "▁cat"]


def test_a_source_character_is_added_only_where_it_is_unknown():
    assert make_spell(spellers.tokenizer("t5"), Needs(source_characters="ř²\n")).characters == ["ř"]


def test_a_token_that_would_gain_a_space_is_spelt_out():
    tokenizer = spellers.tokenizer("nllb")
    gained = make_spell(tokenizer, Needs("<>", tokens=["<b>", "<i>"], tags={"<b>": ["{}"], "<i>": [" {} "]}))
    assert (gained.tokens, gained.spelt_out) == (["<i>"], ["<b>"])
    assert back(reloaded(tokenizer), "a<b>c <i> d") == "a<b>c <i> d"


def test_only_the_spared_rules_go():
    model = type(spellers.spm()).FromString(spellers.spm().SerializeToString())
    model.normalizer_spec.precompiled_charsmap = sparing(model.normalizer_spec.precompiled_charsmap, "²\n字")
    spared = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    assert spared.normalize("a²³\nb\tc") == "▁a²3\nb▁c"


@pytest.mark.parametrize(
    ("name", "given", "code"),
    [
        *(("nllb", given, "deu_Latn") for given in ("de", "de-DE", "German", "deu_Latn", "deu")),
        *(("nllb", "zh-TW", "zho_Hant"), ("nllb", "nb", "nob_Latn")),
        *(("mbart", "de", "de_DE"), ("mbart", "English", "en_XX"), ("m2m100", "de-AT", "de")),
    ],
)
def test_a_language_finds_its_code(name, given, code):
    assert code_for(spellers.tokenizer(name), "target_lang", given) == code


@pytest.mark.parametrize(
    ("given", "cause"),
    [("zh", "zho_Hans or zho_Hant"), ("Norwegian", "nob_Latn or nno_Latn|nno_Latn or nob"), ("a", "new_languages")],
)
def test_an_unclear_language_is_refused_with_its_candidates(given, cause):
    with pytest.raises(ValueError, match=cause):
        code_for(spellers.tokenizer("nllb"), "target_lang", given)


@pytest.mark.parametrize(("name", "new"), [("nllb", "bar_Latn"), ("m2m100", "bar"), ("mbart", "bar")])
def test_a_new_language_is_told_from_the_one_that_it_is_like(name, new):
    tokenizer = spellers.tokenizer(name)
    _, rows = add_languages(tokenizer, {new: "de"}, ["en", "de", new])
    tokenizer = reloaded(tokenizer)
    firsts = []
    for language in (new, "de"):
        tokenizer.tgt_lang = code_for(tokenizer, "target_lang", language)
        firsts.append(tokenizer(text_target="a").input_ids[0])
    assert firsts[0] != firsts[1] and rows == {firsts[0]: ([firsts[1]], True)}


def test_a_student_takes_the_tokens_that_its_teacher_has_gained():
    teachers, growth = spellers.tokenizer("t5"), Growth(spellers.tokenizer("t5"))
    make_spell(teachers, Needs("ř\n"))
    growth.follow(teachers)
    assert back(growth.tokenizer, "ř\nr") == "ř\nr" and len(growth.rows) == 2


def test_growing_keeps_an_untied_head_and_every_old_row():
    spellers.save("flan")
    net = hf.AutoModelForSeq2SeqLM.from_pretrained("base")
    before = [weight.detach().clone() for weight in (net.shared.weight, net.lm_head.weight)]
    size = len(before[0])
    token_rows.make_room(net, size + 2, {size: token_rows.NewRow([5], is_copy=True)})
    for old, new in zip(before, (net.shared.weight, net.lm_head.weight), strict=True):
        assert torch.equal(new[:size], old) and torch.equal(new[size], old[5]) and len(new) == size + 2
    assert token_rows.untrained(net, [4, 5, size + 1]) == {5}
