"""Tiny tasks with known answers, and comparisons that several test files share."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import agilerl
from agilerl.algorithms import DQN
from agilerl.components import ReplayBuffer
from agilerl.plugin_api import Evaluator
from agilerl.plugins.registry import registry
from agilerl.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]
BOX, FOUR = spaces.Box(-1, 1, (5,)), spaces.Discrete(4)
FOR_DATASETS = ["BC", "TD3BC", "IQL", "ContinuousCQL"]
ON_GYMNASIUM = [
    entry.name
    for _, entry in registry().entries("algorithm")
    if entry.task_loader == "gymnasium" and entry.name not in FOR_DATASETS
]
SMALL_RUN = {"training.score_episodes": 3, "training.eval_episodes": 2, "environment.num_envs": 4}


class Counter(gymnasium.Env):
    """Observes 0, 1, 2, ... and ends after `length` steps, each worth 1."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)

    def __init__(self, length=2, truncate=False):
        self.length, self.truncate, self.steps_taken = length, truncate, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.steps_taken += 1
        over = self.time >= self.length
        observation = np.full(1, self.time, np.float32)
        return observation, 1.0, over and not self.truncate, over and self.truncate, {}


class Match(gymnasium.Env):
    """One step. The right action is the position of the observation among a few fixed ones."""

    def __init__(self, observation_space=BOX, action_space=FOUR):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self.cues = []
        while len(self.cues) < 2:
            cue = observation_space.sample()
            if not any(np.array_equal(cue, other) for other in self.cues):
                self.cues.append(cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self.cues[self.answer], {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action - self.action_space.start == self.answer)
        return self.cues[self.answer], reward, True, False, {}


class Masked(Counter):
    """Forbids a random action at each step, and fails if it is taken."""

    action_space = spaces.Discrete(3)

    def _info(self):
        self.forbidden = int(self.np_random.integers(3))
        return {"action_mask": (np.arange(3) != self.forbidden).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self._info()

    def step(self, action):
        assert action != self.forbidden
        return *super().step(action)[:4], self._info()


class Patience(gymnasium.Env):
    """Stopping pays 1 at first. After three steps of waiting, it ends with 5."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.waited = 0
        return 0, {}

    def step(self, action):
        if self.waited == 3 or not (self.waited or action):
            return 0, 5.0 if self.waited else 1.0, True, False, {}
        self.waited += 1
        return self.waited, 0.0, False, False, {}


def with_slow(cases, *slow):
    """The cases, of which those named are left to `nox -s slow`."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (case in slow)) for case in cases]


def dqn(**options):
    return DQN(BOX, FOUR, **{"seed": 0, **options})


def random_batch(size=32, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "obs": torch.tensor(rng.normal(size=(size, 5)), dtype=torch.float32),
        "action": torch.tensor(rng.integers(4, size=(size, 1))),
        "reward": torch.tensor(rng.normal(size=(size, 1)), dtype=torch.float32),
        "next_obs": torch.tensor(rng.normal(size=(size, 5)), dtype=torch.float32),
        "done": torch.tensor(rng.random((size, 1)) < 0.2),
    }


def trained(agent, updates=5):
    for seed in range(updates):
        agent.learn(random_batch(seed=seed))
    return agent


def assert_same(a, b, where="state", **tolerance):
    """Nested states are equal: bit for bit, unless a tolerance is given."""
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a.keys() - {"seconds"}:
            assert_same(a[key], b[key], f"{where}.{key}", **tolerance)
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), where
        for position, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{where}[{position}]", **tolerance)
    elif isinstance(a, torch.Tensor | np.ndarray):
        limits = {"rtol": 0, "atol": 0, **tolerance}
        torch.testing.assert_close(a, b, msg=lambda text: f"{where}: {text}", **limits)
    else:
        assert a == b, where


def assert_same_runs(a, b):
    a, b = RunFolder(a), RunFolder(b)
    assert_same(a.read_checkpoint(), b.read_checkpoint())
    assert_same(*([e for e in run.journal.events() if e["event"] != "start"] for run in (a, b)))
    assert_same(*(agilerl.load(run.best).state_dict() for run in (a, b)))


def saved_replay(folder):
    state = RunFolder(folder).read_checkpoint()["population"]["memory"]
    (buffer := ReplayBuffer(state["max_size"])).restore(state)
    return buffer


def environment(*paths, **variables):
    search = os.pathsep.join(map(str, [*paths, ROOT / "tests"]))
    return {**os.environ, "PYTHONPATH": search, **variables}


def python(*arguments, env=None, check=True):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=env or environment(), timeout=600
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def launch(*command):
    """Two processes, on loopback."""
    local = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python("-m", "torch.distributed.run", *place, *command, env=environment(**local))


def assert_close(found, expected):
    """Floats to within rounding, and all else exactly."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected.keys() - {"seconds"}:
            assert_close(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, torch.Tensor):
        assert torch.dist(found, expected) <= 1e-3 * expected.norm()
    else:
        assert found == (
            pytest.approx(expected, 1e-3, 1e-5) if type(expected) is float else expected
        )


def quick(algorithm, task, steps=200, settings=None, **options):
    """A seeded run of one agent, of five generations by default."""
    settings = SMALL_RUN | {"environment.vectorization": "sync"} | (settings or {})
    options = {"population": 1, "seed": 0, "progress": False, "engine": "plain"} | options
    if algorithm == "DQN":
        options["hyperparameters"] = {"learn_step": 8} | options.get("hyperparameters", {})
    return agilerl.train(algorithm, task, steps=steps, settings=settings, **options)


def play(envs, policy, agents, seeds, limit=None):
    """Each agent's returns, and the steps that they took."""
    evaluator = Evaluator(envs, limit)
    episodes = evaluator.play(policy, agents, seeds)
    return [[episode.total for episode in row] for row in episodes], evaluator.steps


@contextlib.contextmanager
def installed(site, *plugins):
    """Packages of tests/plugins, each as a distribution with an entry point, in this process."""
    for name in plugins:
        (metadata := site / f"{name}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[agilerl]\n{name} = {name}.hooks\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.syspath_prepend(ROOT / "tests/plugins")
        registry.cache_clear()
        try:
            yield
        finally:
            registry.cache_clear()
