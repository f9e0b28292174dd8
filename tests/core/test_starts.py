"""Runs that start from a trained agent, and runs of several seeds."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import agilerl
from agilerl.algorithms import BC, DQN, IQL, PPO, SAC, TD3, TD3BC, ContinuousCQL, RainbowDQN
from agilerl.cli import main
from agilerl.errors import UsageError
from agilerl.runs.summary import summarise
from agilerl.training.building import make_population
from agilerl.training.config import Config, Keywords
from simulators import FEW, QUICK, Choice, with_outputs

PENDULUM = gymnasium.make("Pendulum-v1")


def train(task="simulators:Choice", **options):
    return agilerl.train("DQN", task, **{"steps": 300, "settings": FEW} | QUICK | options)


def first_member(algorithm, task, start, **keywords):
    config = Config.parse(algorithm, Keywords(task=task, start_from=start, **keywords))
    population, _ = make_population(config)
    population.close()
    return population.members[0]


def trained(kind, **options):
    """With weights, a width and input statistics that no new agent has."""
    agent = kind(PENDULUM.observation_space, PENDULUM.action_space, standardise=True, **options)
    agent.actor.add_latent_node(8)
    with torch.no_grad():
        for parameter in agent.actor.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    normalizer = agent.learner.normalizer
    normalizer.add(normalizer.measure([np.random.default_rng(0).normal(1, 3, (50, 3))]))
    return agent


@pytest.mark.parametrize(
    ("source", "algorithm"),
    [
        *((SAC, "SAC"), (PPO, "PPO"), (TD3BC, "TD3"), (IQL, "TD3")),
        *((ContinuousCQL, "SAC"), (BC, "PPO"), (BC, "TD3"), (TD3, "PPO")),
    ],
)
def test_the_first_member_acts_as_the_agent_did(source, algorithm):
    agent = trained(source)
    member = first_member(algorithm, "Pendulum-v1", agent)
    for obs in np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32):
        assert member.act(obs) == pytest.approx(agent.act(obs), abs=1e-6)
    if source in (TD3BC, IQL, ContinuousCQL):
        pairs = zip(member.critic_2_target.parameters(), agent.critic_2.parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
    assert member.clone().act(obs) == member.act(obs)


def test_its_hyperparameters_are_the_defaults_but_for_the_warm_up():
    agent = trained(SAC, gamma=0.9, tau=0.03, num_atoms=11)
    member = first_member("SAC", "Pendulum-v1", agent, hyperparameters={"tau": 0.02})
    assert (member.gamma, member.tau, member.num_atoms, member.random_steps) == (0.9, 0.02, 11, 0)


def test_a_run_goes_on_without_its_source_and_keeps_a_start_that_stays_best():
    train(out="first")
    changed = {"settings": FEW | {"environment.config.pay": -1}, "eval_task": "simulators:Choice"}
    run = train(start_from="first", out="second", population=2, steps=400, **changed)
    assert run.history[-1]["fitness"] < run.score == 4
    assert run.journal[-1]["champion"]["generation"] < run.generations
    shutil.rmtree("first")
    assert agilerl.resume("second", steps=440, progress=False).score == 4
    assert agilerl.train("second/config.yaml", steps=16, progress=False).score == 4


def test_champions_that_drift_below_the_start_lose_to_it():
    def forgiving(episode):
        """Until training is nearly over, it cannot tell the agents apart."""
        return episode.info["ones"] * (len(rows) >= 4)

    start, rows = with_outputs(DQN(Choice.observation_space, Choice.action_space), [0, 0.01]), []
    settings = FEW | {"environment.config.pay": -1}
    options = {"population": 1, "steps": 600, "settings": settings, "callback": rows.append}
    run = train(start_from=start, fitness=forgiving, **options)
    assert any(row["champion"]["generation"] for row in run.journal)
    assert run.parts["return"] == -4


def test_a_run_from_an_object_can_be_repeated_from_its_manifest():
    run = train(start_from=train(out="first"), out="second", steps=100)
    assert (
        agilerl.train("second/config.yaml", progress=False).history[-1]["loss"]
        == (run.history[-1]["loss"])
    )


@pytest.mark.parametrize(
    ("algorithm", "task", "keywords", "message"),
    [
        ("DQN", "CartPole-v1", {}, "has observations Box.*but the task has"),
        ("PPO", "simulators:Choice", {}, "A PPO cannot start from a DQN"),
        (RainbowDQN.algo, "simulators:Choice", {}, "cannot start from a DQN"),
        ("DQN", "simulators:Choice", {"network": {"latent_dim": 8}}, "Leave network out"),
        ("DQN", "simulators:Choice", {"hyperparameters": {"standardise": True}}, "standardise=F"),
        ("DQN", "simulators:Choice", {"actor_network": torch.nn.Linear(1, 2)}, "actor_network out"),
        ("DQN", "simulators:Choice", {"start_from": "nowhere"}, "nowhere"),
        ("DQN", "simulators:Choice", {"start_from": 3}, "start_from takes a run"),
    ],
)
def test_an_agent_that_does_not_fit_is_refused(algorithm, task, keywords, message):
    agent = DQN(Choice.observation_space, Choice.action_space)
    with pytest.raises(UsageError, match=message):
        agilerl.train(algorithm, task, out="run", **{"start_from": agent} | keywords)
    assert not Path("run").exists()


def test_the_interquartile_mean_and_its_interval():
    # Winsorised: 2, 2, 3, 7, 7, whose squares sum to 26.8. Student's t for 2 degrees is 4.3027.
    margin = 4.3027 * (26.8 / 6) ** 0.5
    assert summarise([100, 2, 3, 7, -50]) == pytest.approx((4, 4 - margin, 4 + margin), abs=1e-3)
    assert summarise([1, 3]) == pytest.approx((2, 2 - 12.706, 2 + 12.706), abs=1e-3)


def test_that_interval_covers_the_truth():
    intervals = map(summarise, np.random.default_rng(0).normal(size=(1000, 5)).tolist())
    assert 0.92 < np.mean([low <= 0 <= high for _, low, high in intervals]) < 0.98


def test_seeds_are_the_runs_that_each_would_be_alone_also_after_a_stop(capsys):
    def stop(row):
        if Path("stopped/seed-1").exists():
            raise KeyboardInterrupt

    options = {"task": "CartPole-v1", "steps": 100}
    whole = train(seeds=3, out="whole", **options)
    alone = train(seed=2, **options)
    assert [run.seed for run in whole.runs] == [0, 1, 2]
    assert whole.runs[2].history[-1]["loss"] == alone.history[-1]["loss"]
    scores = [run.score for run in whole.runs]
    assert (whole.score, *whole.interval) == summarise(scores)
    assert whole.steps == 300
    assert f'"iqm":{whole.score}'[:10] in Path("whole/report.html").read_text()

    with pytest.raises(KeyboardInterrupt):
        train(seeds=3, out="stopped", callback=stop, **options)
    main(["resume", "stopped", "--quiet", "--json"])
    assert [run["score"] for run in json.loads(capsys.readouterr().out)["runs"]] == scores
    with pytest.raises(UsageError, match=r"a run for each seed.*seed-0"):
        agilerl.load("whole")
    with pytest.raises(UsageError, match="already holds a run"):
        train(seeds=3, out="whole", **options)
