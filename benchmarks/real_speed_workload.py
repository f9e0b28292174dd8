"""One timed run of a case of `real_speed.py`, on one side. Prints a JSON object.

Each side imports its library only when it runs, so the same file runs in either's environment.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np
from throughput_workload import PIXELS, Catch

MINATAR = "MinAtar/Breakout-v1"
GENERATIONS = 5
WARM_UP = 1024
"""Off-policy steps before any update."""


@dataclass(frozen=True)
class Case:
    algorithm: str
    task: str
    width: int
    """Of both hidden layers, or of the one that follows the convolutions."""
    batch_size: int
    steps: int
    """Ours, over all members."""
    peer_steps: int
    """These are timed after the peer's first updates, and so without any compiling of its own."""
    target: float
    """The speed-up to reach."""
    rollout: int = 0
    epochs: int = 0
    members: int = 1
    envs: int = 16


_ppo = functools.partial(Case, "PPO")
CASES = {
    "sac-256": Case("SAC", "HalfCheetah-v4", 256, 256, 30_000, 1_024, target=2.5),
    "sac-128": Case("SAC", "HalfCheetah-v4", 128, 128, 60_000, 2_048, target=5),
    "dqn-minatar": Case("DQN", MINATAR, 128, 32, 80_000, 3_072, target=5),
    "dqn-minatar-8": Case("DQN", MINATAR, 128, 32, 80_000, 3_072, target=5, members=8),
    "ppo-hopper": _ppo(
        "Hopper-v4", 64, 64, 307_200, 16_384, target=5, rollout=2048, epochs=10, envs=32
    ),
    "ppo-cnn": _ppo(PIXELS, 512, 256, 20_480, 2_048, target=1.5, rollout=1024, epochs=4),
}


def make_env(task: str) -> gymnasium.Env:
    if not task.startswith("MinAtar/"):
        return Catch() if task == PIXELS else gymnasium.make(task)
    if task not in gymnasium.registry:
        import_module("minatar.gym").register_envs()
    return gymnasium.make(task)


def our_options(case: Case) -> dict[str, Any]:
    """Whatever decides the amount of work is fixed. Evaluation and checkpoints are the default."""
    values: dict[str, Any] = {"batch_size": case.batch_size}
    settings = {"mutation.probabilities.rl_hp_mut": 1, "environment.num_envs": case.envs}
    settings["training.evo_steps"] = case.steps // (GENERATIONS * case.members)
    if case.algorithm == "PPO":
        values |= {"learn_step": case.rollout, "update_epochs": case.epochs}
        values["share_encoders"] = case.task == PIXELS  # as in the peer
    else:
        values |= {"learn_step": 1} | ({"policy_freq": 1} if case.algorithm == "SAC" else {})
        settings["training.learning_delay"] = WARM_UP
    encoders = {
        PIXELS: {"channel_size": [32, 64, 64], "kernel_size": [8, 4, 3], "stride_size": [4, 2, 1]},
        MINATAR: {"channel_size": [16], "kernel_size": [3], "stride_size": [1]},
    }
    network = {
        "latent_dim": case.width,
        "encoder_config": encoders.get(case.task, {"hidden_size": []}),
        "head_config": {"hidden_size": [] if case.task in encoders else [case.width]},
    }
    return {"hyperparameters": values, "network": network, "settings": settings}


def ours(case: Case, seed: int, engine: str = "auto") -> dict[str, Any]:
    from agilerl import train

    make_env(case.task).close()  # its imports are not timed on either side
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        run = train(
            case.algorithm,
            Catch if case.task == PIXELS else case.task,
            steps=case.steps,
            population=case.members,
            seed=seed,
            out=out,
            device="cpu",
            engine=engine,
            progress=False,
            **our_options(case),
        )
        seconds = time.perf_counter() - started
    first, last = run.journal[0], run.journal[-1]
    return {
        "seconds": seconds,
        "transitions": run.steps,
        "updates": run.updates,
        "evaluation_steps": run.evaluation_steps,
        "further": 1e6 * (last["seconds"] - first["seconds"]) / (last["steps"] - first["steps"]),
        "flops": update_flops(run.best) if case.algorithm == "SAC" else None,
    }


def update_flops(agent: Any) -> int:
    """Of the products in one off-policy update, as torch counts them on the plain path."""
    size, space = agent.batch_size, agent.observation_space
    obs, zeros = np.zeros((size, *space.shape), space.dtype), np.zeros(size)
    action = np.array([agent.action_space.sample() for _ in range(size)])
    batch = {"obs": obs, "action": action, "next_obs": obs, "reward": zeros, "done": zeros}
    return count_flops(lambda: agent.learn(batch))


def count_flops(function: Callable[[], object]) -> int:
    from torch.profiler import profile

    with profile(with_flops=True, record_shapes=True) as recorded:
        function()
    products = ("aten::mm", "aten::addmm")
    return sum(event.flops for event in recorded.events() if event.name in products)


