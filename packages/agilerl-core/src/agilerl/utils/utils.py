"""Building populations and vector environments."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import torch
from torch import nn

from agilerl._errors import UsageError, integer, nearest
from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._hyperparameter import declared, spellings
from agilerl.envs._spaces import channels_first
from agilerl.plugins._paths import plugin_attributes
from agilerl.plugins._registry import registry
from agilerl.protocols import Algorithm
from agilerl.utils._progress import ProgressBar
from agilerl.utils._vector_envs import make_skill_vect_envs, make_vect_envs

__all__ = [
    "create_population",
    "default_progress_bar",
    "make_skill_vect_envs",
    "make_vect_envs",
    "observation_space_channels_to_first",
    "print_hyperparams",
]
__getattr__ = plugin_attributes(__name__)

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
