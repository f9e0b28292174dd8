"""`VecEnv` on every kind of space and simulator, and vector environments for hand-written loops."""

import copy
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from agilerl import storage
from agilerl.algorithms import DQN
from agilerl.components import ReplayBuffer
from agilerl.envs.checks import observation_writer
from agilerl.envs.gymnasium_vec import SyncVecEnv
from agilerl.envs.masks import flat_mask, mask_width
from agilerl.envs.spaces import (
    empty_actions,
    empty_observations,
    env_value,
    flatten,
    nest,
    same_rows,
    to_state,
)
from agilerl.envs.vectorize import as_vec_env
from agilerl.envs.wrappers import EnvProperties
from agilerl.errors import UsageError
from agilerl.plugin_api import VecEnv
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.algo_utils import obs_channels_to_first
from agilerl.utils.utils import make_skill_vect_envs, make_vect_envs
from agilerl.wrappers.learning import Skill
from support import Counter, assert_same, play

IMAGE = spaces.Box(0, 255, (3, 5, 1), np.uint8)
SIGHT = spaces.Dict(image=IMAGE, rest=spaces.Tuple([spaces.Discrete(9), spaces.Box(-99, 99, ())]))
TIME = '["rest", 0]'
PAIR = spaces.MultiDiscrete([2, 3])
HAND = spaces.Dict(
    aim=spaces.Box(-1, 1, (2,)),
    keys=spaces.Tuple([PAIR, spaces.MultiBinary(2)]),
    tool=spaces.Discrete(3, start=1),
)
ACTION_SPACES = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-1, 1, (2, 2), np.float64),
    spaces.Discrete(3, start=-1),
    spaces.MultiBinary(3),
    PAIR,
    HAND,
]


class Workshop(gymnasium.Env):
    """Shows the time and the sum of its actions, and then scribbles over each action."""

    observation_space = SIGHT

    def __init__(self, action_space=HAND, length=3, mask=None):
        self.action_space, self.length, self.mask = action_space, length, mask

    def _show(self):
        image = np.arange(15, dtype=np.uint8).reshape(IMAGE.shape) + self.time
        info = {"action_mask": self.mask} if self.time % 2 and self.mask is not None else {}
        return {"rest": (self.time, np.array(self.total, np.float32)), "image": image}, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.total = 0, self.np_random.random()
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action)
        for leaf in flatten(action).values():
            self.total += np.sum(leaf)
            if isinstance(leaf, np.ndarray):
                leaf[...] = 7
        self.time += 1
        obs, info = self._show()
        return obs, 1.0, self.time == self.length, False, info


def draw(space, rows, seed=0):
    space, actions = copy.deepcopy(space), empty_actions(space, rows)
    space.seed(seed)
    for row in range(rows):
        observation_writer(space)(actions, row, space.sample())
    return actions


def vec_env_of(mode, makers, **options):
    if mode is None:
        return SyncVecEnv([make() for make in makers], **options)
    return as_vec_env(VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode)), **options)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_nested_transitions_and_masks_are_real_in_every_mode(mode, swap):
    mask = {"keys": ((np.array([0, 1]), np.array([1, 1, 0])), None), "tool": np.array([1, 0, 1])}
    makers = [lambda n=n: Workshop(length=n, mask=mask) for n in (2, 3)]
    envs, seen = vec_env_of(mode, makers, swap_channels=swap), set()
    envs.reset([0, 1], [0, 1])
    assert envs.obs.dtype.names == tuple(flatten(SIGHT))
    for seed in range(8):
        step = envs.step(draw(HAND, 2, seed), np.ones(2, bool))
        envs.reset_done(step.indices[step.ended], [seed] * step.ended.sum())
        seen |= set(zip(step.obs[TIME], step.next_obs[TIME], strict=True))
        for row, masked in zip(step.next_obs, step.next_mask, strict=True):
            assert envs.observation_space.contains(env_value(envs.observation_space, row))
            assert row['["image"]'].ravel().tolist() == list(range(row[TIME], row[TIME] + 15))
            assert masked.tolist() == (
                [0, 1, 1, 1, 0, 1, 1, 1, 0, 1] if row[TIME] % 2 else [1] * 10
            )
        if mode is not AutoresetMode.NEXT_STEP:
            assert (envs.mask.all(1) == (envs.obs[TIME] % 2 == 0)).all()
    assert seen == {(0, 1), (1, 2), (2, 3)}
    assert envs.obs['["image"]'].shape == ((2, 1, 3, 5) if swap else (2, 3, 5, 1))


