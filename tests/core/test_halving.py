"""The halving rule, and runs whose generations differ in size."""

import math

import numpy as np
import pytest
import yaml

import agilerl
from agilerl.algorithms import DQN
from agilerl.hpo.strategies import Halving
from support import BOX, FOUR, SMALL_RUN, Counter, assert_same_runs

QUICK = {"engine": "plain", "progress": False, "seed": 0}
BRIEF = SMALL_RUN | {"training.evo_steps": 40, "batch_size": 16, "training.eval_steps": 10}


def parents(scores, generation=1, places=8):
    members = DQN.population(len(scores), BOX, FOUR, seed=0)
    for member, score in zip(members, scores, strict=True):
        member.fitness = [99] * (generation - 1) + [score]
    return Halving(places).parents(members, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("scores", "generation", "expected"),
    [
        ([3, 7, 1, 8, 5, 2, 6, 4], 1, [3, 1, 6, 4]),
        ([1, 2, 3, 4, 5], 1, [4, 3, 2]),
        ([1, 2, 3], 2, [2, 1]),
        ([1, 2], 11, [1, 0]),
        ([0, 0, 0, 0], 2, [0, 1, 2, 3]),  # nobody has found a reward, so nobody is dropped
        ([5, 0, 1, 1], 2, [0, 2, 3]),
        ([math.nan, 2], 5, [1, 1]),
        ([math.nan, 2, -math.inf, math.nan], 2, [1, 1]),
        ([1, 2], 12, [1] * 8),
        ([1, 2, 3], 24, [2, 1] * 4),
    ],
)
def test_who_goes_on(scores, generation, expected):
    assert parents(scores, generation) == expected


def test_a_lone_member_stays_alone():
    assert parents([1], 1, places=1) == parents([1], 12, places=1) == [0]


@pytest.mark.parametrize(
    ("name", "more"), [("PPO", {"update_epochs": 1}), ("RainbowDQN", {"learn_step": 20})]
)
def test_a_run_shrinks_refills_and_resumes_exactly(name, more):
    objects = {"task": "Pendulum-v1" if name == "PPO" else "CartPole-v1", "selection": Shrinking()}
    options = QUICK | objects | {"population": 4, "settings": BRIEF | more}
    run = agilerl.train(name, **options, steps=640, out="whole")
    assert [len(row["members"]) for row in run.journal] == [4, 2, 1, 4, 2, 1, 4]
    assert [row["steps"] for row in run.journal] == [160, 240, 280, 440, 520, 560, 640]
    rows = run.history
    born = [row["member"] for row in rows if row["parent"] != row["member"]]
    assert len(born) == len(set(born)) == 4 + 3 + 3

    agilerl.train(name, **options, steps=280, out="parts")
    agilerl.resume("parts", selection=Shrinking(), steps=640, progress=False)
    assert_same_runs("whole", "parts")

    crowned = run.journal[-1]["champion"]["generation"]
    schedule = yaml.safe_load((run.out / "schedule.yaml").read_text())
    assert schedule["training"]["steps"] == min(40 * crowned, 260)


class Shrinking:
    """It drops the newest members, whose indices must not be given out again."""

    def parents(self, members, rng):
        return list(range(len(members) // 2)) or [0] * 4


@pytest.mark.parametrize("given", [[], [0, 0, 0], [2]])
def test_a_rule_cannot_empty_or_outgrow_the_population(given):
    rule = type("Rule", (), {"parents": lambda *_: given})()
    with pytest.raises(ValueError, match="for each of 1 to 2 places"):
        agilerl.train(
            "PPO", Counter, **QUICK, population=2, steps=160, settings=BRIEF, selection=rule
        )


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("PPO", {"target": 9}, "halving"),
        ("PPO", {}, "tournament"),
        ("PPO", {"target": 9, "hyperparameters": {"recurrent": "False"}}, "halving"),
        ("PPO", {"target": 9, "hyperparameters": {"recurrent": True}}, "tournament"),
        ("PPO", {"target": 9, "settings": {"network.recurrent": True}}, "tournament"),
        ("DQN", {"target": 9}, "tournament"),
        ("PPO", {"target": 9, "selection": "none"}, "none"),
        ("PPO", {"target": 9, "settings": {"tournament_selection.elitism": True}}, "tournament"),
        ("DQN", {"selection": "halving"}, "halving"),
    ],
)
def test_the_rule_that_a_run_takes(name, options, expected):
    run = agilerl.train(name, Counter, **QUICK, population=2, steps=2, **options)
    assert (
        yaml.safe_load((run.out / "config.yaml").read_text())["training"]["selection"] == expected
    )
