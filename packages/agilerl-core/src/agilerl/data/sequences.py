"""Stretches of a replay's episodes, from which a recurrent agent learns."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from agilerl.data.replay import Indices, ReplayStorage, Table
from agilerl.envs.spaces import field_of, leaves_of


def sequences(
    memory: ReplayStorage,
    indices: Indices,
    length: int,
    burn_in: int,
    n_step: ArrayLike,
    gamma: ArrayLike,
) -> Table:
    """The fields of a `SequenceBatch`: up to `length` steps around each of `indices`.

    `n_step` and `gamma` broadcast with those. The first `burn_in` steps only fill the memory,
    unless the stretch begins with its episode.
    """
    rows, count = _stretches(memory, indices, length, burn_in)
    steps, time = memory.rows(rows), np.arange(length)
    is_cut = memory.predecessors(rows[..., :1]) >= 0
    learned = (time < count[..., None]) & (time >= burn_in * is_cut)

    rewards, done = (memory.columns[name].numpy().take(rows) for name in ("reward", "done"))
    gamma = np.asarray(gamma, np.float32)[..., None]
    ahead = np.minimum(time + np.asarray(n_step)[..., None], count[..., None])
    reward, discount = np.zeros(rows.shape, np.float32), np.ones(rows.shape, np.float32)
    for offset in range(min(np.max(n_step), length)):
        counts = time + offset < ahead
        reward += discount * counts * np.roll(rewards, -offset, -1)
        discount = np.where(counts, discount * gamma * (1 - np.roll(done, -offset, -1)), discount)

    table = {name: value for name, value in steps.items() if field_of(name) == "action"}
    for path, first in leaves_of(steps, "obs").items():
        both = first.narrow(indices.ndim, 0, 1), steps[f"next_obs{path}"]
        table[f"obs{path}"] = torch.cat(both, indices.ndim)
    more = {"reward": reward, "discount": discount, "ahead": ahead, "learned": learned}
    return table | {name: torch.from_numpy(value) for name, value in more.items()}


def _stretches(
    memory: ReplayStorage, indices: Indices, length: int, burn_in: int
) -> tuple[Indices, Indices]:
    """[..., length] rows, of which the last repeats as padding, and how many are real.

    Each index is in the middle of the part that is learned, unless the episode ends sooner.
    """
    last, after = indices, (length - burn_in - 1) // 2
    for _ in range(after):
        last = _moved(last, memory.successors(last))
    first = last
    for _ in range(length - 1):
        first = _moved(first, memory.predecessors(first))
    rows, count = [first], np.ones(indices.shape, np.int64)
    for _ in range(length - 1):
        following = memory.successors(rows[-1])
        rows.append(_moved(rows[-1], following))
        count += following >= 0
    return np.stack(rows, -1), count


def _moved(rows: Indices, neighbours: Indices) -> Indices:
    return np.where(neighbours < 0, rows, neighbours)