@pytest.mark.parametrize("rows", [1, 3])
def test_torch_takes_the_fields_of_records(rows):
    records = empty_observations(SIGHT, rows)
    for version in (records, np.concatenate([records, records])[:rows], records.take([0], 0)):
        for leaf in flatten(version).values():
            torch.from_numpy(np.ascontiguousarray(leaf))
    batched = gymnasium.vector.utils.batch_space(HAND, rows)
    assert batched.contains(nest(flatten(draw(HAND, rows))))


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
@pytest.mark.filterwarnings("ignore:.*Casting input")  # SyncVectorEnv hands on a bare scalar
def test_actions_are_legal_and_safe_from_the_environment(space, mode):
    envs, actions = vec_env_of(mode, [lambda: Workshop(space)] * 2), draw(space, 2)
    envs.reset([0, 1], [0, 1])
    step = envs.step(actions, np.ones(2, bool))
    assert same_rows(step.action, draw(space, 2)).all()
    assert same_rows(actions, draw(space, 2)).all()


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_open_episodes_come_back_from_a_file(space):
    first, second = (SyncVecEnv([Workshop(space) for _ in range(3)]) for _ in range(2))
    first.reset(range(3), [4, 5, 6])
    first.step(draw(space, 3, 1), np.array([True, True, False]))
    first.step(draw(space, 3, 2), np.array([True, False, False]))
    storage.save("envs", "envs", first.state_dict())
    assert second.load_state_dict(storage.read("envs", "envs")) == []
    assert second.obs[TIME].tolist() == [2, 1, 0]
    assert same_rows(first.obs, second.obs).all()


def test_a_long_episode_is_replayed_and_one_that_differs_starts_again(caplog):
    envs = SyncVecEnv([Counter(500), Counter(100), Counter(500)])
    actions = [np.ones(200, int), np.ones(200, int), np.array([])]
    state = {"seeds": [0, 1, 2], "actions": actions, "obs": np.float32([[200], [200], [0]])}
    assert envs.load_state_dict(state) == [1]
    assert "does not repeat itself" in caplog.text
    assert [taken.sum() for taken in envs.state_dict()["actions"]] == [200, 0, 0]


def objects(*rows):
    array = np.empty(len(rows), object)
    for position, row in enumerate(rows):
        array[position] = row
    return array


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Discrete(2), (1, 0), [1, 0]),
        (spaces.Discrete(2), torch.tensor([[1.0, 0.0]]), [[1, 0]]),
        (spaces.Discrete(2), objects([0, 1], None), [[0, 1], [1, 1]]),
        (spaces.Discrete(2), [np.array([0, 1]), None], [[0, 1], [1, 1]]),
        (PAIR, [1, 0, 0, 1, 1], [1, 0, 0, 1, 1]),
        (PAIR, ([1, 0], [0, 1, 1]), [1, 0, 0, 1, 1]),
        (PAIR, [[1, 0], None], [1, 0, 1, 1, 1]),
        (PAIR, ([[1, 0], [0, 1]], None), [[1, 0, 1, 1, 1], [0, 1, 1, 1, 1]]),
        (spaces.MultiDiscrete([2]), ([1, 0],), [1, 0]),
        (spaces.MultiDiscrete([2, 2]), [([1, 0], [0, 1])] * 2, [[1, 0, 0, 1]] * 2),
        (spaces.MultiDiscrete([[1], [2]]), (([1],), ([0, 1],)), [1, 0, 1]),
        (spaces.MultiBinary([2, 2]), [[1, 0], [0, 2]], [1, 0, 0, 1]),
        (HAND, {"tool": [0, 0, 1], "aim": None}, [1] * 7 + [0, 0, 1]),
        (HAND, [{"tool": [0, 0, 1]}, {}], [[1] * 7 + [0, 0, 1], [1] * 10]),
        (spaces.Box(0, 1), [1, 0], []),
    ],
)
def test_masks_in_every_form(space, value, expected):
    mask = flat_mask(space, value)
    assert (mask.dtype, mask.shape[-1]) == (bool, mask_width(space))
    assert mask.tolist() == expected


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Discrete(3), [1]),
        (spaces.Discrete(2), [0, -np.inf]),
        (spaces.Discrete(2), "10"),
        (spaces.Discrete(2), {"a": [1, 0]}),
        (spaces.Discrete(2), np.ones((2, 2))),
        (PAIR, ([1, 0, 1], [0, 1])),
        (HAND, {"tools": [1, 1, 1]}),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(space, value):
    envs = SyncVecEnv([Workshop(space, mask=value)])
    envs.reset([0], [0])
    with pytest.raises(UsageError, match=r"action.mask"):
        envs.step(draw(space, 1), np.ones(1, bool))


