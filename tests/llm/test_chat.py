"""From chat data to tokens: those of the model's template, with every turn of the assistant."""

import copy
import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import agilerl
import chats
from agilerl.algorithms import DPO, GRPO, ILQL, SFT
from agilerl.llm_envs import DialogueGym, MultiTurnGym, PreferenceGym, ReasoningGym, SFTGym
from chats import assistant, call, say, sequences, shown, tokenizer, user
from language import shaken
from support import assert_same
from updates import logprobs

TOOLS = [{"type": "function", "function": {"name": "rain"}}]
LISTED = f"<|system|>{json.dumps(TOOLS)}<|end|>\n"
THINKS = [user("a"), assistant("b", reasoning_content="x"), user("c"), assistant("d")]


def batch_of(row, template="keeps all", kind=SFTGym, **options):
    rows = [row] if isinstance(row, dict) else row
    return kind(rows, rows, tokenizer(template), **{"chat": True} | options).reset()


def taught(row, template="keeps all", kind=SFTGym, side="", **options):
    batch = batch_of(row, template, kind, **options)
    return shown(tokenizer(template), batch[f"{side}input_ids"][0], batch[f"{side}action_mask"][0])


def random_conversation(rng):
    def text():
        return " ".join(rng.choice(chats.WORDS, rng.integers(1, 5))) + "."

    messages = [say("system", text())] * rng.integers(2)
    for _ in range(rng.integers(1, 4)):
        messages.append(user(text()))
        if rng.random() < 0.4:
            calls = [call("rain", {"in": text()}) for _ in range(rng.integers(1, 3))]
            messages += [assistant(None, tool_calls=calls), say("tool", text())]
        messages.append(
            assistant(text(), **{"reasoning_content": text()} if rng.integers(2) else {})
        )
    return messages


@pytest.mark.parametrize("spaced", [False, True])
@pytest.mark.parametrize("template", list(chats.TEMPLATES)[:5])
def test_each_turn_is_learned_once_as_the_template_adds_it_to_its_prompt(template, spaced):
    words, rng = tokenizer(template, spaced), np.random.default_rng(0)
    ends = words.convert_tokens_to_ids(["<|end|>", "<|done|>", "<|call|>"])

    def tokens(messages, **how):
        return words.apply_chat_template(messages, tools=TOOLS, return_dict=False, **how)

    for kind in [SFTGym, DialogueGym] * 5:
        messages, expected, found = random_conversation(rng), [], []
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            start, whole = (
                len(tokens(messages[:i], add_generation_prompt=True)),
                tokens(messages[: i + 1]),
            )
            expected.append((start, whole[: max(np.flatnonzero(np.isin(whole, ends))) + 1]))
        if template == "ends the text":
            expected[-1] = (start, whole)
        rows = [{"messages": messages, "tools": TOOLS}]
        batch = kind(rows, rows, words, chat=True).reset()
        for ids, learned in sequences(batch["input_ids"][0], batch["action_mask"][0]):
            edges = np.flatnonzero(np.diff(learned, append=False)).reshape(-1, 2) + 1
            found += [(start, ids[:stop].tolist()) for start, stop in edges]
        assert found == expected


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            "thinks last",
            THINKS,
            [
                "<|user|>a<|end|>\n<|assistant|>«<think>x</think>b<|end|>»",
                "<|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n"
                "<|assistant|>«<think></think>d<|end|>»",
            ],
        ),
        (
            "has no end",
            [user("a"), assistant("b"), user("c"), assistant("d"), user("bye")],
            [
                "<|user|>a<|assistant|>«b</s>»",
                "<|user|>a<|assistant|>b<|user|>c<|assistant|>«d</s>»",
            ],
        ),
        (
            "drops thinking",
            [user("a"), assistant("<think>x</think>b"), user("c"), assistant("d")],
            [
                "<|user|>a<|end|>\n<|assistant|>«<think>x</think>b<|end|>»",
                "<|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n<|assistant|>«d<|end|>»",
            ],
        ),
        *[
            (
                "opens thinking",
                [user("a"), assistant(f"{opening}x</think>b")],
                ["<|user|>a<|end|>\n<|assistant|><think>\n«x</think>b<|end|>»"],
            )
            for opening in ("<think>\n", "<think>", "")
        ],
        (
            "moves the system",
            [say("system", "s"), user("a"), assistant("b"), user("c"), assistant("d")],
            [
                "<|user|>s a<|assistant|>«b</s>»",
                "<|user|>a<|assistant|>b</s><|user|>s c<|assistant|>«d</s>»",
            ],
        ),
        (
            "keeps all",
            [
                assistant("hi"),
                user("a"),
                assistant("b", weight=0),
                user("c"),
                assistant("d<|end|>"),
            ],
            [
                "<|assistant|>«hi<|end|>»\n<|user|>a<|end|>\n<|assistant|>b<|end|>\n"
                "<|user|>c<|end|>\n<|assistant|>«d<|end|>»"
            ],
        ),
        (
            "text only",
            [say("Human", [{"type": "text", "text": "<s>a"}]), say("gpt", 12, tool_calls=[])],
            ["<|user|>a<|end|>\n<|assistant|>«12<|end|>»"],
        ),
    ],
)
def test_what_a_conversation_teaches(template, messages, expected):
    assert taught({"messages": messages}, template) == expected
    assert taught({"messages": messages}, template, DialogueGym) == expected


