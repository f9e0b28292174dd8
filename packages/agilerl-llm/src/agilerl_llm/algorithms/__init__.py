"""One file for each algorithm, over `base` and either `policy_gradient` or `supervised`."""
