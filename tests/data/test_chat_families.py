"""Tools and reasoning, checked against ``apply_chat_template``."""

import json
import re
from pathlib import Path

import project
import pytest
import spellers
import templates
import transformers as hf
from jobs import turns

import s2strain
from s2strain.data.columns import Columns
from s2strain.data.formats.chat import ChatFormat, with_trained_part_marked
from s2strain.data.row_format import Tally, TokenizerOptions
from s2strain.models.chat_renderer import ChatRenderer
from s2strain.reasoning import split_reasoning

FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"days": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Köln", "days": 2}}
AS_TEXT = {**CALL, "arguments": json.dumps(CALL["arguments"])}
QUESTION, ANSWER = turns("Rain?", "Yes, take a coat.")
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
RESULT = {"role": "tool", "content": "RESULT"}
SPELLINGS = [
    {"messages": [QUESTION, CALLING, RESULT, ANSWER], "tools": TOOLS},
    {
        "messages": [QUESTION, {**CALLING, "content": None, "tool_calls": [{"function": AS_TEXT}]}, RESULT, ANSWER],
        "tools": json.dumps(TOOLS),
    },
    {
        "messages": [QUESTION, {"role": "assistant", "function_call": AS_TEXT}, {**RESULT, "role": "function"}, ANSWER],
        "functions": [FUNCTION],
    },
    {
        "conversations": [
            {"from": "human", "value": "Rain?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "RESULT"},
            {"from": "gpt", "value": ANSWER["content"]},
        ],
        "tools": json.dumps([FUNCTION]),
    },
]


def rows_of(family, row):
    tokenizer = spellers.tokenizer(family)
    row_format = ChatFormat(tokenizer, TokenizerOptions("", 999, 999, None, False, False))
    columns = row_format.columns([Columns().example(row, "here")], Tally())
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    trained = [re.findall(r"(?s)\[\[(.*?)\]\](?!\])", with_trained_part_marked(own, tokenizer)) for own in rows]
    return tokenizer, rows, [text for own in trained for text in own]


def rendered(tokenizer, messages, **options):
    return tokenizer(tokenizer.apply_chat_template(messages, tokenize=False, **options).rstrip("\n")).input_ids


@pytest.mark.parametrize("row", SPELLINGS)
@pytest.mark.parametrize("family", ["qwen3", "llama3", "gpt-oss"])
def test_calls_are_trained_and_results_are_not(family, row):
    tokenizer, rows, trained = rows_of(family, row)
    assert [own["input_ids"] for own in rows] == [rendered(tokenizer, SPELLINGS[0]["messages"], tools=TOOLS)]
    call, answer = trained
    ends = {"qwen3": "</tool_call><|im_end|>", "llama3": "<|eom_id|>", "gpt-oss": "<|call|>"}
    assert "weather" in call and '"days": 2' in call and call.endswith(ends[family])
    assert ANSWER["content"] in answer and "RESULT" not in call + answer


@pytest.mark.parametrize("row", [SPELLINGS[0], {"messages": [QUESTION, CALLING]}])
@pytest.mark.parametrize("family", ["gemma", "r1"])
def test_a_template_without_tools_refuses_them(family, row):
    with pytest.raises(ValueError, match=r"here has tool.*chat_template"):
        rows_of(family, row)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "inline"])
@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_reasoning_goes_where_the_template_has_it(family, key):
    answer = (
        {**ANSWER, "content": f"<think>Hm.</think>{ANSWER['content']}"} if key == "inline" else ANSWER | {key: "Hm."}
    )
    tokenizer, (row,), (trained,) = rows_of(family, {"messages": [QUESTION, answer]})
    assert row["input_ids"] == rendered(tokenizer, [QUESTION, ANSWER | {"reasoning_content": "Hm.", "thinking": "Hm."}])
    assert "Hm." in trained


@pytest.mark.parametrize(
    ("family", "answer", "right"),
    [
        ("r1", {"content": "So."}, "\n</think>\n\nSo.<|end|>"),
        ("r1", {"content": "<think>\nHm.\n</think>\n\nSo."}, "Hm.\n</think>\n\nSo.<|end|>"),
        ("r1", {"content": "So.", "thinking": "Hm."}, "Hm.\n</think>\n\nSo.<|end|>"),
        ("gemma", {"content": "So."}, "So.<end_of_turn>"),
        ("llama3", {"content": "So.", "thinking": "Hm."}, "<think>\nHm.\n</think>\n\nSo.<|eot_id|>"),
    ],
)
def test_an_answer_follows_the_very_prompt_that_is_generated_from(family, answer, right):
    tokenizer, (row,), trained = rows_of(family, {"messages": [QUESTION, ANSWER | answer]})
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True).input_ids
    assert trained == [right] and row["input_ids"] == prompt + tokenizer(right).input_ids


