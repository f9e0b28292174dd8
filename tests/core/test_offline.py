import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import CQL, CQN
from agilerl.cli import main
from agilerl.components import ReplayBuffer
from agilerl.training.train_offline import train_offline
from support import SMALL_RUN, Counter, assert_same


def test_the_loss_by_hand():
    agent = CQL(
        spaces.Box(0, 9, (1,)), spaces.Discrete(2), actor_network=nn.Linear(1, 2), cql_alpha=2
    )
    agent.actor.bias.data = torch.tensor([0, math.log(3)])
    batch = {"obs": [[0.0]], "action": [0], "reward": [3.0], "next_obs": [[0.0]], "done": [True]}
    assert agent.learn(batch) == pytest.approx(9 + 2 * math.log(4))


def test_values_respect_the_episode_ends_in_the_data():
    """0, 1, end; and 2, 1 cut off by the clock. Rewards are 1 and gamma is a half."""
    data = {"observations": [[0], [1], [2], [1]] * 2, "actions": [0] * 8, "rewards": [1] * 8}
    data |= {"terminals": [0, 1, 0, 0] * 2, "timeouts": [0, 0, 0, 1] * 2}
    env = Counter()
    pop = [CQN(env.observation_space, env.action_space, gamma=0.5, cql_alpha=0, tau=0.2, seed=0)]
    options = {"max_steps": 300, "evo_steps": 150, "verbose": False}
    (agent,), fitness = train_offline(env, "counter", data, "CQN", pop, ReplayBuffer(9), **options)
    values = agent.actor(agent.preprocess_observation([[0], [1], [2]]))[:, 0]
    assert values.tolist() == pytest.approx([1.5, 1, 1.5], abs=0.03)
    assert (agent.updates, fitness, env.steps_taken) == (300, [[2], [2]], 4)


def write(path, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {"observations": rng.normal(size=(50, 4)), "actions": rng.integers(2, size=50)}
    np.savez(path, **arrays, rewards=np.ones(50), terminals=np.arange(50) % 10 == 9)


def test_from_the_command_line_with_an_exact_resume(capsys, tmp_path, monkeypatch):
    write("data.npz")
    settings = SMALL_RUN | {"training.evo_steps": 5, "training.eval_steps": 20}
    command = ["train", "CQL", "CartPole-v1", "--dataset", "data.npz", "--population", "2"]
    command += ["--seed", "0", "--quiet", *(f"--set={k}={v}" for k, v in settings.items())]
    main([*command, "--steps", "30", "--out", "straight", "--json"])
    assert json.loads(capsys.readouterr().out)["updates"] == 30
    main([*command, "--steps", "10", "--out", "stopped"])
    monkeypatch.chdir("straight")
    resumed = agilerl.resume(tmp_path / "stopped", steps=30, progress=False)
    assert_same(resumed.journal, agilerl.resume(".", progress=False).journal)
    assert "eps_end" not in resumed.best.search_space()
    write("other.npz", seed=1)
    with pytest.raises(ValueError, match="dataset has changed"):
        agilerl.resume(".", steps=40, dataset="other.npz")


def test_any_off_policy_algorithm_takes_a_mapping_which_is_passed_again():
    data = {"observations": np.zeros((9, 3)), "actions": np.ones((9, 1)), "rewards": np.ones(9)}
    data["terminals"] = np.zeros(9)
    settings = SMALL_RUN | {"training.eval_steps": 3}
    run = agilerl.train(
        "TD3", "Pendulum-v1", dataset=data, steps=4, population=1, settings=settings
    )
    with pytest.raises(ValueError, match="dataset="):
        agilerl.resume(run.out, steps=6)
    assert agilerl.resume(run.out, steps=6, dataset=data).updates == 6


def test_a_bad_dataset_is_refused_before_a_folder_is_made(tmp_path):
    write("data.npz")
    with pytest.raises(ValueError, match="observations"):
        agilerl.train("CQL", "Acrobot-v1", dataset="data.npz", out="run")
    assert not (tmp_path / "run").exists()
