"""Stacked frames are stored once, and come back exactly."""

import numpy as np
import pytest
import torch

from agilerl import storage
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.data.replay import ReplayStorage
from support import assert_same

ENVS = 3


def steps(rng, count, depth, axis, end=0.1, glitch=0.0):
    """Batches of transitions. With the chance `glitch`, an older frame changes on the way."""

    def frames(*shape):
        return rng.integers(256, size=(*shape, 36, 36), dtype=np.uint8)

    stacks = frames(ENVS, depth)
    for _ in range(count):
        after = np.concatenate([stacks[:, 1:], frames(ENVS, 1)], 1)
        after[rng.random(ENVS) < glitch, 0, 0, 0] += 1
        done = rng.random(ENVS) < end
        obs, next_obs = (np.ascontiguousarray(np.moveaxis(x, 1, axis)) for x in (stacks, after))
        zeros = np.zeros(ENVS)
        yield {"obs": obs, "action": zeros, "reward": zeros, "next_obs": next_obs, "done": done}
        stacks = np.where(done[:, None, None, None], frames(ENVS, depth), after)


def assert_holds(buffer, added):
    rows = buffer.rows(buffer.indices_since(0))
    for name in ("obs", "next_obs"):
        expected = np.concatenate([step[name] for step in added])[-len(buffer) :]
        assert np.array_equal(rows[name], expected)


def stored_bytes(state):
    if isinstance(state, dict):
        return sum(map(stored_bytes, state.values()))
    return getattr(state, "nbytes", 0)


@pytest.mark.parametrize("seed", range(8))
def test_every_observation_comes_back_as_the_ring_turns_and_through_checkpoints(seed, monkeypatch):
    monkeypatch.setattr("agilerl.data.replay.PIECE_BYTES", 40_000)
    rng = np.random.default_rng(seed)
    size, depth, axis = int(rng.integers(4, 40)), int(rng.integers(2, 6)), (1, -1)[seed % 2]
    buffer, added = ReplayBuffer(size), []
    for number, step in enumerate(steps(rng, 40, depth, axis, glitch=(0, 0.1, 0.9)[seed % 3])):
        buffer.add(step)
        added.append(step)
        assert_holds(buffer, added)
        if number % 9 == 0:
            (twin := ReplayStorage(size)).restore(buffer.in_pieces())
            assert_holds(twin, added)
            state, buffer = storage.loads(storage.dumps(buffer.state_dict())), ReplayBuffer(size)
            buffer.load_state_dict(state)


@pytest.mark.parametrize("axis", [1, -1])
def test_a_frame_takes_its_own_bytes_once(axis):
    buffer = ReplayBuffer(900)
    for step in steps(np.random.default_rng(0), 400, 4, axis, end=0.005):
        buffer.add(step)
    for state in (buffer.state_dict(), buffer.chunk(0, buffer.counter)):
        assert 1 < stored_bytes(state) / (900 * 36 * 36) < 1.2


def test_colour_channels_are_no_stack():
    buffer, rng = ReplayBuffer(50), np.random.default_rng(0)
    added = list(steps(rng, 10, 3, 1, glitch=1))
    for step in added:
        buffer.add(step)
    assert_same(buffer.columns["obs"][:30], torch.tensor(np.concatenate([s["obs"] for s in added])))