def test_reasoning_that_a_later_turn_hides_is_trained_in_a_row_of_its_own():
    chat = [QUESTION, ANSWER | {"thinking": "First."}, *turns("And?", "No.")]
    tokenizer, rows, trained = rows_of("qwen3", {"messages": chat})
    assert sum("First." in text for text in trained) == 1 and len(trained) == len(rows) == 2
    assert rows[1]["input_ids"] == rendered(tokenizer, [QUESTION, ANSWER | {"reasoning_content": "First."}])


def test_a_template_and_its_settings_are_saved_with_the_model_and_tools_reach_predict():
    spellers.save("qwen3")
    Path("own.jinja").write_text(f"Mine {templates.QWEN3}\n")
    project.write_rows("rows.jsonl", [SPELLINGS[0], {"messages": [QUESTION, CALLING], "tools": TOOLS}])
    keys = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "save_steps": 1}
    keys |= {"train_file": "rows.jsonl", "validation_file": "rows.jsonl", "generation_max_length": 6}
    keys |= {"chat_template": "own.jinja", "chat_template_kwargs": {"enable_thinking": False}}
    s2strain.run_job(keys, max_steps=1)
    Path("own.jinja").unlink()
    s2strain.run_job(keys, max_steps=2)
    s2strain.export_model("out", "plain")
    tokenizer, net = hf.AutoTokenizer.from_pretrained("plain"), hf.AutoModelForCausalLM.from_pretrained("plain")
    inputs = tokenizer.apply_chat_template([QUESTION], tools=TOOLS, add_generation_prompt=True, return_tensors="pt")
    assert re.fullmatch(r"(?s)Mine .*weather.*</think>\n\n", tokenizer.decode(inputs.input_ids[0]))
    wanted = tokenizer.decode(net.generate(**inputs)[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert s2strain.Predictor.from_pretrained("out")({"messages": [QUESTION], "tools": TOOLS}) == wanted.strip()


def test_a_second_call_or_system_message_that_a_template_drops_is_refused():
    twice = {**CALLING, "tool_calls": CALLING["tool_calls"] * 2}
    assert rows_of("qwen3", {"messages": [QUESTION, twice], "tools": TOOLS})[2][0].count("weather") == 2
    with pytest.raises(s2strain.UserError, match="several tool calls"):
        rows_of("gpt-oss", {"messages": [QUESTION, twice], "tools": TOOLS})
    tokenizer = spellers.tokenizer("r1")
    tokenizer.chat_template = "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}" + (
        templates.R1.replace("'system' %}{{ m.content }}", "'system' %}")
    )
    renderer, once = ChatRenderer(tokenizer), turns("a", "b", "c", system="One.")
    assert "One." in renderer.render(once, True)
    with pytest.raises(s2strain.UserError, match="system message after its first"):
        renderer.render([*once[:3], {"role": "system", "content": "Two."}, once[3]], True)


def test_an_answer_may_mention_the_end_of_reasoning():
    text = "Close it with </think> always"
    assert rows_of("llama3", {"messages": turns("How?", text)})[2] == [f"{text}<|eot_id|>"]
    assert split_reasoning(text) == ("", text) and split_reasoning("Hm.\n</think> So.") == ("Hm.", "So.")


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3"])
def test_compare_scores_a_call_as_its_run_did(family, said):
    spellers.save(family)
    project.write_rows("rows.jsonl", [SPELLINGS[0], {"messages": [QUESTION, CALLING], "tools": TOOLS}])
    keys = {"model_name_or_path": "base", "output_dir": "out", "cache_dir": "cache", "use_cpu": True, "max_steps": 1}
    s2strain.run_job(keys, train_file="rows.jsonl", test_file="rows.jsonl", generation_max_length=4)
    call = {
        "gpt-oss": 'to=functions.weather commentary{"city": "Köln", "days": 2}',
        "qwen3": "<tool_call>\n%s\n</tool_call>",
    }
    written = call[family].replace("%s", json.dumps(CALL, ensure_ascii=False))
    project.write_rows("perfect.jsonl", [{"prediction": ANSWER["content"]}, {"prediction": written}])
    for references in (None, "rows.jsonl"):
        scores = s2strain.compare_systems(["out", "perfect.jsonl"], references, metrics="chrf").scores
        assert scores["perfect.jsonl"]["chrf"].score == pytest.approx(100)
    assert not said("unlike the labels") and not said("other references")
