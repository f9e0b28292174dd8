"""Recurrent PPO in a loop of your own, on CartPole with its velocities hidden.

python examples/on_policy.py [STEPS]
"""

import sys

import gymnasium

from agilerl.algorithms import PPO
from agilerl.rollouts.on_policy import collect_rollouts
from agilerl.utils.utils import make_vect_envs


def make_env():
    space = gymnasium.spaces.Box(-5, 5, (2,))
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
env = make_vect_envs(make_env=make_env, num_envs=8)
spaces = env.single_observation_space, env.single_action_space
agent = PPO(*spaces, recurrent=True, learn_step=min(steps, 1024), batch_size=256, seed=0)

for _ in range(steps // agent.learn_step):
    agent.scores += collect_rollouts(agent, env)
    agent.learn()

print(f"It scores {agent.test(env):.0f}.")
