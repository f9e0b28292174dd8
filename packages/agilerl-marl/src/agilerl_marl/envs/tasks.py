"""From what a user names as the task to a factory of environments."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import gymnasium
import pettingzoo
from pettingzoo import ParallelEnv

from agilerl.plugin_api import (
    Space,
    UsageError,
    gymnasium_task,
    refuse_unknown,
    resolve,
    wrappers_of,
)
from agilerl_marl.envs.adapters import is_team
from agilerl_marl.envs.joint import AGGREGATES, Form, JointEnv, Scoring
from agilerl_marl.envs.spaces import ByAgent

_FORMS = (
    "a PettingZoo environment, or a Gymnasium one whose observation and action spaces both have a "
    "part for each agent"
)
_EXAMPLES = "such as mpe2.simple_spread_v4, classic/connect_four-v3 or my_module:make_env"


@dataclass(frozen=True, eq=False)
class EnvFactory:
    """Makes a new environment of several agents at each call."""

    source: str | Callable[..., ParallelEnv]
    config: Mapping[str, object]
    wrappers: list[tuple[Callable[..., ParallelEnv], Mapping[str, object]]]
    turn_based: bool

    @classmethod
    def of(cls, task: object, environment: Mapping[str, Any], turn_based: bool = False) -> Self:
        """With `turn_based`, a name stands for the AEC form, where there are two."""
        task = environment.get("entrypoint") or task
        task = task.__name__ if isinstance(task, ModuleType) else task
        if not isinstance(task, str) and not callable(task):
            raise UsageError(
                f"The task must be a name, {_EXAMPLES}, or a function that makes an environment, "
                f"not {task!r}. Several are needed, so pass `lambda: make_my_env()`."
            )
        return cls(
            task, dict(environment.get("config") or {}), wrappers_of(environment), turn_based
        )

    def __call__(self) -> ParallelEnv:
        try:
            make = self._named(self.source) if isinstance(self.source, str) else self.source
            env = make(**self.config)
            for wrapper, options in self.wrappers:
                env = wrapper(env, **options)
        except Exception as error:
            # A fault in the user's own function is easiest to find from its traceback.
            named = isinstance(self.source, str) or self.config or self.wrappers
            if isinstance(error, UsageError) or not named:
                raise
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"The environment could not be made. {cause}") from error
        if not is_team(env):
            kind = type(getattr(env, "unwrapped", env)).__name__
            getattr(env, "close", lambda: None)()
            raise UsageError(f"The task made a {kind}, not {_FORMS}.")
        return env

    def _named(self, name: str) -> Callable[..., ParallelEnv]:
        if "/" in name or re.search(r"-v\d+$", name):
            return lambda **config: self._registered(name, config)
        try:
            found = resolve(name)
        except UsageError as error:
            lacks_mpe = "No module named 'mpe2'" in str(error)
            advice = 'Run: pip install ".[mpe]"' if lacks_mpe else f"Give a name {_EXAMPLES}."
            raise UsageError(f"{str(error).rstrip('.')}. {advice}") from None
        if not isinstance(found, ModuleType):
            return found
        for attribute in ("env",) if self.turn_based else ("parallel_env", "env"):
            if callable(make := getattr(found, attribute, None)):
                return make
        raise UsageError(f"{name} has no `parallel_env` or `env`. Give a name {_EXAMPLES}.")

    def _registered(self, name: str, config: Mapping[str, object]) -> ParallelEnv:
        for kind in ("aec",) if self.turn_based else ("parallel", "aec"):
            try:
                spec = pettingzoo.spec(kind, name)
            except Exception as error:
                failure = error
            else:
                return pettingzoo.make(kind, spec, **config)
        if not self.turn_based and (":" in name or name in gymnasium.registry):
            # Gymnasium's checks take a list of rewards for a fault.
            return gymnasium_task(name, {"config": {"disable_env_checker": True, **config}}).build()
        raise UsageError(
            f"{name!r} is no PettingZoo task. {failure} Give a name {_EXAMPLES}. A Gymnasium id "
            f"needs the package that registers it, as in package:{name}."
        )


@dataclass(frozen=True, eq=False)
class TeamTask:
    """Makes a Gymnasium environment for the whole team at each call."""

    make: EnvFactory
    form: Form
    scoring: Scoring

    def __call__(self) -> JointEnv:
        if hasattr(env := self.make(), "num_envs"):
            env.close()
            raise UsageError("The task must make one environment, not a vector of them.")
        return JointEnv(env, self.form, self.scoring)


@dataclass(frozen=True, eq=False)
class MadeTask:
    """An environment that is already made, and so can only be evaluated on."""

    env: ParallelEnv
    scoring: Scoring


def load_team_task(task: object, environment: Mapping[str, Any]) -> TeamTask | MadeTask:
    """The population, or the agent that is scored, then gives it a `Form`."""
    if environment.get("dataset"):
        raise UsageError("A team learns only by playing its environment. Leave the dataset out.")
    config = dict(environment.get("config") or {})
    aggregate = str(config.pop("aggregate", None) or "mean").strip().lower()
    refuse_unknown("aggregate", [aggregate], AGGREGATES)
    scoring = Scoring(aggregate, config.pop("team_sides", None))
    if not isinstance(task, type) and is_team(task):
        return MadeTask(task, scoring)
    return TeamTask(EnvFactory.of(task, {**environment, "config": config}), Form(), scoring)


class ProbeTeamEnv(ParallelEnv):
    """The contract suite's task for a team, in which each agent has its own Gymnasium environment.

    Two of the three may share a policy.
    """

    metadata = {"name": "side_by_side"}  # noqa: RUF012

    def __init__(self, make: Callable[[], gymnasium.Env[object, object]]) -> None:
        self.possible_agents = ["twin_0", "loner_0", "twin_1"]
        self._envs = {agent: make() for agent in self.possible_agents}
        self.observation_spaces = {a: env.observation_space for a, env in self._envs.items()}
        self.action_spaces = {a: env.action_space for a, env in self._envs.items()}

    def observation_space(self, agent: str) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: object = None
    ) -> tuple[dict[str, object], ...]:
        self.agents = list(self.possible_agents)
        seeds = (None if seed is None else 3 * seed + i for i in range(3))
        return self._by_agent([env.reset(seed=next(seeds)) for env in self._envs.values()])

    def step(self, actions: ByAgent[object]) -> tuple[dict[str, object], ...]:
        results = self._by_agent([self._envs[agent].step(actions[agent]) for agent in self.agents])
        self.agents = [a for a in self.agents if not (results[2][a] or results[3][a])]
        return results

    def _by_agent(self, rows: Sequence[Sequence[object]]) -> tuple[dict[str, object], ...]:
        return tuple(dict(zip(self.agents, c, strict=True)) for c in zip(*rows, strict=True))
