"""Stable-Baselines3 until it solves a task: with the RL Zoo's settings, or with Optuna's search.

It runs in the peer's environment, takes one JSON object and prints one. `solving.py` drives it.
"""

import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from solving_settings import BUDGETS, searched, tuned
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

LOOKS, ENOUGH = (10, 30, 60, 100), 30
"""The rule by which agilerl confirms a champion."""
CHECKS = 50
"""In a budget."""
CORES = 2
_fork = multiprocessing.get_context("fork")


@dataclass
class Contest:
    """What the processes of one attempt share."""

    algorithm: str
    task: str
    target: float
    seed: int
    deadline: float
    """By `time.time`."""
    least_trials: int
    """The deadline waits until so many have finished."""
    counts: Any = field(default_factory=lambda: _fork.Array("q", 3))
    """Training steps, evaluation steps and finished trials."""
    ended: Any = field(default_factory=_fork.Event)
    winners: Any = field(default_factory=_fork.SimpleQueue)

    def count(self, place: int, more: int) -> None:
        with self.counts.get_lock():
            self.counts[place] += more

    def over(self) -> bool:
        is_late = time.time() > self.deadline and self.counts[2] >= self.least_trials
        return self.ended.is_set() or is_late


def play(model: Any, envs: list[Any], rng: np.random.Generator) -> tuple[list[float], int]:
    """One greedy episode in each environment, side by side. Also counts the steps."""
    obs = {i: env.reset(seed=int(rng.integers(2**31)))[0] for i, env in enumerate(envs)}
    returns, steps, scaler = [0.0] * len(envs), 0, model.get_vec_normalize_env()
    while obs:
        batch, steps = np.array(list(obs.values())), steps + len(obs)
        actions, _ = model.predict(
            scaler.normalize_obs(batch) if scaler else batch, None, None, True
        )
        for i, action in zip(list(obs), actions, strict=True):
            obs[i], reward, terminated, truncated, _ = envs[i].step(action)
            returns[i] += float(reward)
            if terminated or truncated:
                del obs[i]
    return returns, steps


def judge(contest: Contest, model: Any, envs: list[Any], rng: np.random.Generator) -> float:
    """Returns the mean on fresh episodes, and ends the contest if they confirm the target."""
    scores: list[float] = []
    for look in LOOKS:
        returns, steps = play(model, envs[: look - len(scores)], rng)
        scores += returns
        contest.count(1, steps)
        mean, error = statistics.fmean(scores), statistics.stdev(scores) / len(scores) ** 0.5
        if len(scores) >= ENOUGH and mean - 2 * error >= contest.target and not contest.over():
            contest.ended.set()
            solved = {"solved_at": time.time(), "counts": list(contest.counts)}
            contest.winners.put(solved | {"score": statistics.fmean(play(model, envs, rng)[0])})
        if mean < contest.target or contest.over():
            break
    return mean


def train(
    contest: Contest, settings: dict[str, Any], seed: int, steps: int, heed: Callable[..., None]
) -> None:
    """`heed(check, mean)` hears of each evaluation."""
    settings, budget = dict(settings), BUDGETS[contest.algorithm, contest.task]
    env: Any = make_vec_env(contest.task, settings.pop("n_envs", 1), seed)
    env = VecNormalize(env, gamma=settings.get("gamma", 0.99)) if settings.pop("scaled", 0) else env
    if "exploring_steps" in settings:
        settings["exploration_fraction"] = settings.pop("exploring_steps") / steps
    if "noise" in settings:
        mean, deviation = np.zeros(env.action_space.shape), settings.pop("noise")
        settings["action_noise"] = (
            OrnsteinUhlenbeckActionNoise(mean, mean + deviation, dt=1)
            if settings.pop("correlated", False)
            else NormalActionNoise(mean, mean + deviation)
        )
    model = getattr(stable_baselines3, contest.algorithm)("MlpPolicy", env, seed=seed, **settings)
    envs = [gymnasium.make(contest.task) for _ in range(LOOKS[-1])]
    rng, checks = np.random.default_rng([seed, 1]), 0

    def after_a_step(*_: Any) -> bool:
        nonlocal checks
        contest.count(0, env.num_envs)
        if (due := model.num_timesteps * CHECKS // budget) > checks:
            checks = due
            if model.num_timesteps > settings.get("learning_starts", 0):
                heed(checks, judge(contest, model, envs, rng))
        return not contest.over()

    model.learn(steps, after_a_step)


def zoo(contest: Contest) -> None:
    """If the Zoo's budget has not solved the task, training goes on."""
    settings = tuned(contest.algorithm, contest.task)
    train(contest, settings, contest.seed, 10**9, lambda *_: None)


def search(contest: Contest, ours: dict[str, Any]) -> None:
    """TPE with the median pruner, in a process for each core."""
    import optuna

    continuous = isinstance(gymnasium.make(contest.task).action_space, gymnasium.spaces.Box)

    def objective(trial: Any) -> float:
        means = [-math.inf]

        def heed(check: int, mean: float) -> None:
            means.append(mean)
            trial.report(max(means), check)
            if trial.should_prune():
                raise optuna.TrialPruned

        settings = searched(contest.algorithm, trial, **ours, continuous=continuous)
        budget = BUDGETS[contest.algorithm, contest.task]
        train(contest, settings, 1000 * contest.seed + trial.number, budget, heed)
        return max(means)

    def work(place: int) -> None:
        sampler = optuna.samplers.TPESampler(seed=CORES * contest.seed + place, n_startup_trials=4)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=CHECKS // 4)
        study = optuna.load_study(study_name="it", storage=storage, sampler=sampler, pruner=pruner)
        while not contest.over():
            study.optimize(objective, n_trials=1)
            contest.count(2, not contest.over())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        storage = f"sqlite:///{folder}/study.db"
        optuna.create_study(study_name="it", storage=storage, direction="maximize")
        workers = [_fork.Process(target=work, args=(place,)) for place in range(CORES)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    if any(worker.exitcode for worker in workers):
        sys.exit("A process of the search has failed.")


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    contest = Contest(**job["contest"])
    if job["contestant"] == "zoo":
        zoo(contest)
    else:
        search(contest, job["ours"])
    found = {"solved_at": None, "counts": list(contest.counts), "score": None}
    found = found if contest.winners.empty() else contest.winners.get()
    print(json.dumps(found | {"version": version("stable-baselines3")}))


if __name__ == "__main__":
    main()
