"""`act` answers what it was asked, as it was trained to."""

import numpy as np
import pandas as pd
import pytest

import language
from agilerl.algorithms import GRPO, SFT
from language import agent, experience, shaken

QUESTIONS = ["7+8=?", "what is 100 + 3", "7+8=?", "x"]


@pytest.fixture
def member():
    return shaken(agent(SFT, tokenizer=language.tokenizer()), size=0.2)


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series, iter])
def test_each_of_several_questions_gets_its_own_answer(member, kind):
    each = list(map(member.act, QUESTIONS))
    assert member.act(kind(QUESTIONS)) == each and len(set(each)) == 3


def test_conversations_are_told_from_lists_of_them(member):
    said = [{"role": "system", "content": "add"}, {"role": "user", "content": "1+1"}]
    assert member.act([said, "2+2"]) == [member.act(said), member.act("2+2")]
    assert member.act(said[1]) == member.act("1+1") == member.act(["1+1"])[0]
    assert member.act([]) == []


@pytest.mark.parametrize(
    "given", [None, b"1+1", {"question": "1+1"}, ["a", float("nan")], [["a"]], {"a"}, np.eye(2)]
)
def test_what_is_not_a_question_is_refused(member, given):
    with pytest.raises(ValueError, match="question"):
        member.act(given)


def test_an_answer_cut_by_the_default_limit_gets_a_notice(caplog):
    options = {"tokenizer": language.tokenizer(), "min_output_tokens": 256}
    agent(GRPO, **options, max_output_tokens=None).act("1")
    assert "cut at 256 tokens" in caplog.text


def test_a_loop_of_ones_own_leaves_the_agent_with_its_gyms_template():
    member = shaken(agent(GRPO, group_size=2), size=0.2)
    plain = shaken(agent(GRPO, tokenizer=language.tokenizer()), size=0.2)
    experience(member, language.games(conversation_template="play {question} now"))
    assert member.act("4") == plain.act("play 4 now") != plain.act("4")
