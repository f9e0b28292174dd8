"""Recorded transitions, from Minari, HDF5, npz or arrays, for offline training."""

from agilerl.data.datasets.dataset import Context as Context
from agilerl.data.datasets.dataset import Dataset as Dataset
from agilerl.data.datasets.sources import read_dataset as read_dataset
