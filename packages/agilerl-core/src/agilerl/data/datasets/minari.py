"""Reads Minari datasets, which keep each episode apart, with its last observation."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl.data.datasets import values as _values
from agilerl.data.datasets.arrays import Stored, reading
from agilerl.data.datasets.dataset import TOO_LARGE, Array, Context, Dataset
from agilerl.data.datasets.masks import masks_among, next_masks
from agilerl.data.datasets.names import match_leaves, named_leaves
from agilerl.data.replay import refuse_beyond_memory
from agilerl.envs.spaces import flatten, raw_dtype
from agilerl.errors import UsageError

_WHAT = "a Minari dataset"


def data_folder(path: Path) -> Path | None:
    """Where the files are, if `path` is a dataset's folder or that place itself."""
    return next((own for own in (path / "data", path) if (own / "metadata.json").is_file()), None)


def locate(name: str) -> Path:
    with reading(_WHAT):
        from minari.storage.datasets_root_dir import get_dataset_path

        root = get_dataset_path()
    if folder := data_folder(root / name):
        return folder
    raise UsageError(
        f"There is no such file, and no Minari dataset of that id in {root}. Nothing is "
        f"downloaded unasked; to fetch it, run: minari download {name}"
    )


def load(folder: Path) -> Any:
    with reading(_WHAT):
        import minari
        from minari.dataset.minari_storage import MinariStorage

        if {"observation_space", "action_space"} - MinariStorage.read_raw_metadata(folder).keys():
            raise UsageError(
                "Its metadata lacks the spaces, so Minari would run the code that it names to find "
                "them. If you trust it, pass the result of `minari.load_dataset` instead."
            )
        return minari.MinariDataset(folder)


def read_episodes(
    source: Any,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    context: Context,
) -> Dataset:
    with reading(_WHAT):
        steps, count, episodes = source.total_steps, len(source), source.iterate_episodes()
    leaves = [*flatten(observation_space).values(), action_space]
    row = sum(math.prod(leaf.shape or ()) * raw_dtype(leaf).itemsize for leaf in leaves)
    # Twice, because the episodes are held while they are joined.
    refuse_beyond_memory(f"Reading {steps:,} steps", 2 * row * (steps + count), TOO_LARGE)

    parts = []
    for _ in range(count):
        with reading(_WHAT):
            episode = next(episodes)
        try:
            parts.append(_checked(episode, observation_space, action_space))
        except UsageError as error:
            raise type(error)(f"Episode {episode.id}: {error}") from None
    if not (parts := [part for part in parts if len(part["reward"])]):
        raise UsageError("It is empty.")

    table = {
        name: np.concatenate([part[name] for part in parts])
        for name in parts[0]
        if all(name in part for part in parts)
    }
    obs = {path: table["obs" + path] for path in flatten(observation_space)}
    lengths = [len(part["reward"]) for part in parts]
    places = np.arange(sum(lengths)) + np.arange(len(parts)).repeat(lengths)
    linked = ~table["ended"]
    linked[np.cumsum(lengths) - 1] = False
    _values.point_out_strays(obs, observation_space)
    masks = None
    if not context.first_format:
        known = np.ones(len(places), bool)
        masks = next_masks(table.get("mask"), places + 1, known, obs, places + 1, action_space)
    return Dataset(
        next_mask=masks,
        obs=(obs, places),
        next_obs=(obs, places + 1),
        action=table["action"],
        reward=table["reward"],
        done=table["done"],
        linked=linked,
        returns=[float(part["reward"].sum(dtype=float)) for part in parts if part["ended"][-1]],
    )


def _checked(
    episode: Any, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
) -> dict[str, Array]:
    obs, action = (
        match_leaves(name, named_leaves(name, getattr(episode, name)), space)
        for name, space in (("observations", observation_space), ("actions", action_space))
    )
    reward, terminated, truncated = (
        Stored(name, getattr(episode, name)) for name in ("rewards", "terminations", "truncations")
    )
    for stored in (*obs.values(), action[""], terminated, truncated):
        if stored.length != (needed := reward.length + (stored in obs.values())):
            raise UsageError(f"`{stored.name}` has {stored.length:,} rows, but needs {needed:,}.")
    done = _values.flags(terminated)
    leaves = _values.observations(obs, observation_space, np.r_[np.zeros_like(done), done[-1:]])
    mask = masks_among(getattr(episode, "infos", None) or {}, action_space, len(done) + 1)
    return {"obs" + path: leaf for path, leaf in leaves.items()} | {
        **({} if mask is None else {"mask": mask[: len(done) + 1]}),
        "action": _values.actions(action[""], action_space),
        "reward": _values.values(reward, _values.REWARD),
        "done": done,
        "ended": done | _values.flags(truncated),
    }
