"""Users' environments of several agents: their forms, wrappers, masks and time limits."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseWrapper, conversions

from agilerl.plugin_api import Space, UsageError
from agilerl_marl.envs.spaces import AgentID, ByAgent, blank, map_leaves, mask_in

_log = logging.getLogger("agilerl")
_TIME_LIMITS = ("max_cycles", "max_steps", "max_episode_steps")
_MASK_METHODS = ("action_masks", "action_mask", "get_action_mask", "get_avail_actions")
_MEAN, _VARIANCE = re.compile(r"mean|(^|_)mu$"), re.compile(r"(^|_)(var|std|m2|sigma)", re.I)
_RESULTS = ("observations", "rewards", "terminations", "truncations")
_CHECKED_STEPS, _SEARCH_DEPTH = 8, 4

MaskGetter = Callable[[Sequence[AgentID]], ByAgent[object]]
"""From the agents that are about to act to their masks."""


def is_team(env: object) -> bool:
    return (
        hasattr(env, "possible_agents")
        or isinstance(env, AECEnv | ParallelEnv)
        or _has_agent_parts(env)
    )


def as_parallel(env: ParallelEnv | AECEnv) -> ParallelEnv:
    if isinstance(env, conversions.parallel_to_aec_wrapper):
        return env.env
    if isinstance(env, AECEnv):
        if env.metadata.get("is_parallelizable"):
            return conversions.aec_to_parallel(_CopyObservations(env))
        return conversions.turn_based_aec_to_parallel(_CopyObservations(env))
    if not hasattr(env, "possible_agents") and _has_agent_parts(env):
        return _GymnasiumToParallel(env)
    return env


def layers(env: object) -> Iterator[object]:
    """Its wrappers from the outermost in, and the environment itself."""
    while env is not None:
        yield env
        attributes = getattr(env, "__dict__", {})
        env = attributes.get("env", attributes.get("aec_env"))


def turn_based_env(env: object) -> AECEnv | None:
    """The AEC environment of which one step of this parallel one is a single move, if any."""
    kind = conversions.turn_based_aec_to_parallel_wrapper
    return next((layer.aec_env for layer in layers(env) if isinstance(layer, kind)), None)


def max_cycles(env: object) -> int | None:
    """Its own time limit, in steps of all its agents, if it declares one."""
    for layer in layers(env):
        stated = [getattr(getattr(layer, "spec", None), "max_episode_steps", None)]
        for limit in (*stated, *(getattr(layer, name, None) for name in _TIME_LIMITS)):
            if isinstance(limit, int | np.integer) and limit > 0:
                return int(limit)
    return None


class _CopyObservations(BaseWrapper):
    """A conversion collects all observations, which the environment may write in one array."""

    def observe(self, agent: AgentID) -> object:
        return copy.deepcopy(self.env.observe(agent))


def _agent_parts(space: object) -> dict[AgentID, Space]:
    if isinstance(space, Mapping):
        return dict(space.items())
    listed = space if isinstance(space, spaces.Tuple | list | tuple) else ()
    return {f"agent_{index}": part for index, part in enumerate(listed)}


def _has_agent_parts(env: object) -> bool:
    if not isinstance(env, gymnasium.Env):
        return False
    observations, actions = (
        _agent_parts(getattr(env, f"{kind}_space", None)) for kind in ("observation", "action")
    )
    return bool(observations) and observations.keys() == actions.keys()


class _GymnasiumToParallel(ParallelEnv):
    """A Gymnasium environment's values by agent. A single reward or flag holds for them all."""

    def __init__(self, env: gymnasium.Env[object, object]) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.observation_spaces = _agent_parts(env.observation_space)
        self.action_spaces = _agent_parts(env.action_space)
        self.possible_agents = list(self.observation_spaces)
        self._is_keyed = isinstance(env.action_space, Mapping)
        self._idle = {
            agent: map_leaves(blank, space) for agent, space in self.action_spaces.items()
        }

    def observation_space(self, agent: AgentID) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: AgentID) -> Space:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[ByAgent[object], ByAgent[object]]:
        self.agents = list(self.possible_agents)
        observations, info = self.env.reset(seed=seed, options=options)
        return self._by_agent("observations", observations), self._infos(info)

    def step(self, actions: ByAgent[object]) -> tuple[ByAgent[object], ...]:
        joint = {**self._idle, **actions}
        *results, info = self.env.step(joint if self._is_keyed else tuple(joint.values()))
        if len(results) != len(_RESULTS):
            raise UsageError(f"`step` must return {', '.join(_RESULTS)} and an info.")
        observations, rewards, terminated, truncated = map(self._by_agent, _RESULTS, results)
        if len(self.agents) < len(joint):
            observations = {agent: observations.get(agent) for agent in self.agents}
        if any(terminated.values()) or any(truncated.values()):
            self.agents = [a for a in self.agents if not (terminated.get(a) or truncated.get(a))]
        return observations, rewards, terminated, truncated, self._infos(info)

    def _by_agent(self, kind: str, values: Any) -> ByAgent[object]:
        if not isinstance(values, list | tuple):
            if not isinstance(values, bool | float) and isinstance(values, Mapping):
                return values
            if not getattr(values, "ndim", 0):
                return dict.fromkeys(self.possible_agents, values)
        if len(values) != len(self.possible_agents):
            raise UsageError(
                f"The environment gave {len(values)} {kind} for {len(self.possible_agents)} agents."
            )
        return dict(zip(self.possible_agents, values, strict=False))

    def _infos(self, info: object) -> ByAgent[object]:
        if isinstance(info, dict) and not info:
            return {}
        if not isinstance(info, Mapping):
            return self._by_agent("infos", info)
        if any(agent in info for agent in self.possible_agents):
            return info
        masks = self._by_agent("action masks", mask_in(info))
        common = {
            key: value for key, value in info.items() if key not in ("action_mask", "action_masks")
        }
        return {
            agent: common if masks.get(agent) is None else common | {"action_mask": masks[agent]}
            for agent in self.possible_agents
        }

    @property
    def unwrapped(self) -> object:
        return self.env.unwrapped

    def render(self) -> object:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def mask_getter(env: ParallelEnv | AECEnv, turn_based: bool) -> MaskGetter | None:
    """For an environment that gives masks by a method or an attribute, rather than in infos.

    A method may take the agent. Otherwise it gives every agent's mask, or the current player's.
    """
    found = (
        (layer, name) for layer in layers(env) for name in _MASK_METHODS if defines(layer, name)
    )
    holder, name = next(found, (None, ""))
    if holder is None:
        return None
    method, ids = getattr(holder, name), list(env.possible_agents)
    if callable(method) and inspect.signature(method).parameters:
        by_index = not hasattr(holder, "possible_agents") and not _has_keys(holder)
        return lambda agents: {a: method(ids.index(a) if by_index else a) for a in agents}

    def masks(agents: Sequence[AgentID]) -> ByAgent[object]:
        given = method() if callable(method) else getattr(holder, name)
        if given is None or (isinstance(given, Mapping) and not given.keys().isdisjoint(ids)):
            return given or {}
        if not isinstance(given, Mapping) and len(given) == len(ids) and np.ndim(given[0]):
            return dict(zip(ids, given, strict=True))
        if turn_based or len(ids) == 1:
            return dict.fromkeys(agents, given)
        raise UsageError(
            f"The environment's `{name}` does not say whose action_mask it gives. Let it take the "
            "agent, or give a dict by agent."
        )

    return lambda agents: masks(agents) if agents else {}


