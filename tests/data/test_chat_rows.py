import re

import jobs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import CHATML, turns

from s2strain.data.columns import Columns
from s2strain.data.formats.chat import ChatFormat, with_trained_part_marked
from s2strain.data.row_format import Tally, TokenizerOptions
from s2strain.models.chat_setup import ready_for_chat

INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[I] {{ m.content | trim }} [/I]"
    "{% else %} {{ m.content | trim }} <|x|>{% endif %}{% endfor %}"
)
THINKING = CHATML.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<t></t>{% endif %}{{ m.content.split('</t>')[-1] }}",
)
NO_END = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def marked(chat, template=CHATML, max_source=999, max_target=99, prefix="", **columns):
    ready_for_chat(tokenizer := jobs.chat_tokenizer(template))
    row_format = ChatFormat(tokenizer, TokenizerOptions(prefix, max_source, max_target, None, False, False))
    columns = row_format.columns([Columns().example({"messages": chat, **columns}, "here")], Tally())
    row = {name: values[0] for name, values in columns.items()}
    return with_trained_part_marked(row, tokenizer), row


@pytest.mark.parametrize(
    ("template", "right"),
    [
        (None, "User: é?\nAssistant:[[ a 字<|x|>]]\nUser: a 字\nAssistant:[[ an end<|x|>]]"),
        (INST, "[I] é? [/I][[ a 字 <|x|>]][I] a 字 [/I][[ an end <|x|>]]"),
        (NO_END, "u:é?;a:[[a 字]];u:a 字;a:[[an end<|x|>]]"),
        (
            THINKING,
            "<|s|>user\né?<|e|>\n<|s|>assistant\n[[a 字<|e|>]]\n<|s|>user\na 字<|e|>\n<|s|>assistant\n"
            "[[<t></t>an end<|e|>]]",
        ),
    ],
)
def test_each_template_trains_the_answers_with_their_ends(template, right):
    text, row = marked(turns("é?", "a 字", "a 字", " an end\n"), template)
    assert text == right and row["input_ids"] == jobs.chat_tokenizer().encode(re.sub(r"\[\[|\]\](?!\])", "", right))


def test_an_answer_that_the_template_rewrites_is_not_guessed_at():
    assert marked(turns("q", "<t>hm</t>a", "r", "b"), THINKING)[0].count("[[") == 1


def test_the_oldest_exchanges_go_first_and_the_system_message_stays():
    text, _ = marked(turns("1", "2", "3", "4", "5", "6", system="s"), max_source=60, prefix="p")
    assert re.findall(r"\n\[*(\w+)<", text) == ["s", "p3", "4", "p5", "6"]


def test_a_system_column_is_read_and_answers_of_weight_zero_are_not_trained():
    chat = [{**turn, "weight": int(turn["content"] == "4")} for turn in turns("1", "2", "3", "4", "5", "6")]
    assert marked(chat, None, system="s")[0] == "System: s\nUser: 1\nAssistant: 2<|x|>\nUser: 3\nAssistant:[[ 4<|x|>]]"


TEXTS = st.text("ab é字", min_size=1, max_size=60).filter(str.strip)


@given(st.lists(TEXTS, min_size=2, max_size=6), st.none() | TEXTS, st.integers(38, 150), st.integers(1, 20))
def test_truncation_keeps_every_marker(texts, system, max_source, max_target):
    chat = turns(*texts[: len(texts) // 2 * 2], system=system)
    text, row = marked(chat, max_source=max_source, max_target=max_target)
    own = r"[^<\[\]]*"
    exchange = rf"<\|s\|>user\n({own})<\|e\|>\n<\|s\|>assistant\n\[\[{own}(<\|e\|>)?\]\]"
    found = re.fullmatch((rf"<\|s\|>system\n{own}<\|e\|>\n" if system else "") + rf"(?:{exchange}\n?)+", text)
    question = chat[-2]["content"]
    assert any(question.startswith(found[1][:at]) and question.endswith(found[1][at:]) for at in range(61))
    is_whole = len(jobs.chat_tokenizer().encode(chat[-1]["content"].strip())) < max_target
    assert text.endswith("<|e|>]]") == is_whole
    answer = row["labels"][::-1].index(-100)
    assert answer <= max_target and len(row["labels"]) - answer <= max_source
