"""One file for each algorithm, over the base in `_base`."""