def peer(case: Case, seed: int, library: str, threads: int, envs: int) -> dict[str, Any]:
    import torch

    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = peer_model(case, seed, library, envs)
    model.learn(case.rollout or WARM_UP + 64, log_interval=None)
    before, started = model.num_timesteps, time.perf_counter()
    model.learn(case.peer_steps, log_interval=None, reset_num_timesteps=False)
    if library == "sbx":
        import_module("jax").block_until_ready(model.policy.actor_state.params)
    seconds = time.perf_counter() - started
    model.env.close()
    name = "sbx-rl" if library == "sbx" else "stable-baselines3"
    return {
        "version": version(name),
        "seconds": seconds,
        "transitions": model.num_timesteps - before,
    }


def peer_model(case: Case, seed: int, library: str, envs: int) -> Any:
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
    from torch import nn

    is_grid = case.task.startswith("MinAtar/")
    policy: dict[str, Any] = {
        "net_arch": [] if case.task == PIXELS or is_grid else [case.width] * 2
    }
    if library == "sb3":
        policy |= {"activation_fn": nn.ReLU, "optimizer_kwargs": {"fused": True}}
    if is_grid:
        policy["features_extractor_class"] = minatar_encoder(case.width)
    vector = DummyVecEnv if envs > 0 else SubprocVecEnv
    options = {
        "policy": "CnnPolicy" if case.task == PIXELS else "MlpPolicy",
        "env": vector([functools.partial(make_env, case.task)] * abs(envs)),
        "policy_kwargs": policy,
        "batch_size": case.batch_size,
        "seed": seed,
        "device": "cpu",
    }
    if case.algorithm == "PPO":
        options |= {"n_steps": case.rollout // abs(envs), "n_epochs": case.epochs}
    else:  # one update for each transition
        options |= {"buffer_size": 100_000, "learning_starts": WARM_UP, "train_freq": 1}
        options["gradient_steps"] = abs(envs)
    module = import_module("sbx" if library == "sbx" else "stable_baselines3")
    model = getattr(module, case.algorithm)(**options)
    model.set_logger(Logger(None, []))
    return model


def minatar_encoder(width: int) -> type:
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import Tensor, nn

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: gymnasium.spaces.Box) -> None:
            super().__init__(space, width)
            convolution, dense = nn.Conv2d(space.shape[-1], 16, 3), nn.Linear(16 * 8 * 8, width)
            self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), dense, nn.ReLU())

        def forward(self, x: Tensor) -> Tensor:
            return self.layers(x.permute(0, 3, 1, 2))

    return Encoder


def matrix_rate() -> dict[str, float]:
    """The best GFLOP/s on all cores, over float32 squares of four sizes, for each library."""
    import torch

    from agilerl.engine.codegen.library import Job, Library, Threads, Work

    def our_product(x: torch.Tensor) -> Callable[[], object]:
        result, threads = torch.empty_like(x), Threads()
        library = Library(lambda _, x: [x @ x], result, x)
        return lambda: threads.start(Work(Job(library, [repeats], [result, x])))()

    products: dict[str, Callable[[torch.Tensor], Callable[[], object]]] = {
        "ours": our_product,
        "numpy": lambda x: lambda: [x.numpy() @ x.numpy() for _ in range(repeats)],
        "torch": lambda x: lambda: [x @ x for _ in range(repeats)],
    }
    best = dict.fromkeys(products, 0.0)
    for name, size in itertools.product(products, (256, 512, 1024, 2048)):
        repeats, product = max(1, 2**30 // size**3), products[name](torch.rand(size, size))
        time.sleep(0.3)  # until other libraries' threads have stopped spinning
        for _ in range(10):
            started = time.perf_counter()
            product()
            best[name] = max(best[name], 2e-9 * repeats * size**3 / (time.perf_counter() - started))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=[*CASES, "critic"])
    parser.add_argument("--side", default="ours", choices=["ours", "sb3", "sbx", "rate"])
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="the peer's")
    parser.add_argument("--envs", type=int, default=16, help="the peer's; below 0, in processes")
    parser.add_argument("--scale", type=float, default=1, help="a factor on our steps")
    parser.add_argument("--engine", default="auto", help="ours")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        if options.side == "rate":
            result = matrix_rate()
        elif options.case == "critic":
            import_module("torch").set_num_threads(options.threads)
            result = import_module("real_speed_critic").measure(options.engine, options.seed)
        elif options.side == "ours":
            case = CASES[options.case]
            result = ours(
                replace(case, steps=round(case.steps * options.scale)), options.seed, options.engine
            )
        else:
            case, threads = CASES[options.case], options.threads
            result = peer(case, options.seed, options.side, threads, options.envs)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
