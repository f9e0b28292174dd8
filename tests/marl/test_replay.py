import numpy as np
import pytest
import torch
from gymnasium import spaces

from agilerl.algorithms import MADDPG
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.utils.utils import make_multi_agent_vect_envs
from support import assert_same
from teams import BOX, FIELDS, THREE, Scripted, Team, built, fill


def step(time, agents="ab"):
    values = (
        np.full(2, time, float),
        np.array([-time]),
        10 * time,
        np.full(2, time + 1.0),
        time == 3,
    )
    return [dict.fromkeys(agents, value) for value in values]


def test_it_keeps_the_newest_steps_whole():
    memory = MultiAgentReplayBuffer(3, FIELDS, ["a", "b"], seed=0)
    for time in range(5):
        memory.save_to_memory(*step(time))
    assert (len(memory), memory.counter) == (3, 5)
    obs, *rest = sample = memory.sample(32)
    assert all(list(field) == ["a", "b"] for field in sample)
    time = obs["b"][:, :1]
    assert set(time.flatten().tolist()) == {2, 3, 4}
    expected = -time, 10 * time, obs["b"] + 1, (time == 3).float()
    assert_same([field["a"] for field in rest], expected, check_dtype=False)


def test_fields_may_be_nested_reordered_and_the_callers_own():
    memory = MultiAgentReplayBuffer(9, ["note", "reward", "observations"], [0], seed=0)
    obs = {
        "view": np.arange(8, dtype=np.uint8).reshape(2, 2, 2),
        "pair": (torch.ones(2, 3), [4, 5]),
    }
    memory.save_to_memory({0: [6, 7]}, {0: [0, 1]}, {0: obs}, is_vectorised=True)
    obs["view"][:] = 0
    note, reward, seen = (field[0] for field in memory.sample(8))
    row = reward.long()
    assert_same(note, 6 + row)
    assert_same(seen["pair"][1], 4 + row)
    assert_same(seen["view"][:, 0, :1], (4 * row).byte())


def test_steps_wait_until_every_agent_has_been_seen_also_through_a_saved_state():
    memory, loaded = (MultiAgentReplayBuffer(9, FIELDS, ["a", "b"], seed=0) for _ in range(2))
    memory.save_to_memory(*step(0, "a"))
    with pytest.raises(ValueError, match="until 'b' has been saved"):
        memory.sample(1)
    for time, agents in enumerate(["ab", "a"], 1):
        loaded.load_state_dict(memory.state_dict())
        for each in (memory, loaded):
            each.save_to_memory(*step(time, agents))
        assert len(loaded) == time + 1
    obs, action, _, next_obs, _ = sample = memory.sample(16)
    assert_same(sample, loaded.sample(16), equal_nan=True)
    for field in (action, next_obs):
        assert torch.equal(field["b"].isnan().all(1), obs["a"][:, 0] != 1)


def test_the_last_observation_of_an_episode_is_stored_and_not_the_next_first():
    env = make_multi_agent_vect_envs(Scripted, 2, a="xxU", b="xxT")
    fill(built(MADDPG, env), env, memory := MultiAgentReplayBuffer(99, FIELDS, ["a", "b"]), 6)
    obs, _, _, next_obs, done = memory.sample(32)
    assert_same(next_obs, {name: x + 1 for name, x in obs.items()})
    assert_same(done, {"a": torch.zeros(32, 1), "b": obs["b"] - 1})


def test_an_absent_agents_whole_numbers_stay_within_their_space():
    observed = spaces.Dict(place=spaces.Discrete(2, start=5), view=BOX)
    agent = built(MADDPG, Team({"a": (BOX, THREE), "b": (observed, THREE)}))
    memory = MultiAgentReplayBuffer(9, FIELDS, ["a", "b"], seed=0)
    both = {"a": np.zeros(3), "b": {"place": 6, "view": np.zeros(3)}}
    for obs in (both, {"a": both["a"]}):
        memory.save_to_memory(obs, dict.fromkeys(obs, np.eye(3)[0]), {"a": 1}, obs, {})
    sample = memory.sample(16)
    assert sample[0]["b"]["place"].min() >= 5
    assert np.isfinite([agent.learn(x)["b"][1] for x in (sample, tuple(sample))]).all()


def test_a_sample_is_learned_alike_however_it_is_laid_out():
    env = make_multi_agent_vect_envs(Scripted, a="xxxU", b="xT")
    agent, (obs, infos) = built(MADDPG, env, n_step=1), env.reset()
    usual, legal = (MultiAgentReplayBuffer(9, FIELDS, ["a", "b"], seed=0) for _ in range(2))
    reverse = MultiAgentReplayBuffer(9, FIELDS[::-1], ["b", "a"], seed=0)
    for _ in range(6):
        actions, raw = agent.get_action(obs, infos)
        after, reward, done, _, infos = env.step(actions)
        usual.save_to_memory(obs, raw, reward, after, done, is_vectorised=True)
        legal.save_to_memory(obs, actions, reward, after, done, is_vectorised=True)
        reverse.save_to_memory(done, after, reward, raw, obs, is_vectorised=True)
        obs = after
    first, *others = (memory.sample(16) for memory in (usual, legal, reverse))
    expected = agent.clone().learn(first)
    for sample in (*others, list(first)):
        assert agent.clone().learn(sample) == expected
    first[2]["a"].add_(100)
    assert agent.clone().learn(first)["a"] != expected["a"]


def test_a_bare_tuple_takes_no_value_from_a_skipped_turn():
    env = make_multi_agent_vect_envs(Scripted, a="x.xU", b="xxxU")
    agent, memory = built(MADDPG, env), MultiAgentReplayBuffer(9, FIELDS, ["a", "b"])
    fill(agent, env, memory, 1)
    losses = agent.learn(tuple(memory.sample(4)))
    assert losses["a"][1] == 0 < losses["b"][1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda memory: memory.sample(1), "empty"),
        (lambda memory: memory.save_to_memory(*step(0)[:4]), "a dict by agent for each"),
        (lambda memory: memory.save_to_memory(*step(0, "ac")), "'c' is not among"),
        (lambda memory: memory.save_to_memory(*step(0), is_vectorised=True), "one length"),
        (lambda _: MultiAgentReplayBuffer(9, ["obs", "state"], ["a"]), "distinct field_names"),
        (lambda _: MultiAgentReplayBuffer(9, FIELDS, "ab"), "list of 1 to"),
        (lambda _: built(MADDPG, Team()).learn(step(0)[:3]), "each a dict by agent"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(MultiAgentReplayBuffer(9, FIELDS, ["a", "b"]))
