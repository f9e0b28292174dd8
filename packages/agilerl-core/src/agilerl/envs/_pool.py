"""From a task to lanes, in the fastest way that the task allows."""

import contextlib
import weakref

from agilerl._errors import integer, refuse_unknown
from agilerl.envs._envpool import EnvPoolLanes, envpool_spec
from agilerl.envs._group import close_all, make_envs
from agilerl.envs._lanes import EnvLanes, Lanes
from agilerl.envs._native import NativeLanes, NoNativeError
from agilerl.envs._parcel import pack
from agilerl.envs._probe import undisturbed, workers_repay
from agilerl.envs._subprocess import SubprocessLanes
from agilerl.envs._tasks import EnvFactory, as_task

KINDS = ("sync", "native", "subprocess", "envpool")
_FEWEST_NATIVE = 8
"""With fewer environments, stepping them one by one is quicker than array operations."""
_opened: weakref.WeakSet[EnvLanes] = weakref.WeakSet()
"""So that no environment serves two sets of lanes at once."""


def choose_vectorization(task: EnvFactory, wanted: str, count: int) -> str:
    """One of `KINDS`. A kind that is asked for by name and cannot run the task is an error."""
    refuse_unknown("vectorization", [wanted], ("auto", *KINDS))
    task, count = as_task(task), integer("num_envs", count)
    if wanted == "auto":
        with contextlib.suppress(NoNativeError):
            if count >= _FEWEST_NATIVE:
                return choose_vectorization(task, "native", count)
        return "subprocess" if workers_repay(task, count) else "sync"
    if wanted == "native":
        with undisturbed():
            NativeLanes(task, count).close()
    elif wanted == "subprocess":
        pack(task)
    elif wanted == "envpool":
        envpool_spec(task)
    return wanted


def open_lanes(task: EnvFactory, count: int, kind: str, *, evaluation: bool = False) -> Lanes:
    """For `evaluation`, lanes that take a seed for each episode and can sit out a step."""
    refuse_unknown("vectorization", [kind], KINDS)
    task, count = as_task(task), integer("num_envs", count)
    if kind == "subprocess":
        return SubprocessLanes(task, count)
    if kind == "envpool":
        return EnvPoolLanes(task, count, announce=not evaluation)
    if kind == "native" and not evaluation:
        return NativeLanes(task, count)
    envs = make_envs(task, count, [env for lanes in _opened for env in lanes.envs])
    try:
        lanes = EnvLanes(envs)
    except BaseException:
        close_all(envs)
        raise
    _opened.add(lanes)
    return lanes
