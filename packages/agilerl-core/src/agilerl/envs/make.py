"""From what a user names as the task to single environments."""

import contextlib
import inspect
import pkgutil
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from agilerl.envs.families import quiet_loading, register_family, repeatable
from agilerl.envs.faults import FAULT_RATE, Handling
from agilerl.envs.spaces import Env
from agilerl.envs.vec import VecEnv
from agilerl.envs.wrappers import Bypass
from agilerl.errors import MissingPluginError, UsageError
from agilerl.reopening import is_reopening

EnvFactory = Callable[[], Env]
WrapperEntry = tuple[Callable[..., Any], Mapping[str, object]]
"""A wrapper and its options."""
_UNREGISTERED = (gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound)
_SEVERAL_AGENTS = " For several agents, agilerl[marl] has algorithms, and SelfPlay(task) for games."


class Closable(Protocol):
    def close(self) -> None: ...


class VectorOnlyError(UsageError):
    """A single environment was wanted. The vector environment waits in `Task.vector_envs`."""


@dataclass(eq=False)
class Task:
    """Makes a new environment at each call, unless its source is one that the user has lent."""

    source: str | Callable[..., object] | Env | VectorEnv
    config: dict[str, Any]
    wrappers: list[WrapperEntry]
    vectorization: str = "auto"
    bypass: Bypass | None = field(default_factory=lambda: None if is_reopening() else Bypass())
    instances: int | None = None
    """The most environments that may exist at once."""
    num_envs: int = 16
    """For an id that has only a vector environment."""
    handling: Handling = field(default_factory=Handling)
    vector_envs: list[VectorEnv] = field(default_factory=list)

    @property
    def is_lent(self) -> bool:
        return isinstance(self.source, gymnasium.Env | VectorEnv)

    @property
    def id(self) -> str | None:
        return self.source if isinstance(self.source, str) else None

    @property
    def is_vec_env(self) -> bool:
        """Whether its source is a `VecEnv` class, which is built for a number of environments."""
        return isinstance(self.source, type) and issubclass(self.source, VecEnv)

    def __call__(self, *, checked: bool = True) -> Env:
        """Gymnasium's checks cost time at every step, and one environment of many can make them."""
        if self.is_vec_env:
            raise UsageError("The task is a VecEnv, but a single environment is needed here.")
        env = self.vector_envs.pop() if self.vector_envs else self.build(checked)
        if isinstance(env, VectorEnv):
            self.vector_envs.append(env)
            raise VectorOnlyError(
                "The task makes a vector environment, which steps itself. Set "
                'environment.vectorization to "sync".'
            )
        if not isinstance(env, gymnasium.Env):
            raise UsageError(
                f"The task made a {type(env).__name__}, not a gymnasium.Env."
                + hasattr(env, "possible_agents") * _SEVERAL_AGENTS
            )
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise UsageError(f"The environment needs an `{name}`, from gymnasium.spaces.")
        return env

    def build(self, checked: bool = True) -> Any:
        """Whatever the source makes, with its wrappers."""
        env: object
        try:
            if isinstance(self.source, str):
                made = make_registered(self.source, self.num_envs, **self.config)
                env = made if checked or isinstance(made, VectorEnv) else _unchecked(made)
            elif isinstance(self.source, gymnasium.Env | VectorEnv):
                env = self.source
            else:
                env = self.source(**self.config)
            bypass = self.bypass or (lambda env: env)
            for wrapper, options in self.wrappers:
                films = hasattr(wrapper, "aim")  # a camera must see what is played
                env = wrapper(bypass(env) if films else env, **options)
            env = bypass(env)
        except Exception as error:
            # A fault in the user's own function is easiest to find from its traceback.
            if isinstance(error, UsageError) or not (self.id or self.config or self.wrappers):
                raise
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"The environment could not be made. {cause}") from error
        return env


def gymnasium_task(task: object, environment: Mapping[str, Any]) -> Task:
    """The core's task loader, whose result makes the environments.

    `task` is an id, a factory, an environment, a `VecEnv` class, or None beside a manifest's
    `entrypoint`.
    """
    if entrypoint := environment.get("entrypoint"):
        task = resolve(entrypoint)
    elif isinstance(task, str) and ":" in task:
        task = _id_or_factory(task)
    if not isinstance(task, str | gymnasium.Env | VectorEnv) and not callable(task):
        raise UsageError(
            "The task must be a Gymnasium id, an environment or a function that makes one, not "
            f"{task!r}."
        )
    config = dict(environment.get("config") or {})
    result = Task(task, config, wrappers_of(environment), environment.get("vectorization", "auto"))
    result.instances = environment.get("instances")
    result.num_envs = environment.get("num_envs") or result.num_envs
    rate = environment.get("max_fault_rate", FAULT_RATE if "vectorization" in environment else 0)
    result.handling = Handling(environment.get("seeded", True), environment.get("timeout"), rate)
    if result.is_vec_env and (
        result.wrappers or result.handling.timeout or result.vectorization not in ("auto", "sync")
    ):
        raise UsageError(
            "A VecEnv steps itself, so it takes no wrappers, timeout or vectorization."
        )
    if result.is_lent:
        if config or result.vectorization not in ("auto", "sync") or (result.instances or 1) > 1:
            raise UsageError(
                "An environment that is already made takes no config, vectorization or further "
                "instances. For those, pass a function that makes one."
            )
        result.instances = 1
    return result