@pytest.mark.parametrize("template", ["keeps all", "adds to text"])
@pytest.mark.parametrize(
    "reply",
    [
        assistant(None, tool_calls=[call("rain", {"in": "Oslo"})]),
        assistant("", tool_calls=[call("rain", '{"in": "Oslo"}')]),
        {"role": "assistant", "tool_calls": [{"name": "rain", "arguments": {"in": "Oslo"}}]},
    ],
)
def test_a_call_in_any_usual_form_is_written_the_same(template, reply):
    assert taught({"prompt": "a", "target": [reply], "tools": json.dumps(TOOLS)}, template) == [
        LISTED + '<|user|>a<|end|>\n<|assistant|>«rain({"in": "Oslo"})<|end|>»'
    ]


CALLS = assistant(None, tool_calls=[call("rain", {"in": town}) for town in ("Oslo", "Rome")])


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("text only", {"target": "b", "tools": TOOLS}, "leaves out `tools`"),
        ("text only", {"target": CALLS}, "leaves out some of the `tool_calls`"),
        ("writes one call", {"target": CALLS}, "leaves out some of the `tool_calls`"),
        ("text only", {"target": THINKS[1]}, "leaves out the `reasoning_content`"),
        ("closes thinking", {"target": "<think>x</think>b"}, "drops the reasoning"),
        ("moves the system", {"prompt": [user("a"), say("tool", "wet")]}, "role 'tool'"),
        ("keeps all", {"prompt": "<|user|>a<|end|>\n<|assistant|>"}, "already.*chat=False"),
        ("keeps all", {"prompt": [user([{"type": "image"}])]}, "Only text"),
        ("keeps all", {"target": [user("else"), assistant("b")]}, "repeat the prompt"),
        ("keeps all", {"target": [say("asistant", "b")]}, "Did you mean 'assistant'"),
        ("keeps all", {"target": assistant(None, tool_calls=[call("", {})])}, "function's `name`"),
        ("keeps all", {"prompt": "[{'role': 'user'} {'role': 'user'}]"}, "not valid JSON"),
        ("keeps all", {"tools": "[{name: rain}]"}, "`tools` must be a list"),
        (None, {"target": CALLS}, "`tool_calls` has no place in plain text"),
    ],
)
def test_what_would_be_lost_is_refused(template, row, cause):
    with pytest.raises(ValueError, match=f"row 1.*{cause}"):
        batch_of({"prompt": "a", "target": "b"} | row, template, chat=bool(template))


def test_a_reply_without_the_reasoning_that_the_prompt_opens_gets_one_notice(caplog):
    rows = [{"prompt": "a", "target": "<b>"}] * 2
    assert taught(rows, "opens thinking") == ["<|user|>a<|end|>\n<|assistant|>«<b><|end|>»"]
    assert caplog.text.count("prompt ends with '<think>") == 1


def test_turns_in_a_prompt_or_template_are_not_learned():
    row = {"prompt": [user("a"), assistant("b"), user("c")], "target": "d"}
    expected = "<|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n<|assistant|>"
    assert taught(row) == [expected + "«d<|end|>»"]
    shots = [user("a"), assistant("b"), user("{question}"), assistant("d=")]
    for row, kind in [
        ({"prompt": "c", "target": "1"}, SFTGym),
        ({"messages": [user("c"), assistant("1")]}, DialogueGym),
    ]:
        assert taught(row, kind=kind, conversation_template=shots) == [expected + "d=«1<|end|>»"]


