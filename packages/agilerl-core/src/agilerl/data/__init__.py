"""Experience and its statistics: the replay, rollouts, datasets and users' tables."""
