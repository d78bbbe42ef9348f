"""A long row is tokenised in parts, and gives the ids that it would give whole."""

import random

import jobs
import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from s2strain.data import token_ids
from s2strain.data.example import Example
from s2strain.data.formats import chat, chat_prompts
from s2strain.data.formats.speech import SpeechFormat
from s2strain.data.row_format import Tally, TokenizerOptions
from s2strain.models.chat_template import ChatTemplate
from s2strain.models.whisper_prompt import WhisperPrompt

# Runs of one letter or digit are split by their length, so a cut within one would show.
PIECES = [*"ab1.'\né字，。", "the", "a" * 41, "1" * 100, "e\u0301", "🙂", "<|x|>", "</t>", "  ", *[" "] * 9]
OPTIONS = TokenizerOptions("", 70, 9, None, False, False)
THINKING = jobs.CHATML.replace("m.content", "m.content.split('</t>')[-1] | trim")


def text_of(seed, pieces):
    return "".join(random.Random(seed).choices(PIECES, k=pieces))


TEXTS = st.builds(text_of, st.integers(0, 999), st.sampled_from([3, 200, 600]))


@pytest.fixture(scope="module", params=["bytes", "unigram", "without words"])
def tokenizer(request):
    """Like those of GPT-2, T5 and Llama 2."""
    core = Tokenizer(models.Unigram() if request.param == "unigram" else models.BPE())
    special = {"special_tokens": ["<|x|>", "<|s|>", "<|e|>", "<unk>"], "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=90, **special)
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    if request.param == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel()
    elif request.param == "unigram":
        core.normalizer = normalizers.NFKC()
        trainer = trainers.UnigramTrainer(vocab_size=60, unk_token="<unk>", **special)
    core.train_from_iterator([text_of(0, 300), "user assistant system"], trainer)
    if request.param == "without words":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = processors.TemplateProcessing(single="$A <|x|>", special_tokens=[("<|x|>", 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|x|>", chat_template=THINKING)


def in_parts_of(size, work, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_ids, "_PART", size)
        patch.setattr(chat_prompts, "_SPARE_TOKENS", 200)
        return work(*args)


@settings(max_examples=40)
@given(TEXTS, st.integers(2, 40), st.sampled_from(["left", "right"]), st.sampled_from(["text", "text_target"]))
def test_sources_and_targets(tokenizer, text, limit, truncation_side, side):
    tokenizer.truncation_side = truncation_side
    rows, truncated = in_parts_of(16, token_ids.encode, tokenizer, side, [text], limit)
    assert rows == tokenizer(**{side: [text]}, truncation=True, max_length=limit).input_ids
    whole = tokenizer(text).input_ids
    assert bool(truncated) == (len(whole) > limit)
    rows, _ = in_parts_of(16, token_ids.encode, tokenizer, side, [text], limit, True)
    assert rows == [whole[: limit - limit // 2] + whole[limit - limit // 2 :][-(limit // 2) :]]


@settings(max_examples=15)
@given(TEXTS)
def test_where_tokens_start(tokenizer, text):
    spans = ChatTemplate(tokenizer).spans
    assert in_parts_of(16, list, token_ids.token_starts(text, spans)) == [start for start, _ in spans(text)]


@settings(max_examples=8)
@given(st.lists(TEXTS, min_size=4, max_size=4), st.none() | TEXTS, st.booleans())
def test_chats(tokenizer, texts, system, has_history):
    *turns, answer = jobs.turns(*texts[: 4 if has_history else 2], system=system)
    example = Example("", [answer["content"]], turns)

    def columns():
        return chat.ChatFormat(tokenizer, OPTIONS).columns([example], Tally())

    assert in_parts_of(16, columns) == in_parts_of(10**9, columns)


@settings(max_examples=10)
@given(TEXTS)
def test_transcripts(tokenizer, text):
    prompt = WhisperPrompt({}, {}, no_timestamps=1)
    speech = SpeechFormat(tokenizer, OPTIONS, hf.WhisperFeatureExtractor(), prompt, None, None)
    whole = [1, *tokenizer(f" {text.strip()}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    assert in_parts_of(16, speech.columns, [Example("a clip", [text])], Tally())["labels"] == [whole[:9]]


def test_the_tokenizer_never_sees_a_long_row_whole(monkeypatch):
    tokenizer = jobs.chat_tokenizer()
    call = type(tokenizer).__call__
    sizes = []

    def measured(self, text, **options):
        sizes.append(len("".join(text)))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    text = "a long row " * 10_000
    token_ids.encode(tokenizer, "text", [text], 9)
    chat.ChatFormat(tokenizer, OPTIONS).columns([Example(text, [text])], Tally())
    assert max(sizes) < 20_000


def test_a_prompt_that_is_one_space_too_long_loses_it():
    tokenizer = jobs.chat_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    fitting = tokenizer.apply_chat_template(jobs.turns("b"), add_generation_prompt=True).input_ids
    row_format = chat.ChatFormat(tokenizer, TokenizerOptions("", len(fitting), 9, None, False, False))
    assert row_format.prompts([Example("b ", None)], Tally()) == ([fitting], [0])