def defines(layer: object, name: str) -> bool:
    """Whether the layer has this itself, rather than by forwarding `__getattr__`."""
    found = inspect.getattr_static(layer, name, None)
    return callable(found) or isinstance(found, property | staticmethod | Mapping)


def _has_keys(env: object) -> bool:
    return isinstance(getattr(env, "action_space", None), Mapping)


class RunningStatsCheck:
    """Finds wrappers with running statistics: a mean or variance that moves in the first steps.

    Those differ between environments and are not saved. That is an error if `strict`, and
    otherwise a warning.
    """

    def __init__(self, env: object, strict: bool) -> None:
        self._layers = list(layers(env))
        self._strict, self._seen = strict, dict[int, bytes]()
        self.steps_left = _CHECKED_STEPS if len(self._layers) > 1 else 0

    def check(self) -> None:
        self.steps_left -= 1
        for index, wrapper in enumerate(self._layers[:-1]):
            now = b"".join(self._statistics(wrapper, _SEARCH_DEPTH))
            if now and self._seen.setdefault(index, now) != now:
                message = (
                    f"The wrapper {type(wrapper).__name__} keeps running statistics, so scores "
                    "cannot be compared and a saved agent would play otherwise. Leave it out: "
                    "agents rescale observations and rewards themselves."
                )
                if self._strict:
                    raise UsageError(message)
                self.steps_left = 0
                _log.warning(message)

    def _statistics(self, holder: object, depth: int) -> Iterator[bytes]:
        named = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
        parts = dict(enumerate(holder)) if isinstance(holder, list | tuple) else named
        means, variances = (
            [k for k in named if kind.search(str(k))] for kind in (_MEAN, _VARIANCE)
        )
        for key in means + variances if means and variances else ():
            values = named[key].values() if isinstance(named[key], Mapping) else [named[key]]
            numbers = (v for v in values if isinstance(v, float | np.ndarray | np.floating))
            yield from (np.asarray(value).tobytes() for value in numbers)
        for part in list(parts.values())[:64] if depth else ():
            if not callable(part) and not any(part is layer for layer in self._layers):
                yield from self._statistics(part, depth - 1)
