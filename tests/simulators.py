"""Small simulators whose every number is known, and which count how they are used."""

import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

QUICK = {"progress": False, "engine": "plain", "seed": 0}
FEW = {"training.score_episodes": 6, "environment.vectorization": "sync"}


class Choice(gymnasium.Env):
    """Four steps. Action 1 pays `pay`, and an episode succeeds if it has no other."""

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.ones = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time, self.ones = self.time + 1, self.ones + int(action)
        info = {"is_success": self.ones == 4, "ones": self.ones} if self.time == 4 else {}
        return np.float32([self.time]), self.pay * int(action), self.time == 4, False, info


def zeros_taken(episode):
    return episode.actions.count(0)


class Counted(Choice):
    log: ClassVar[list[str]] = []

    def __init__(self):
        super().__init__()
        self.log.append("make")

    def reset(self, **options):
        self.log.append("reset" if options.get("seed") is None else "seed")
        return super().reset(**options)

    def step(self, action):
        self.log.append("step")
        return super().step(action)

    def close(self):
        self.log.append("close")


class Flaky(Choice):
    """The third step of a share of its episodes fails. Each failure adds a byte to `faults`."""

    def __init__(self, how="raise", share=0.1):
        super().__init__()
        self.how, self.share = how, share

    def reset(self, **options):
        result = super().reset(**options)
        self.doomed = self.np_random.random() < self.share
        if self.doomed and self.how == "reset":
            self.fail()
        return result

    def step(self, action):
        if self.doomed and self.time == 2:
            self.fail()
        return super().step(action)

    def fail(self):
        with Path("faults").open("a") as file:
            file.write("x")
        if self.how == "die":
            psutil.Process().kill()
        if self.how == "hang":
            time.sleep(3600)
        raise ConnectionError("the socket is gone")


class Bits(gymnasium.Env):
    """Flip bits until they match the goal (Andrychowicz et al., 2017)."""

    def __init__(self, size=10):
        self.size, self.action_space = size, spaces.Discrete(size)
        keys = "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.Box(0, 1, (size,)) for key in keys})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size)).astype(np.float32)
        self.time = 0
        return self.seen(), {}

    def seen(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def step(self, action):
        self.bits[action], self.time = 1 - self.bits[action], self.time + 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.seen(), reward, reward == 0, self.time == self.size, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(-1)


def with_outputs(agent, outputs):
    """Its actor gives these for any observation."""
    weight, bias = list(agent.actor.parameters())[-2:]
    weight.data.zero_()
    bias.data.copy_(bias.new_tensor(outputs))
    return agent
