import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import agilerl
from agilerl.algorithms import DQN
from agilerl.components import ReplayBuffer, Transition
from agilerl.envs.encoding import Encoding
from agilerl.envs.gymnasium_vec import SyncVecEnv
from agilerl.envs.vectorize import as_vec_env
from agilerl.training.evaluation import episode_seeds
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.algo_utils import obs_channels_to_first
from agilerl.utils.utils import make_vect_envs, observation_space_channels_to_first
from support import Counter, Masked, play

KINDS = {
    "direct": SyncVectorEnv,
    "wrapped": lambda *a, **k: VectorWrapper(SyncVectorEnv(*a, **k)),
    "subprocess": AsyncVectorEnv,
}


def collect(env, steps=30):
    spaces = env.single_observation_space, env.single_action_space
    members = DQN.population(2, *spaces, batch_size=4, learn_step=5)
    memory = ReplayBuffer(1000)
    train_off_policy(env, "", "", members, memory, max_steps=steps, evo_steps=13, verbose=False)
    env.close()
    return members, memory


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", KINDS)
def test_only_real_transitions_are_stored(kind, mode, truncate):
    makers = [functools.partial(Counter, length, truncate) for length in (2, 2, 3)]
    members, memory = collect(KINDS[kind](makers, autoreset_mode=mode))
    columns = [
        memory.rows(np.arange(len(memory)))[name] for name in ("obs", "next_obs", "reward", "done")
    ]
    ends = 0 if truncate else 1
    assert set(map(tuple, torch.stack(columns, 1).tolist())) == {
        (0, 1, 1, 0),
        (1, 2, 1, 0),
        (1, 2, 1, ends),
        (2, 3, 1, ends),
    }
    assert [(member.steps[-1], member.updates) for member in members] == [(30, 6)] * 2
    assert members[0].fitness == [pytest.approx(7 / 3)] * 3
    longest = memory.windows(torch.arange(len(memory)), torch.tensor(9), torch.tensor(1.0))
    assert torch.equal(longest["reward"], longest["next_obs"] - longest["obs"])
    assert longest["reward"].max() == 3


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["direct", "wrapped"])
def test_masks_from_infos_bind_acting_and_reach_the_replay(kind, mode):
    _, memory = collect(KINDS[kind]([Masked] * 3, autoreset_mode=mode))
    assert (memory.columns["next_action_mask"][: len(memory)].sum(1) == 2).all()


def test_gymnasiums_native_vector_env():
    env = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    _, memory = collect(env, 200)
    assert (memory.columns["reward"][: len(memory)] == 1).all()  # a reset step has reward 0


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_naive_loop_over_make_vect_envs_stores_only_real_transitions(subprocesses, truncate):
    env = make_vect_envs(make_env=Counter, should_async_vector=subprocesses, truncate=truncate)
    obs, memory = env.reset()[0], ReplayBuffer(9)
    for _ in range(4):
        action = np.zeros(1, int)
        next_obs, reward, terminated, _, _ = env.step(action)
        memory.add(Transition(obs, action, obs_channels_to_first(next_obs), reward, terminated))
        obs = next_obs
    env.close()
    assert [memory.rows(np.arange(4))[name].tolist() for name in ("obs", "next_obs")] == [
        [0, 1, 0, 1],
        [1, 2, 1, 2],
    ]
    windows = memory.windows(torch.arange(4), torch.tensor(3), torch.tensor(1.0))
    assert windows["reward"].tolist() == [2, 1, 2, 1]
    assert windows["discount"].tolist() == [truncate] * 4


def test_a_factory_that_returns_one_object_is_refused():
    env = Counter()
    with pytest.raises(ValueError, match="must make a new one"):
        agilerl.train("DQN", lambda: env, settings={"environment.num_envs": 1})


class RandomLength(Counter):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 30])
        return result


def idle(owners, obs, mask, starts):
    return np.zeros(len(obs), int)


@pytest.mark.parametrize("kind", ["direct", "wrapped"])
def test_parallel_evaluation_is_unbiased_and_the_same_for_every_member(kind):
    returns, steps = play(
        as_vec_env(KINDS[kind]([RandomLength] * 7)), idle, 3, episode_seeds(200, 0)
    )
    assert returns == [returns[0]] * 3
    assert steps == np.sum(returns)
    assert np.mean(returns) == pytest.approx(15.5, abs=3)


def test_evaluation_does_not_depend_on_the_number_of_envs():
    seeds = episode_seeds(20, 0)
    results = [
        play(SyncVecEnv([RandomLength() for _ in range(n)]), idle, 2, seeds)[0] for n in (1, 6)
    ]
    np.testing.assert_array_equal(*results)


def test_an_endless_episode_is_cut_with_a_notice(caplog):
    assert play(SyncVecEnv([Counter(10**9)]), idle, 1, [0])[0] == [[10_000]]
    assert "no time limit" in caplog.text
    assert play(SyncVecEnv([Counter(10**9)]), idle, 1, [0], limit=5)[0] == [[5]]


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (spaces.MultiDiscrete([2, 3]), [1, 2], [0, 1, 0, 0, 1]),
        (spaces.MultiDiscrete([2, 2], start=[-1, 5]), [0, 5], [0, 1, 1, 0]),
        (spaces.Discrete(3, start=4), 5, [0, 1, 0]),
        (spaces.MultiBinary([2, 2]), [[1, 0], [0, 1]], [1, 0, 0, 1]),
        (spaces.Box(0, 9, ()), 2.5, [2.5]),
        (spaces.Box(0, 255, (2,), np.uint8), [3, 255], [3, 255]),
    ],
)
def test_encodings(space, observation, expected):
    encoding = Encoding(space)
    assert encoding(encoding.batch(observation)).tolist() == [expected]
    assert encoding(encoding.batch([observation] * 3)).tolist() == [expected] * 3
    assert encoding.width == len(expected)


def test_channels_to_first():
    image = spaces.Box(0, 255, (6, 5, 3), np.uint8)
    nested = spaces.Dict(a=image, b=spaces.Tuple([image, spaces.Discrete(2)]))
    swapped = observation_space_channels_to_first(nested)
    assert swapped["a"] == swapped["b"][0] == spaces.Box(0, 255, (3, 6, 5), np.uint8)
    assert swapped.contains(obs_channels_to_first(nested.sample()))
    assert obs_channels_to_first(np.zeros((2, 6, 5, 3))).shape == (2, 3, 6, 5)
