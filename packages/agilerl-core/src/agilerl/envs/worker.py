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
import psutil

from agilerl.envs.stepper import close_all
from agilerl.errors import RunError, UsageError

INSIDE = "AGILERL_ENVIRONMENT_WORKER"
"""An environment variable that is set in workers."""


def send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    size = int.from_bytes(pipe.read(8), "little")
    if not size or len(data := pipe.read(size)) < size:
        raise EOFError
    return pickle.loads(data)


def call_pickled(creator: bytes, /, **options: Any) -> Any:
    """An entry point that is loaded only if its id is asked for."""
    return _loaded(creator)(**options)


_loaded = functools.cache(pickle.loads)


def register_all(specs: list[bytes]) -> None:
    # A module that registers ids does so again when it is imported here.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for spec in specs:
        with contextlib.suppress(Exception):  # matters only if the task then asks for that id
            found = pickle.loads(spec)
            gymnasium.registry[found.id] = found


def unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"A worker process could not load the task. {cause}") from None


class _Host:
    """Each method answers the request of its name."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}

    def make(self, makers: dict[int, bytes], specs: list[bytes]) -> None:
        register_all(specs)
        self.objects |= {place: unpack(packed)() for place, packed in makers.items()}

    def call(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        return {i: getattr(self.objects[i], method)(*own) for i, own in arguments.items()}


def serve(requests: IO[bytes], replies: IO[bytes], parent: int) -> None:
    threading.Thread(target=_follow, args=[parent], daemon=True).start()
    # On Linux, a worker that is woken must not push aside the parent, which has others to wake.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if hasattr(os, "register_at_fork"):
        # An environment's own child must not keep the pipe open after this process has died.
        pipe, nowhere = replies.fileno(), os.open(os.devnull, os.O_WRONLY)
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, pipe))
    host = _Host()
    try:
        while True:
            name, *arguments = receive(requests)
            try:
                # An answer may hold classes of the user's script, which arrived here by value.
                reply = cloudpickle.dumps((None, getattr(host, name)(*arguments)))
            except UsageError as error:
                reply = pickle.dumps((UsageError(str(error)), None))
            except BaseException:
                text = f"An environment failed in a worker process:\n{traceback.format_exc()}"
                reply = pickle.dumps((RunError(text.rstrip()), None))
            send(replies, reply)
    except (EOFError, OSError):  # the parent has closed the pipes
        with contextlib.suppress(OSError):
            replies.close()
    finally:
        close_all(host.objects.values())


def _follow(parent: int) -> None:
    """End with the parent, also from the middle of a step that never returns."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(1)  # a worker that is not stuck closes its environments meanwhile
    os._exit(1)
