import numpy as np
import psutil
import pytest
import torch

from agilerl import storage
from agilerl.compat.vector_env import AfterReset
from agilerl.components import (
    MultiStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    Transition,
)
from agilerl.data.priorities import Priorities, importance
from agilerl.data.replay import row_bytes
from support import assert_same, random_batch


def step(obs, reward, done, truncated=None):
    obs = np.array(obs, np.float32)[:, None]
    return Transition(obs, np.zeros(len(obs), int), obs + 1, reward, done, truncated)


def windows(buffer, rows, n_step, gamma=1.0):
    batch = buffer.windows(rows, n_step, gamma)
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
        stored = buffer.columns["obs"][: len(buffer)].int().tolist()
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
    with pytest.raises(ValueError, match="equal shapes"):
        ReplayBuffer(10).add(random_batch() | {"next_obs": {"a": torch.zeros(32, 5)}})


def nested(time, tag=0):
    image = np.full((1, 2, 3, 3), time, np.uint8)
    return {"image": image, "parts": (np.array([tag]), np.full((1, 2), time / 2))}


def test_nested_observations_come_back_nested_and_lengthen_by_flat_names():
    buffer = ReplayBuffer(10, seed=0)
    for time, tag in enumerate([0, 0, 1]):  # one leaf alone shows that the third step is apart
        buffer.add(Transition(nested(time, tag), [0], nested(time + 1, tag), [10**time], [False]))
    sample = buffer.sample(30).to("cpu")
    times, after = sample["obs"]["image"][:, 0, 0, 0].long(), sample["next_obs"]
    assert (after["image"].dtype, after["image"].shape) == (torch.uint8, (30, 2, 3, 3))
    assert isinstance(after["parts"], tuple)
    assert torch.equal(after["parts"][0], (times == 2).long()[:, None])
    assert torch.equal(after["parts"][1], (times[:, None].expand(30, 2) + 1) / 2)
    longer = sample.lengthened(3, 0.5)
    leaves = {'next_obs["image"]', 'next_obs["parts", 0]', 'next_obs["parts", 1]'}
    assert longer.keys() == {"reward", "discount", *leaves}
    assert torch.equal(longer["reward"], torch.tensor([6.0, 10, 100])[times])
    after["image"] += 1
    with pytest.warns(UserWarning, match="image.*was changed"):
        assert sample.lengthened(3, 0.5) == {}


def test_each_leaf_may_carry_where_its_episode_ended():
    def after(reached):
        return AfterReset.of(np.zeros((1, 2)), np.full((1, 2), reached), np.array([True]))

    buffer = ReplayBuffer(1, seed=0)
    buffer.add(Transition((np.ones((1, 2)),) * 2, [0], (after(7.0), after(8.0)), [1], [False]))
    assert [leaf.tolist() for leaf in buffer.sample(1)["next_obs"]] == [[[7, 7]], [[8, 8]]]
    assert buffer.state_dict()["open"].tolist() == [-1]


def test_one_nested_step_gains_a_batch_axis():
    buffer = ReplayBuffer(1, seed=0)
    buffer.add(Transition((14, {"ace": 0}), 1, (21, {"ace": 1}), 0.5, True).unsqueeze(0))
    assert_same(buffer.sample(1)["next_obs"], (torch.tensor([[21]]), {"ace": torch.tensor([[1]])}))


def test_only_rows_without_a_successor_keep_their_next_observation():
    buffer = ReplayBuffer(20)
    for time in range(203):
        buffer.add(step([time], [1], [time % 10 == 9]))
    state = buffer.state_dict()
    assert "next_obs" not in state["columns"]
    assert sorted(state["ends"]["next_obs"].tolist()) == [190, 200, 203]
    assert len(buffer._links.pool["next_obs"]) == 4


@pytest.mark.parametrize("capacity", [1, 5, 30])
def test_rows_linked_within_one_call_survive_wrapping_dropping_and_reloading(capacity):
    rng, buffer, time = np.random.default_rng(capacity), ReplayBuffer(capacity), 0
    tail, log = -1, []
    for count in rng.integers(1, 12, size=40):
        done, lost = rng.random((2, count)) < 0.2
        times = time + np.arange(count)
        rows = dict(step(times, np.where(lost, np.nan, 1), done))
        rows["next_obs"] += torch.tensor(done)[:, None] / 2
        previous = np.r_[tail, np.where(done, -1, buffer.counter + np.arange(count))[:-1]]
        numbers = buffer.append(rows, previous)
        tail, time = -1 if done[-1] else numbers[-1], time + count
        log += zip(times[~lost], (times + 1 + done / 2)[~lost], strict=True)
        stored = buffer.rows(np.arange(len(buffer)))
        pairs = zip(stored["obs"].tolist(), stored["next_obs"].tolist(), strict=True)
        assert sorted(pairs) == log[-capacity:]
        if count % 3 == 0:
            buffer.load_state_dict(buffer.state_dict())


