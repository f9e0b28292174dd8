"""The shapes of a bandit problem, and one interface to every kind of environment."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from agilerl.plugin_api import Array, UsageError, integer, number
from agilerl_bandits.tables.encoding import Contexts

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_EVALUATION_PULLS = 100
"""Pulls after which an episode of evaluation is cut, unless the user says otherwise."""


class BanditSpec:
    """Checks contexts, masks and batches. A network reads a context as rows: one for each arm, or
    one `shared` row from which it gives an output for each arm.

    Arms count from 0 here, wherever the action space starts.
    """

    def __init__(self, observation_space: object, action_space: object, shared: bool) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise UsageError(f"A bandit's arms are a Discrete action space, not {action_space}.")
        if not isinstance(observation_space, _ARRAY_SPACES):
            raise UsageError(
                f"A bandit's context is one array, not {observation_space}. Gymnasium's "
                "FlattenObservation and spaces.flatten make one."
            )
        self.spaces, self.shared = (observation_space, action_space), shared
        self.arms, self.first = int(action_space.n), int(action_space.start)
        self.names = ("obs", "reward", "action")[: 2 + shared]
        """The columns of a batch."""
        self.outputs = self.arms if shared else 1
        self.shape = tuple(observation_space.shape or ())
        counted = isinstance(observation_space, spaces.Discrete | spaces.MultiDiscrete)
        dtype = np.int64 if counted else np.float32
        self._dtype = np.dtype(np.uint8 if observation_space.dtype == np.uint8 else dtype)
        self.example = np.zeros((1, *self.shape), self._dtype)
        self.example += np.asarray(getattr(observation_space, "start", 0), self._dtype)

    def check_fits(self, task: "BanditSpec") -> None:
        if len({(spec.shape, spec.arms, spec.first, spec.shared) for spec in (self, task)}) > 1:
            raise UsageError(f"The agent takes {self}, but the task gives {task}.")

    def __str__(self) -> str:
        kind = "one shared context" if self.shared else "a context each"
        return f"{self.spaces[1]} arms with {kind} of shape {self.shape}"

    def locate(self, arm: int) -> tuple[int, int]:
        """An arm's row in a context, and the network's output for it."""
        return (0, arm) if self.shared else (arm, 0)

    def rows(self, context: object) -> Array:
        rows = _checked_array("A context", context, self._dtype)
        wanted = self.shape if self.shared else (self.arms, *self.shape)
        if rows.shape != wanted and not (self.shared and rows.shape == (1, *wanted)):
            hint = " For one that all arms share, build the agent with shared_context=True."
            hint *= rows.shape == self.shape
            raise UsageError(f"Expected a context of shape {wanted}, not {rows.shape}.{hint}")
        return rows.reshape(-1, *self.shape)

    def mask(self, given: object) -> Array:
        if given is None:
            return np.ones(self.arms, bool)
        mask = _checked_array("action_mask", given, np.dtype(float))
        if mask.shape not in ((self.arms,), (1, self.arms)) or ((mask != 0) & (mask != 1)).any():
            raise UsageError(f"action_mask needs a 0 or 1 for each of {self.arms} arms: {given!r}.")
        if not mask.any():
            raise UsageError("action_mask leaves no legal arm. A 1 marks a legal one.")
        return mask.ravel() > 0

    def columns(
        self, contexts: Sequence[Array], arms: Sequence[int], rewards: Sequence[float]
    ) -> dict[str, Array]:
        """Pulls, as a history or a replay holds them."""
        pulled = [rows[self.locate(arm)[0]] for rows, arm in zip(contexts, arms, strict=True)]
        columns = {"obs": np.array(pulled), "reward": np.array(rewards, np.float32)}
        return columns | ({"action": np.array(arms, np.int64)} if self.shared else {})

    def batch(self, given: Mapping[str, object]) -> dict[str, Array]:
        """The same columns from a user's batch."""
        if not hasattr(given, "keys") or not set(self.names) <= set(given.keys()):
            raise UsageError(f"A batch is a mapping with {', '.join(self.names)}.")
        batch = {"reward": _checked_array("reward", given["reward"], np.dtype(np.float32)).ravel()}
        count, obs = len(batch["reward"]), _checked_array("obs", given["obs"], self._dtype)
        if not count or obs.size != count * self.example.size:
            raise UsageError(
                f"For {count} rewards, obs must hold as many pulled arms' contexts of shape "
                f"{self.shape}, but has shape {obs.shape}."
            )
        if self.shared:
            arms = _checked_array("action", given["action"], np.dtype(float)).ravel() - self.first
            if len(arms) != count or not np.isin(arms, np.arange(self.arms)).all():
                raise UsageError(f"action must hold {count} arms of {self.spaces[1]}.")
            batch["action"] = arms.astype(np.int64)
        return batch | {"obs": obs.reshape(count, *self.shape)}