def test_preferences_in_each_usual_layout_are_the_same():
    start = [user("a"), assistant("b"), user("c")]
    good = [assistant(None, tool_calls=[call("rain", {})]), say("tool", "wet"), assistant("yes")]
    bad, before = [assistant("no")], "<|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n"
    for row in [
        {"prompt": start, "chosen": good, "rejected": "no"},
        {"prompt": start, "chosen": start + good, "rejected": start + bad},
        {"chosen": start + good, "rejected": start + bad},
    ]:
        assert taught(row, kind=PreferenceGym, side="chosen_") == [
            f"{before}<|assistant|>«rain({{}})<|end|>»\n<|tool|>wet<|end|>\n<|assistant|>«yes<|end|>\n»"
        ]
        assert taught(row, kind=PreferenceGym, side="rejected_") == [
            f"{before}<|assistant|>«no<|end|>\n»"
        ]
    with pytest.raises(ValueError, match="no column 'prompt'"):
        batch_of({"question": "a", "chosen": good, "rejected": bad}, kind=PreferenceGym)


def test_conversations_are_the_same_from_every_source():
    other = assistant(None, tool_calls=[call("rain", {"days": 2})])
    rows = [{"messages": [user("a"), reply], "tools": TOOLS} for reply in (CALLS, other, THINKS[1])]
    rows = json.loads(json.dumps(rows, sort_keys=True))  # as some versions of Arrow store them
    frame = pd.DataFrame(rows)
    frame.to_csv("pandas.csv", index=False)
    frame.map(json.dumps).to_csv("json.csv", index=False)
    frame.to_parquet("rows.parquet")
    for source in ("pandas.csv", "json.csv", "rows.parquet", datasets.Dataset.from_list(rows)):
        assert_same(batch_of(source), batch_of(rows))


def test_odd_rows_among_conversations_are_never_learned_as_text(caplog):
    shared = [{"from": who, "value": "a"} for who in ("human", "narrator", "gpt")]
    (text,) = taught([{"conversations": shared}, {"conversations": []}])
    assert text == "<|user|>a<|end|>\n<|narrator|>a<|end|>\n<|assistant|>«a<|end|>»"
    assert "Dropped 1 of 2" in caplog.text and "'narrator' are read" in caplog.text
    with pytest.raises(ValueError, match=r"row 2.*Other rows are lists of messages"):
        batch_of([{"messages": json.dumps(THINKS)}, {"messages": json.dumps(THINKS)[:-9]}])


def test_a_system_column_opens_a_conversation():
    talk = [{"from": who, "value": "a"} for who in ("human", "gpt")]
    texts = [taught({"conversations": talk, "system": text}) for text in (pd.NA, "Be brief.")]
    reply = "<|user|>a<|end|>\n<|assistant|>«a<|end|>»"
    assert texts == [[reply], [f"<|system|>Be brief.<|end|>\n{reply}"]]


def test_a_target_that_only_looks_like_messages_stays_text():
    target = json.dumps([user("x"), assistant("y")])
    assert taught({"prompt": "a", "target": target})[0].endswith(f"«{target}<|end|>»")


@pytest.mark.parametrize("spaced", [False, True])
def test_plain_text_has_one_start_and_one_end_and_its_prompt_is_as_in_act(spaced):
    words = tokenizer(None, spaced)

    def ids(prompt, target):
        rows = [{"prompt": prompt, "target": target}]
        return SFTGym(rows, rows, words).reset()["input_ids"][0].tolist()

    assert ids("<s>rain:", "in Oslo</s>\n") == [*words("rain:in Oslo").input_ids, 2]
    asked, whole = words("rain ").input_ids, ids("rain ", "in Oslo")
    assert whole[: len(asked)] == asked and words.decode(whole[1:]) == "rain in Oslo</s>"


def test_a_tokenizer_without_offsets_gives_the_same_turns():
    template = chats.TEMPLATES["text only"].replace("<|end|>", "</s>")
    words = transformers.ByT5Tokenizer(chat_template=template)
    rows = [{"messages": [user("a"), assistant("é"), user("c"), assistant("d")]}]
    batch = SFTGym(rows, rows, words).reset()
    learned = batch["input_ids"][0, 1:][batch["action_mask"][0]]
    assert learned.tolist() == [0xC3 + 3, 0xA9 + 3, 1, ord("d") + 3, 1]


def test_each_sequence_is_cut_at_the_limit_with_a_notice(caplog):
    messages = [user("a"), assistant("b", reasoning_content="x" * 30), user("c"), assistant("d")]
    first, second = taught({"messages": messages}, "thinks last", max_context_length=20)
    assert first.endswith("«<think>xxxxxxxxx»") and second.endswith("<|assistant|>«<think><»")
    assert "Cut 1 rows of the training data" in caplog.text
    member = SFT(actor_network=chats.model(tokenizer()), max_model_len=20)
    whole, cut = (
        batch_of({"messages": messages}, "thinks last", max_context_length=n) for n in (99, 20)
    )
    assert member.learn(whole, training=False) == member.learn(cut, training=False)
    assert "Cut 1 rows of a batch" in caplog.text


