"""An environment that waits holds up neither the others nor generation."""

import asyncio
import random
import sqlite3
import threading
import time

import pytest

import agilerl
import language
from agilerl.algorithms import GRPO
from language import Digits, agent, games
from support import assert_same


def play(factory, count=4):
    return agent(GRPO, group_size=2).play(
        games(factory, data_batch_size_per_gpu=count, overlap=True)
    )


def test_the_others_play_to_their_end_while_one_is_stuck():
    steps, ended, others_have_ended = [], [], threading.Event()

    class Stuck:
        def reset(self, seed):
            self.left = 3
            return "go", {}

        def step(self, action):
            steps.append(self)
            if len(steps) == 1:
                time.sleep(0.25)  # which shows that it waits
            elif self is steps[0] and self.left == 2:
                assert others_have_ended.wait(60)
            self.left -= 1
            ended.extend([self] * (not self.left))
            if len(ended) == 7:
                others_have_ended.set()
            return "on", 1.0, not self.left, False, {}

    assert play(Stuck)[2].tolist() == [[[1.0] * 3] * 2] * 4
    assert ended[-1] is steps[0]


def test_waiting_changes_no_result():
    class Slow(Digits):
        def step(self, action):
            time.sleep(0.06)
            return super().step(action)

    class Awaited(Digits):
        async def step(self, action):
            await asyncio.sleep(0.01)
            return Digits.step(self, action)

    assert_same(play(Slow), play(Digits))
    assert_same(play(Awaited), play(Digits))


def test_a_slow_one_that_draws_from_a_global_generator_still_repeats(caplog):
    class Dice(Digits):
        pause = 0

        def step(self, action):
            time.sleep(self.pause)
            return "", random.random(), True, False, {}

    expected, Dice.pause = play(Dice), 0.06
    assert_same(play(Dice), expected)
    assert "cannot overlap" in caplog.text


def test_coroutines_are_seeded_too():
    class Dice(Digits):
        def step(self, action):
            return "", random.random() + random.random(), True, False, {}

    class Awaited(Digits):
        async def step(self, action):
            first = random.random()
            await asyncio.sleep(0.01)
            return "", first + random.random(), True, False, {}

    assert_same(play(Awaited), play(Dice))


def test_a_slow_one_that_holds_sqlite_stays_in_its_thread(caplog):
    class Stored(Digits):
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def step(self, action):
            time.sleep(0.06)
            return "", self.database.execute("select 2").fetchone()[0], True, False, {}

    assert play(Stored)[2].sum() == 16 and "uses SQLite" in caplog.text


def test_a_factory_keeps_a_parameter_with_the_name_of_an_option():
    given = []

    def factory(tools, epochs):
        given.append((tools, epochs))
        return Digits()

    settings = {"environment.config": {"tools": ["hammer"], "epochs": 3}, "max_output_tokens": 2}
    settings |= {"training.eval_episodes": 2, "training.score_episodes": 2}
    run = agilerl.train(
        "GRPO", factory, model=language.saved_model(), steps=1, settings=settings, progress=False
    )
    agilerl.resume(run.out, task=factory, progress=False)
    assert given and all(pair == (["hammer"], 3) for pair in given)


@pytest.mark.parametrize("instances", [1, 3])
def test_no_more_are_made_than_instances(instances):
    made = []

    def factory():
        made.append(Digits())
        return made[-1]

    values = {"max_output_tokens": 3, "group_size": 4}
    few = {"training.eval_episodes": 5, "training.score_episodes": 5}
    options = {"model": language.saved_model(), "steps": 4, "population": 1, "seed": 0}
    options |= {"hyperparameters": values, "settings": few, "progress": False}
    limited = agilerl.train("GRPO", factory, instances=instances, **options)
    assert len(made) == instances
    assert limited.score == pytest.approx(agilerl.train("GRPO", factory, **options).score)
