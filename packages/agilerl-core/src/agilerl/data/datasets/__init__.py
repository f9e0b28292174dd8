"""Recorded transitions, from Minari, HDF5, npz, tables or arrays, for offline training."""

from agilerl.data.datasets.dataset import Context, Dataset
from agilerl.data.datasets.readers import read_dataset, spaces_of

__all__ = ["Context", "Dataset", "read_dataset", "spaces_of"]