@pytest.mark.parametrize("shared", [True, False])
def test_sequences_of_one_row_see_nothing_of_each_other(shared):
    member = shaken(SFT(actor_network=chats.model(tokenizer()), share_prompts=shared))
    batch = batch_of([{"messages": THINKS}, {"messages": THINKS[2:]}], "thinks last")
    with torch.no_grad():
        each = [
            logprobs(member.actor, torch.tensor(ids), torch.tensor(learned[1:]))
            for row in zip(batch["input_ids"], batch["action_mask"], strict=True)
            for ids, learned in sequences(*row)
        ]
    assert len(each) == 3
    assert member.learn(batch)["loss"] == pytest.approx(-float(torch.cat(each).mean()), rel=1e-5)


def test_values_and_preferences_span_the_sequences_of_a_row():
    network = chats.model(tokenizer())
    rows = [
        {"messages": [*THINKS[:1], THINKS[1] | {"reward": n}, *THINKS[2:]], "reward": 5}
        for n in (1, 1, 3)
    ]
    batch = batch_of([rows[0] | {"reward": 7}, *rows], "thinks last", DialogueGym)
    assert sorted(batch["rewards"].tolist()) == [[1, 5], [1, 5], [1, 7], [3, 5]]
    assert ILQL(actor_network=network).learn(batch)["q_loss"] > 0
    pair = {"prompt": "a", "chosen": THINKS[1:], "rejected": "no"}
    member, batch = (
        DPO(actor_network=network, lr=0.01),
        batch_of(pair, "thinks last", PreferenceGym),
    )
    assert member.learn(batch)["loss"] == pytest.approx(np.log(2))
    assert member.learn(batch)["accuracy"] == 1


def test_tools_and_switches_reach_a_prompt_in_training_and_in_act():
    row = {"question": "a", "tools": TOOLS}
    (prompt,) = batch_of(row, kind=ReasoningGym, reward_fn=lambda completion: 0)
    assert prompt["text"] == f"{LISTED}<|user|>a<|end|>\n<|assistant|>"
    row = {"prompt": "a", "target": "b", "chat_template_kwargs": {"brief": True}}
    assert taught(row, "has a switch")[0].startswith("<|system|>Be brief.<|end|><|user|>a")
    words, fed = tokenizer(), []
    member = SFT(actor_network=chats.model(words), tokenizer=words, max_output_tokens=1)

    def record(module, inputs):
        fed.extend(inputs[0].flatten().tolist() if isinstance(module, torch.nn.Embedding) else [])

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        member.act("a", tools=TOOLS)
    assert words.decode(fed) == prompt["text"]


@pytest.mark.parametrize(
    ("template", "said", "heard"),
    [
        ("keeps all", "<box>7</box><|end|>more</s>", "<box>7</box>"),
        ("keeps all", "<box>7</box><pad>", "<box>7</box>"),
        ("ends the last apart", "rain()<|call|>more", "rain()"),
        ("ends the last apart", "a<|end|>b<|done|>", "a<|end|>b"),
    ],
)
def test_a_reward_gets_tags_and_stops_where_a_turn_ends(template, said, heard):
    words, seen = tokenizer(template), []
    rows = [{"question": "a"}]
    gym = ReasoningGym(rows, rows, words, lambda completion: seen.append(completion) or 0)
    completion = torch.tensor([words(said, add_special_tokens=False).input_ids])
    gym.step([torch.cat([gym.reset()[0]["input_ids"], completion], 1)])
    assert seen == [heard]


class Echo:
    def reset(self):
        return "a", {}

    def step(self, action):
        return "c", 1, False, False, {}


def played(template, turn, own_end="</s>"):
    """Two turns of a model that goes through the tokens of `turn`, and then through them again."""
    words = tokenizer(template)
    network, said = chats.model(words), words(turn, add_special_tokens=False).input_ids
    network.generation_config.eos_token_id = words.convert_tokens_to_ids(own_end)
    before = [*words.convert_tokens_to_ids(["<|assistant|>"]), *said[:-1]]
    assert len(set(before)) == len(before) <= 16
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.fill_("norm" in name)
        network.get_input_embeddings().weight[before] = torch.eye(16)[: len(said)]
        network.get_output_embeddings().weight[said] = 50 * torch.eye(16)[: len(said)]
    member = GRPO(actor_network=network, group_size=2, max_output_tokens=len(said))
    ids, masks, rewards = member.play(MultiTurnGym(Echo, words, 2, 1))
    assert member.learn((ids, masks, rewards))["completion_tokens"] == 2 * len(said)
    return shown(words, ids[0][0], masks[0][0])