def _checked_array(name: str, given: object, dtype: np.dtype[np.generic]) -> Array:
    """A copy, since an environment may write its next context over the last."""
    if type(given) is np.ndarray and given.dtype == dtype and np.isfinite(given).all():
        return given.copy(order="K")
    try:
        with np.errstate(over="ignore"):
            host = given.numpy(force=True) if isinstance(given, torch.Tensor) else given
            values = np.array(host, dtype)
            if dtype.kind != "f" and (values != host).any():
                raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} must be an array of {dtype}, not {given!r:.200}.") from None
    if not np.isfinite(values).all():
        raise UsageError(f"{name} holds NaN or infinity. Fill in what is missing.")
    return values


class EnvRunner:
    """Steps a Gymnasium environment, or any object with `reset()` and `step(arm)`.

    `rows` and `mask` are those of the next pull.
    """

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
            self.spec = BanditSpec(env.observation_space, env.action_space, True)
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
        self.spec = BanditSpec(observed, spaces.Discrete(shape[0]), False)

    def refuse_running_statistics(self) -> None:
        for layer in _layers(self._env):
            keeps = {"obs_rms", "return_rms"} & getattr(layer, "__dict__", {}).keys()
            if keeps and getattr(layer, "update_running_mean", True):
                raise UsageError(
                    f"{type(layer).__name__} keeps running statistics, which would not be saved "
                    "with the agent. Leave it out: a bandit rescales contexts and rewards itself."
                )

    def reset(self, seed: int | None = None) -> None:
        """Begin an episode."""
        given = self._env.reset(seed=seed) if self._seeded else self._env.reset()
        self._mask_source = _find_mask(self._env)
        self._observe(*(given if self._episodic else (given, None)))

    def pull(self, arm: int) -> tuple[float, float, bool]:
        """The reward; the regret, or NaN if that is unknown; and whether the episode is over."""
        result = self._env.step(arm + self.spec.first)
        if self._episodic:
            context, reward, terminated, truncated, info = result
            best, over = info.get("best_reward", math.nan), bool(terminated or truncated)
        elif isinstance(result, tuple | list) and len(result) == 2:
            (context, reward), info = result, None
            best, over = getattr(self._env, "best_reward", 1.0), False
        else:
            raise UsageError("step(arm) must return the next context and the reward.")
        if type(reward) is not float and np.size(reward) == 1:
            reward = np.asarray(reward, float).item()
        reward = number("The environment's reward", reward, -1e30, 1e30)
        if not over:
            self._observe(context, info)
        return reward, float(best) - reward, over

    def score(
        self, choose: Callable[[Array, Array], int], seeds: Iterable[int], limit: int | None
    ) -> list[float]:
        """For each seed, the mean return of as many episodes as take `limit` pulls.

        An episode is cut at that length too, so one without an end is played once.
        """
        limit, scores = _EVALUATION_PULLS if limit is None else integer("max_steps", limit), []
        self.evaluation_steps = 0
        """The pulls that the last `score` took."""
        for seed in seeds:
            total, episodes, end = 0.0, 0, self.evaluation_steps + limit
            while self.evaluation_steps < end:
                self.reset(None if episodes else seed)
                episodes += 1
                for _ in range(limit):
                    reward, _, over = self.pull(choose(self.rows, self.mask))
                    total, self.evaluation_steps = total + reward, self.evaluation_steps + 1
                    if over:
                        break
            scores.append(total / episodes)
        return scores

    def _observe(self, context: ArrayLike, info: Mapping[str, object] | None) -> None:
        self.rows = self.spec.rows(self._swapped(context))
        given = info.get("action_mask") if info else None
        given = getattr(*self._mask_source, None) if given is None else given
        self.mask = self.spec.mask(given() if callable(given) else given)

    def _swapped(self, context: ArrayLike) -> ArrayLike:
        return np.moveaxis(np.asarray(context), -1, -3) if self._swap else context


def _find_mask(env: object) -> tuple[object, str]:
    """The environment or wrapper that has masks as an attribute or method, and its name."""
    pairs = ((layer, name) for layer in _layers(env) for name in ("action_mask", "action_masks"))
    return next((pair for pair in pairs if hasattr(*pair)), (env, "action_mask"))


def _layers(env: object) -> list[object]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def table_spec(contexts: Contexts, arms: int) -> BanditSpec:
    context_space = spaces.Box(-np.inf, np.inf, (contexts.width,))
    return BanditSpec(context_space, spaces.Discrete(arms), shared=True)


class TableRunner:
    """Like `EnvRunner`, on random `rows` of an encoded table, whose contexts need no checks.

    A row's right arm pays 1, and the others 0. It never ends.
    """

    def __init__(self, contexts: Contexts, arms: Array, rows: Array, count: int) -> None:
        self._contexts, self._arms, self._rows = contexts, arms, rows
        self.spec = table_spec(contexts, count)
        self.mask = self.spec.mask(None)

    def reset(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)
        self._observe()

    def pull(self, arm: int) -> tuple[float, float, bool]:
        reward = float(arm == self._arms[self._row])
        self._observe()
        return reward, 1 - reward, False

    def _observe(self) -> None:
        self._row = int(self._rows[self._rng.integers(len(self._rows))])
        self.rows = self._contexts[self._row][None]
