"""The process that holds some of the environments. Nothing that it imports may import torch."""

import contextlib
import functools
import os
import pickle
import threading
import time
import traceback
import warnings
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium
import numpy as np
import psutil

from agilerl._errors import UsageError
from agilerl.envs._group import Env, Group, close_all, make_envs, time_limit
from agilerl.envs._records import Array

INSIDE = "AGILERL_ENVIRONMENT_WORKER"
"""An environment variable that is set in workers."""


def send(pipe: IO[bytes], message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    size = int.from_bytes(pipe.read(8), "little")
    if not size or len(data := pipe.read(size)) < size:
        raise EOFError
    return pickle.loads(data)


def rows_from(data: bytes, like: Array, rows: int) -> Array:
    """Arrays travel as bare bytes, which is several times faster than pickling them."""
    return np.ndarray((rows, *like.shape[1:]), like.dtype, data)


def call_pickled(creator: bytes, /, **options: Any) -> Any:
    """An entry point that is loaded only if its id is asked for."""
    return _loaded(creator)(**options)


_loaded = functools.cache(pickle.loads)


class _Host:
    """Each method answers the request of its name."""

    def __init__(self) -> None:
        self.envs: list[Env] = []

    def make(self, task: bytes, specs: list[bytes], count: int) -> bytes:
        # A module that registers ids does so again when it is imported here.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for spec in specs:
            with contextlib.suppress(Exception):  # matters only if the task then asks for that id
                found = pickle.loads(spec)
                gymnasium.registry[found.id] = found
        try:
            factory = pickle.loads(task)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"A worker process could not load the task. {cause}") from None
        self.envs = make_envs(factory, count)
        first = self.envs[0]
        return cloudpickle.dumps((first.observation_space, first.action_space, time_limit(first)))

    def arrange(self, obs: Array, mask: Array, no_actions: Array) -> None:
        self._group, self._no_actions = Group(self.envs, obs, mask, False), no_actions

    def reset(self, lanes: list[int], seeds: list[int]) -> list[bytes]:
        self._group.reset(lanes, seeds)
        return self._shown(lanes)

    def step(self, lanes: list[int], actions: bytes) -> list[bytes]:
        rows = np.array(lanes)
        results = self._group.step(rows, rows_from(actions, self._no_actions, len(lanes)))
        return self._shown(rows) + [column.tobytes() for column in results]

    def _shown(self, lanes: Any) -> list[bytes]:
        return [column.take(lanes, 0).tobytes() for column in (self._group.obs, self._group.mask)]


def serve(requests: IO[bytes], replies: IO[bytes], parent: int) -> None:
    threading.Thread(target=_follow, args=[parent], daemon=True).start()
    if hasattr(os, "register_at_fork"):
        # An environment's own child must not keep the pipe open after this process has died.
        pipe, nowhere = replies.fileno(), os.open(os.devnull, os.O_WRONLY)
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, pipe))
    host = _Host()
    reply: tuple[Exception | None, Any]
    try:
        while True:
            name, *arguments = receive(requests)
            try:
                reply = None, getattr(host, name)(*arguments)
            except UsageError as error:
                reply = UsageError(str(error)), None
            except BaseException:
                text = f"An environment failed in a worker process:\n{traceback.format_exc()}"
                reply = RuntimeError(text.rstrip()), None
            send(replies, reply)
    except (EOFError, OSError):  # the parent has closed the pipes
        with contextlib.suppress(OSError):
            replies.close()
    finally:
        close_all(host.envs)


def _follow(parent: int) -> None:
    """End with the parent, also from the middle of a step that never returns."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(1)  # a worker that is not stuck closes its environments meanwhile
    os._exit(1)
