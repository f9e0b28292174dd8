"""From what a user names as the task to a factory of environments."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import gymnasium
import pettingzoo

from agilerl.plugin_api import UsageError, gymnasium_task, refuse_unknown, resolve, wrappers_of
from agilerl_marl.envs.forms import FORMS, is_team
from agilerl_marl.envs.joint import AGGREGATES, Scoring, joined

_EXAMPLES = "such as mpe2.simple_spread_v4, classic/connect_four-v3 or my_module:make_env"


@dataclass(frozen=True, eq=False)
class Maker:
    """Makes a new environment of several agents at each call."""

    source: str | Callable[..., Any]
    config: Mapping[str, Any]
    wrappers: list[tuple[Any, Mapping[str, Any]]]
    in_turns: bool

    @classmethod
    def of(cls, task: Any, environment: Mapping[str, Any], in_turns: bool = False) -> Self:
        """With `in_turns`, a name stands for the AEC form, where there are two."""
        task = environment.get("entrypoint") or task
        task = task.__name__ if isinstance(task, ModuleType) else task
        if not isinstance(task, str) and not callable(task):
            raise UsageError(
                f"The task must be a name, {_EXAMPLES}, or a function that makes an environment, "
                f"not {task!r}. Several are needed, so pass `lambda: make_my_env()`."
            )
        return cls(task, dict(environment.get("config") or {}), wrappers_of(environment), in_turns)

    def __call__(self) -> Any:
        try:
            env = self._named(self.source) if isinstance(self.source, str) else self.source
            env = env(**self.config)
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
            raise UsageError(f"The task made a {kind}, not {FORMS}.")
        return env

    def _named(self, name: str) -> Any:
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
        for attribute in ("env",) if self.in_turns else ("parallel_env", "env"):
            if callable(make := getattr(found, attribute, None)):
                return make
        raise UsageError(f"{name} has no `parallel_env` or `env`. Give a name {_EXAMPLES}.")

    def _registered(self, name: str, config: Any) -> Any:
        for kind in ("aec",) if self.in_turns else ("parallel", "aec"):
            try:
                spec = pettingzoo.spec(kind, name)
            except Exception as error:
                failure = error
            else:
                return pettingzoo.make(kind, spec, **config)
        if not self.in_turns and (":" in name or name in gymnasium.registry):
            # Gymnasium's checks take a list of rewards for a fault.
            return gymnasium_task(name, {"config": {"disable_env_checker": True, **config}}).build()
        raise UsageError(
            f"{name!r} is no PettingZoo task. {failure} Give a name {_EXAMPLES}. A Gymnasium id "
            f"needs the package that registers it, as in package:{name}."
        )


@dataclass(frozen=True, eq=False)
class TeamTask:
    """Makes a Gymnasium environment for the whole team at each call."""

    make: Maker
    flat: bool
    scoring: Scoring

    def __call__(self) -> Any:
        if hasattr(env := self.make(), "num_envs"):
            env.close()
            raise UsageError("The task must make one environment, not a vector of them.")
        return joined(env, self.flat, self.scoring)


def load_team_task(task: Any, environment: Mapping[str, Any], flat: bool = False) -> Any:
    """An environment that is already made serves for evaluation."""
    if environment.get("dataset"):
        raise UsageError("A team learns only by playing its environment. Leave the dataset out.")
    config = dict(environment.get("config") or {})
    aggregate = str(config.pop("aggregate", None) or "mean").strip().lower()
    refuse_unknown("aggregate", [aggregate], AGGREGATES)
    scoring = Scoring(aggregate, config.pop("team_sides", None))
    if not isinstance(task, type) and is_team(task):
        return joined(task, flat, scoring)
    return TeamTask(Maker.of(task, {**environment, "config": config}), flat, scoring)


def load_flat_team_task(task: Any, environment: Mapping[str, Any]) -> Any:
    return load_team_task(task, environment, flat=True)
