"""`env.state()`, which central networks read and actors do not."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import MAPPO
from agilerl_marl.envs.joint import Form, Scoring, joint_env
from agilerl_marl.envs.team import STATE
from teams import BOX, HEAD, SMALL_RUN, THREE, Team, built

STORED = Path(__file__).with_name("stored") / "format-1"


class Blind(Team):
    def __init__(self):
        super().__init__(dict.fromkeys(["a_0", "a_1"], (BOX, THREE)))


class Hidden(Blind):
    def __init__(self, state=None):
        super().__init__()
        self.given = state

    def state(self):
        return [[self.time, 7.0]] if self.given is None else self.given


def run(algorithm, task=Hidden, out="run", hyperparameters=None, **options):
    options = {
        "steps": 16,
        "population": 1,
        "seed": 0,
        "sides": "one",
        "progress": False,
        **options,
    }
    settings = SMALL_RUN | {"training.evo_steps": 16}
    hyperparameters = {"batch_size": 4, **(hyperparameters or {})}
    return agilerl.train(
        algorithm, task, out=out, settings=settings, hyperparameters=hyperparameters, **options
    )


def test_a_joint_observation_holds_the_state_also_at_a_time_limit():
    env = joint_env(Hidden(), Form(state=None), Scoring())
    states = [env.reset(seed=0)[0][STATE]]
    states += [env.step({"a_0": 0, "a_1": 0})[0][STATE] for _ in range(3)]
    assert np.array(states).tolist() == [[0, 7], [1, 7], [2, 7], [3, 7]]


@pytest.mark.parametrize("state", [np.zeros((99, 99, 3), np.uint8), "a board", [[1], [2, 3]]])
def test_a_state_that_is_huge_or_no_numbers_is_left_out_unless_asked_for(state):
    assert (
        STATE not in joint_env(Hidden(state), Form(state=None), Scoring()).observation_space.spaces
    )
    if isinstance(state, np.ndarray):
        asked = joint_env(Hidden(state), Form(state=True), Scoring())
        assert asked.observation_space[STATE] == spaces.Box(0, 255, (99, 99, 3), np.uint8)
    else:
        with pytest.raises(ValueError, match="gives numbers"):
            joint_env(Hidden(state), Form(state=True), Scoring())


@pytest.mark.parametrize(
    ("algorithm", "network", "others"),
    [("MAPPO", "context_[a]", 6), ("QMIX", "mixer", 6), ("MADDPG", "critic_[a_0]", 12)],
)
def test_central_networks_learn_from_it_and_the_team_plays_without(algorithm, network, others):
    weights = []
    for value in (1.0, -1.0):
        run(algorithm, lambda value=value: Hidden([value, 0.5]), f"run{value}", network=HEAD)
        team = agilerl.load(f"run{value}")
        weights.append(team.network(network).encoder.input_layer.weight)
    assert team.global_state and weights[0].shape[1] == others + 2
    assert not torch.equal(*weights)
    assert agilerl.evaluate(team, Blind, episodes=1).mean == 4.5
    assert set(team.act(Blind().reset()[0])) == {"a_0", "a_1"}


def test_when_it_is_not_read():
    assert run("IPPO").best.team.state_space is None
    assert not run("MAPPO", out="off", hyperparameters={"global_state": False}).best.global_state
    assert not run("MAPPO", out="own", critic_network=Values()).best.global_state
    with pytest.raises(ValueError, match="needs an environment whose"):
        run("QMIX", Blind, "none", hyperparameters={"global_state": True})


class Values(nn.Linear):
    def __init__(self):
        super().__init__(9, 1)

    def forward(self, both):
        return super().forward(torch.cat([both[0], *both[1].values()], 1))


def test_a_team_of_ones_own_takes_over_a_runs():
    best, team = run("MAPPO").best, built(MAPPO, Blind())
    team.load_checkpoint("run/best/agent.safetensors")
    obs = Blind().reset()[0]
    assert team.act(obs) == best.act(obs) and team.test(Blind()) == 9


def test_a_team_of_the_first_format_loads_into_a_new_one_and_starts_a_run():
    shutil.copytree(STORED / "mappo", "old")
    old = agilerl.load("old")
    assert not (old.identify_agents or old.global_state)
    team = MAPPO(old.observation_spaces, old.action_spaces)
    team.load_checkpoint("old/best/agent.safetensors")
    obs = {agent: space.sample() for agent, space in old.observation_spaces.items()}
    assert team.act(obs) == old.act(obs)
    task = json.loads((STORED / "expected.json").read_text())["mappo"][0]
    started = run("MAPPO", task, start_from="old").best
    assert list(started.networks()) == list(old.networks())


class Fickle(Blind):
    def state(self):
        return [[7.0, self.time], [1, 2, 3], [np.inf, 0], None][self.time] or self.missing


def test_a_state_that_fails_keeps_its_last_value(caplog):
    env = joint_env(Fickle(), Form(state=None), Scoring())
    env.reset(seed=0)
    assert [env.step({"a_0": 0, "a_1": 0})[0][STATE].tolist() for _ in range(3)] == [[7, 0]] * 3
    assert caplog.text.count("its last value is kept") == 1
    assert not run("MAPPO", lambda: Hidden([np.nan])).best.global_state


def test_a_state_of_one_number_suits_recurrent_agents_and_an_evaluation_task_needs_none():
    options = {"recurrent": True, "max_seq_len": 2}
    best = run("QMIX", lambda: Hidden([1.0]), hyperparameters=options, eval_task=Blind).best
    assert best.global_state and best.updates


@pytest.mark.parametrize(("first", "second"), [("IPPO", "MAPPO"), ("VDN", "QMIX")])
def test_a_central_algorithm_starts_from_the_others_actors_and_their_way_to_act(first, second):
    source = run(first, out="first").best
    source.draws_actions = True
    best = run(second, start_from=source, hyperparameters={"lr": 1e-12}).best
    for own, theirs in zip(
        *(team.actors["a_0"].parameters() for team in (best, source)), strict=True
    ):
        assert torch.allclose(own, theirs)
    assert best.draws_actions


def test_mappos_critic_takes_its_agents_observation_and_everyones():
    team, obs = built(MAPPO, Blind()), Blind().reset()[0]
    values, seen = team.get_action(obs)[3], team.preprocess_observation(obs)
    for agent, critic in team.networks_by_agent("critic").items():
        mean, deviation = team.value_scale()
        assert mean + deviation * critic((seen[agent], seen)).item() == pytest.approx(
            values[agent][0]
        )
    assert team.actor["a"](seen["a_0"]).shape == (1, 3)
