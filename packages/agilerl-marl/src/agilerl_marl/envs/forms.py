"""The forms in which environments of several agents come, each as a parallel environment."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseWrapper, conversions

from agilerl.plugin_api import UsageError
from agilerl_marl.envs.actions import mask_in
from agilerl_marl.envs.trees import ByAgent, Space, blank, mapped

FORMS = (
    "a PettingZoo environment, or a Gymnasium one whose observation and action spaces both have a "
    "part for each agent"
)
_LIMITS = ("max_cycles", "max_steps", "max_episode_steps")


def is_team(env: object) -> bool:
    return hasattr(env, "possible_agents") or isinstance(env, AECEnv | ParallelEnv) or _split(env)


def as_parallel(env: Any) -> Any:
    if isinstance(env, conversions.parallel_to_aec_wrapper):
        return env.env
    if isinstance(env, AECEnv):
        if env.metadata.get("is_parallelizable"):
            return conversions.aec_to_parallel(_Copying(env))
        return conversions.turn_based_aec_to_parallel(_Copying(env))
    return _Split(env) if not hasattr(env, "possible_agents") and _split(env) else env


def layers(env: object) -> Iterator[Any]:
    """Its wrappers from the outermost in, and the environment itself."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env"))


def in_turns(env: object) -> Any:
    """The AEC environment of which one step of this parallel one is a single move, if any."""
    kind = conversions.turn_based_aec_to_parallel_wrapper
    return next((layer.aec_env for layer in layers(env) if isinstance(layer, kind)), None)


def cycles_allowed(env: object) -> int | None:
    """Its own time limit, in steps of all its agents, if it declares one."""
    for layer in layers(env):
        stated = [getattr(getattr(layer, "spec", None), "max_episode_steps", None)]
        for limit in (*stated, *(getattr(layer, name, None) for name in _LIMITS)):
            if isinstance(limit, int | np.integer) and limit > 0:
                return int(limit)
    return None


class _Copying(BaseWrapper):
    """A conversion asks for all the observations first, and they may be written in one array."""

    def observe(self, agent: Any) -> Any:
        return copy.deepcopy(self.env.observe(agent))


def _parts(space: object) -> dict[Any, Space]:
    if isinstance(space, Mapping):
        return dict(space.items())
    listed = space if isinstance(space, spaces.Tuple | list | tuple) else ()
    return {f"agent_{place}": part for place, part in enumerate(listed)}


def _split(env: object) -> bool:
    if not isinstance(env, gymnasium.Env):
        return False
    seen, done = (_parts(getattr(env, f"{kind}_space", None)) for kind in ("observation", "action"))
    return bool(seen) and seen.keys() == done.keys()


class _Split(ParallelEnv):
    """A Gymnasium environment's values by agent. A single reward or flag holds for them all."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.observation_spaces = _parts(env.observation_space)
        self.action_spaces = _parts(env.action_space)
        self.possible_agents = list(self.observation_spaces)
        self._idle = {agent: mapped(blank, space) for agent, space in self.action_spaces.items()}

    def observation_space(self, agent: Any) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents = list(self.possible_agents)
        observations, info = self.env.reset(seed=seed, options=options)
        return self._by_agent("observations", observations), self._infos(info)

    def step(self, actions: ByAgent) -> Any:
        joint: Any = {a: actions.get(a, self._idle[a]) for a in self.possible_agents}
        joint = joint if isinstance(self.env.action_space, Mapping) else tuple(joint.values())
        *results, info = self.env.step(joint)
        kinds = ("observations", "rewards", "terminations", "truncations")
        if len(results) != len(kinds):
            raise UsageError(f"`step` must return {', '.join(kinds)} and an info.")
        seen, rewards, ends, cuts = map(self._by_agent, kinds, results)
        seen = {agent: seen.get(agent) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (ends.get(agent) or cuts.get(agent))]
        return seen, rewards, ends, cuts, self._infos(info)

    def _by_agent(self, kind: str, values: Any) -> ByAgent:
        if isinstance(values, Mapping):
            return values
        if not isinstance(values, list | tuple) and not np.ndim(values):
            return dict.fromkeys(self.possible_agents, values)
        if len(values) != len(self.possible_agents):
            raise UsageError(
                f"The environment gave {len(values)} {kind} for {len(self.possible_agents)} agents."
            )
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: Any) -> ByAgent:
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
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
