"""Creates, selects and mutates a list of agents, for `train_*` and hand-written loops."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.base import EvolvableAlgorithm
from agilerl.algorithms.hyperparameter import declared, spellings
from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.distributed import Ranks
from agilerl.errors import UsageError, integer, nearest, number
from agilerl.hpo.evolution import evolve
from agilerl.hpo.mutations import NO_MUTATION, Mutator
from agilerl.hpo.strategies import Tournament, recent_fitness
from agilerl.plugins.registry import registry
from agilerl.plugins.translation import rules_for
from agilerl.protocols import Algorithm, MutationSettings, Proposal
from agilerl.storage import PathLike
from agilerl.training.parallel import sync_members

_Agent = TypeVar("_Agent", bound=Algorithm)
_SPELLINGS = {"lambda": "lamb"}
_IN_INIT_HP = {
    RLAlgorithm: "cudagraphs",
    OnPolicyAlgorithm: "use_rollout_buffer",
}
"""The constructors' keywords, other than hyperparameters, that `INIT_HP` may hold."""
_NOT_IN_INIT_HP = {"name", "dataset", "mutation", "clone", "wrap"}
"""Of the keywords that `compat/keywords.py` knows. Scripts use these words for other things."""


def create_population(
    algo: str,
    net_config: Mapping[str, object] | None,
    INIT_HP: Mapping[str, object],
    observation_space: spaces.Space[object] | None = None,
    action_space: spaces.Space[object] | None = None,
    hp_config: Mapping[str, object] | None = None,
    actor_network: nn.Module | None = None,
    critic_network: nn.Module | None = None,
    agent_wrapper: Callable[..., object] | None = None,
    wrapper_kwargs: Mapping[str, object] | None = None,
    population_size: int = 1,
    num_envs: int = 1,
    device: str | torch.device = "cpu",
    accelerator: object = None,
    torch_compiler: str | None = None,
    tokenizer: object = None,
    model_name: str | None = None,
    lora_config: object = None,
    vllm_config: object = None,
    algo_kwargs: Mapping[str, object] | None = None,
) -> list[Any]:
    """Agents of the named algorithm. `INIT_HP` holds hyperparameters by their names in capitals.

    Its other keys are ignored. `algo_kwargs` go to each agent's constructor.
    `num_envs` matters only to an algorithm that has it as a hyperparameter.
    """
    algorithm = registry().load("algorithm", algo)
    options: dict[str, object] = {"num_envs": num_envs} if "num_envs" in declared(algorithm) else {}
    options |= _keywords_from(INIT_HP or {}, algorithm)
    has_critics = {"share_encoders", "share_policies"} & declared(algorithm).keys()
    needs_config = actor_network is None or (critic_network is None and has_critics)
    if net_config and not needs_config and issubclass(algorithm, RLAlgorithm):
        warnings.warn("The networks that were given take the place of net_config.", stacklevel=2)
        net_config = None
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


def _keywords_from(
    init_hp: Mapping[str, object], algorithm: type[EvolvableAlgorithm]
) -> dict[str, object]:
    fields, names = declared(algorithm), _SPELLINGS | spellings(algorithm)
    keywords: dict[str, object] = {}
    mappings: dict[str, dict[str, object]] = {}
    others = {name for kind, name in _IN_INIT_HP.items() if issubclass(algorithm, kind)}
    others |= rules_for(algorithm, "__init__").keys() - _NOT_IN_INIT_HP
    for key, value in init_hp.items():
        name = names.get(str(key).lower(), str(key).lower())
        keyword, _, entry = algorithm.init_hp_keywords.get(name, "").partition(".")
        if name in fields or name in others:
            keywords[name] = value
        elif entry:
            mappings.setdefault(keyword, {})[entry] = value
        elif keyword:
            keywords[keyword] = value
        elif match := _misspelling_of(name, list(fields)):
            warnings.warn(f"INIT_HP[{key!r}] is not used. Did you mean {match!r}?", stacklevel=3)
    return keywords | mappings


def _misspelling_of(name: str, names: list[str]) -> str | None:
    """A near spelling, an abbreviation's long form, or a name's start: LR for LR_ACTOR."""
    if name.startswith(("min_", "max_")) and name[4:] in names:  # a script's own search range
        return None
    initials = "".join(word[:1] for word in name.split("_"))
    longer = (other for other in names if other.partition("_")[0] in (name, initials))
    match = initials if initials in names else nearest(name, names, 0.8) or next(longer, None)
    return match and match.upper()