def _id_or_factory(path: str) -> str | Callable[..., object]:
    """`module:Name` is an id that the module registers, or else a class or function in it."""
    module, _, name = path.partition(":")
    found = getattr(resolve(module), name, None)
    registered = any(spec.name == name for spec in gymnasium.registry.values())
    return found if callable(found) and not registered else path


def as_task(task: EnvFactory) -> Task:
    return task if isinstance(task, Task) else gymnasium_task(task, {})


def make_envs(task: Task, count: int, in_use: Sequence[Env] = ()) -> list[Env]:
    """New environments, none of them among those `in_use`. A failure leaves none open."""
    envs: list[Env] = []
    seen = {id(env.unwrapped) for env in in_use}
    try:
        while len(envs) < count:
            env = task(checked=not envs)
            refuse_repeats([env], seen)
            envs.append(env)
            for space in (env.observation_space, env.action_space):  # it may sample from them
                space.seed(random.getrandbits(31))
    except BaseException:
        close_all(() if task.is_lent else envs)
        raise
    return envs


def refuse_repeats(envs: Iterable[Env], seen: set[int] | None = None) -> None:
    """`seen` holds the `id` of each unwrapped environment so far, and gains those of `envs`."""
    seen = set() if seen is None else seen
    for env in envs:
        if id(env.unwrapped) in seen:
            raise UsageError(
                "The task's function returns one environment again and again. It must make a new "
                "one at each call. If there is only one, pass that itself, or instances=1."
            )
        seen.add(id(env.unwrapped))


def build_vec_env(task: Task, count: int) -> VecEnv:
    """For a task that `is_vec_env`."""
    kind = cast(Callable[..., VecEnv], task.source)
    try:
        inspect.signature(kind).bind(count, **task.config)
    except TypeError as error:
        raise UsageError(
            f"{kind.__name__} must take the number of environments, and then the keywords of "
            f"environment.config: {error}."
        ) from None
    return kind(count, **task.config)


def close_all(envs: Iterable[Closable]) -> None:
    with contextlib.ExitStack() as stack:  # goes on after one that fails
        for env in envs:
            stack.callback(env.close)


def _unchecked(env: Env) -> Env:
    if type(env) is OrderEnforcing or type(env) is PassiveEnvChecker:
        return _unchecked(env.env)
    if type(env) is TimeLimit:
        env.env = _unchecked(env.env)
    return env


def register(name: str) -> None:
    """Import the module that registers this id, where the id tells which that is."""
    if ":" in name:
        resolve(name.partition(":")[0])
    register_family(name.rpartition(":")[2])


def make_registered(name: str, num_envs: int = 1, /, **config: Any) -> Any:
    """An environment, or `num_envs` of them as a vector if the id has no other form."""
    register(name)
    spec = gymnasium.registry.get(name.rpartition(":")[2])
    try:
        if spec and spec.entry_point is None:
            return gymnasium.make_vec(spec, config.pop("num_envs", num_envs), **config)
        with quiet_loading(name):
            return repeatable(gymnasium.make(name, **config))
    except gymnasium.error.DependencyNotInstalled as error:
        extra = next((x for x in ("box2d", "mujoco") if x in str(error).lower()), None)
        advice = f'Run: pip install ".[{extra}]"' if extra else str(error)
        raise MissingPluginError(f"{name} needs a package that is missing. {advice}") from None
    except gymnasium.error.Error as error:
        advice = f" Name a class in it, as in {name[:-3]}:MyEnv." * name.endswith(".py")
        if not advice and isinstance(error, _UNREGISTERED) and ":" not in name:
            advice = (
                " If a package provides it, import that package first, with any call that "
                f"registers its ids, or name the task as package:{name}."
            )
        raise UsageError(f"Unknown task {name!r}. {error}{advice}") from None


def wrappers_of(environment: Mapping[str, Any]) -> list[WrapperEntry]:
    """The wrappers that a manifest's `environment` section lists, each with its options."""
    return [_wrapper(entry) for entry in environment.get("wrappers") or []]


def _wrapper(entry: object) -> WrapperEntry:
    """A wrapper is a path, a mapping from one path to its options, or a video's camera."""
    if callable(entry):
        return entry, {}
    if isinstance(entry, str):
        return resolve(entry), {}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise UsageError(f"A wrapper is `module:Class` or `module:Class: options`, not {entry!r}.")
    ((path, options),) = entry.items()
    return resolve(path), options or {}


def resolve(path: str) -> Any:
    """Import what a user has named as `module` or `module:attribute`."""
    # A console script, unlike `python -m`, does not look in the working folder.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" ({f.filename}, line {f.lineno})" for f in frames if f.name == "<module>"]
        where = lines[0] if lines else ". Modules are looked for in the working folder too"
        raise UsageError(f"Cannot import {path!r}: {error}{where}.") from None