def test_a_space_without_arrays_is_refused():
    with pytest.raises(UsageError, match=r"action space .*Text.* is not supported"):
        SyncVecEnv([Workshop(spaces.Tuple([spaces.Text(3)]))])


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_policy_is_told_where_episodes_start(mode):
    starts_seen = []

    def policy(agent_of, obs, mask, starts):
        assert (obs[TIME][starts] == 0).all()
        starts_seen.append(starts.sum())
        return draw(HAND, 2)

    play(vec_env_of(mode, [lambda n=n: Workshop(length=n) for n in (2, 3)]), policy, 2, [1, 2, 3])
    assert sum(starts_seen) == 6


class Tally(VecEnv):
    """A simulator with nothing but the three methods. It shows its seed plus its actions."""

    def __init__(self, num_envs, independent=True):
        self.independent = independent
        super().__init__(num_envs, EnvProperties(spaces.Box(0, 999, (1,)), spaces.Discrete(9)))

    def reset_simulator(self, indices, seeds):
        self.obs[indices, 0] = seeds

    def step_simulator(self, indices, actions):
        self.obs[indices, 0] += np.where(actions == 8, np.nan, actions)[indices]
        ended = actions[indices] == 0
        return actions[indices] / 2, ended, ended

    def autoreset(self, step):
        self.obs[step.indices[step.ended]] = 500

    def close(self):
        pass


def test_a_subclass_supplies_only_its_simulator():
    envs = Tally(3)
    envs.reset([0, 1, 2], [10, 20, 30])
    step = envs.step(np.array([2, 5, 8]), np.array([True, False, True]))
    assert (step.indices.tolist(), step.reward.tolist()) == ([0, 2], [1, 4])
    assert (step.obs.tolist(), step.next_obs.tolist()) == ([[10], [30]], [[12], [30]])
    assert (envs.obs.tolist(), envs.nonfinite_steps) == ([[12], [20], [30]], 1)
    assert envs.step(np.array([0, 1, 1]), np.ones(3, bool)).ended.tolist() == [True, False, False]
    envs.reset_done([0], [40])
    state = envs.state_dict()
    assert state["seeds"] == [40, 20, 30]
    assert [actions.tolist() for actions in state["actions"]] == [[], [1], [8, 1]]


def test_a_simulator_that_restarts_episodes_itself_is_seeded_as_a_whole():
    envs = Tally(3, independent=False)
    envs.reset([1], [20])
    assert envs.obs.tolist() == [[20], [20], [22]]
    step = envs.step(np.array([0, 1, 2]), np.ones(3, bool))
    envs.reset_done([0], [40])
    assert (step.next_obs.tolist(), envs.obs.tolist()) == ([[20], [21], [24]], [[500], [21], [24]])


@pytest.mark.parametrize(
    ("independent", "log", "obs"),
    [
        (True, {"actions": [np.array([1, 2]), np.array([3])]}, [[13], [23]]),
        (
            False,
            {"lanes": [0, 1], "actions": np.int8([0, 3, 2, 7]), "active": np.uint8([[192], [128]])},
            [[502], [23]],
        ),
    ],
)
def test_both_stored_forms_of_the_log_are_read_and_written(independent, log, obs):
    envs, state = Tally(2, independent), log | {"seeds": [10, 20], "obs": np.float32(obs)}
    assert envs.load_state_dict(state) == []
    assert envs.obs.tolist() == obs
    assert_same(envs.state_dict(), state)


