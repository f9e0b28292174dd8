"""Tells the kinds of source apart, and opens them."""

import contextlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium import spaces
from numpy.lib.npyio import NpzFile

from agilerl.data.datasets import minari as _minari
from agilerl.data.datasets.arrays import members, reading
from agilerl.data.datasets.dataset import Context, Dataset
from agilerl.data.datasets.table import read_table
from agilerl.data.datasets.values import refuse_unsupported
from agilerl.data.datasets.written import WrittenSteps
from agilerl.data.tables.table import TABLE_SUFFIXES
from agilerl.data.tables.text import suffix_of
from agilerl.errors import UsageError

_KINDS = (
    "a Minari dataset (its id or folder), a .h5, .hdf5 or .npz file, a .csv, .tsv or .xlsx table, "
    "or a mapping of arrays"
)


def read_dataset(
    source: Any,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    context: Context | None = None,
) -> Dataset:
    """Read and check all of `source`. A file that the caller opened is left open."""
    refuse_unsupported(observation_space, action_space)
    context = context or Context()
    named = isinstance(source, str | os.PathLike)
    try:
        with contextlib.ExitStack() as files:
            data = _open(source, files) if named else source
            if isinstance(data, NpzFile):  # its own lookup reads a whole array, perhaps a pickle
                if data.zip is None:
                    raise UsageError("The npz file is closed.")
                data = members(data.zip)
            if isinstance(data, Mapping):
                if hasattr(data, "id") and not data:  # how h5py says so
                    raise UsageError("The HDF5 file is closed.")
                return read_table(data, observation_space, action_space, context)
            if hasattr(data, "iterate_episodes"):
                return _minari.read_episodes(data, observation_space, action_space, context)
            raise UsageError(f"Expected {_KINDS}, not a {type(source).__name__}.")
    except UsageError as error:
        raise type(error)(f"Dataset {source}: {error}" if named else f"Dataset: {error}") from None


def _open(source: str | os.PathLike[str], files: contextlib.ExitStack) -> Any:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if folder := _minari.data_folder(path):
        return _minari.load(folder)
    if path.is_file() and suffix == ".npz":
        with reading("an npz file"):
            return members(files.enter_context(zipfile.ZipFile(path)))
    if path.is_file() and suffix in (".h5", ".hdf5"):
        with reading("an HDF5 file"):
            import h5py

            return files.enter_context(h5py.File(path, "r"))
    if path.is_file() and suffix_of(path.name) in TABLE_SUFFIXES:
        return WrittenSteps(path)
    if isinstance(source, str) and not (suffix or path.is_absolute() or path.exists()):
        return _minari.load(_minari.locate(source))
    raise UsageError(f"Expected {_KINDS}." if path.exists() else "There is no such file or folder.")
