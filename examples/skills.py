"""Learn two skills for a pendulum, and then a selector that chooses between them.

python examples/skills.py [STEPS_PER_MEMBER]
"""

import sys

import gymnasium
import numpy as np

from agilerl.algorithms import DQN, TD3
from agilerl.components import ReplayBuffer
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.utils import make_skill_vect_envs, make_vect_envs
from agilerl.wrappers.learning import Skill

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 6_000


class Swing(Skill):
    """Reach the energy of a pendulum at rest on top."""

    def skill_reward(self, obs, reward, terminated, truncated, info):
        height, _, speed = obs
        return obs, -abs(height - 1 + speed**2 / 30), terminated, truncated, info


class Balance(Skill):
    """Start near the top, and stay there."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"x_init": 0.4, "y_init": 1.5})

    def skill_reward(self, obs, reward, terminated, truncated, info):
        return obs, 1 + reward, bool(obs[0] < 0.5), truncated, info


class Selector(gymnasium.Wrapper):
    """An action names the skill that plays the next four steps."""

    def __init__(self, skills):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.skills, self.action_space = skills, gymnasium.spaces.Discrete(len(skills))

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, choice):
        total = 0.0
        for _ in range(4):
            self.obs, reward, *ends, info = self.env.step(self.skills[choice].act(self.obs))
            total += reward
            if any(ends):
                break
        return self.obs, total, *ends, info


def learn(algorithm, env, name):
    spaces = env.single_observation_space, env.single_action_space
    population = algorithm.population(2, *spaces, seed=0, learn_step=1)
    options = {"max_steps": steps, "evo_steps": steps, "verbose": False}
    population, (fitness,) = train_off_policy(
        env, name, algorithm.algo, population, ReplayBuffer(100_000), **options
    )
    print(f"{name} scores {max(fitness):.0f}.")
    return population[np.argmax(fitness)]


skills = [
    learn(TD3, make_skill_vect_envs("Pendulum-v1", skill, num_envs=4), skill.__name__)
    for skill in (Swing, Balance)
]
learn(DQN, make_vect_envs(make_env=lambda: Selector(skills), num_envs=4), "The selector")
