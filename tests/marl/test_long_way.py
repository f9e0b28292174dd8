"""Populations, the `train_multi_agent_*` functions and hand-written loops."""

import numpy as np
import pytest
from gymnasium import spaces

from agilerl.algorithms import DDPG, IPPO, MADDPG, MAPPO, MATD3
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
from agilerl.utils.algo_utils import obs_channels_to_first
from agilerl.utils.utils import (
    create_population,
    make_multi_agent_vect_envs,
    observation_space_channels_to_first,
)
from agilerl.wrappers.agent import RSNorm
from support import assert_same
from teams import BOX, FIELDS, HEAD, THREE, Ruled, Scripted, Team, built, fill, gather

IDS = Team().possible_agents
CAMERA = {"eye": (spaces.Box(0, 255, (6, 5, 3), np.uint8), THREE), "ear": (BOX, BOX)}


def population(name, env, size=2, prepare=lambda space: space, **options):
    init_hp = {"AGENT_IDS": env.agents, "N_AGENTS": env.num_agents, "BATCH_SIZE": 4}
    init_hp |= {"LEARN_STEP": 4} | ({"UPDATE_EPOCHS": 1} if name.endswith("PPO") else {})
    observed = [prepare(env.single_observation_space(agent)) for agent in env.agents]
    acted = [env.single_action_space(agent) for agent in env.agents]
    options |= {"population_size": size, "num_envs": env.num_envs}
    return create_population(name, HEAD, init_hp, observed, acted, **options)


def train(env, pop, memory=None, **options):
    options = {"max_steps": 8, "evo_steps": 4, "verbose": False} | options
    if isinstance(pop[0], IPPO):
        return train_multi_agent_on_policy(env, "team", pop[0].algo, pop, **options)
    memory = MultiAgentReplayBuffer(99, FIELDS, pop[0].agent_ids) if memory is None else memory
    return train_multi_agent_off_policy(env, "team", pop[0].algo, pop, memory, **options)


@pytest.mark.parametrize("sum_scores", [True, False])
@pytest.mark.parametrize("name", ["MADDPG", "IPPO"])
def test_a_population_evolves(name, sum_scores):
    env = make_multi_agent_vect_envs(Team, 2)
    pop, fitnesses = train(
        env,
        population(name, env),
        sum_scores=sum_scores,
        tournament=TournamentSelection(2, True, 2),
        mutation=Mutations(0, 1, 0.2, 1, 1, 1, rand_seed=0),
        save_elite=True,
        elite_path="elite.pt",
    )
    np.testing.assert_array_equal(fitnesses, [[18 if sum_scores else [3, 6, 9]] * 2] * 2)
    for member in pop:
        assert (member.agent_ids, member.steps[-1], member.updates) == (IDS, 8, 2)
        assert member.fitness == [18 if sum_scores else 6] * 2
    assert any(member.mut not in (None, "None") for member in pop)
    elite = type(pop[0]).load("elite.pt")
    np.testing.assert_array_equal(elite.test(env, sum_scores=sum_scores), fitnesses[0][0])
    assert elite.test(Team(), max_steps=2, loop=2) == 12


@pytest.mark.parametrize("name", ["MADDPG", "MAPPO"])
def test_swap_channels(name):
    env = make_multi_agent_vect_envs(Team, 2, agents=CAMERA)
    pop = population(name, env, 1, observation_space_channels_to_first)
    (agent,), _ = train(env, pop, swap_channels=True)
    assert agent.updates == 2
    assert agent.test(env, swap_channels=True) == 9
    obs = {name: obs_channels_to_first(own) for name, own in env.reset()[0].items()}
    assert obs["eye"].shape == (2, 3, 6, 5)
    env.step(agent.get_action(obs)[0])


def test_the_environment_may_list_its_agents_in_another_order():
    agent = built(MATD3, Scripted(b="xU", a="xU"))
    for env in (Scripted(a="xU", b="xU"), make_multi_agent_vect_envs(Scripted, a="xU", b="xU")):
        assert agent.test(env, sum_scores=False).tolist() == [10, 1]


@pytest.mark.parametrize("make", [Ruled, lambda: Team(CAMERA)])
def test_a_loop_goes_on_with_a_prefilled_buffer_and_leaves_it_usable(make):
    env = make_multi_agent_vect_envs(make, 2)
    (agent,), memory = population("MADDPG", env, 1), MultiAgentReplayBuffer(99, FIELDS, env.agents)
    fill(agent, env, memory, 4)
    train(env, [agent], memory, learning_delay=8)
    assert (len(memory), agent.updates) == (16, 2)
    fill(agent, env, memory, 1)
    assert np.isfinite(agent.learn(memory.sample(32))[env.agents[0]][1])