def test_the_log_keeps_only_open_episodes_however_long_one_sits_out():
    envs = Tally(2)
    envs.reset([0, 1], [0, 0])
    envs.step(np.array([3, 4]), np.ones(2, bool))
    tracemalloc.start()
    for time in range(1, 3003):
        envs.step(np.array([time % 5, 7]), np.array([True, False]))
        if time % 5 == 0:
            envs.reset_done([0], [time])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3000 * 2 * 8 / 2
    assert [actions.tolist() for actions in envs.state_dict()["actions"]] == [[1, 2], [4]]
    assert envs.state_dict()["seeds"] == [3000, 0]


class OnDevice(torch.Tensor):
    """Like a tensor on a GPU, it refuses to be read as an array."""

    def __array__(self, *arguments, **options):
        raise TypeError("Copy the tensor to host memory first.")


def converted(value, kind, convert):
    if isinstance(value, dict):
        return {key: converted(part, kind, convert) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(converted(part, kind, convert) for part in value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return objects(*(converted(part, kind, convert) for part in value))
    assert kind is np.ndarray or isinstance(value, kind)
    return convert(value) if isinstance(value, kind) else value


class GivesTensors(VectorWrapper):
    def reset(self, **options):
        return self._tensors(self.env.reset(**options))

    def step(self, actions):
        return self._tensors(self.env.step(actions))

    def _tensors(self, result):
        return converted(result, np.ndarray, lambda x: torch.tensor(x).as_subclass(OnDevice))


class TakesTensors(GivesTensors):
    device = torch.device("cpu")

    def reset(self, *, seed=None, options=None):
        options = options and converted(options, torch.Tensor, torch.Tensor.numpy)
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        return super().step(converted(actions, torch.Tensor, torch.Tensor.numpy))


@pytest.mark.parametrize("wrapper", [GivesTensors, TakesTensors])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_on_tensors_gives_the_same_steps(mode, wrapper):
    def steps(wrap):
        makers = [lambda n=n: Workshop(length=n, mask=np.arange(10) % 4 > 0) for n in (2, 3)]
        envs = as_vec_env(wrap(SyncVectorEnv(makers, autoreset_mode=mode)))
        envs.reset([0, 1], [0, 1])
        taken = [envs.step(draw(HAND, 2, seed), np.ones(2, bool)) for seed in range(8)]
        return [list(map(to_state, step)) for step in taken]

    assert_same(steps(wrapper), steps(VectorWrapper))


def test_an_agent_trains_on_tensors():
    env, memory = TakesTensors(SyncVectorEnv([Counter] * 2)), ReplayBuffer(99)
    agents = [DQN(Counter.observation_space, Counter.action_space, batch_size=4)]
    options = {"max_steps": 20, "evo_steps": 20, "verbose": False}
    assert train_off_policy(env, "", "", agents, memory, **options)[1] == [[2]]
    assert agents[0].updates


def test_every_leaf_carries_where_a_finished_episode_led():
    env = make_vect_envs(make_env=Workshop, num_envs=2, length=1)
    env.reset(seed=0)
    obs = obs_channels_to_first(env.step(nest(flatten(draw(HAND, 2))))[0])
    assert (obs["rest"][0].tolist(), obs["rest"][0].reached.tolist()) == ([0, 0], [1, 1])
    assert obs["image"].reached.shape == (2, 1, 3, 5)
    assert (obs["image"].reached == obs["image"] + 1).all()


def test_a_skill_sets_rewards_and_ends_episodes():
    class Brief(Skill):
        def skill_reward(self, obs, reward, terminated, truncated, info):
            return obs, -2 * reward, True, truncated, info

    env = make_skill_vect_envs("CartPole-v1", Brief, num_envs=2)
    env.reset(seed=0)
    _, reward, terminated, _, info = env.step(np.zeros(2, int))
    assert (reward.tolist(), terminated.all(), "final_obs" in info) == ([-2, -2], True, True)


def test_a_skill_that_returns_only_a_reward_is_refused():
    class Terse(Skill):
        def skill_reward(self, obs, reward, terminated, truncated, info):
            return reward

    env = Terse(Counter())
    env.reset(seed=0)
    with pytest.raises(UsageError, match=r"Terse\.skill_reward must return"):
        env.step(0)
