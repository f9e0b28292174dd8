"""Evolve a network of your own: an ordinary one, and one that brings its own mutation.

python examples/own_network.py [STEPS_PER_MEMBER]
"""

import sys

import torch
from torch import nn

from agilerl.algorithms import DQN
from agilerl.components import ReplayBuffer
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.modules import EvolvableMLP, EvolvableModule
from agilerl.modules.base import mutation
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.utils import make_vect_envs
from agilerl.wrappers.make_evolvable import MakeEvolvable


class Sum(EvolvableModule):
    """Adds up small MLPs. It can gain another, and each of them mutates as any MLP does."""

    def __init__(self, terms):
        super().__init__()
        self.terms = nn.ModuleList(EvolvableMLP(**term) for term in terms)

    @property
    def init_dict(self):
        return {"terms": [term.init_dict for term in self.terms]}

    def forward(self, x):
        return sum(term(x) for term in self.terms)

    @mutation("layer")
    def add_term(self, seed=None):
        if len(self.terms) == 3:
            return None
        seed = len(self.terms) if seed is None else seed
        first = self.terms[0]
        term = EvolvableMLP(first.num_inputs, first.num_outputs, [32], seed=seed)
        for parameter in term.output.parameters():
            parameter.zero_()  # so that the sum stays what it was
        self.terms.append(term.to(first.output.weight.device))
        return {"seed": seed}  # repeats the change on the target network


max_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
ordinary = nn.Sequential(
    nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
)
networks = [
    MakeEvolvable(ordinary, torch.zeros(1, 4)),
    Sum([{"num_inputs": 4, "num_outputs": 2, "hidden_size": [64]}]),
]

for network in networks:
    env = make_vect_envs("CartPole-v1", num_envs=8)
    spaces = env.single_observation_space, env.single_action_space
    population, _ = train_off_policy(
        env,
        "CartPole-v1",
        "DQN",
        DQN.population(4, *spaces, actor_network=network, n_step=3, learn_step=8),
        ReplayBuffer(max_size=50_000),
        max_steps=max_steps,
        evo_steps=max_steps // 5,
        tournament=TournamentSelection(tournament_size=2, elitism=True, population_size=4),
        mutation=Mutations(
            no_mutation=0.2,
            architecture=0.6,
            new_layer_prob=0.3,
            parameters=0,
            activation=0,
            rl_hp=0.2,
        ),
        verbose=False,
    )
    best = max(population, key=lambda agent: agent.fitness[-1])
    name, score = type(network).__name__, best.fitness[-1]
    before, after = (sum(p.numel() for p in net.parameters()) for net in (network, best.actor))
    print(f"{name} scored {score:.0f}, going from {before} to {after} weights.")
    env.close()
