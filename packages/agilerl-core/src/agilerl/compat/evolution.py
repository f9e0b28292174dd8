"""Selection and mutation of a list of agents, for `train_*` and hand-written loops."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from agilerl.distributed import Ranks
from agilerl.errors import integer, number
from agilerl.hpo.evolution import NO_MUTATION, Mutator, offspring
from agilerl.hpo.selection import Tournament, standing
from agilerl.protocols import Algorithm, MutationSettings
from agilerl.training.data_parallel import agree

_Agent = TypeVar("_Agent", bound=Algorithm)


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
        """The winner of each place, as a position in `members`."""
        rule = Tournament(
            self.tournament_size, self.elitism, window=self.eval_loop, places=self.population_size
        )
        return rule.parents(members, rng)

    def select(self, population: Sequence[_Agent]) -> tuple[_Agent, list[_Agent]]:
        """Copies of the best member and of the winners. With elitism the best comes first."""
        elite = max(population, key=lambda member: standing(member, self.eval_loop))
        # Drawn from the members' own generators, so that their seed fixes the whole search.
        rng = np.random.default_rng([member.rng.integers(2**63) for member in population])
        elite, winners = elite.clone(), offspring(population, self.parents(population, rng))
        agree([elite, *winners])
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
        accelerator: Any = None,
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
        for place, member in enumerate(population):
            if place == 0 and not self.mutate_elite:
                member.mut = "None"
            else:
                self._mutator.mutate(member, self._rng or member.rng, always=pre_training_mut)
        agree(population)
        return list(population)
