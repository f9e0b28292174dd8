"""`create_population`, `make_vect_envs` and the other functions of `agilerl.compat.factories`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import nn

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import declared, spellings
from agilerl.compat.vector_env import InProcess, InSubprocesses
from agilerl.envs.make import make_registered
from agilerl.envs.spaces import channels_first
from agilerl.errors import UsageError, integer, nearest
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm


class ProgressBar:
    """It has the methods of tqdm that training scripts call."""

    def __init__(self, total: int) -> None:
        self.n, self.total = 0, total
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            *columns,
            TextColumn("{task.fields[postfix]}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=Console().is_terminal,
        )
        self._task = self._progress.add_task("Training", total=total, postfix="")
        self._progress.start()

    def update(self, n: int = 1) -> None:
        self.n += n
        self._progress.update(self._task, completed=self.n)

    def write(self, text: str) -> None:
        print(text)

    def set_description(self, text: str) -> None:
        self._progress.update(self._task, description=text)

    def set_postfix_str(self, text: str) -> None:
        self._progress.update(self._task, postfix=text)

    def set_postfix(self, values: dict[str, Any] | None = None, **more: Any) -> None:
        self.set_postfix_str(", ".join(f"{k}={v}" for k, v in {**(values or {}), **more}.items()))

    def close(self) -> None:
        self._progress.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def make_vect_envs(
    env_name: str | None = None,
    num_envs: int = 1,
    *,
    make_env: Callable[..., gymnasium.Env[Any, Any]] | None = None,
    should_async_vector: bool = False,
    **env_kwargs: Any,
) -> VectorEnv:
    """A vector environment in this process, or in subprocesses with `should_async_vector`.

    It resets within the step that ends an episode, so every step is a real transition. The
    episode's last observation is then in `info["final_obs"]`, and `Transition` finds it by itself.
    """
    if make_env is None and env_name is None:
        raise UsageError("Give env_name or make_env.")
    make = functools.partial(make_env or functools.partial(make_registered, env_name), **env_kwargs)
    kind = InSubprocesses if should_async_vector else InProcess
    return kind([make] * integer("num_envs", num_envs), autoreset_mode=AutoresetMode.SAME_STEP)


def make_skill_vect_envs(
    env_name: str, skill: Callable[..., gymnasium.Env[Any, Any]], num_envs: int = 1
) -> VectorEnv:
    """As `make_vect_envs`, with each environment wrapped in `skill`, a subclass of `Skill`."""
    if not callable(skill):
        raise UsageError(
            f"skill must be a subclass of Skill, not {skill!r}. Pass the class itself."
        )
    return make_vect_envs(num_envs=num_envs, make_env=lambda: skill(make_registered(env_name)))


_SPELLINGS = {"lambda": "lamb"}


def create_population(
    algo: str,
    net_config: Mapping[str, Any] | None,
    INIT_HP: Mapping[str, Any],
    observation_space: gymnasium.Space[Any] | None = None,
    action_space: gymnasium.Space[Any] | None = None,
    hp_config: Mapping[str, Any] | None = None,
    actor_network: nn.Module | None = None,
    critic_network: nn.Module | None = None,
    agent_wrapper: Any = None,
    wrapper_kwargs: Mapping[str, Any] | None = None,
    population_size: int = 1,
    num_envs: int = 1,
    device: str | torch.device = "cpu",
    accelerator: Any = None,
    torch_compiler: str | None = None,
    tokenizer: Any = None,
    model_name: str | None = None,
    lora_config: Any = None,
    vllm_config: Any = None,
    algo_kwargs: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Agents of the named algorithm. `INIT_HP` holds hyperparameters by their names in capitals.

    Its other keys are the script's own business. `algo_kwargs` go to each agent's constructor.
    `num_envs` matters only to an algorithm that has it as a hyperparameter.
    """
    algorithm = registry().load("algorithm", algo)
    fields = declared(algorithm)
    options: dict[str, Any] = {"num_envs": num_envs} if "num_envs" in fields else {}
    names = _SPELLINGS | spellings(algorithm)
    for key, value in (INIT_HP or {}).items():
        name = names.get(str(key).lower(), str(key).lower())
        if name in fields:
            options[name] = value
        elif keyword := getattr(algorithm, "init_hp_keywords", {}).get(name):
            keyword, _, entry = keyword.partition(".")
            options[keyword] = {**options.get(keyword, {}), entry: value} if entry else value
        elif match := _misspelling_of(name, list(fields)):
            warnings.warn(f"INIT_HP[{key!r}] is not used. Did you mean {match!r}?", stacklevel=2)
    parts = {
        "observation_space": observation_space,
        "action_space": action_space,
        "net_config": net_config,
        "hp_config": hp_config,
        "actor_network": actor_network,
        "critic_network": critic_network,
        "wrapper_cls": agent_wrapper,
        "wrapper_kwargs": wrapper_kwargs,
        "accelerator": accelerator,
        "torch_compiler": torch_compiler,
        "tokenizer": tokenizer,
        "model_name": model_name,
        "lora_config": lora_config,
        "vllm_config": vllm_config,
    }
    if (observation_space is None or action_space is None) and issubclass(algorithm, RLAlgorithm):
        raise UsageError(f"{algorithm.algo} needs observation_space and action_space.")
    options |= {name: value for name, value in parts.items() if value is not None}
    options |= {"device": device, **(algo_kwargs or {})}
    return algorithm.population(integer("population_size", population_size), **options)


def _misspelling_of(name: str, names: list[str]) -> str | None:
    """A near spelling, an abbreviation's long form, or a name's start: LR for LR_ACTOR."""
    if name.startswith(("min_", "max_")) and name[4:] in names:  # a script's own search range
        return None
    initials = "".join(word[:1] for word in name.split("_"))
    longer = (other for other in names if other.partition("_")[0] in (name, initials))
    match = initials if initials in names else nearest(name, names, 0.8) or next(longer, None)
    return match and match.upper()


def observation_space_channels_to_first(space: gymnasium.Space[Any]) -> gymnasium.Space[Any]:
    """Image spaces from [H, W, C] to [C, H, W], also inside Dict and Tuple."""
    return channels_first(space)


def default_progress_bar(max_steps: int) -> ProgressBar:
    """A bar with `update(n)`, `write(text)` and `close()`."""
    return ProgressBar(max_steps)


def print_hyperparams(pop: Sequence[Algorithm]) -> None:
    """One line for each member, with its mean fitness over the last five evaluations."""
    for member in pop:
        recent = member.fitness[-5:]
        fitness = f"{sum(recent) / len(recent):.2f}" if recent else "none yet"
        values = ", ".join(f"{name}={value}" for name, value in member.hyperparameters().items())
        print(f"Member {member.index}: fitness {fitness}; {values}")
