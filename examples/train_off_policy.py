"""Build the parts yourself, and let `train_off_policy` run the loop.

python examples/train_off_policy.py [STEPS_PER_MEMBER]
"""

import sys

from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.utils import create_population, make_vect_envs, print_hyperparams

max_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
env = make_vect_envs("CartPole-v1", num_envs=8)
population = create_population(
    "DQN",
    net_config={"latent_dim": 32, "head_config": {"hidden_size": [64]}},
    INIT_HP={"BATCH_SIZE": 64, "LR": 1e-3, "N_STEP": 3},
    observation_space=env.single_observation_space,
    action_space=env.single_action_space,
    population_size=4,
)
population, fitnesses = train_off_policy(
    env,
    "CartPole-v1",
    "DQN",
    population,
    ReplayBuffer(max_size=50_000),
    max_steps=max_steps,
    evo_steps=max_steps // 10,
    target=475,
    tournament=TournamentSelection(tournament_size=2, elitism=True, population_size=4),
    mutation=Mutations(
        no_mutation=0.4, architecture=0.2, new_layer_prob=0.2, parameters=0, activation=0, rl_hp=0.4
    ),
)
print_hyperparams(population)
