"""The population, its tasks, and `train_bandits`."""
