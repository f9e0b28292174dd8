"""Contextual bandits, as a script for AgileRL 2.7 uses them."""

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces

from agilerl.algorithms import NeuralTS
from agilerl.components import ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_bandits import train_bandits
from agilerl.utils.utils import create_population
from agilerl.wrappers.learning import BanditEnv

NET_CONFIG = {"encoder_config": {"hidden_size": [16]}, "head_config": {"hidden_size": [16]}}


def task():
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)))
    env = BanditEnv(features, pd.DataFrame({"label": (features[0] > 0) * 1}))
    return env, (spaces.Box(-5, 5, env.context_dim), spaces.Discrete(env.arms))


def run_by_hand():
    env, task_spaces = task()
    agent, context = NeuralTS(*task_spaces, net_config=NET_CONFIG), env.reset()
    seen, rewards = [], []
    for _ in range(8):
        arm = agent.get_action(obs=context)
        seen.append(context[arm])
        context, reward = env.step(arm)
        rewards.append([reward])
    batch = {"obs": torch.tensor(np.array(seen)).float(), "reward": torch.tensor(rewards).float()}
    assert np.isfinite(agent.learn(batch)) and 0 <= agent.test(env, max_steps=4) <= 4


def run_with_train():
    env, task_spaces = task()
    hp = {"BATCH_SIZE": 4, "LEARN_STEP": 1, "LAMBDA": 1.0}
    pop = create_population("NeuralUCB", NET_CONFIG, hp, *task_spaces, population_size=2)
    options = {"max_steps": 16, "episode_steps": 8, "evo_steps": 8, "eval_steps": 4}
    options["tournament"] = TournamentSelection(2, True, 2, 1)
    options["mutation"] = Mutations(0.5, 0, 0, 0.5, 0, 0, rand_seed=1)
    pop, fitnesses = train_bandits(
        env, "signs", "NeuralUCB", pop, ReplayBuffer(100), verbose=False, **options
    )
    assert [len(agent.regret) for agent in pop] == [17, 17] and np.shape(fitnesses) == (2, 2)
