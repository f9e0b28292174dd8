"""One timed run of a throughput case, here or in Stable-Baselines3. Prints a JSON object.

Each side imports its library only when it runs, so the same file runs in either's environment.
`throughput.py` drives it.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np

MEMBERS, AT_ONCE = 8, 2
PIXELS = "Catch"
POLICY_DELAY, WARM_UP = 2, 100  # TD3's. The warm-up is each agent's steps before any update.


@dataclass(frozen=True)
class Case:
    """The work of one agent, which is a member here and a run of the peer."""

    algorithm: str
    task: str
    target: int
    """The speed-up to reach."""
    width: int
    """Of both hidden layers, or of the one that follows the convolutions."""
    steps: int
    evo_steps: int
    envs: int
    batch_size: int
    rollout: int = 0
    epochs: int = 0

    def scaled(self, scale: float) -> "Case":
        """In whole rollouts, since the peer would finish one that it has begun."""
        unit = self.rollout or 2 * WARM_UP
        return replace(self, steps=unit * max(1, round(scale * self.steps / unit)))

    def make_env(self) -> gymnasium.Env:
        return Catch() if self.task == PIXELS else gymnasium.make(self.task)


_ppo = functools.partial(Case, "PPO", "CartPole-v1", envs=8, batch_size=64, rollout=2048, epochs=10)
_td3 = functools.partial(Case, "TD3", "Pendulum-v1", envs=4)
_atari = functools.partial(Case, "PPO", PIXELS, envs=8, batch_size=256, rollout=1024, epochs=4)
CASES = {
    "ppo-64": _ppo(target=4, width=64, steps=61_440, evo_steps=10_240),
    "td3-64": _td3(target=6, width=64, steps=10_000, evo_steps=2_000, batch_size=64),
    "ppo-256": _ppo(target=1, width=256, steps=16_384, evo_steps=8_192),
    "td3-256": _td3(target=1, width=256, steps=1_000, evo_steps=500, batch_size=256),
    "ppo-cnn": _atari(target=1, width=512, steps=2_048, evo_steps=1_024),
}


class Catch(gymnasium.Env):
    """Move a paddle under a falling ball. The observation is the last four 84x84 frames."""

    CELLS, CELL = 21, 4
    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, self.column = 0, int(self.np_random.integers(self.CELLS))
        self.paddle = self.CELLS // 2
        self.frames = np.zeros((4, 84, 84), np.uint8)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.row += 1
        self.paddle = min(max(self.paddle + int(action) - 1, 0), self.CELLS - 1)
        landed = self.row == self.CELLS - 1
        return self._observe(), float(landed and self.paddle == self.column), landed, False, {}

    def _observe(self) -> np.ndarray:
        frame = np.zeros((self.CELLS, self.CELL, self.CELLS, self.CELL), np.uint8)
        frame[self.row, :, self.column] = frame[-1, :, self.paddle] = 255
        self.frames = np.concatenate([self.frames[1:], frame.reshape(1, 84, 84)])
        return self.frames


def our_options(case: Case) -> dict[str, Any]:
    """Whatever decides the amount of work is fixed. The other hyperparameters evolve."""
    hyperparameters: dict[str, Any] = {"batch_size": case.batch_size}
    settings = {
        "environment.num_envs": MEMBERS * case.envs,
        "training.evo_steps": case.evo_steps,
        "mutation.probabilities.rl_hp_mut": 1,
    }
    if case.algorithm == "PPO":
        hyperparameters |= {"learn_step": case.rollout, "update_epochs": case.epochs}
        hyperparameters["share_encoders"] = case.task == PIXELS  # as in the peer
    else:
        hyperparameters |= {"learn_step": 1, "policy_freq": POLICY_DELAY}
        settings["training.learning_delay"] = MEMBERS * WARM_UP
    if case.task == PIXELS:
        encoder = {"channel_size": [32, 64, 64], "kernel_size": [8, 4, 3], "stride_size": [4, 2, 1]}
        head = []
    else:
        encoder, head = {"hidden_size": []}, [case.width]
    network = {
        "latent_dim": case.width,
        "encoder_config": encoder,
        "head_config": {"hidden_size": head},
    }
    return {"hyperparameters": hyperparameters, "network": network, "settings": settings}


def ours(case: Case, seed: int) -> dict[str, Any]:
    from agilerl import train

    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        run = train(
            case.algorithm,
            Catch if case.task == PIXELS else case.task,
            steps=MEMBERS * case.steps,
            population=MEMBERS,
            seed=seed,
            out=out,
            device="cpu",
            progress=False,
            **our_options(case),
        )
        seconds = time.perf_counter() - started
    return {
        "seconds": seconds,
        "transitions": run.steps,
        "updates": run.updates,
        "evaluation_steps": run.evaluation_steps,
        "score": run.score,
    }


def peer(case: Case, seed: int, runs: int) -> dict[str, Any]:
    seeds = [MEMBERS * seed + run for run in range(runs)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(AT_ONCE, context) as pool:
        work = functools.partial(peer_process, case, manager.Barrier(AT_ONCE, timeout=300))
        seconds, transitions, updates = zip(
            *pool.map(work, [seeds[first::AT_ONCE] for first in range(AT_ONCE)]), strict=True
        )
    return {
        "version": version("stable-baselines3"),
        "seconds": max(seconds),
        "transitions": sum(transitions),
        "updates": sum(updates),
        "evaluation_steps": 0,
    }


def peer_process(case: Case, ready: Any, seeds: list[int]) -> tuple[float, int, int]:
    """Seconds, transitions and updates of these runs, one after the other."""
    import stable_baselines3  # noqa: F401
    import torch

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    # The first optimiser imports seconds' worth of torch, which scaling up would multiply.
    torch.optim.Adam([torch.zeros(1)]).step()
    transitions = updates = 0

    def count(*_: object) -> None:
        nonlocal updates
        updates += 1

    ready.wait()
    started = time.perf_counter()
    for seed in seeds:
        model = peer_model(case, seed)
        trained = model.policy if case.algorithm == "PPO" else model.critic
        trained.optimizer.register_step_post_hook(count)
        transitions += model.learn(case.steps, log_interval=None).num_timesteps
    return time.perf_counter() - started, transitions, updates


def peer_model(case: Case, seed: int) -> Any:
    from stable_baselines3 import PPO, TD3
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv
    from torch import nn

    policy = {
        "net_arch": [] if case.task == PIXELS else [case.width] * 2,
        "activation_fn": nn.ReLU,
        "optimizer_kwargs": {"fused": True},
    }
    common = {
        "policy": "CnnPolicy" if case.task == PIXELS else "MlpPolicy",
        "env": DummyVecEnv([case.make_env] * case.envs),
        "policy_kwargs": policy,
        "batch_size": case.batch_size,
        "seed": seed,
        "device": "cpu",
    }
    if case.algorithm == "PPO":
        model = PPO(**common, n_steps=case.rollout // case.envs, n_epochs=case.epochs)
    else:
        model = TD3(
            **common,
            buffer_size=case.steps,
            learning_starts=WARM_UP,
            gradient_steps=-1,  # one for each transition
            policy_delay=POLICY_DELAY,
            action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        )
    model.set_logger(Logger(None, []))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", required=True, choices=CASES)
    parser.add_argument("--side", default="ours", choices=["ours", "peer"])
    parser.add_argument("--runs", type=int, default=MEMBERS, help="of the peer")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    case, seed = CASES[options.case].scaled(options.scale), options.seed
    with contextlib.redirect_stdout(sys.stderr):
        result = ours(case, seed) if options.side == "ours" else peer(case, seed, options.runs)
    print(json.dumps(result | {"torch": version("torch")}))


if __name__ == "__main__":
    main()
