"""Episodes' ends, masks and spare values, as datasets have them."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from agilerl.components import ReplayBuffer
from agilerl.data.datasets import Context, read_dataset
from agilerl.errors import UsageError

LINE, TWO = spaces.Box(0, 999, (1,)), spaces.Discrete(2)


def steps(lengths, **more):
    """Episode k counts up from 100 k, and every reward is 1."""
    seen = np.concatenate([100 * k + np.arange(length) for k, length in enumerate(lengths)])
    rows = {"obs": seen, "actions": seen % 2, "rewards": seen * 0 + 1, "terminals": seen * 0}
    return {name: value for name, value in (rows | more).items() if value is not None}


def stored(source, space=LINE, **context):
    dataset = read_dataset(source, space, TWO, Context(**context))
    dataset.fill(memory := ReplayBuffer(len(dataset)))
    return memory.windows(torch.arange(len(dataset)), torch.tensor(1), torch.tensor(1.0))


def moves(source, **context):
    """Each as (obs, next_obs), or (obs, None) if it terminated."""
    rows = stored(source, **context)
    columns = (rows[name].ravel().int().tolist() for name in ("obs", "next_obs", "discount"))
    return [(obs, after if on else None) for obs, after, on in zip(*columns, strict=True)]


def markers(lengths):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    time = np.concatenate([np.arange(length) for length in lengths])
    last, ends = np.r_[time[1:] == 0, True], np.cumsum(lengths)
    return [
        *({name: last} for name in ("episode_terminals", "Episode Ends", "is_last", "timed_out")),
        *({name: time == 0} for name in ("episode_starts", "isFirst")),
        *({name: 7 - ids} for name in ("episode", "eps_id", "meta/trajectory_id")),
        *({name: time + 1} for name in ("timestep", "frame_index")),
        {"infos": {"TimeLimit.truncated": last}},
        {"episode_id": [f"run {number}" for number in ids]},
        {"episode_ends": ends},
        {"episode_ends": ends - 1},
        {"episode_starts": ends - lengths},
        {"episode_lengths": lengths},
        {"ep_lens": lengths},
        {"rollout_id": ids},
        {"elapsed_steps": time},
        {"episode_boundaries": np.r_[0, ends]},
        {"traj_start_rows": ends - lengths},
    ]


@pytest.mark.parametrize("seed", range(4))
def test_every_marker_gives_the_steps_within_episodes_and_no_other(seed, caplog):
    lengths = np.random.default_rng(seed).permutation([1, 2, 3 + seed, 5, 6])
    wanted = [(100 * k + t, 100 * k + t + 1) for k, n in enumerate(lengths) for t in range(n - 1)]
    for marker in markers(lengths):
        assert moves(steps(lengths, **marker)) == wanted, marker
    assert not caplog.text


def test_text_ids_in_a_file(tmp_path):
    np.savez(tmp_path / "a.npz", **steps([2, 2], episode_id=["b", "b", "a", "a"]))
    assert moves(tmp_path / "a.npz") == [(0, 1), (100, 101)]


@pytest.mark.parametrize(
    "flags",
    [
        {"is_last": [0, 0, 1, 0, 1], "is_terminal": [0, 0, 1, 0, 0], "is_first": [1, 0, 0, 1, 0]},
        {"step_type": [0, 1, 2, 0, 2], "discount": [1, 0, 1, 1, 1]},
    ],
)
def test_a_last_row_without_a_reward_only_shows_where_the_episode_ended(flags):
    data = steps([3, 2], terminals=None, rewards=[1, 5, 0, 1, 0], **flags)
    data["obs"] = np.array([0, 1, np.nan, 100, 101])
    assert moves(data) == [(0, 1), (1, None), (100, 101)]
    assert stored(data)["reward"].tolist() == [1, 5, 1]


@pytest.mark.parametrize(
    "flags",
    [
        {"is_last": [0, 1, 0, 1], "is_terminal": [0, 1, 0, 0]},
        {"episode_ends": [0, 1, 0, 1], "truncated": [0, 0, 0, 1]},
        {"not_done": [1, 0, 1, 1]},
    ],
)
def test_a_last_row_with_a_reward_is_a_step(flags):
    assert moves(steps([2, 2], terminals=None, **flags)) == [(0, 1), (1, None), (100, 101)]


LATE = {"actions": [0, 1, 1] * 3, "rewards": [0, 1, 1] * 3, "is_last": [0, 0, 1] * 3}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"game_done": [0, 0, 1] * 3}, "`game_done` seems to mark"),
        ({"session": [4] * 3 + [5] * 3 + [9] * 3}, "`session` seems to mark"),
        ({"game_clock": [0, 1, 2] * 3}, "`game_clock` seems to mark"),
        ({"envReset": [1, 0, 0] * 3}, "`envReset` seems to mark"),
        ({"episode_counter": np.arange(9) // 3}, "`episode_counter` seems to mark"),
        ({"terminals": None, "episode_starts": [1, 0, 0] * 3}, "`episode_starts` says where"),
        ({"episode_id": [0, 1, 2] * 3}, "Sort the rows by episode"),
        ({"episode_ends": [3, 6]}, "list all such rows"),
        (LATE, "reward that came with its observation"),
    ],
)
def test_what_may_mark_ends_but_cannot_be_read_is_refused(more, message):
    with pytest.raises(UsageError, match=message):
        moves(steps([3, 3, 3], **more))


def test_other_columns_are_pointed_out_only_if_they_could_be_further_ends(caplog):
    cut, rng = np.arange(40) % 20 == 19, np.random.default_rng(0)
    harmless = {"game_done": cut, "last_action": rng.integers(2, size=40), "step": rng.random(40)}
    assert len(moves(steps([20, 20], timeouts=cut, **harmless))) == 38 and not caplog.text
    moves(steps([20, 20], over=cut))
    assert "`over` is not read" in caplog.text


def test_the_tasks_time_limit_ends_what_no_flag_does(caplog):
    data = steps([3, 2, 3], terminals=np.arange(8) == 4)
    assert moves(data, time_limit=3)[:4] == [(0, 1), (1, 2), (100, 101), (101, None)]
    assert "runs past the task's time limit" in caplog.text
    assert (2, 100) in moves(data | {"timeouts": np.zeros(8)}, time_limit=3)
    moves(steps([3, 2], terminals=None, dones=[0, 0, 1, 0, 1]), time_limit=3)
    assert "ends 1 episodes just at" in caplog.text


def test_a_run_of_the_first_format_keeps_its_data():
    data = steps([2, 2], episode_terminals=[0, 1, 0, 1])
    assert moves(data, first_format=True, time_limit=2) == [(0, 1), (1, 100), (100, 101)]


def test_nan_is_taken_only_after_a_termination():
    data = steps([2], terminals=[0, 1], next_obs=[1, np.nan])
    assert moves(data) == moves(steps([2], terminals=[0, 1], obs=[0, 1, np.inf]))
    with pytest.raises(UsageError, match="Row 1 of `next_obs` holds nan"):
        moves(data | {"terminals": [0, 0]})


def test_masks_reach_the_targets():
    masks = np.array([[1, 1], [0, 1], [1, 0], [1, 1]])
    assert stored(steps([4], action_masks=masks))["next_action_mask"].tolist() == masks[1:].tolist()
    space = spaces.Dict(place=LINE, action_mask=spaces.MultiBinary(2))
    data = steps([4], obs={"place": np.arange(4), "action_mask": masks})
    assert stored(data, space)["next_action_mask"].tolist() == masks[1:].tolist()


def test_observations_in_other_units_are_pointed_out(caplog):
    stored(steps([4], obs=[0, 0.5, 1.2, 1]), spaces.Box(0, 1, (1,)))
    assert not caplog.text
    stored(steps([4], obs=[0, 128, 255, 30]), spaces.Box(0, 1, (1,)))
    assert "75% of the dataset's rows" in caplog.text


def test_a_signal_that_float32_would_lose_is_refused():
    space, signal = spaces.Box(-np.inf, np.inf, (1,), np.float64), np.linspace(0, 2, 100)
    stored(steps([100], obs=500 + signal), space)
    with pytest.raises(UsageError, match="float32"):
        stored(steps([100], obs=3e8 + signal), space)


def test_marks_in_a_csv_file(tmp_path):
    rows = ["Episode,obs,action,reward,done", "b,0,1,1,no", "b,1,0,1,no", "a,100,1,1,no"]
    (tmp_path / "log.csv").write_text("\n".join([*rows, "a,101,0,1,yes"]))
    assert moves(tmp_path / "log.csv") == [(0, 1), (100, 101), (101, None)]