def test_a_wrapper_of_the_vector_environment_takes_effect():
    class Doubled:
        def __init__(self, env):
            self.env = env

        def __getattr__(self, name):
            return getattr(self.env, name)

        def step(self, actions):
            obs, rewards, *rest = self.env.step(actions)
            return obs, {agent: 2 * own for agent, own in rewards.items()}, *rest

    env = Doubled(make_multi_agent_vect_envs(Team, 2))
    assert train(env, population("IPPO", env, 1))[1] == [[36], [36]]


def test_a_normalising_wrapper_stays_a_team():
    env = make_multi_agent_vect_envs(Team, 2)
    (agent,), _ = train(env, population("MADDPG", env, 1, agent_wrapper=RSNorm))
    obs, _ = Team().reset(seed=0)
    assert not np.allclose(agent.preprocess_observation(obs)["base_0"], obs["base_0"])
    agent.save_checkpoint("team.pt")
    assert_same(MADDPG.load("team.pt").act(obs), RSNorm(agent).act(obs))


@pytest.mark.parametrize("kind", [MATD3, MAPPO])
def test_200_steps_straight_equal_100_saved_loaded_and_100(kind):
    def run(interrupted):
        env, start = make_multi_agent_vect_envs(Scripted, 10, a="xT", b="x.xU"), None
        agent = built(kind, env, **{"O_U_noise" if kind is MATD3 else "update_epochs": 1})
        memory = MultiAgentReplayBuffer(150, FIELDS, env.agents, seed=0)
        for turn in range(4):
            if interrupted and turn == 2:
                agent.save_checkpoint("team.pt")
                agent, state = kind.load("team.pt"), memory.state_dict()
                memory = MultiAgentReplayBuffer(150, FIELDS, env.agents)
                memory.load_state_dict(state)
            if kind is MATD3:
                start = fill(agent, env, memory, 5, start)
                agent.learn(memory.sample(16))
            else:
                experiences, start = gather(agent, env, 5, start)
                agent.learn(experiences)
        return agent.state_dict(), memory.state_dict()

    assert_same(run(True), run(False))


def test_ippo_learns_alike_from_lists_and_from_stacked_arrays():
    env = make_multi_agent_vect_envs(Ruled, 2)
    results = []
    for stack in (list, np.array):
        agent = built(IPPO, env, update_epochs=1)
        *lists, obs, done = gather(agent, env, 3)[0]
        stacked = ({name: stack(own) for name, own in part.items()} for part in lists)
        results.append(agent.learn((*stacked, obs, done)))
    assert results[0] == results[1]


def prefilled_with_indices(env):
    memory, obs = MultiAgentReplayBuffer(9, FIELDS, IDS), env.reset()[0]
    actions = {agent: env.action_space(agent).sample() for agent in IDS}
    memory.save_to_memory(obs, actions, {}, obs, {}, is_vectorised=True)
    return memory


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda env, a: train(env, [a], ReplayBuffer(9)), "must be a MultiAgentReplayBuffer"),
        (lambda env, a: train(env, [a], MultiAgentReplayBuffer(9, FIELDS, [0])), "buffer is for"),
        (lambda env, a: train(env, [a], MultiAgentReplayBuffer(9, ["obs"], IDS)), "the fields"),
        (lambda env, a: train(env, [a], prefilled_with_indices(env)), "second result"),
        (lambda env, a: train(Ruled(), [a]), "was built for"),
        (lambda env, a: train("mpe2.simple_v3", [a]), "Expected a PettingZoo"),
        (lambda env, a: train_multi_agent_on_policy(env, "", "", [a]), "IPPO or MAPPO"),
        (lambda env, a: train_multi_agent_off_policy(env, "", "", [DDPG(BOX, BOX)], 0), "MADDPG"),
        (lambda env, a: a.test(Team(dict.fromkeys(IDS, (THREE, THREE)))), "scout_0"),
        (lambda env, a: built(IPPO, env).learn(), "each a dict by agent"),
        (lambda env, a: built(IPPO, env).learn([{"base_0": [0] * n} for n in range(8)]), "lengths"),
        (lambda env, a: (b := built(IPPO, env)).learn(gather(b, env, 0)[0]), "no steps"),
    ],
)
def test_mistakes_are_named(mistake, message):
    env = make_multi_agent_vect_envs(Team)
    with pytest.raises(ValueError, match=message):
        mistake(env, built(MADDPG, env))
