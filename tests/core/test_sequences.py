"""Stretches of a replay's episodes."""

import numpy as np
import pytest
import torch

from agilerl.data.replay import ReplayStorage
from agilerl.data.sequences import sequences


def replay(lengths, size=100):
    """Two environments take turns. A step observes and earns its time, plus 100 in the second."""
    memory, tails = ReplayStorage(size), [-1, -1]
    for time in range(max(lengths)):
        for env in (env for env in (0, 1) if time < lengths[env]):
            now = torch.tensor([time + 100.0 * env])
            row = {"obs": now, "next_obs": now + 1, "action": -now, "reward": now}
            row["done"] = torch.tensor([env == 0 and time == lengths[0] - 1])
            (tails[env],) = memory.append(row, np.array([tails[env]]))
    return memory


def index_of(memory, observed):
    return np.flatnonzero(memory.columns["obs"][: len(memory)] == observed)


def test_a_short_episode_comes_whole_with_its_n_step_returns():
    memory = replay([3, 9])
    batch = {
        k: v[0].tolist() for k, v in sequences(memory, index_of(memory, 2), 4, 1, 2, 0.5).items()
    }
    assert batch["obs"] == [0, 1, 2, 3, 3] and batch["action"][:3] == [0, -1, -2]
    assert batch["learned"] == [True, True, True, False]
    assert batch["reward"][:3] == [0 + 0.5, 1 + 1, 2]
    assert batch["discount"][:3] == [0.25, 0, 0] and batch["ahead"][:3] == [2, 3, 3]


def test_a_stretch_from_the_middle_burns_in_and_bootstraps_at_its_end():
    memory = replay([3, 9])
    batch = {
        k: v[0].tolist() for k, v in sequences(memory, index_of(memory, 105), 4, 1, 2, 0.5).items()
    }
    assert batch["obs"] == [103, 104, 105, 106, 107]
    assert batch["learned"] == [False, True, True, True]
    assert batch["discount"] == [0.25, 0.25, 0.25, 0.5] and batch["ahead"] == [2, 3, 4, 4]


@pytest.mark.parametrize("seed", range(10))
def test_every_step_is_learned_in_its_own_stretch_also_in_a_full_or_restored_replay(seed):
    rng = np.random.default_rng(seed)
    memory, length = replay(rng.integers(1, 30, 2), size=20), int(rng.integers(1, 9))
    restored, indices = ReplayStorage(20), np.arange(len(memory))
    restored.restore(memory.in_pieces() if seed % 2 else memory.state_dict())
    batch, again = (sequences(m, indices, length, length // 4, 3, 0.9) for m in (memory, restored))
    assert all(torch.equal(batch[name], again[name]) for name in batch)
    obs, learned = batch["obs"], batch["learned"]
    assert (obs.diff()[learned] == 1).all()
    assert ((obs[:, :-1] == memory.columns["obs"][indices, None]) & learned).any(1).all()
