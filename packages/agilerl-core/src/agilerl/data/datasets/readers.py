"""Opens a dataset, and reads it as a table of steps or as Minari's episodes."""

import contextlib
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.lib.npyio import NpzFile

from agilerl.data.datasets.arrays import (
    REWARD,
    LazyArray,
    npz_members,
    read_actions,
    read_flags,
    read_observations,
    read_values,
    reading,
    refuse_unsupported,
    warn_out_of_bounds,
)
from agilerl.data.datasets.dataset import TOO_LARGE, Context, Dataset
from agilerl.data.datasets.episodes import find_ends, read_marks
from agilerl.data.datasets.fields import (
    NamedArrays,
    find_fields,
    find_masks,
    match_leaves,
    named_leaves,
    next_masks,
)
from agilerl.data.datasets.inference import Spaces, infer_spaces, stated_actions
from agilerl.data.datasets.logged import LoggedSteps
from agilerl.data.replay import refuse_beyond_memory
from agilerl.data.tables import TABLE_SUFFIXES, suffix_of
from agilerl.envs.spaces import Array, flatten, raw_dtype
from agilerl.errors import NotFoundError, UsageError

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_MINARI = "a Minari dataset"
_KINDS = (
    "a Minari dataset (its id or folder), a .h5, .hdf5 or .npz file, a .csv, .tsv or .xlsx table, "
    "or a mapping of arrays"
)


def read_dataset(
    source: object,
    observation_space: spaces.Space[object],
    action_space: spaces.Space[object],
    context: Context | None = None,
) -> Dataset:
    """Read and check all of `source`. A file that the caller opened is left open."""
    refuse_unsupported(observation_space, action_space)
    context = context or Context()
    with _opened(source) as data:
        read = _read_steps if isinstance(data, Mapping) else _read_episodes
        return read(data, observation_space, action_space, context)


def spaces_of(source: object, box_actions: bool = False, actions: object = None) -> Spaces:
    """Those that Minari records or the arrays suggest, but for any `actions` that are stated."""
    with _opened(source) as data:
        if isinstance(data, Mapping):
            found = infer_spaces(find_fields(data)[0], box_actions)
        else:
            found = Spaces(data.observation_space, data.action_space)
    if actions is None:
        return found
    return Spaces(found.observation_space, stated_actions(actions, found.action_space))


@contextlib.contextmanager
def _opened(source: object) -> Iterator[Any]:
    """A mapping of arrays, or Minari's dataset. Errors within name the source."""
    named = isinstance(source, str | os.PathLike)
    try:
        with contextlib.ExitStack() as files:
            data = _open(source, files) if isinstance(source, str | os.PathLike) else source
            if isinstance(data, NpzFile):  # its own lookup reads a whole array, perhaps a pickle
                if data.zip is None:
                    raise UsageError("The npz file is closed.")
                data = npz_members(data.zip)
            if isinstance(data, Mapping):
                if hasattr(data, "id") and not data:  # how h5py says so
                    raise UsageError("The HDF5 file is closed.")
            elif not hasattr(data, "iterate_episodes"):
                raise UsageError(f"Expected {_KINDS}, not a {type(source).__name__}.")
            yield data
    except UsageError as error:
        raise type(error)(f"Dataset {source}: {error}" if named else f"Dataset: {error}") from None


def _open(source: str | os.PathLike[str], files: contextlib.ExitStack) -> object:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if folder := _minari_folder(path):
        return _load_minari(folder)
    if path.is_file() and suffix == ".npz":
        with reading("an npz file"):
            return npz_members(files.enter_context(zipfile.ZipFile(path)))
    if path.is_file() and suffix in (".h5", ".hdf5"):
        with reading("an HDF5 file"):
            import h5py

            return files.enter_context(h5py.File(path, "r"))
    if path.is_file() and suffix_of(path.name) in TABLE_SUFFIXES:
        return LoggedSteps(path)
    if isinstance(source, str) and not (suffix or path.is_absolute() or path.exists()):
        return _load_minari(_locate_minari(source))
    if not path.exists():
        raise NotFoundError("There is no such file or folder.")
    raise UsageError(f"Expected {_KINDS}.")


