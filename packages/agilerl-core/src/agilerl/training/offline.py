"""Moved."""

from agilerl.training.off_policy import OfflinePopulation as OfflinePopulation


def time_limit_of(envs):  # type: ignore[no-untyped-def]
    return envs.time_limit
