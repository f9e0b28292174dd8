"""The cores and the memory that this process may use, which in a container are not the host's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from agilerl.errors import integer

LIMIT = "AGILERL_CORES"
"""An environment variable that overrides what the system reports."""
PROCESS = Path("/proc/self")
_TABLES = "cgroup", "mountinfo"


def cores() -> int:
    """A quota is rounded down, since threads that wait for each other stall when it runs out."""
    if LIMIT in os.environ:
        return integer(LIMIT, os.environ[LIMIT])
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    shares = (quota[0] / quota[1] for quota in quotas if quota and quota[0] > 0)
    return max(1, math.floor(min([own or 1, *shares])))


def memory() -> int:
    """In bytes."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = (n for group in _groups("memory") for name in names for n in _numbers(group, name))
    return min([psutil.virtual_memory().total, *limits])


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in either version."""
    try:
        lines, mounts = ((PROCESS / name).read_text("utf-8", "replace") for name in _TABLES)
    except OSError:
        return
    memberships = [line.split(":", 2) for line in lines.splitlines()]
    for mount in mounts.splitlines():
        where, _, what = mount.partition(" - ")
        (root, point), (kind, *_, options) = where.split()[3:5], what.split()
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            wanted = "" if kind == "cgroup2" else controller
            for path in (PurePosixPath(p) for _, of, p in memberships if wanted in of.split(",")):
                own = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield from (Path(point, part) for part in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """None where a file is absent or says `max`."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in names for word in (group / name).read_bytes().split()]
    return []