def test_a_mask_that_appears_later_allows_everything_elsewhere():
    buffer = ReplayBuffer(5)
    for time, extra in enumerate([{}, {"next_action_mask": [[0, 1]]}, {}]):
        buffer.add({**step([time], [1], [False]), **extra})
    assert buffer.rows(np.arange(3))["next_action_mask"].tolist() == [[1, 1], [0, 1], [1, 1]]


def test_memory_is_checked_at_once_and_touched_only_as_it_fills():
    image = np.zeros((2, 4, 50, 50), np.uint8)
    example = {"obs": image, "next_obs": image, "action": np.zeros(2, np.int64)}
    example |= {"reward": np.zeros(2), "done": np.zeros(2, bool)}
    example = {name: torch.from_numpy(value) for name, value in example.items()}
    assert row_bytes(example) == 10_000 + 8 + 4 + 4 + 12
    with pytest.raises(ValueError, match=r"1,000,000,000 transitions needs 2,528\.0 GB"):
        ReplayBuffer(10**9).fit(example)
    before, buffer = psutil.Process().memory_info().rss, ReplayBuffer(50_000)
    buffer.fit(example)
    column = buffer.columns["obs"]
    buffer.fit(example)
    assert len(buffer) == 0
    buffer.add(example)
    assert buffer.columns["obs"] is column
    assert psutil.Process().memory_info().rss - before < 100e6


def priorities(*values, capacity=7):
    tree = Priorities(len(values), capacity)
    tree.add(np.arange(len(values[0])))
    tree.update(*np.indices(np.shape(values)).reshape(2, -1), np.ravel(values))
    return tree


def test_each_learner_draws_by_its_own_priorities():
    tree = priorities([1, 2, 5], [6, 1, 1])
    rows, chances = tree.draw(np.tile([0, 0.124, 0.125, 0.374, 0.375, 0.8, 0.9], (2, 1, 1)))
    assert rows.tolist() == [[[0, 0, 1, 1, 2, 2, 2]], [[0, 0, 0, 0, 0, 1, 2]]]
    assert (chances * 8).tolist() == [[[1, 1, 2, 2, 5, 5, 5]], [[6, 6, 6, 6, 6, 1, 1]]]
    tree.add([3, 0])
    assert tree.state_dict()["values"].tolist() == [[5, 2, 5, 5], [6, 1, 1, 6]]


def test_the_last_duplicate_wins_and_values_that_are_not_finite_change_nothing():
    tree = priorities([1, 1], [1, 1])
    tree.update([0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 5], [9, 3, np.nan, np.inf, -np.inf, 4])
    assert_same(
        tree.state_dict(), {"values": np.array([[3.0, 1], [1, 1]]), "largest": np.r_[3.0, 1]}
    )
    assert tree.draw([[0.5], [0.5]])[1].tolist() == [[0.75], [0.5]]


@pytest.mark.parametrize("filled", [1, 3, 5, 77])
def test_no_rounding_reaches_an_unfilled_row(filled):
    values = 10 ** np.random.default_rng(filled).uniform(-9, 9, (50, filled))
    values[0] = 0
    rows, chances = priorities(*values, capacity=300).draw(np.tile([0, 1 - 2**-53, 1], (50, 1)))
    assert rows.max() == filled - 1
    assert (chances > 0).all()


@pytest.mark.parametrize("parents", [[1, 0, 0], [2, 2], [0, 1, 2, 1]])
def test_heirs_are_copies_with_their_own_priorities(parents):
    values, uniforms = np.array([[1, 2, 5], [6, 1, 1], [2, 3, 3]]), np.linspace(0, 0.99, 20)
    tree, expected = priorities(*values), priorities(*values[parents])
    tree.inherit(parents)
    for own in (tree, expected):
        own.update([1], [2], [0.5])
        own.add([3])
    assert_same(*(own.draw(np.tile(uniforms, (len(parents), 1))) for own in (tree, expected)))


