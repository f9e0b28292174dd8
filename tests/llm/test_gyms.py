import math

import datasets
import pytest
import torch

import language
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl.llm_envs import PreferenceGym, ReasoningGym, SFTGym
from language import END, PAD, digits, rows, tokenizer
from support import assert_same

USER, ASSISTANT, SYSTEM = 3, 4, 5
N1, N2, A, B, C, Q, SPACE, PLUS, OPEN, CLOSE, LINE = 7, 8, 16, 17, 18, 32, 42, 43, 46, 47, 48
ASKED = [USER, A, END, LINE, ASSISTANT]


def say(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


def reasoning(data, reward=digits, template=None, **options):
    return ReasoningGym(data, data, tokenizer(), reward, template, **options)


def sft(*pairs, words=None, **options):
    data = [{"prompt": prompt, "target": target} for prompt, target in pairs]
    return SFTGym(data, data, words or tokenizer(), **options)


def completed(prompts, *texts):
    """A group of these texts, each of one length, for every prompt."""
    tails = torch.tensor(tokenizer()(list(texts))["input_ids"])
    return [torch.cat([p["input_ids"].expand(len(texts), -1), tails], 1) for p in prompts]


@pytest.mark.parametrize(
    ("question", "template", "tokens"),
    [
        ("1+2", None, [USER, N1, PLUS, N2, END, LINE, ASSISTANT]),
        (12, None, [USER, N1, N2, END, LINE, ASSISTANT]),
        ("a", "q {question}", [USER, Q, SPACE, A, END, LINE, ASSISTANT]),
        ("a", say(system="{answer}", user="{question}"), [SYSTEM, B, END, LINE, *ASKED]),
        ("a", say(user="{question}", assistant="c+"), [*ASKED, C, PLUS]),
        ("a", say(user="{question}", assistant=""), ASKED),
        ("a", "{c 1}{question}", [USER, OPEN, C, SPACE, N1, CLOSE, *ASKED[1:]]),
        ("a", "{{c}}{question}", [USER, OPEN, C, CLOSE, *ASKED[1:]]),
        ("}{a}", "{question}", [USER, CLOSE, OPEN, A, CLOSE, END, LINE, ASSISTANT]),
        (say(system="c", user="a"), None, [SYSTEM, C, END, LINE, *ASKED]),
    ],
)
def test_a_prompts_tokens(question, template, tokens):
    (prompt,) = reasoning([{"question": question, "answer": "b"}], template=template).reset()
    assert prompt["input_ids"].tolist() == [tokens]
    assert prompt["attention_mask"].tolist() == [[1] * len(tokens)]


@pytest.mark.parametrize("template", ["{question} as ", '{question} as {"sum": {"of": 1}}'])
def test_braces_in_a_question_and_json_in_a_template_stay_text(template):
    (prompt,) = reasoning([{"question": "{answer}{0}", "answer": "b"}], template=template).reset()
    assert prompt["text"] == f"<user>{{answer}}{{0}}{template[10:]}<end>\n<assistant>"


def test_a_template_does_not_put_the_repr_of_messages_in_a_prompt():
    data = [{"question": say(user="a")}]
    try:
        (prompt,) = reasoning(data, template=say(system="c", user="{question}")).reset()
    except ValueError as error:
        assert "template" in str(error)
    else:
        assert prompt["input_ids"].tolist() == [[SYSTEM, C, END, LINE, *ASKED]]


def test_without_chat_a_prompt_is_its_text():
    gym = reasoning([{"question": "a"}], template=say(system="c", user="{question}"), chat=False)
    assert gym.reset()[0]["input_ids"].tolist() == [[C, LINE, A]]


@pytest.mark.parametrize(
    ("pair", "options", "prompt"),
    [
        (("a", "bc"), {}, [A]),
        (("a", "bc"), {"chat": True}, ASKED),
        (("a", "bc"), {"conversation_template": "q{question}"}, [Q, A]),
        ((say(user="a"), say(assistant="bc")), {}, ASKED),
        (("a", say(user="a", assistant="bc")), {"chat": True}, ASKED),
    ],
)
def test_a_response_follows_its_prompt_and_ends_the_turn(pair, options, prompt):
    batch = sft(pair, **options).reset()
    assert batch["input_ids"].tolist() == [[*prompt, B, C, END]]
    assert batch["prompt_lengths"] == [len(prompt)]


def test_each_row_comes_once_in_a_pass_in_an_order_that_the_seed_fixes():
    def passes(seed):
        gym = language.gym(SFT, rows(10), seed=seed)
        dealt = [(gym.step()["prompt"], gym.num_epochs) for _ in range(6)]
        assert [len(batch) for batch, _ in dealt] == [4, 4, 2] * 2
        assert gym.reset(reset_dataloaders=True)["prompt"] == dealt[0][0]
        return [[text for batch, at in dealt if at == epoch for text in batch] for epoch in (0, 1)]

    first, second = passes(0)
    assert sorted(first) == sorted(second) == sorted(row["prompt"] for row in rows(10))
    assert first != second and passes(0) == [first, second] != passes(1)


def test_answers_are_cut_before_padding_and_emptied_rows_are_dropped(caplog):
    pairs = [("a", "b"), ("q", "c" * 20), ("a" * 8, "b"), ("b", " ")]
    train = [{"prompt": prompt, "target": target} for prompt, target in pairs]
    gym = SFTGym(train, train[:1], tokenizer(), max_context_length=8)
    batch = gym.reset()
    assert sorted(batch["input_ids"].tolist()) == [[A, B, END, *[PAD] * 5], [Q, *[C] * 7]]
    assert sorted(batch["attention_mask"].sum(1).tolist()) == [3, 8]
    assert (len(gym), gym.dropped) == (2, 2)
    for words in ("2 of 4", "row 3", "8 tokens", "row 4", "target is empty", "Cut 1"):
        assert words in caplog.text
    assert math.isfinite(language.agent(SFT).learn(batch)["loss"])


def test_preferences_are_cut_and_padded_side_by_side():
    data = [{"prompt": "a", "chosen": "b", "rejected": "c" * 20}]
    batch = PreferenceGym(data, data, tokenizer(), max_context_length=8).reset()
    assert batch["chosen_input_ids"].tolist() == [[A, B, END]]
    assert batch["rejected_input_ids"].tolist() == [[A, *[C] * 7]]
    assert language.agent(DPO).learn(batch)["loss"] == pytest.approx(math.log(2))


def test_a_completion_stays_within_the_gyms_limit():
    gym = reasoning([{"question": "a"}, {"question": "a" * 4}], max_context_length=8)
    ids, _ = language.agent(GRPO, min_output_tokens=6).get_action(gym.reset())
    assert len(gym) == 1 and ids[0].shape == (8, 8)


@pytest.mark.parametrize("pad", ["<end>", None])
def test_the_end_token_is_learned_even_where_it_pads(pad, caplog):
    pairs = ("a", "b"), ("a", "ccc")
    batch = sft(*pairs, words=tokenizer(pad_token=pad)).reset()
    short = int(batch["attention_mask"].sum(1).argmin())
    assert batch["input_ids"][short].tolist() == [A, B, END, END, END]
    assert batch["attention_mask"][short].tolist() == [1, 1, 1, 0, 0]
    assert ("no pad token" in caplog.text) == (pad is None)
    agent = language.agent(SFT)
    assert agent.learn(batch, training=False) == agent.learn(sft(*pairs).reset(), training=False)


def test_the_reward_sees_the_completion_alone_up_to_its_end():
    seen = []
    gym = reasoning([{"question": "a", "answer": [1, 2]}], lambda *call: seen.append(call) or 2)
    _, rewards = gym.step(completed(gym.reset(), "b<end><pad>", "b<end>c", "bcc"))
    assert seen == [(text, [1, 2], "a") for text in ("b", "b", "bcc")]
    assert rewards.tolist() == [[2, 2, 2]]


def test_completions_are_marked_against_their_own_answers_around_an_evaluation():
    train, test = ([{"question": i, "answer": int(i)} for i in ids] for ids in ("1234", "789"))
    gym = ReasoningGym(train, test, tokenizer(), lambda _, answer, __: answer, None, 2)

    def step(prompts):
        following, rewards = gym.step(completed(prompts, "a"))
        assert rewards[:, 0].tolist() == [int(prompt["text"][6]) for prompt in prompts]
        return following, rewards[:, 0].tolist()

    prompts, first = step(gym.reset())
    with gym.eval_mode():
        assert len(gym) == 3 and set(step(gym.reset())[1]) < {7, 8, 9}
    with pytest.raises(KeyError), gym.eval_mode():
        gym.reset()[0]["absent"]
    assert sorted(first + step(prompts)[1]) == [1, 2, 3, 4]


@pytest.mark.parametrize("algorithm", [GRPO, DPO, SFT])
def test_an_evaluation_changes_nothing_that_follows(algorithm):
    def train(evaluate):
        agent = language.agent(algorithm, lora_config={"r": 4, "lora_dropout": 0.1}, batch_size=16)
        gym = language.gym(algorithm)
        for _ in range(2):
            batch = language.experience(agent, gym)
            if evaluate:
                assert agent.test(gym, loop=2) == agent.test(gym, loop=2) == agent.fitness.pop()
                agent.fitness.pop()
            agent.learn(batch)
        return agent.state_dict(), gym.reset()

    assert_same(train(True), train(False))


def test_columns_go_by_other_names():
    data = datasets.Dataset.from_list([{"problem": "a", "question": "q", "sum": "2", "out": "b"}])
    gym = reasoning(data, lambda c, a, q: int(a), columns={"question": "problem", "answer": "sum"})
    prompts = gym.reset()
    assert prompts[0]["input_ids"].tolist() == [ASKED]
    assert gym.step(completed(prompts, "c"))[1].tolist() == [[2]]
    gym = SFTGym(data, data, tokenizer(), response_column="out", columns={"prompt": "problem"})
    assert gym.reset()["input_ids"].tolist() == [[A, B, END]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train_dataset": [{"problem": "a"}]}, "no column 'question' in the training.*'problem'"),
        ({"test_dataset": [{"question": "a"}]}, "held-out data has no `answer`"),
        ({"train_dataset": []}, "no rows in the training data"),
        ({"test_dataset": []}, "no rows in the held-out data"),
        ({"train_dataset": [{"question": "a"}, {"question": [{"role": "user"}]}]}, "row 2"),
        ({"max_context_length": 4}, "No row .* row 1.*limit is 4"),
        ({"tokenizer": tokenizer(chat_template=None)}, "no chat template.*chat=False"),
        ({"tokenizer": tokenizer(pad_token=None, eos_token=None)}, "no pad token and no end"),
        ({"tokenizer": "tiny"}, "Expected a tokenizer"),
        ({"conversation_template": "{problem}"}, "never uses {question}"),
        ({"conversation_template": [{"content": "{question}"}]}, "`role` and `content`"),
        ({"reward_fn": None}, "A reward is needed"),
        ({"reward_fn": lambda text, sum: 0}, r"\(completion, answer, question\)"),
        ({"data_batch_size_per_gpu": 0}, "data_batch_size_per_gpu"),
        ({"columns": {"questoin": "prompt"}}, "question"),
    ],
)
def test_a_gym_refuses_bad_input_when_it_is_made(change, cause):
    good = {"train_dataset": rows(4), "test_dataset": rows(2), "reward_fn": digits}
    with pytest.raises(ValueError, match=cause):
        ReasoningGym(**good | {"tokenizer": tokenizer()} | change)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: math.nan, "returned nan"),
        (lambda: -math.inf, "returned -inf"),
        (lambda: None, "returned None"),
        (lambda: "1", "returned '1'"),
        (lambda: torch.ones(2), "returned tensor"),
    ],
)
def test_a_bad_reward_is_named_with_its_row(bad, cause):
    data = [{"question": text} for text in "abc"]
    gym = reasoning(data, lambda c, a, question: bad() if question == "b" else True)
    with pytest.raises(ValueError, match=f"{cause}.*row 2.*'b'.*'cc'"):
        gym.step(completed(gym.reset(), "cc"))


def test_completions_must_be_those_of_the_batch_that_is_out():
    gym = language.gym(GRPO)
    with pytest.raises(ValueError, match=r"reset\(\) before step"):
        gym.step([])
    stale, fresh = completed(gym.reset(), "a"), completed(gym.reset(), "a")
    with pytest.raises(ValueError, match="do not begin with its prompt"):
        gym.step(stale)
    with pytest.raises(ValueError, match="3 of 4 prompts"):
        gym.step(fresh[:3])