@pytest.mark.parametrize(
    ("template", "turn", "written"),
    [
        ("keeps all", "</think>b<|end|>", None),
        ("trims", "b <|end|>", None),
        ("has a channel", "<|final|>b<|end|>", None),
        ("has a channel", "x<|final|>b<|end|>", "<|final|>b<|end|>"),
        ("drops thinking", "x</think>b<|end|>", "b<|end|>"),
        ("keeps all", "b</s>", "b<|end|>"),
        ("keeps all", "b<|done|>", "b<|end|>"),
    ],
)
def test_a_game_goes_on_as_the_template_writes_its_earlier_turns(template, turn, written):
    first, second = "<|user|>a<|end|>\n<|assistant|>", f"\n<|user|>c<|end|>\n<|assistant|>«{turn}»"
    expected = [f"{first}«{turn}»", f"{first}{written}{second}"]
    assert played(template, turn, "<|done|>") == (expected if written else [expected[0] + second])


def test_a_run_on_conversations_needs_no_options(caplog):
    words, rng = tokenizer("thinks last"), np.random.default_rng(1)
    rows = [{"messages": random_conversation(rng), "tools": TOOLS} for _ in range(12)]
    objects = {"model": chats.model(words), "tokenizer": words}
    run = agilerl.train("SFT", rows, **objects, population=1, steps=10, progress=False)
    assert -8 < run.score < 0 and "Dropped" not in caplog.text


NO_TOOL_RESULTS = chats.TEMPLATES["keeps all"].replace(
    "in messages", "in messages if m.role != 'tool'"
)
CALLED = [user("rain in Oslo?"), assistant(None, tool_calls=[call("rain", {"in": "Oslo"})])]


def under(jinja, row):
    words = copy.deepcopy(tokenizer())
    words.chat_template = jinja
    return words.decode(SFTGym([row], [row], words, chat=True).reset()["input_ids"][0])


@pytest.mark.parametrize(
    ("jinja", "row", "lost"),
    [
        (
            chats.TEMPLATES["text only"],
            {"messages": [user("a"), assistant("I ask rain.", tool_calls=[call("rain", {})])]},
            "`tool_calls`",
        ),
        (
            chats.TEMPLATES["text only"],
            {"messages": [user("Will it rain?"), assistant("b")], "tools": TOOLS},
            "`tools`",
        ),
        (NO_TOOL_RESULTS, {"messages": [*CALLED, say("tool", "rain"), assistant("b")]}, "'tool'"),
    ],
)
def test_what_a_template_leaves_out_is_refused_though_its_words_are_elsewhere(jinja, row, lost):
    with pytest.raises(ValueError, match=f"leaves out .*{lost}"):
        under(jinja, row)


def test_tools_that_the_system_message_lists_need_no_place_in_the_template():
    row = {"messages": [say("system", json.dumps(TOOLS)), user("a"), assistant("b")]}
    assert under(chats.TEMPLATES["text only"], row | {"tools": TOOLS}).startswith(LISTED)


def test_a_result_that_is_an_object_is_json_where_the_template_writes_only_text():
    jinja = chats.TEMPLATES["keeps all"].replace("content or ''", "content if m.content is string")
    row = {"messages": [*CALLED, say("tool", {"wet": True}), assistant("b")]}
    assert '<|tool|>{"wet": true}<|end|>' in under(jinja, row)


def test_rows_that_are_encoded_together_keep_their_own_tokens():
    rows = [{"messages": [user(f"a{i}"), assistant(f"b{i}" * bool(i % 7))]} for i in range(70)]
    rows[1::3] = [{"messages": [user(f"t{i}"), *THINKS[1:]]} for i in range(23)]
    words = tokenizer("thinks last")

    def learned(rows):
        batch = SFTGym(rows, rows, words, len(rows), chat=True).reset()
        pairs = zip(batch["input_ids"], batch["action_mask"], strict=True)
        return sorted(shown(words, ids, mask) for ids, mask in pairs)

    usable = [row for row in rows if row["messages"][-1]["content"]]
    assert learned(rows) == sorted(learned([row])[0] for row in usable)


@pytest.mark.parametrize("tools", ["hammer, saw", ["hammer"], 2])
def test_a_tools_column_that_defines_none_is_ignored_with_a_notice(tools, caplog):
    row = {"prompt": "a", "target": "b"}
    assert taught(row | {"tools": tools}) == taught(row)
    assert "defines no tool" in caplog.text