# A table of steps, in which episodes follow each other and flags mark their ends


def _read_steps(
    source: NamedArrays,
    observation_space: spaces.Space[object],
    action_space: spaces.Space[object],
    context: Context,
) -> Dataset:
    fields, others = find_fields(source)
    arrays = _lazy_arrays(fields, observation_space, action_space)
    reward = read_values(arrays["rewards"][""], REWARD)
    action = read_actions(arrays["actions"][""], action_space)
    flagged = {k: v[""] for k, v in arrays.items() if k in ("terminals", "timeouts", "dones")}
    others, limit = ({}, None) if context.first_format else (others, context.time_limit)
    marks = read_marks(flagged, others, len(reward))
    has_next_obs = "next_observations" in arrays
    done, ended, closing = find_ends(marks, action, reward, has_next_obs, limit)
    count, rows = len(done), np.arange(len(done))
    # Nothing reads the observation that follows a termination.
    unused = np.r_[False, done] & np.r_[closing, True]
    obs = next_obs = read_observations(arrays["observations"], observation_space, unused)
    warn_out_of_bounds(obs, observation_space)

    continues = ~ended & (rows < count - 1)
    if has_next_obs:
        next_obs = read_observations(arrays["next_observations"], observation_space, done)
        for path, leaf in obs.items():  # an end without a flag, or rows in another order
            same = next_obs[path][:-1] == leaf[1:count]
            continues[:-1] &= same.all(axis=tuple(range(1, leaf.ndim)))
        kept, after = np.ones(count, bool), rows
    else:
        known = continues.copy()
        known[-1] = len(next(iter(obs.values()))) > count
        # A terminal row's next_obs has no value, so its own observation stands in.
        kept, after = (known | done) & ~closing, rows + known
    if not kept.any():
        raise UsageError(
            "No row has a known next observation. Add `next_observations`, or one more row of "
            "`observations`."
        )
    masks = None
    if not context.first_format:
        # A mask belongs to its row's observation, so the next row holds that of next_obs.
        given = find_masks(others, action_space, count)
        masks = next_masks(
            given, rows[kept] + 1, continues[kept], next_obs, after[kept], action_space
        )
    return Dataset(
        next_mask=masks,
        obs=(obs, rows[kept]),
        next_obs=(next_obs, after[kept]),
        action=action[kept],
        reward=reward[kept],
        done=done[kept],
        linked=(continues & np.r_[kept[1:], False])[kept],
        returns=_returns(reward, ended, continues),
    )


def _lazy_arrays(
    fields: Mapping[str, NamedArrays],
    observation_space: spaces.Space[object],
    action_space: spaces.Space[object],
) -> dict[str, dict[str, LazyArray]]:
    """The arrays by field and path, once their lengths agree and they are sure to fit."""
    nested = dict.fromkeys(("observations", "next_observations"), observation_space)
    arrays, size = {}, 0
    for field, given in fields.items():
        space = (nested | {"actions": action_space}).get(field, REWARD)
        arrays[field] = match_leaves(field, given, space)
        size += sum(
            arrays[field][path].bytes_as(raw_dtype(v)) for path, v in flatten(space).items()
        )

    action, first = arrays["actions"][""], next(iter(arrays["observations"].values()))
    for field, leaves in arrays.items():
        longer = field == "observations" and first.length == action.length + 1
        for leaf in leaves.values():
            if leaf.length != (other := first if longer else action).length:
                raise UsageError(
                    f"`{leaf.name}` has {leaf.length:,} rows, but `{other.name}` has "
                    f"{other.length:,}. Every field needs one for each step; only the "
                    "observations may have one more."
                )
    if not action.length:
        raise UsageError("It is empty.")
    refuse_beyond_memory(f"Reading {action.length:,} steps", size, TOO_LARGE)
    return arrays


def _returns(reward: Array, ended: Array, continues: Array) -> list[float]:
    """After a break without a flag, the next row may lie in the middle of an episode."""
    lasts = (~continues).nonzero()[0]
    totals = np.add.reduceat(reward.astype(float), np.r_[0, lasts[:-1] + 1])
    return totals[ended[lasts] & np.r_[True, ended[lasts[:-1]]]].tolist()