class TournamentSelection:
    """Ranks members by the mean of the last `eval_loop` entries of their `fitness`."""

    def __init__(
        self, tournament_size: int, elitism: bool, population_size: int, eval_loop: int = 1
    ) -> None:
        self.tournament_size = integer("tournament_size", tournament_size)
        self.elitism = bool(elitism)
        self.population_size = integer("population_size", population_size)
        self.eval_loop = integer("eval_loop", eval_loop)

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        """The winner of each tournament, as an index into `members`."""
        rule = Tournament(
            self.tournament_size,
            self.elitism,
            window=self.eval_loop,
            population_size=self.population_size,
        )
        return rule.parents(members, rng)

    def select(self, population: Sequence[_Agent]) -> tuple[_Agent, list[_Agent]]:
        """Copies of the best member and of the winners. With elitism the best comes first."""
        elite = max(population, key=lambda member: recent_fitness(member, self.eval_loop))
        # Drawn from the members' own generators, so that their seed fixes the whole search.
        rng = np.random.default_rng([member.rng.integers(2**63) for member in population])
        proposals = [Proposal(parent) for parent in self.parents(population, rng)]
        elite, winners = elite.clone(), evolve(population, proposals)
        sync_members([elite, *winners])
        return elite, winners


class Mutations:
    """Each member draws one kind of mutation by five relative weights.

    `new_layer_prob` is the share of architecture mutations that change depth. Without `rand_seed`,
    a member draws from its own generator. A member always stays on its own device, whatever
    `device` says. With an `accelerator`, all processes use the main one's `rand_seed`.
    """

    def __init__(
        self,
        no_mutation: float,
        architecture: float,
        new_layer_prob: float,
        parameters: float,
        activation: float,
        rl_hp: float,
        mutation_sd: float = 0.1,
        activation_selection: Sequence[str] | None = None,
        mutate_elite: bool = True,
        rand_seed: int | None = None,
        device: str | torch.device = "cpu",
        accelerator: object = None,
    ) -> None:
        weights = {
            NO_MUTATION: number("no_mutation", no_mutation, low=0),
            "arch_mut": number("architecture", architecture, low=0),
            "params_mut": number("parameters", parameters, low=0),
            "act_mut": number("activation", activation, low=0),
            "rl_hp_mut": number("rl_hp", rl_hp, low=0),
        }
        if activation_selection is None:
            activation_selection = MutationSettings.activations
        settings = MutationSettings(new_layer_prob, mutation_sd, activation_selection)
        self._mutator = Mutator(weights, settings)
        self.mutate_elite = mutate_elite
        seed = None if rand_seed is None else integer("rand_seed", rand_seed, low=0)
        seed = Ranks(accelerator).on_main(lambda: seed)
        self._rng = None if seed is None else np.random.default_rng(seed)

    def mutation(
        self, population: Sequence[_Agent], pre_training_mut: bool = False
    ) -> list[_Agent]:
        """Mutate the members in place. Before training, "no mutation" is not among the choices."""
        for index, member in enumerate(population):
            if index == 0 and not self.mutate_elite:
                member.mut = "None"
            else:
                self._mutator.mutate(member, self._rng or member.rng, always=pre_training_mut)
        sync_members(population)
        return list(population)

    def no_mutation(self, individual: _Agent) -> _Agent:
        return self._apply(NO_MUTATION, individual)

    def architecture_mutate(self, individual: _Agent) -> _Agent:
        return self._apply("arch_mut", individual)

    def parameter_mutation(self, individual: _Agent) -> _Agent:
        return self._apply("params_mut", individual)

    def activation_mutation(self, individual: _Agent) -> _Agent:
        return self._apply("act_mut", individual)

    def rl_hyperparam_mutation(self, individual: _Agent) -> _Agent:
        return self._apply("rl_hp_mut", individual)

    def _apply(self, kind: str, member: _Agent) -> _Agent:
        self._mutator.apply(kind, member, self._rng or member.rng)
        sync_members([member])
        return member


def tournament_selection_and_mutation(
    population: Sequence[_Agent],
    tournament: TournamentSelection,
    mutation: Mutations,
    env_name: str,
    algo: str | None = None,
    elite_path: PathLike | None = None,
    save_elite: bool = False,
    accelerator: object = None,
    language_model: bool | None = False,
) -> list[_Agent]:
    """The next generation. Every process calls it. A language agent is saved as a folder."""
    elite, winners = tournament.select(population)
    if save_elite:
        path = str(elite_path or f"{env_name}-elite_{algo or elite.algo}".replace("/", "-"))
        path = path if language_model else f"{path.removesuffix('.pt')}.pt"
        Ranks(accelerator).on_main(lambda: elite.save_checkpoint(path))
    return mutation.mutation(winners)


def save_population_checkpoint(
    population: Sequence[Algorithm],
    save_path: PathLike,
    overwrite_checkpoints: bool,
    accelerator: object = None,
) -> None:
    """To `SAVE_PATH_PLACE.pt`, with each member's steps before the suffix unless overwriting."""

    def save() -> None:
        for place, member in enumerate(population):
            steps = "" if overwrite_checkpoints else f"_{member.steps[-1]}"
            member.save_checkpoint(f"{save_path}_{place}{steps}.pt")

    Ranks(accelerator).on_main(save)
