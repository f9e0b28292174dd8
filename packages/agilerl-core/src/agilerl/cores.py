"""How many cores this process may use."""

import os

from agilerl.errors import integer

LIMIT = "AGILERL_CORES"
"""An environment variable that overrides what the system reports."""


def cores() -> int:
    if LIMIT in os.environ:
        return integer(LIMIT, os.environ[LIMIT])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
