import json
from pathlib import Path

import jobs
import project
import pytest
import torch
import transformers as hf
from jobs import CHATS, plain_answers, turns
from project import history, lines, read, s2strain, train
from pytest import approx

from s2strain import Predictor

PROMPTS = [chat[:-1] for chat in CHATS]


def answer_loss(net, chats, every_turn):
    """From ChatML written out by hand."""
    tokenizer, total, count = jobs.chat_tokenizer(), 0, 0
    for chat in chats:
        ids, labels = [], []
        for turn in chat:
            head, body = (tokenizer.encode(text) for text in (f"<|s|>{turn['role']}\n", f"{turn['content']}<|e|>"))
            trained = turn["role"] == "assistant" and (every_turn or turn is chat[-1])
            ids += head + body + tokenizer.encode("\n")
            labels += [-100] * len(head) + (body if trained else [-100] * len(body)) + [-100]
        logits = net(torch.tensor([ids])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").item()
        count += sum(label != -100 for label in labels)
    return total / count


def test_the_loss_covers_every_answer_and_evaluation_the_last(said):
    jobs.create_chat()
    train("--max_steps 1 --gradient_accumulation_steps 3 --attention_dropout 0 --eval_on_start", config="chat.yaml")
    net = hf.AutoModelForCausalLM.from_pretrained("talker")
    assert history()[0]["eval_loss"] == approx(answer_loss(net, CHATS, every_turn=False), rel=1e-5)
    assert history()[1]["loss"] == approx(answer_loss(net, CHATS, every_turn=True), rel=1e-5)
    assert said("first training row")[0].endswith("<|s|>user\n  q0<|e|>\n  <|s|>assistant\n  [[a0<|e|>]]")
    assert read("out/generation_config.json")["eos_token_id"] == jobs.chat_tokenizer().encode("<|x|><|e|>")


@pytest.mark.parametrize(("family", "template", "flags"), [("llama", jobs.CHATML, "--lora_r 2"), ("gpt2", None, "")])
def test_a_run_resumes_predicts_and_exports(family, template, flags, capsys):
    jobs.create_chat(family, template)
    whole = train(f"{flags} --output_dir whole", config="chat.yaml")
    train(flags, kill_at=4, config="chat.yaml")
    assert train(flags, config="chat.yaml") == {step: whole[step] for step in (3, 4)}
    s2strain("export out published")
    right = plain_answers("published", PROMPTS)
    s2strain("predict out chats.jsonl --output new.jsonl")
    assert [json.loads(line)["prediction"] for line in lines("new.jsonl")] == right and len(set(right)) > 4
    assert lines("out/generated_predictions.txt") == [" ".join(text.splitlines()) for text in right]
    predictor = Predictor.from_pretrained("published")
    assert predictor(PROMPTS) == right and [predictor(PROMPTS[-1]), predictor("q0")] == [right[-1], right[0]]
    capsys.readouterr()
    exec(jobs.snippet_of("published").replace("Your text goes here.", "q0"), {})
    assert capsys.readouterr().out == f"{right[0]}\n"


@pytest.mark.parametrize("answered", [0, 2])
def test_test_rows_may_end_with_a_question_and_outputs_leave_room_for_a_prompt(answered):
    jobs.create_chat("gpt2")
    project.write_rows("open.jsonl", ({"messages": chat} for chat in [*PROMPTS[:4], *CHATS[:answered]]))
    flags = "--per_device_eval_batch_size 1 --fast_decoding false --max_target_length 128 --max_steps 1 --do_eval false"
    train(f"{flags} --test_file open.jsonl", config="chat.yaml")
    right, scores = plain_answers("out", [*PROMPTS[:4], *PROMPTS[:answered]]), read("out/test_results.json")
    assert lines("out/generated_predictions.txt") == [" ".join(text.splitlines()) for text in right]
    net = hf.AutoModelForCausalLM.from_pretrained("out")
    assert scores.get("test_loss") == (approx(answer_loss(net, CHATS[:2], False), rel=1e-5) if answered else None)
    assert net.generation_config.max_new_tokens == 48


def test_other_ways_to_store_the_same_chats_are_the_same_rows():
    import pyarrow as pa
    import pyarrow.parquet as pq

    jobs.create_chat()
    short = CHATS[:5]
    project.write_rows("chats.jsonl", ({"messages": chat} for chat in short))
    train("--max_steps 1", config="chat.yaml")
    names = {"user": "human", "assistant": "gpt"}
    shared = ([{"from": names[turn["role"]], "value": turn["content"]} for turn in chat] for chat in short)
    project.write_rows("shared.jsonl", ({"conversations": chat} for chat in shared))
    project.write_rows("split.jsonl", ({"prompt": chat[:1], "completion": chat[1:]} for chat in short))
    project.write_rows("open.jsonl", ({"messages": [*chat, *turns("and?")]} for chat in [*short, []]))
    pq.write_table(pa.table({"messages": short, "source": ["forum"] * 5}), "chats.parquet")
    for side, name in enumerate(("q.txt", "a.txt")):
        Path(name).write_text("".join(chat[side]["content"] + "\n" for chat in short))
    columns = "--source_column prompt --target_column completion --do_eval false --do_predict false --eval_strategy no"
    for flags in ("shared.jsonl", "open.jsonl", "chats.parquet", "q.txt --train_target_file a.txt"):
        assert not train(f"--max_steps 1 --train_file {flags}", config="chat.yaml")
    assert not train(f"--max_steps 1 --train_file split.jsonl {columns}", config="chat.yaml")


@pytest.mark.parametrize(
    ("row", "flags", "cause"),
    [
        ({"messages": "hi"}, "", "line 2: 'messages' must be a list"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "", "line 2, message 1.*Did you mean 'assistant'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "", "line 2, message 1: expected"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "", "must be text"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "", "a tool call needs a name"),
        ({"messages": CHATS[-1]}, "--tokenizer_name strict", "line 2: the model's chat template refuses it: no system"),
        ({"messages": CHATS[-1]}, "--model_name_or_path model", "line 2.*needs a decoder-only model"),
        ({"messages": CHATS[0]}, "--max_source_length 9", "the chat template alone takes 19"),
        ({"messages": CHATS[0]}, "--freeze_encoder", "no encoder"),
        ({"messages": CHATS[0]}, "--language fr", "for Whisper"),
        ({"messages": CHATS[0]}, "--model_name_or_path bert", "bert model; this takes"),
    ],
)
def test_a_mistake_is_named(row, flags, cause):
    jobs.create_chat()
    project.save_model()
    hf.BertConfig().save_pretrained("bert")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    jobs.chat_tokenizer(refusal + jobs.CHATML).save_pretrained("strict")
    project.write_rows("chats.jsonl", [{"messages": CHATS[0]}, row])
    with pytest.raises(SystemExit, match=cause):
        s2strain(f"train chat.yaml {flags}")
