import numpy as np
import pytest
import torch

from agilerl.components import ReplayBuffer, Transition
from support import assert_same, random_batch


def step(obs, reward, done, truncated=None):
    obs = np.array(obs, np.float32)[:, None]
    return Transition(obs, np.zeros(len(obs), int), obs + 1, reward, done, truncated)


def windows(buffer, rows, n_step, gamma=1.0):
    batch = buffer._windows(torch.tensor(rows), torch.tensor(n_step), torch.tensor(gamma))
    return [batch[name].tolist() for name in ("reward", "discount", "next_obs")]


def test_n_step_stops_at_an_episodes_end_and_leaves_other_environments_alone():
    buffer = ReplayBuffer(100)
    buffer.add(step([0, 50], [1, 2], [True, False]))
    buffer.add(step([1, 51], [10, 20], [False, False]))
    buffer.add(step([2, 52], [100, 200], [False, False]))
    assert windows(buffer, [0, 1, 2], 3) == [[1, 222, 110], [0, 1, 1], [1, 53, 3]]


def test_n_step_and_gamma_differ_by_learner():
    buffer = ReplayBuffer(100)
    for time, reward in enumerate([1, 10, 100]):
        buffer.add(step([time], [reward], [False]))
    assert windows(buffer, [0, 0, 0], [1, 2, 3], [0.25, 0.5, 0.5])[:2] == [
        [1, 6, 31],
        [0.25, 0.25, 0.125],
    ]


@pytest.mark.parametrize("flagged", [True, False])
def test_a_window_bootstraps_at_a_truncation_and_does_not_cross_it(flagged):
    buffer = ReplayBuffer(100)
    buffer.add(step([0], [1], [False], [flagged]))
    buffer.add(step([1 if flagged else 0], [10], [False]))
    assert windows(buffer, [0], 3, 0.5) == [[1], [0.5], [1]]


@pytest.mark.parametrize("capacity", [1, 2, 7, 40])
def test_windows_match_a_plain_list_through_overwrites_and_dropped_rows(capacity):
    rng, buffer, log = np.random.default_rng(capacity), ReplayBuffer(capacity), {}
    for time in range(60):
        ids, done = time + 1000 * np.arange(3), rng.random(3) < 0.2
        rewards = np.where(rng.random(3) < 0.1, np.nan, rng.integers(9, size=3))
        buffer.add(step(ids, rewards, done))
        log |= {i: (r, d) for i, r, d in zip(ids, rewards, done, strict=True) if not np.isnan(r)}
        assert (buffer.counter, len(buffer)) == (len(log), min(len(log), capacity))
        stored = buffer._columns["obs"][: len(buffer)].int().tolist()
        assert sorted(stored) == sorted(list(log)[-capacity:])
        for row, start in enumerate(stored):
            last = start
            while last < start + 3 and not log[last][1] and last + 1 in log:
                last += 1
            total = sum(log[i][0] for i in range(start, last + 1))
            assert windows(buffer, [row], 4) == [[total], [1 - log[last][1]], [last + 1]]


def test_sample_shapes():
    buffer = ReplayBuffer(10)
    buffer.add(random_batch(4))
    shapes = {name: tuple(value.shape) for name, value in buffer.sample(7).items()}
    assert shapes == {"obs": (7, 5), "next_obs": (7, 5)} | dict.fromkeys(
        ("action", "reward", "done"), (7, 1)
    )
    assert buffer.size == buffer.counter == 4


def test_a_single_environments_step_as_scripts_write_it():
    buffer, observation = ReplayBuffer(10), np.ones(3)
    transition = Transition(obs=observation, action=1, reward=2, next_obs=observation, done=False)
    with pytest.raises(ValueError, match="unsqueeze"):
        buffer.add(transition)
    transition = transition.unsqueeze(0)
    transition.batch_size = [1]
    buffer.add(transition.to_tensordict())
    observation[:] = 9
    assert buffer.sample(1)["obs"].tolist() == [[1, 1, 1]]


def test_whole_numbers_first_do_not_round_later_fractions():
    buffer = ReplayBuffer(1)
    for value in (1, 0.5):
        buffer.add(Transition([[value, value]], [0], [[value, value]], [value], [False]))
    assert buffer.sample(1)["obs"].tolist() == [[0.5, 0.5]]


def test_a_restored_buffer_goes_on_the_same():
    buffers = ReplayBuffer(6, seed=0), ReplayBuffer(6)
    for time in range(4):
        buffers[0].add(step([time, time + 50], [1, 2], [False, False]))
        buffers[0].sample(3)
    buffers[1].load_state_dict(buffers[0].state_dict())
    for buffer in buffers:
        buffer.add(step([4, 54], [1, 2], [False, False]))
    assert_same(*(buffer.state_dict() for buffer in buffers))
    assert_same(*(buffer.sample(9) for buffer in buffers))


def test_bad_input():
    buffer = ReplayBuffer(10)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    with pytest.raises(ValueError, match=r"missing.*done"):
        buffer.add({k: v for k, v in random_batch().items() if k != "done"})
    buffer.add(random_batch())
    with pytest.raises(ValueError, match="shapes"):
        buffer.add(random_batch() | {"obs": torch.zeros(32, 2)})
    with pytest.raises(ValueError, match="max_size must be at least 1"):
        ReplayBuffer(0)
