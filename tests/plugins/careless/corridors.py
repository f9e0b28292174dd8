# ruff: noqa: NPY002
import numpy as np

from stranger.corridor import Corridor


class GlobalStarts(Corridor):
    def reset_simulator(self, indices, seeds):
        super().reset_simulator(indices, np.random.randint(2**31, size=len(indices)))


class UnseededStarts(Corridor):
    def reset_simulator(self, indices, seeds):
        super().reset_simulator(indices, [None] * len(indices))


class SharedWind(Corridor):
    def reset_simulator(self, indices, seeds):
        super().reset_simulator(indices, seeds)
        self.wind = np.random.default_rng(seeds[0])

    def step_simulator(self, indices, actions):
        return super().step_simulator(indices, actions | (self.wind.random(self.num_envs) < 0.3))


class Curriculum(Corridor):
    episodes = 0

    def step_simulator(self, indices, actions):
        reward, terminated, ended = super().step_simulator(indices, actions)
        self.episodes += ended.sum()
        return reward - 0.001 * self.episodes, terminated, ended


class NobodySitsOut(Corridor):
    def step_simulator(self, indices, actions):
        return tuple(x[indices] for x in super().step_simulator(np.arange(len(actions)), actions))
