"""Tasks that work from their id alone, and the observations that they bring."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import agilerl
from agilerl.algorithms import DQN
from agilerl.envs.atari import preprocess
from agilerl.envs.make import gymnasium_task
from agilerl.envs.text import word_bits
from agilerl.errors import MissingPluginError
from agilerl.modules import EvolvableCNN
from support import assert_same, environment, quick

BRIEF = {"training.eval_steps": 5, "training.score_episodes": 1, "environment.num_envs": 1}
ONCE = BRIEF | {"training.evo_steps": 8, "training.eval_episodes": 1}
FEW = {"batch_size": 4, "update_epochs": 1}


def test_ids_need_no_import():
    ids = ["MinAtar/Freeway-v1", "MiniGrid-Unlock-v0", "BabyAI-GoToObj-v0", "HalfCheetah-v5"]
    code = f"from agilerl.envs.make import *; [gymnasium_task(name, {{}})() for name in {ids}]"
    subprocess.run([sys.executable, "-c", code], check=True, env=environment(), timeout=120)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("MinAtar/None-v1", "minatar.gym", "minatar"),
        ("MiniGrid-None-v0", "minigrid", "minigrid"),
        ("ALE/None-v5", "ale_py", "atari"),
    ],
)
def test_a_missing_package_is_named_with_its_extra(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingPluginError, match=rf'pip install "\.\[{extra}\]"'):
        gymnasium_task(name, {})()


def test_a_seed_fixes_an_episode_of_minatar_whatever_came_before():
    env, firsts = (
        gymnasium_task("MinAtar/Breakout-v1", {"config": {"sticky_action_prob": 0.9}})(),
        [],
    )
    for earlier in (1, 2):
        env.reset(seed=0)
        for _ in range(40):
            env.step(earlier)
        env.reset(seed=1)
        firsts.append(env.step(0)[0])
    assert_same(*firsts)


def test_minigrids_agent_takes_the_environments_own_observation():
    run = quick("PPO", "MiniGrid-Fetch-5x5-N2-v0", 8, ONCE, hyperparameters=FEW)
    agent, (obs, _) = agilerl.load(run.out), gymnasium.make("MiniGrid-Fetch-5x5-N2-v0").reset()
    assert agent.act(obs) in range(7)
    seen = [agent.preprocess_observation(obs | {"mission": m}) for m in ("a red key", "a red ball")]
    assert not torch.equal(*map(agent.actor, seen))
    assert agilerl.evaluate(agent, "MiniGrid-Fetch-5x5-N2-v0", episodes=1, max_steps=3).mean >= 0


def test_missions_that_differ_in_words_or_their_order_get_other_bits():
    things = [
        f"{c} {t}"
        for c in ["red", "green", "blue", "purple", "yellow", "grey"]
        for t in ("key", "box", "ball")
    ]
    missions = [f"put the {one} near the {other}" for one in things for other in things]
    assert len(np.unique(word_bits(missions), axis=0)) == len(missions)
    assert_same(word_bits("Go  to the DOOR"), word_bits("go to the door"))
    assert word_bits("go to").sum() == 3 and not word_bits("").any()


def test_text_comes_through_a_gymnasium_vector_environment():
    gymnasium_task("MiniGrid-GoToDoor-5x5-v0", {})().close()
    envs = gymnasium.make_vec("MiniGrid-GoToDoor-5x5-v0", 2, "sync")
    agent = DQN(envs.single_observation_space, envs.single_action_space, seed=0)
    assert agent.get_action(envs.reset(seed=0)[0]).shape == (2,)
    assert np.isfinite(agent.test(envs, max_steps=3))


def test_codes_and_the_global_maximum_by_hand():
    cnn = EvolvableCNN([1, 2, 2], 5, [1], [1], [1], codes=[2, 255], global_max=True)
    cnn.hidden[0].weight.data = torch.tensor([255.0, 10, 20]).view(1, 3, 1, 1)
    cnn.output.weight.data = torch.eye(5)
    cnn.hidden[0].bias.data.zero_(), cnn.output.bias.data.zero_()
    # Each pixel is its value, plus 10 for a 1 and 20 for a 2. Four pixels count a quarter each.
    output = cnn(torch.tensor([[[0.0, 1], [2, 3]]]) / 255)
    assert output[0].tolist() == pytest.approx([0, 11 / 4, 22 / 4, 3 / 4, 22])


def test_atari_is_preprocessed_unless_the_manifest_says_otherwise():
    run = quick("PPO", "ALE/Pong-v5", 8, ONCE, hyperparameters=FEW)
    stored = yaml.safe_load((run.out / "config.yaml").read_text())["environment"]
    assert run.best.observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert stored["wrappers"] == ["agilerl.envs.atari:preprocess"]
    assert agilerl.evaluate(run.best, "ALE/Pong-v5", episodes=1, max_steps=3).mean == 0
    raw = quick("PPO", "ALE/Pong-v5", 8, ONCE | {"environment.wrappers": []}, hyperparameters=FEW)
    assert raw.best.observation_space.shape == (210, 160, 3)


def test_a_game_that_waits_for_fire_still_ends():
    env = preprocess(gymnasium_task("ALE/Breakout-v5", {"config": {"frameskip": 1}})())
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(600))


@pytest.mark.parametrize(("game", "config"), [("Backgammon", {}), ("Pong", {"continuous": True})])
def test_a_game_without_an_idle_action_starts_at_once(game, config):
    env = gymnasium_task(f"ALE/{game}-v5", {"config": config | {"frameskip": 1}})()
    assert preprocess(env).reset(seed=0)[0].shape == (4, 84, 84)


def test_a_game_is_cut_after_so_many_steps_without_a_reward(monkeypatch):
    monkeypatch.setattr("agilerl.envs.atari._PATIENCE", 3)
    env = preprocess(gymnasium_task("ALE/Pong-v5", {"config": {"frameskip": 1}})())
    for _ in range(2):
        env.reset(seed=0)
        assert [env.step(0)[3] for _ in range(3)] == [False, False, True]