@pytest.mark.parametrize("capacity", [1, 2, 1000])
def test_priorities_match_a_cumulative_sum_and_resume_bit_for_bit(capacity):
    rng, tree, restored = np.random.default_rng(0), Priorities(3, capacity), Priorities(3, capacity)
    for time in range(0, 1500, 50):
        tree.add(np.arange(time, time + 50) % capacity)
        filled = min(time + 50, capacity)
        tree.update(rng.integers(3, size=9), rng.integers(filled, size=9), rng.random(9) * 3)
        state, uniforms = tree.state_dict(), rng.random((3, 2, 8))
        assert state["values"].shape == (3, filled)
        restored.load_state_dict(state)
        assert_same(tree.draw(uniforms), restored.draw(uniforms))
        for values, own, rows in zip(
            state["values"], uniforms, tree.draw(uniforms)[0], strict=True
        ):
            assert (values.cumsum().searchsorted(own * values.sum()) == rows).all()


def test_importance_weights():
    weights = importance([[0.1, 0.4], [0.2, 0.05]], np.array([[0.5], [1]]))
    assert (weights.dtype, weights.tolist()) == (np.float32, [[1, 0.5], [0.25, 1]])


def prioritised(seed=0):
    buffer = PrioritizedReplayBuffer(6, alpha=0.5, seed=seed)
    for time in range(3):
        buffer.add(step([time], [10**time], [False]))
    buffer.update_priorities(torch.tensor([[0], [1], [2]]), np.array([1, 4, 25]))
    return buffer


def test_each_prioritised_sample_has_its_own_weight_and_can_be_lengthened():
    sample = prioritised().sample(8, beta=1)
    assert sample["idxs"].tolist() == sample["obs"].tolist() == [[0]] + [[1]] * 2 + [[2]] * 5
    assert_same(sample["weights"], torch.tensor([[1]] + [[0.5]] * 2 + [[0.2]] * 5))
    assert sample.lengthened(2, 1.0)["reward"].tolist() == [11] + [110] * 2 + [100] * 5


def test_a_saved_prioritised_buffer_goes_on_the_same(tmp_path):
    buffers = prioritised(), PrioritizedReplayBuffer(6, alpha=0.5)
    buffers[0].sample(2)
    storage.save(tmp_path / "saved", "buffer", buffers[0].state_dict())
    state = storage.read(tmp_path / "saved", "buffer")
    buffers[1].load_state_dict(state)
    for buffer in buffers:
        buffer.append(dict(step([3, 9], [1, np.nan], [False, False])), np.array([2, -1]))
        assert buffer.state_dict()["priorities"]["values"].tolist() == [[1, 2, 5, 5]]
    assert_same(*(buffer.sample(9) for buffer in buffers))
    with pytest.raises(ValueError, match=r"alpha was 0\.5"):
        PrioritizedReplayBuffer(6).load_state_dict(state)


@pytest.mark.parametrize(
    ("idxs", "values", "message"),
    [
        ([3], [1], "from 0 to 2"),
        ([0.5], [1], "whole numbers"),
        ([0, 1], [1], "2 idxs, but 1"),
        ([0], [np.nan], "finite"),
        ([0], [-1], "not negative"),
        ([0, 1], np.ones((2, 2)), r"\(B, 1\)"),
        (None, [1], "idxs"),
    ],
)
def test_bad_priorities(idxs, values, message):
    with pytest.raises(ValueError, match=message):
        prioritised().update_priorities(idxs, values)


def test_n_step_samples_pair_with_a_one_step_buffer():
    longer, memory = MultiStepReplayBuffer(5, 3, 0.5, seed=0), PrioritizedReplayBuffer(5, seed=0)
    for buffer in (longer, memory):
        with pytest.raises(ValueError, match="empty"):
            buffer.sample(1)
    for time, reward in enumerate([1, 2, 4, 8, 16, 32]):
        memory.add(longer.add(step([time], [reward], [time == 4])))
    single = memory.sample(5)
    batch = longer.sample_from_indices(single["idxs"])
    assert type(batch) is type(longer.sample(2)) is dict
    assert torch.equal(batch["obs"], single["obs"])
    assert {name: value[:, 0].tolist() for name, value in batch.items()} == {
        "obs": [5, 1, 2, 3, 4],
        "action": [0] * 5,
        "reward": [32, 6, 12, 16, 16],
        "next_obs": [6, 4, 5, 5, 5],
        "done": [0, 0, 1, 1, 1],
        "discount": [0.5, 0.125, 0, 0, 0],
    }
