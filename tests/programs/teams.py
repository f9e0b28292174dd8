"""Multi-agent algorithms, as a script for AgileRL 2.7 uses them."""

import numpy as np
from mpe2 import simple_speaker_listener_v4

from agilerl.algorithms import IPPO, MATD3
from agilerl.components import MultiAgentReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
from agilerl.utils.utils import create_population, make_multi_agent_vect_envs

FIELDS = ["state", "action", "reward", "next_state", "done"]
BUDGET = {"max_steps": 32, "evo_steps": 16, "verbose": False}


def make_env():
    return simple_speaker_listener_v4.parallel_env(max_cycles=4, continuous_actions=True)


def task():
    env = make_multi_agent_vect_envs(make_env, num_envs=2)
    env.reset(seed=0)
    observations = [env.single_observation_space(agent) for agent in env.agents]
    return env, (observations, [env.single_action_space(agent) for agent in env.agents])


def trained(train, algo, *memory):
    env, spaces = task()
    hp = {"AGENT_IDS": env.agents, "BATCH_SIZE": 8, "LEARN_STEP": 8, "UPDATE_EPOCHS": 1}
    pop = create_population(algo, None, hp, *spaces, population_size=2, num_envs=2)
    evolution = {
        "tournament": TournamentSelection(2, True, 2, 1),
        "mutation": Mutations(0.2, 0.4, 0.2, 0.4, 0, 0, rand_seed=1),
    }
    pop, fitnesses = train(env, "mpe", algo, pop, *memory, **BUDGET, **evolution)
    env.close()
    assert sum(agent.steps[-1] for agent in pop) >= 32 and max(fitnesses[-1]) < 0


def run_off_policy_by_hand():
    env, spaces = task()
    agent = MATD3(*spaces, agent_ids=env.agents, vect_noise_dim=2)
    memory = MultiAgentReplayBuffer(100, FIELDS, env.agents)
    obs, info = env.reset()
    for _ in range(6):
        action, raw = agent.get_action(obs=obs, infos=info)
        next_obs, reward, done, _, info = env.step(action)
        memory.save_to_memory_vect_envs(obs, raw, reward, next_obs, done)
        obs = next_obs
    losses = agent.learn(memory.sample(8))
    assert len(losses) == 2 and agent.test(env, loop=1) < 0
    env.close()


def run_off_policy_with_train():
    memory = MultiAgentReplayBuffer(100, FIELDS, make_env().possible_agents)
    trained(train_multi_agent_off_policy, "MADDPG", memory)


def run_on_policy_by_hand():
    env, spaces = task()
    agent = IPPO(*spaces, agent_ids=env.agents, batch_size=8, update_epochs=1)
    lists = [{name: [] for name in env.agents} for _ in range(6)]
    (obs, info), done = env.reset(), {name: np.zeros(2) for name in env.agents}
    for _ in range(6):
        action, log_prob, _, value = agent.get_action(obs=obs, infos=info)
        legal = {}
        for name, space in agent.possible_action_spaces.items():
            assert not agent.actors[agent.get_network_id(name)].squash_output
            legal[name] = np.clip(action[name], space.low, space.high)
        next_obs, reward, terminated, truncated, info = env.step(legal)
        for by_agent, entry in zip(
            lists, (obs, action, log_prob, reward, done, value), strict=True
        ):
            for name in env.agents:
                by_agent[name].append(entry[name])
        obs, done = next_obs, {a: np.logical_or(terminated[a], truncated[a]) * 1 for a in done}
    losses = agent.learn((*lists, obs, done))
    assert len(losses) == 2 and np.isfinite(list(losses.values())).all()
    env.close()


def run_on_policy_with_train():
    trained(train_multi_agent_on_policy, "IPPO")
