"""Recorded transitions, from Minari, HDF5, npz or arrays, for offline training."""

from agilerl._datasets._dataset import Context as Context
from agilerl._datasets._dataset import Dataset as Dataset
from agilerl._datasets._sources import read_dataset as read_dataset
