"""TRL's, Alpaca's and ShareGPT's shapes become the right tokens with no mapping."""

import json
from pathlib import Path

import pandas as pd
import pytest

import chats
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl_llm.training.task import load_task
from chats import assistant, say, shown, tokenizer, user

ASKED = "<|user|>a<|end|>\n<|assistant|>"
TURN = {"from": "gpt", "value": "b"}


def first_row(algorithm, source, template="keeps all", **config):
    words = tokenizer(template)
    source = [source] if isinstance(source, dict) else source
    agent = algorithm(actor_network=chats.model(words), tokenizer=words)
    config |= {"reward": config.get("reward", lambda completion: 0)} if algorithm is GRPO else {}
    return load_task(source, {"config": config}).evaluation_data(agent, 0).test_rows[0]


def taught(*given, **config):
    responses = first_row(*given, **config).responses
    return [text for one in responses for text in shown(tokenizer(), one.tokens, one.marks[1:])]


@pytest.mark.parametrize(
    ("row", "config", "expected"),
    [
        ({"text": "rain in Oslo"}, {}, "<s>«rain in Oslo</s>»"),
        ({"text": "<s>rain</s>"}, {}, "<s>«rain</s>»"),
        ({"body": "rain"}, {"columns": "text=body"}, "<s>«rain</s>»"),
        ({"prompt": "rain in", "completion": " Oslo"}, {}, "<s>rain in« Oslo</s>»"),
        # The space joins the word after it, so that is where the two part.
        ({"prompt": "rain in ", "completion": "Oslo"}, {}, "<s>rain in« Oslo</s>»"),
        ({"prompt": "a", "completion": "b"}, {"chat": True}, f"{ASKED}«b<|end|>\n»"),
        ({"prompt": [user("a")], "completion": [assistant("b")]}, {}, f"{ASKED}«b<|end|>\n»"),
        ({"prompt": "a", "target": "b", "completion": "c"}, {}, f"{ASKED}«b<|end|>»"),
        ({"prompt": "a", "messages": [user("a"), assistant("b")]}, {}, f"{ASKED}«b<|end|>»"),
        (
            {"messages": [user("a"), assistant("b")]},
            {"assistant_only_loss": False},
            "<|user|>«a<|end|>\n<|assistant|>b<|end|>\n»",
        ),
        ({"conversations": [{"from": "human", "value": "a"}, TURN]}, {}, f"{ASKED}«b<|end|>»"),
        ({"instruction": "a", "input": "", "output": "b", "text": "c"}, {}, f"{ASKED}«b<|end|>»"),
        (
            {
                "Instruction": "c",
                "Input": "d",
                "Output": "e",
                "system": "s",
                "history": [["a", "b"]],
            },
            {},
            f"<|system|>s<|end|>\n{ASKED}b<|end|>\n<|user|>c\n\nd<|end|>\n<|assistant|>«e<|end|>»",
        ),
        (
            {"instruction": "a", "output": "b"},
            {"template": None},
            "<s>### Instruction:\na\n\n### Response:\n«b</s>»",
        ),
    ],
)
def test_examples(row, config, expected):
    assert taught(SFT, row, **config) == [expected]


@pytest.mark.parametrize(
    ("row", "start", "end"),
    [
        ({"prompt": "the sun is", "chosen": " out", "rejected": " in"}, "<s>the sun is« ", "</s>»"),
        ({"chosen": "the sun is out", "rejected": "the sun is in"}, "<s>the sun is« ", "</s>»"),
        ({"prompt": "a", "chosen": "out", "rejected": "in"}, f"{ASKED}«", "<|end|>\n»"),
        ({"instruction": "a", "chosen": "out", "rejected": "in"}, f"{ASKED}«", "<|end|>\n»"),
        (
            {"conversations": [{"from": "human", "value": "a"}]}
            | {"chosen": TURN | {"value": "out"}, "rejected": TURN | {"value": "in"}},
            f"{ASKED}«",
            "<|end|>\n»",
        ),
    ],
)
def test_preferences(row, start, end):
    found = [text.replace(" «", "« ") for text in taught(DPO, row)]
    assert found == [f"{start}out{end}", f"{start}in{end}"]


def test_prompts():
    def prompt(row, **config):
        return tokenizer().decode(first_row(GRPO, row, **config).prompt)

    assert prompt({"prompt": "rain in"}) == "<s>rain in"
    assert prompt({"prompt": [user("a")]}) == prompt({"instruction": "a"}) == ASKED
    assert prompt({"prompt": "a"}, columns="question=prompt") == ASKED
    both = {"question": "a", "prompt": [say("system", "s"), user("a")]}
    assert prompt(both) == ASKED
    assert prompt(both, reward=lambda completions, **_: []) == f"<|system|>s<|end|>\n{ASKED}"
    assert first_row(GRPO, {"instruction": "a", "output": "4"}).values["answer"] == "4"


def test_a_layout_is_the_same_from_every_file():
    rows = [{"instruction": f"a{i}", "input": "c" * i, "output": "007"} for i in range(2)]
    frame = pd.DataFrame(rows)
    frame.to_parquet("rows.parquet")
    Path("rows.csv").write_text(
        "My data\n\n" + frame.rename(columns=str.upper).to_csv(index=False, sep=";")
    )
    Path("rows.json").write_text(json.dumps(rows))
    for file in ("rows.parquet", "rows.csv", "rows.json"):
        assert taught(SFT, file) == taught(SFT, rows)


@pytest.mark.parametrize(
    ("rows", "config", "message"),
    [
        ([{"words": "a"}], {}, "no column 'prompt'.*prompt and completion; messages;.*text"),
        ([{"text": "a"}, {"text": None}], {}, "no value for 'text' in row 2"),
        ([{"text": "a", "summary": "b"}], {"columns": "target=summary"}, "no column 'prompt'"),
        ([{"messages": [user("a"), assistant("b")], "images": ["a.png"]}], {}, "has images"),
        ([{"text": "a"}], {"chat": True}, "learned as it is"),
        ([{"instruction": "a", "output": "b", "history": [1]}], {}, "row 1.*pairs of texts"),
    ],
)
def test_what_fits_no_layout_is_named(rows, config, message):
    with pytest.raises(ValueError, match=message):
        taught(SFT, rows, **config)


def test_two_answers_that_begin_alike_do_not_hide_their_question():
    with pytest.raises(ValueError, match="no column 'prompt'"):
        taught(DPO, {"question": "2+3?", "chosen": "the sum is 5", "rejected": "the sum is 4"})


def test_a_history_may_be_messages():
    row = {"instruction": "c", "output": "d"}
    assert taught(SFT, row | {"history": [user("a"), assistant("b")]}) == taught(
        SFT, row | {"history": [["a", "b"]]}
    )
