"""What an environment gives is what is learned from."""

import functools

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import agilerl
from agilerl.algorithms import DQN, PPO, TD3
from agilerl.components import ReplayBuffer, Transition
from agilerl.envs.vectorize import as_vec_env
from agilerl.training import evaluation as _episodes
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.utils import make_vect_envs
from agilerl.wrappers.agent import RSNorm
from support import BOX, Counter, Masked, dqn, quick, saved_replay, trained


class Shows(gymnasium.Env):
    """It shows these observations in turn, and pays the number of the step."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, *shown, end=(True, False, {})):
        self.observation_space, self.shown, self.end = space, shown, end

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.shown[0], {}

    def step(self, action):
        self.time += 1
        end = self.end if self.time == len(self.shown) - 1 else (False, False, {})
        return self.shown[self.time], float(self.time), *end


def stored(buffer):
    rows = buffer.rows(np.arange(len(buffer)))
    columns = (rows[name].ravel().tolist() for name in ("obs", "next_obs", "reward", "done"))
    return set(zip(*columns, strict=True))


PIXELS = spaces.Box(0, 255, (2,), np.uint8)


@pytest.mark.parametrize(
    ("space", "values", "cause"),
    [
        (PIXELS, ([1, 2], [300, 2]), "300, which .* would turn into 44"),
        (PIXELS, ([200.0, 0.25], [1, 2]), "0.25, which .* would turn into 0"),
        (spaces.Dict(a=spaces.Discrete(3)), ({"a": 1.5}, {"a": 0}), r'\["a"\] holds 1.5'),
        (spaces.Discrete(3), (1, 3, 0), "3, which lies outside"),
        (spaces.MultiDiscrete([2, 2], start=[1, 1]), ([0, 1], [1, 1]), "0, which lies outside"),
        (spaces.Box(0, 1, (1, 8, 8), np.uint8), [np.full((1, 8, 8), 255)] * 2, "255, which lies"),
        (spaces.Box(0, 2**62, (1,), np.int64), ([2**40], [2**40 + 9]), "float32"),
        (spaces.Box(0, np.inf, (1,)), np.array([[0], [1000], [1000.00001]]), "float32"),
        (spaces.Box(0, np.inf, (1,)), (np.array([3e8]), np.array([3e8 + 2])), "float32"),
    ],
)
def test_values_that_a_space_would_change_are_refused(space, values, cause):
    generations = []
    with pytest.raises(ValueError, match=cause):
        quick("DQN", lambda: Shows(space, *values), callback=generations.append)
    assert not generations


@pytest.mark.parametrize(
    ("space", "values"),
    [
        (PIXELS, ([1.0, 255.0], [0, 2])),
        (spaces.Box(0, 255, (8, 8), np.uint8), [np.full((8, 8), x) for x in (140.6, 0.4)]),
        (spaces.Discrete(3), (1, -1)),  # nobody acts on the last
        (spaces.Box(0, np.inf, (2,), np.float64), (np.array([1e9, 1e9]), np.array([2e9, 1e9]))),
    ],
)
def test_harmless_ones_pass(space, values):
    assert quick("DQN", lambda: Shows(space, *values), 20).score == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rewards_count_while_a_simulation_blows_up(bad, caplog):
    shown = np.float32([[5], [6], [7], [bad], [bad]])
    run = quick("DQN", lambda: Shows(Counter.observation_space, *shown, end=(False, True, {})))
    assert stored(saved_replay(run.out)) == {(5, 6, 1, 0), (6, 7, 2, 0), (7, 7, 3, 0), (7, 7, 4, 0)}
    assert "last value is kept" in caplog.text


def test_a_hand_written_loop_keeps_its_last_reward():
    buffer = ReplayBuffer(4)
    buffer.add(Transition([[1.0], [2.0]], [0, 0], [[np.nan], [np.nan]], [-9, 1], [True, False]))
    assert stored(buffer) == {(1, 1, -9, 1)}


def test_acting_on_nan_is_refused_or_warned_of():
    with pytest.raises(ValueError, match="NaN or infinity"):
        PPO(BOX, BOX, seed=0).act([0, 0, np.inf, 0, 0])
    with pytest.warns(UserWarning, match="NaN or infinity"):
        dqn().get_action(np.full((2, 5), np.nan))


@pytest.mark.parametrize("vector", [False, True])
def test_gyms_mark_of_a_truncation_is_heeded(vector):
    make = functools.partial(
        Shows, spaces.Discrete(2), 0, 1, end=(True, False, {"TimeLimit.truncated": True})
    )
    envs = as_vec_env(VectorWrapper(SyncVectorEnv([make])) if vector else make())
    envs.reset([0], [0])
    step = envs.step(np.zeros(1, int), np.ones(1, bool))
    assert (step.terminated[0], step.ended[0]) == (False, True)


class InPlace(Counter):
    """It writes every observation into one array."""

    def __init__(self):
        super().__init__(2, truncate=True)
        self.array = np.zeros(1, np.float32)

    def reset(self, **options):
        self.array[:], info = super().reset(**options)
        return self.array, info

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


def own_loop(prepare, env=None, fetch=lambda after, info: after):
    env, buffer = env or make_vect_envs(make_env=InPlace, num_envs=2), ReplayBuffer(99)
    obs, action = prepare(env.reset(seed=0)[0]), np.zeros(2, int)
    for _ in range(6):
        after, reward, terminated, _, info = env.step(action)
        buffer.add(Transition(obs, action, prepare(fetch(after, info)), reward, terminated))
        obs = prepare(after)
    return {row[:2] for row in stored(buffer)}


@pytest.mark.parametrize(
    ("prepare", "factor"),
    [
        (np.array, 1),
        (torch.tensor, 1),
        (lambda obs: obs.astype(np.float64).reshape(2, 1, 1), 1),
        (lambda obs: obs.tolist(), 1),
        (lambda obs: np.minimum(obs / 4, 9), 0.25),
    ],
)
def test_an_episodes_end_survives_what_a_loop_does_to_observations(prepare, factor):
    assert own_loop(prepare) == {(0, factor), (factor, 2 * factor)}


def test_an_end_that_cannot_be_found_is_refused_unless_the_loop_fetches_it():
    def doubled(obs):
        return 2 * torch.tensor(np.array(obs))

    def fetch(after, info):
        return np.stack(info["final_obs"]) if "final_obs" in info else after

    with pytest.raises(ValueError, match="final_obs"):
        own_loop(doubled)
    assert own_loop(doubled, fetch=fetch) == {(0, 2), (2, 4)}


@pytest.mark.parametrize("later", [False, True])
def test_it_survives_storing_row_by_row_or_later(later):
    env, buffer, steps = make_vect_envs(make_env=InPlace, num_envs=2), ReplayBuffer(99), []
    obs = env.reset(seed=0)[0]
    for _ in range(4):
        after, reward, terminated, _, _ = env.step(np.zeros(2, int))
        steps.append((obs, np.zeros(2), after.copy(), reward, terminated))
        for i in () if later else range(2):
            buffer.add(Transition(*(column[i] for column in steps[-1])).unsqueeze(0))
        obs = after
    for step in steps if later else ():
        buffer.add(Transition(*step))
    assert {row[:2] for row in stored(buffer)} == {(0, 1), (1, 2)}


def test_one_array_for_both_ends_of_a_transition_is_refused():
    env = InPlace()
    obs = env.reset()[0]
    Transition(obs, 0, env.step(0)[0], 1, False)
    with pytest.raises(ValueError, match="Keep a copy"):
        Transition(obs, 0, env.step(0)[0], 1, False)


class ByMethod(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return [choice != self.env.forbidden for choice in range(3)]


class InObservation(ByMethod, gymnasium.ObservationWrapper):
    action_masks = None

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(
            x=env.observation_space, action_mask=spaces.Box(0, 1, (3,))
        )

    def reset(self, **options):
        return self.observation(super().reset(**options)[0]), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return self.observation(obs), *rest

    def observation(self, obs):
        return {"x": obs, "action_mask": np.float32(ByMethod.action_masks(self))}


class ByAttribute(ByMethod):
    action_masks = property(ByMethod.action_masks)


@pytest.mark.parametrize("wrapper", [ByMethod, ByAttribute, InObservation])
def test_masks_are_obeyed_wherever_they_are_given(wrapper):
    def task():  # it fails on an illegal action
        return wrappers.TimeLimit(wrapper(Masked(5)), 4)

    agent = quick("PPO", task, 100, hyperparameters={"update_epochs": 1}).best
    assert agent.test(VectorWrapper(SyncVectorEnv([task] * 3)), loop=9) == 4
    assert agent.needs_mask == (wrapper is not InObservation)


def test_a_mask_in_the_observation_reaches_get_action_and_the_targets():
    env = InObservation(Masked())
    agent = DQN(env.observation_space, env.action_space, seed=0)
    obs = {"x": np.zeros((50, 1)), "action_mask": np.tile([0, 1, 0], (50, 1))}
    assert set(agent.get_action(obs, epsilon=1)) == {1}
    batch = {"obs": obs, "action": np.ones(50, int), "next_obs": obs}
    batch |= {"reward": np.ones(50), "done": np.zeros(50)}
    given = [{"next_action_mask": np.tile(row, (50, 1))} for row in np.eye(3, dtype=bool)]
    loss, *by_legal_action = (agent.clone().learn(batch | mask) for mask in [{}, *given])
    assert [loss == other for other in by_legal_action] == [False, True, False]


def test_a_tuple_in_the_observation_masks_several_choices():
    space = spaces.Dict(action_mask=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]))
    agent = PPO(space, spaces.MultiDiscrete([2, 3]), seed=0)
    obs = {"action_mask": (np.tile([0, 1], (30, 1)), np.tile([0, 0, 1], (30, 1)))}
    assert agent.get_action(obs)[0].tolist() == [[1, 2]] * 30


def test_an_agent_that_learned_with_masks_asks_for_one():
    agent = agilerl.load(quick("DQN", Masked, 50).out)
    with pytest.raises(ValueError, match="learned with action masks"):
        agent.act([0])
    with pytest.warns(UserWarning, match="learned with action masks"):
        agent.get_action([[0]])
    assert agent.act([0], action_mask=[0, 0, 1]) == 2
    assert agent.act([0], action_mask=None) == agent.act([0], [1, 1, 1])
    agilerl.export(agent, onnx="policy.onnx")
    inputs = onnxruntime.InferenceSession("policy.onnx").get_inputs()
    assert [each.name for each in inputs] == ["obs", "action_mask"]


def test_normalising_wrappers_give_way_to_the_agents_own_statistics(caplog):
    def task():
        env = wrappers.NormalizeReward(wrappers.NormalizeObservation(Counter(4)))
        return wrappers.RecordEpisodeStatistics(env)

    run = quick("DQN", task)
    assert stored(saved_replay(run.out)) == {(t, t + 1, 1, t == 3) for t in range(4)}
    agent = agilerl.load(run.out)
    assert isinstance(agent, RSNorm)
    # The counts 0 to 3 have the mean 1.5 and the deviation 1.12.
    assert float(agent.preprocess_observation([3.0])) == pytest.approx(1.34, abs=0.1)
    assert run.score == agilerl.evaluate(agent, task(), episodes=2).mean == 4
    assert "Give them raw observations" in caplog.text


def test_so_do_those_of_a_callers_vector_environment():
    env = wrappers.vector.NormalizeReward(SyncVectorEnv([Counter] * 2))
    agents, memory = [DQN(Counter.observation_space, Counter.action_space)], ReplayBuffer(99)
    options = {"max_steps": 20, "evo_steps": 20, "verbose": False}
    assert train_off_policy(env, "", "", agents, memory, **options)[1] == [[2]]
    assert stored(memory) == {(0, 1, 1, 0), (1, 2, 1, 1)}


def test_one_that_other_wrappers_rest_on_is_refused_and_a_frozen_one_stays():
    with pytest.raises(ValueError, match=r"NormalizeReward .* with the ClipReward around it"):
        quick("DQN", lambda: wrappers.ClipReward(wrappers.NormalizeReward(Counter()), -1, 1))

    class Centred(gymnasium.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.mean, self.count = 0.0, 0

    with pytest.raises(ValueError, match="Centred keeps running statistics"):
        quick("DQN", lambda: Centred(Counter()))

    def frozen():
        env = wrappers.NormalizeReward(Counter())
        env.update_running_mean, env.return_rms.var = False, 16
        return env

    assert quick("DQN", frozen, 20).score == pytest.approx(2 / 4)


@pytest.mark.parametrize(
    ("task", "score"),
    [
        (lambda: Counter(70, truncate=True), 70),
        (lambda: wrappers.TimeLimit(Counter(10**9), 300), 300),
        (lambda: Counter(10**9), 20),
    ],
)
def test_only_an_episode_that_shows_no_end_is_cut(task, score, monkeypatch):
    monkeypatch.setattr(_episodes, "SAFETY_LIMIT", 20)
    agent = DQN(Counter.observation_space, Counter.action_space)
    assert agilerl.evaluate(agent, task, episodes=2).returns == [score] * 2


@pytest.mark.parametrize(("algorithm", "bound"), [(TD3, 1e6), (TD3, 1e300), (PPO, 2**31)])
def test_bounds_that_stand_for_none_are_refused(algorithm, bound):
    with pytest.raises(ValueError, match="seem to stand for none"):
        algorithm(BOX, spaces.Box(-bound, bound, (1,), np.float64))


def test_masks_in_a_hand_written_loop_count_once_the_agent_has_learned():
    agent = dqn()
    agent.get_action(np.zeros(5), action_mask=[1, 0, 1, 1])
    assert agent.act(np.zeros(5)) in range(4)
    with pytest.raises(ValueError, match="learned with action masks"):
        trained(agent, 1).act(np.zeros(5))
