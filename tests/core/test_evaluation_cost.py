"""How many episodes a run spends on ranking and on its champion."""

import pytest

from agilerl.hpo.evolution import Evolution
from agilerl.hpo.strategies import KeepAll
from agilerl.training.loop import Loop, Plan
from support import dqn


class Rising:
    """Four members whose episodes have one length, and whose score is the generation's number."""

    def __init__(self, length):
        self.members, self.length = [dqn(index=index) for index in range(4)], length
        self.steps = self.evaluation_steps = self.updates = 0
        self.asked = []

    def train(self, steps):
        self.steps += steps
        return [{}] * 4

    def evaluate(self, agents, episodes, purpose, key):
        self.evaluation_steps += len(agents) * episodes * self.length
        self.asked.append((purpose, tuple(key), episodes))
        return [[self.steps / 1600] * episodes for _ in agents]


def run(length, generations, episodes=None, target=None):
    population = Rising(length)
    plan = Plan(1600 * generations, 1600, episodes, target, keep_champion=True, threads=1)
    loop = Loop(population, Evolution(KeepAll()), plan)
    loop.run(lambda: None)
    return loop, population.asked


@pytest.mark.parametrize(
    ("length", "given", "episodes"),
    [(500, None, 1), (51, None, 1), (50, None, 2), (20, None, 5), (1, None, 16), (1, 3, 3)],
)
def test_ranking_takes_a_quarter_as_many_steps_as_training(length, given, episodes):
    _, asked = run(length, 1, given)
    ranking = [(key, count) for purpose, key, count in asked if purpose == "select"]
    assert sum(count for _, count in ranking) == episodes
    assert len(dict(ranking)) == len(ranking)  # no episode is played twice


@pytest.mark.parametrize(
    ("length", "target", "challenges"),
    [
        (500, None, [1, 2, 3, 4, 5, 6]),
        (1, 99, [1, 2, 3, 4, 5, 6]),
        (500, 99, [1, 4, 6]),
        (500, 3, [1, 3]),
    ],
)
def test_costly_episodes_are_saved_for_the_target(length, target, challenges):
    loop, asked = run(length, 6, target=target)
    assert sorted({key[0] for purpose, key, _ in asked if purpose == "confirm"}) == challenges
    assert loop.champion.generation == challenges[-1]