# Minari, which keeps each episode apart, with its last observation


def _minari_folder(path: Path) -> Path | None:
    """The folder with the files, if `path` is a Minari dataset's folder or its `data`."""
    return next((sub for sub in (path / "data", path) if (sub / "metadata.json").is_file()), None)


def _locate_minari(name: str) -> Path:
    with reading(_MINARI):
        from minari.storage.datasets_root_dir import get_dataset_path

        root = get_dataset_path()
    if folder := _minari_folder(root / name):
        return folder
    raise NotFoundError(
        f"There is no such file, and no Minari dataset of that id in {root}. Nothing is "
        f"downloaded unasked; to fetch it, run: minari download {name}"
    )


def _load_minari(folder: Path) -> "MinariDataset":
    with reading(_MINARI):
        import minari
        from minari.dataset.minari_storage import MinariStorage

        if {"observation_space", "action_space"} - MinariStorage.read_raw_metadata(folder).keys():
            raise UsageError(
                "Its metadata lacks the spaces, so Minari would run the code that it names to find "
                "them. If you trust it, pass the result of `minari.load_dataset` instead."
            )
        return minari.MinariDataset(folder)


def _read_episodes(
    source: "MinariDataset",
    observation_space: spaces.Space[object],
    action_space: spaces.Space[object],
    context: Context,
) -> Dataset:
    with reading(_MINARI):
        steps, count, episodes = source.total_steps, len(source), source.iterate_episodes()
    leaves = [*flatten(observation_space).values(), action_space]
    row = sum(math.prod(leaf.shape or ()) * raw_dtype(leaf).itemsize for leaf in leaves)
    # Twice, because the episodes are held while they are joined.
    refuse_beyond_memory(f"Reading {steps:,} steps", 2 * row * (steps + count), TOO_LARGE)

    parts = []
    for _ in range(count):
        with reading(_MINARI):
            episode = next(episodes)
        try:
            parts.append(_read_episode(episode, observation_space, action_space))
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
    indices = np.arange(sum(lengths)) + np.arange(len(parts)).repeat(lengths)
    linked = ~table["ended"]
    linked[np.cumsum(lengths) - 1] = False
    warn_out_of_bounds(obs, observation_space)
    masks = None
    if not context.first_format:
        known = np.ones(len(indices), bool)
        masks = next_masks(table.get("mask"), indices + 1, known, obs, indices + 1, action_space)
    return Dataset(
        next_mask=masks,
        obs=(obs, indices),
        next_obs=(obs, indices + 1),
        action=table["action"],
        reward=table["reward"],
        done=table["done"],
        linked=linked,
        returns=[float(part["reward"].sum(dtype=float)) for part in parts if part["ended"][-1]],
    )


def _read_episode(
    episode: "EpisodeData",
    observation_space: spaces.Space[object],
    action_space: spaces.Space[object],
) -> dict[str, Array]:
    obs, action = (
        match_leaves(name, named_leaves(name, getattr(episode, name)), space)
        for name, space in (("observations", observation_space), ("actions", action_space))
    )
    reward, terminated, truncated = (
        LazyArray(name, getattr(episode, name))
        for name in ("rewards", "terminations", "truncations")
    )
    for array in (*obs.values(), action[""], terminated, truncated):
        if array.length != (needed := reward.length + (array in obs.values())):
            raise UsageError(f"`{array.name}` has {array.length:,} rows, but needs {needed:,}.")
    done = read_flags(terminated)
    leaves = read_observations(obs, observation_space, np.r_[np.zeros_like(done), done[-1:]])
    mask = find_masks(getattr(episode, "infos", None) or {}, action_space, len(done) + 1)
    return {"obs" + path: leaf for path, leaf in leaves.items()} | {
        **({} if mask is None else {"mask": mask[: len(done) + 1]}),
        "action": read_actions(action[""], action_space),
        "reward": read_values(reward, REWARD),
        "done": done,
        "ended": done | read_flags(truncated),
    }
