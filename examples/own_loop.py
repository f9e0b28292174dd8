"""Write the whole loop yourself. Each update then runs alone, on the plain path.

python examples/own_loop.py [STEPS_PER_MEMBER]
"""

import sys

from agilerl.algorithms import DQN
from agilerl.components import ReplayBuffer, Transition
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.utils.utils import default_progress_bar, make_vect_envs

max_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
env = make_vect_envs("CartPole-v1", num_envs=4)
population = DQN.population(4, env.single_observation_space, env.single_action_space, n_step=3)
memory = ReplayBuffer(max_size=50_000)
tournament = TournamentSelection(tournament_size=2, elitism=True, population_size=4)
mutations = Mutations(0.4, 0.2, 0.2, 0, 0, 0.4)
bar = default_progress_bar(max_steps)

for generation in range(10):
    epsilon = max(0.05, 0.5**generation)
    for agent in population:
        obs, _ = env.reset()
        for _ in range(max_steps // 10 // env.num_envs):
            action = agent.get_action(obs, epsilon)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            memory.add(Transition(obs, action, next_obs, reward, terminated, truncated))
            if len(memory) >= agent.batch_size:
                agent.learn(memory.sample(agent.batch_size))
            obs = next_obs
        agent.test(env)
    elite, population = tournament.select(population)
    population = mutations.mutation(population)
    bar.update(max_steps // 10)

bar.close()
elite.save_checkpoint("elite.safetensors")
print(f"The elite scored {elite.fitness[-1]:.0f}.")
