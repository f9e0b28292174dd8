"""MADDPG on pictures: two players of Space Invaders.

It needs multi-agent-ale-py, and ale-py, which has the ROM.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper

import agilerl

ROMS = Path(find_spec("ale_py").origin).with_name("roms")
STRIDE, FRAMES, REPEATS = 3, 2, 4


class Shrunk(BaseParallelWrapper):
    """Repeats each action, and shows the last few small frames, so that motion can be seen."""

    def __init__(self, env):
        super().__init__(env)
        height, width, _ = env.observation_space(env.possible_agents[0]).shape
        self.space = spaces.Box(0, 255, (FRAMES, height // STRIDE, width // STRIDE), np.uint8)

    def observation_space(self, agent):
        return self.space

    def reset(self, seed=None, options=None):
        self.frames = dict.fromkeys(self.possible_agents, np.zeros(self.space.shape, np.uint8))
        observations, infos = self.env.reset(seed=seed, options=options)
        return self.stacked(observations), infos

    def step(self, actions):
        totals = dict.fromkeys(actions, 0.0)
        for _ in range(REPEATS):
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
            totals = {agent: total + rewards[agent] for agent, total in totals.items()}
            if any(terminations.values()) or any(truncations.values()):
                break
        return self.stacked(observations), totals, terminations, truncations, infos

    def stacked(self, observations):
        _, height, width = self.space.shape
        for agent, picture in observations.items():
            small = picture[::STRIDE, ::STRIDE, 0][None, :height, :width]
            self.frames[agent] = np.concatenate([self.frames[agent][1:], small])
        return {agent: self.frames[agent] for agent in observations}


def space_invaders():
    options = {"obs_type": "grayscale_image", "auto_rom_install_path": ROMS}
    return Shrunk(pettingzoo.make("parallel", "atari/space_invaders-v2", **options))


def train(steps=1_000_000):
    return agilerl.train(
        "MADDPG",
        space_invaders,
        steps=steps,
        population=2,
        seed=0,
        hyperparameters={"learn_step": 8, "batch_size": 32, "gamma": 0.99},
        settings={"training.score_episodes": 10, "environment.num_envs": 4},
    )


if __name__ == "__main__":
    run = train(*map(int, sys.argv[1:]))
    print(f"After {run.updates} updates the champion scores {run.score:.1f}: {run.parts}")
