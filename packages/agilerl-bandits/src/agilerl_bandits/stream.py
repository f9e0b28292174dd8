"""One environment's contexts in turn, whether it is a bandit's own or Gymnasium's."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import UsageError, integer, number
from agilerl_bandits.form import Array, Form

_EPISODE = 100
"""Pulls after which an episode of evaluation is cut, unless the user says otherwise."""


class Stream:
    """`rows` and `mask` are those of the next pull."""

    def __init__(self, env: Any, swap_channels: bool = False) -> None:
        self._env, self._swap, self._episodic = env, swap_channels, isinstance(env, gymnasium.Env)
        if not self._episodic and (hasattr(env, "num_envs") or not hasattr(env, "step")):
            raise UsageError(
                "A bandit learns from a table, a BanditEnv, one Gymnasium environment, or an "
                f"object with reset() and step(arm); not from this {type(env).__name__}."
            )
        self._seeded = "seed" in inspect.signature(env.reset).parameters
        if self._episodic:
            if swap_channels:
                raise UsageError("Images are arranged by their space. Leave swap_channels out.")
            self.form = Form(env.observation_space, env.action_space, True)
            return
        first = env.reset()
        try:
            shape = np.shape(self._swapped(first))
        except ValueError:
            shape = ()
        if len(shape) < 2:
            raise UsageError(
                f"reset() must give one array with a context for each arm: {first!r:.200}"
            )
        observed = spaces.Box(-np.inf, np.inf, shape[1:])
        self.form = Form(observed, spaces.Discrete(shape[0]), False)

    def refuse_running_statistics(self) -> None:
        for layer in _layers(self._env):
            keeps = {"obs_rms", "return_rms"} & getattr(layer, "__dict__", {}).keys()
            if keeps and getattr(layer, "update_running_mean", True):
                raise UsageError(
                    f"{type(layer).__name__} keeps running statistics, which would not be saved "
                    "with the agent. Leave it out: a bandit rescales contexts and rewards itself."
                )

    def start(self, seed: int | None = None) -> None:
        """Begin an episode."""
        given = self._env.reset(seed=seed) if self._seeded else self._env.reset()
        self._masker = _masker(self._env)
        self._show(*(given if self._episodic else (given, None)))

    def pull(self, arm: int) -> tuple[float, float, bool]:
        """The reward; the regret, or NaN if that is unknown; and whether the episode is over."""
        result = self._env.step(arm + self.form.first)
        if self._episodic:
            context, reward, terminated, truncated, info = result
            best, over = info.get("best_reward", math.nan), bool(terminated or truncated)
        elif isinstance(result, tuple | list) and len(result) == 2:
            (context, reward), info = result, None
            best, over = getattr(self._env, "best_reward", 1.0), False
        else:
            raise UsageError("step(arm) must return the next context and the reward.")
        reward = np.asarray(reward, float).item() if np.size(reward) == 1 else reward
        reward = number("The environment's reward", reward, -1e30, 1e30)
        if not over:
            self._show(context, info)
        return reward, float(best) - reward, over

    def score(
        self, choose: Callable[[Array, Array], int], seeds: Iterable[int], limit: int | None
    ) -> list[float]:
        """For each seed, the mean return of as many episodes as take `limit` pulls.

        An episode is cut at that length too, so one without an end is played once.
        """
        limit, scores = _EPISODE if limit is None else integer("max_steps", limit), []
        self.scored = 0
        """The pulls that this call has taken."""
        for seed in seeds:
            total, episodes, end = 0.0, 0, self.scored + limit
            while self.scored < end:
                self.start(None if episodes else seed)
                episodes += 1
                for _ in range(limit):
                    reward, _, over = self.pull(choose(self.rows, self.mask))
                    total, self.scored = total + reward, self.scored + 1
                    if over:
                        break
            scores.append(total / episodes)
        return scores

    def _show(self, context: Any, info: Any) -> None:
        self.rows = self.form.rows(self._swapped(context))
        given = info.get("action_mask") if info else None
        given = getattr(*self._masker, None) if given is None else given
        self.mask = self.form.mask(given() if callable(given) else given)

    def _swapped(self, context: Any) -> Any:
        return np.moveaxis(np.asarray(context), -1, -3) if self._swap else context


def _masker(env: object) -> tuple[object, str]:
    """The environment or wrapper that has masks as an attribute or method, and its name."""
    pairs = ((layer, name) for layer in _layers(env) for name in ("action_mask", "action_masks"))
    return next((pair for pair in pairs if hasattr(*pair)), (env, "action_mask"))


def _layers(env: object) -> list[object]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]
