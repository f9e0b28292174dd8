"""Rewards, answers, turn limits and held-out rows are what the user meant."""

import functools

import numpy as np
import pytest
import torch

import agilerl
import language
from agilerl.algorithms import LLMREINFORCE
from agilerl.llm_envs import ReasoningGym, SFTGym
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.rows import hold_out, remove_overlap
from agilerl_llm.data.tables import Table
from chats import assistant, user

WORDS = language.tokenizer()


def marks(reward, rows=({"question": "1", "answer": "2"},), said="3"):
    gym = ReasoningGym(list(rows), list(rows), WORDS, reward)
    tail = torch.tensor([WORDS(said).input_ids])
    return gym.step([torch.cat([p["input_ids"], tail], 1) for p in gym.reset()])[1][:, 0].tolist()


def passed_on(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))


class Marker:
    def __call__(self, answer, question, completion, scale=1):
        return scale * int(question + answer + completion)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda c, a, b: int(b + a + c), 123),
        (lambda c, a=None, b=None: int(b + a + c), 123),
        (lambda c, a="", b="": int(b + a + c), 123),
        (lambda completion, truth=None, question=None: int(question + truth + completion), 123),
        (lambda completion, answer, prompt="": int(prompt + answer + completion), 123),
        (lambda *given: int("".join(given[::-1])), 123),
        (lambda question, answer, completion, /, bonus=0: int(question + answer + completion), 123),
        (lambda *, answer, completion, question: int(question + answer + completion), 123),
        (lambda completion, **row: int(row["question"] + row["answer"] + completion), 123),
        (lambda completion, answer, weight=2: weight * int(answer + completion), 46),
        (lambda completion, answer, judge=None: judge or int(answer + completion), 23),
        (lambda completion, question: int(question + completion), 13),
        (lambda question, text: int(question + text), 13),
        (lambda prompt, response, ground_truth: int(prompt + ground_truth + response), 123),
        (lambda solution, answer, question: int(question + answer + solution), 123),
        (lambda text: int(text), 3),
        (Marker(), 123),
        (functools.partial(Marker(), scale=2), 246),
        (functools.partial(Marker(), question="9"), 923),
        (functools.partial(lambda n, question, completion: n + int(question + completion), 7), 20),
        (passed_on(lambda question, answer, completion: int(question + answer + completion)), 123),
    ],
)
def test_a_rewards_parameters_get_what_they_are_named_for(reward, expected):
    assert marks(reward) == [expected]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda question, a, b: 0, "not clear what `b`"),
        (lambda completion, question, weight: 0, "not clear what `weight`"),
        (lambda completion, answer, question, tests: 0, "not clear what `tests`"),
        (lambda completion, level: 0, "not clear what `level`"),
        (lambda answer, truth, question: 0, "not clear what `truth`"),
        (lambda question, answer, expected: 0, "not clear what `expected`"),
        (lambda completions, **columns: 0, "returned 0 in place of a list of 1"),
        (lambda question, answer: 0, "no parameter for the completion"),
    ],
)
def test_a_reward_that_could_be_misread_is_refused(reward, cause):
    with pytest.raises(ValueError, match=cause):
        marks(reward)


def test_a_row_without_an_answer_is_dropped_unless_none_has_one(caplog):
    answers = [0, "7", "", " \t", None, float("nan")]
    rows = [{"question": str(i), "answer": answer} for i, answer in enumerate(answers)]
    assert sorted(marks(lambda completion, answer: int(answer), rows)) == [0, 7]
    assert "Dropped 4 of 6" in caplog.text and "answer is missing" in caplog.text
    assert marks(lambda completion, answer: answer is None, rows[2:]) == [1] * 4
    assert "the reward gets None" in caplog.text


class Long:
    def reset(self):
        self.left = self.length
        return "a", {}

    def step(self, action):
        self.left -= 1
        return "b", 1, self.left == 0, False, {}


class Sized(Long):
    def __init__(self, max_turns=2):
        self.length = max_turns


class Wrapper:
    def __init__(self):
        self.env = type("Endless", (Long,), {"length": -1, "max_turns": 3})()
        self.reset, self.step = self.env.reset, self.env.step


@pytest.mark.parametrize(
    ("factory", "options", "turns", "notice"),
    [
        (type("Untold", (Long,), {"length": 19}), {}, 19, None),
        (type("Untold", (Long,), {"length": 19}), {"max_turns": 2}, 2, None),
        (Sized, {"max_turns": 4}, 4, None),
        (Sized, {"max_turns": 4, "env_config": {"max_turns": 3}}, 3, None),
        (Wrapper, {}, 3, "cut after 3 turns"),
        (type("Endless", (Long,), {"length": -1}), {}, 100, "cut after 100 turns"),
        (type("Endless", (Long,), {"length": -1}), {"max_context_length": 6}, 2, "filled"),
    ],
)
def test_a_game_is_played_to_its_own_end(factory, options, turns, notice, caplog):
    member = language.agent(LLMREINFORCE, max_output_tokens=1)
    gym = language.games(factory, chat=False, data_batch_size_per_gpu=1, **options)
    assert member.play(gym)[2].sum() == turns
    assert notice in caplog.text if notice else "cut" not in caplog.text


def table(prompts, name="rows"):
    rows = [{"prompt": prompt, "target": str(i)} for i, prompt in enumerate(prompts)]
    return Table(name, rows, list(range(1, len(rows) + 1)))


def prompts_of(*tables):
    return [[row["prompt"] for row in each.rows] for each in tables]


@pytest.mark.parametrize("seed", range(8))
def test_no_form_of_a_prompt_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    forms = [
        "sum {}".format,
        " Sum  {}\n".format,
        lambda n: [user(f"sum {n}")],
        lambda n: [user(f"sum {n}"), assistant("wait"), user(str(rng.random()))],
    ]
    asked = rng.zipf(2, 200).clip(max=40)  # one of them is most of the rows
    whole = table(forms[rng.integers(len(forms))](n) for n in asked)
    train, test = hold_out(whole, "prompt", 20, ChatFormat(WORDS))
    assert sorted(train.numbers + test.numbers) == whole.numbers and 10 <= len(test) <= 40
    assert not {asked[n - 1] for n in train.numbers} & {asked[n - 1] for n in test.numbers}


def test_with_one_prompt_the_rows_themselves_are_kept_apart():
    assert len(hold_out(table("a" * 10), "prompt", 2, ChatFormat(WORDS))[1]) == 2
    copies = Table("rows", [{"prompt": "a", "target": "b"}] * 10, list(range(10)))
    with pytest.raises(ValueError, match="copies of one"):
        hold_out(copies, "prompt", 2, ChatFormat(WORDS))


def test_given_held_out_rows_share_no_prompt_with_training(caplog):
    train = table("abcdef")
    assert prompts_of(*remove_overlap(train, table("xAy", "test"), "prompt")) == [
        [*"abcdef"],
        [*"xy"],
    ]
    assert "Left out 1 of 3 rows" in caplog.text and "row 2 of test" in caplog.text
    assert prompts_of(*remove_overlap(train, table("ef"), "prompt")) == [[*"abcd"], [*"ef"]]
    gym = SFTGym(train.rows, table("xay").rows, WORDS)
    with gym.eval_mode():
        assert sorted(gym.reset()["prompt"]) == ["x", "y"] and gym.dropped == 1
    options = {"model": language.model(), "tokenizer": WORDS, "steps": 2, "population": 1}
    agilerl.train("SFT", train.rows, test=train.rows, **options)
    assert "6 held-out rows have a prompt that is also trained on" in caplog.text
