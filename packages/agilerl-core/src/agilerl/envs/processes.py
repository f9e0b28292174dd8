"""Objects that live in a few worker processes, and how they get there.

`multiprocessing` would import the user's script again in each worker, so they are started directly.
"""

import contextlib
import copy
import functools
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium
from gymnasium.envs.registration import load_env_creator

from agilerl.cores import cores
from agilerl.envs.make import Task
from agilerl.envs.worker import INSIDE, call_pickled, receive, send
from agilerl.errors import RunError, UsageError, integer


def pack(*makers: Callable[[], Any]) -> tuple[list[bytes], list[bytes]]:
    """Each maker, and the registered ids that they may ask for."""
    # A task's own id cannot be left behind, also where the task is an argument.
    parts = (part for maker in makers for part in (maker, *getattr(maker, "args", ())))
    needed = {part.id for part in parts if isinstance(part, Task)}
    with _by_value() as local:
        try:
            packed = list(map(cloudpickle.dumps, makers))
        except Exception as error:
            raise UsageError(
                f"The task cannot be sent to a worker process ({type(error).__name__}: {error}). "
                'Make that object inside the function, or use no workers (vectorization "sync").'
            ) from None
        specs = []
        for spec in gymnasium.registry.values():
            try:
                specs.append(cloudpickle.dumps(_portable(spec, local)))
            except Exception as error:
                if spec.id in needed:
                    raise UsageError(
                        f"{spec.id} cannot be sent to a worker process ({type(error).__name__}: "
                        f'{error}). Use the vectorization "sync".'
                    ) from None
    return packed, specs


def _portable(spec: Any, local: set[str]) -> Any:
    spec = copy.copy(spec)
    entry, vector = spec.entry_point, spec.vector_entry_point
    if isinstance(entry, str) and entry.partition(":")[0] in local:
        entry = load_env_creator(entry)
    if callable(entry):
        spec.entry_point = functools.partial(call_pickled, cloudpickle.dumps(entry))
    if not isinstance(vector, str) or vector.partition(":")[0] in local:
        spec.vector_entry_point = None
    return spec


@contextlib.contextmanager
def _by_value() -> Iterator[set[str]]:
    """While this holds, the code of modules that a worker must not import is itself pickled."""
    already = cloudpickle.list_registry_pickle_by_value()
    local = [m for name, m in list(sys.modules.items()) if name not in already and _local(name, m)]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield {"__main__", *(module.__name__ for module in local)}
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _local(name: str, module: Any) -> bool:
    """A module that trains as it is imported, or one that was loaded from outside `sys.path`."""
    if type(module) is not type(sys) or module.__name__ != name or name == "__main__":
        return False
    spec = vars(module).get("__spec__")
    if name == "__mp_main__" or getattr(spec, "_initializing", False):  # a spawned child's script
        return True
    if spec is None or "." in name or not (spec.origin is None or spec.origin.endswith(".py")):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(name, None) for finder in finders)


_MOST_WORKERS = 16
_SECONDS_TO_CLOSE = 5
_READY = b"agilerl worker ready\n"
# The pipes move to descriptors of their own first, so that nothing printed or read can touch them.
_BOOTSTRAP = f"""
import os, pickle, sys
requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2 if sys.stderr else os.open(os.devnull, os.O_WRONLY), 1)
replies.write({_READY!r})
replies.flush()
sys.path[:], parent = pickle.load(requests)
from agilerl.envs.worker import serve
serve(requests, replies, parent)
"""


def worker_count(lanes: int) -> int:
    return min(lanes, cores(), _MOST_WORKERS)


def _launch() -> Any:
    # In a process group of its own, a worker does not get the terminal's Ctrl-C.
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _BOOTSTRAP],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, INSIDE: "1"},
        start_new_session=os.name == "posix",
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _stop(workers: list[Any], owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of the lanes
        return
    for pipe in [pipe for worker in workers for pipe in (worker.stdin, worker.stdout)]:
        with contextlib.suppress(OSError):
            pipe.close()
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    for worker in workers:
        try:
            worker.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()


class Workers:
    """Each of `makers` is called once, in a worker. What it returns needs a `close` method.

    There is a process for each core, unless `processes` says otherwise. A failure in one, or its
    death, is an error here that names the cause and closes them all. `advice` follows a death's.
    """

    def __init__(
        self, makers: Sequence[Callable[[], Any]], processes: int | None = None, advice: str = ""
    ) -> None:
        if os.environ.get(INSIDE):
            raise UsageError(
                "The module that defines the environment starts training when it is imported. "
                'Put that under `if __name__ == "__main__":`.'
            )
        count = worker_count(len(makers)) if processes is None else integer("workers", processes)
        (packed, specs), count = pack(*makers), min(count, len(makers))
        self._processes: list[Any] = []
        self._advice, self._stop = (
            advice,
            weakref.finalize(self, _stop, self._processes, os.getpid()),
        )
        try:
            self._processes.extend(_launch() for _ in range(count))
            for process in self._processes:
                # Python's own start-up may have printed something.
                while (line := process.stdout.readline()) and not line.endswith(_READY):
                    pass
                with contextlib.suppress(OSError):  # `_ask` reports a dead worker
                    pickle.dump((list(map(str, sys.path)), os.getpid()), process.stdin)
            numbered = list(enumerate(packed))
            self._ask({i: ("make", dict(numbered[i::count]), specs) for i in range(count)})
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Call that method of the objects at these places, and return their results in order."""
        shares: dict[int, dict[int, Any]] = {}
        for place, own in arguments.items():
            shares.setdefault(place % len(self._processes), {})[place] = own
        answers = self._ask({i: ("call", method, share) for i, share in shares.items()})
        results = {place: result for answer in answers for place, result in answer.items()}
        return [results[place] for place in arguments]

    def close(self) -> None:
        self._stop()

    def _ask(self, requests: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """The processes' answers. They work at the same time."""
        if not self._stop.alive:
            raise RuntimeError("The worker processes of these environments have been closed.")
        try:
            for i, request in requests.items():
                send(self._processes[i].stdin, pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
            answers = []
            for i in requests:
                failure, answer = receive(self._processes[i].stdout)
                if failure:
                    raise failure
                answers.append(answer)
        except BaseException as error:
            # Answers may be left unread, so no later request could be trusted.
            self.close()
            if not isinstance(error, EOFError | OSError):
                raise
            code = self._processes[i].returncode
            cause = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            raise RunError(
                f"A worker process that held environments {cause}. It may have crashed or run "
                f"out of memory. {self._advice}".rstrip()
            ) from None
        return answers
