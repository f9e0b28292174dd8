"""A simulator that steps all its environments as arrays, and is no Gymnasium environment."""

import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import EnvProperties, VecEnv, gymnasium_task


def load(task, environment):
    """`corridor/5` has five cells."""
    return gymnasium_task(Corridor, {**environment, "config": {"cells": int(task.split("/")[1])}})


class Corridor(VecEnv):
    """Reaching the right end pays 1. The wall forbids a step left. Nine steps end it."""

    def __init__(self, num_envs, cells=5):
        observations, actions = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
        super().__init__(num_envs, EnvProperties(observations, actions, 9, has_time_limit=True))
        self.last, (self.cell, self.time) = cells - 1, np.zeros((2, num_envs), int)

    def reset_simulator(self, indices, seeds):
        self.cell[indices] = [np.random.default_rng(seed).integers(self.last) for seed in seeds]
        self.time[indices] = 0
        self.show()

    def step_simulator(self, indices, actions):
        self.cell[indices] += 2 * actions[indices] - 1
        self.time[indices] += 1
        assert self.cell.min() >= 0
        self.show()
        arrived = self.cell[indices] == self.last
        return arrived.astype(float), arrived, arrived | (self.time[indices] == 9)

    def show(self):
        self.obs[:, 0], self.mask[:, 0] = self.cell / self.last, self.cell > 0

    def close(self):
        """It holds nothing."""
