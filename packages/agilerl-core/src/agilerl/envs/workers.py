"""A pool of processes that hold environments, how tasks get there, and the loop that each runs.

`multiprocessing` would import the user's script again in each worker, so they are started directly.
"""

import contextlib
import copy
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import gymnasium
import psutil
from gymnasium.envs.registration import EnvSpec, load_env_creator

from agilerl.envs.make import Closable, Task, close_all
from agilerl.envs.spaces import Env
from agilerl.errors import RunError, UsageError, integer
from agilerl.limits import cores

_MOST_WORKERS = 16
_SECONDS_TO_START, _SECONDS_TO_CLOSE = 300, 5
_IN_WORKER = "AGILERL_ENVIRONMENT_WORKER"
"""An environment variable that is set in workers."""


def worker_count(num_envs: int) -> int:
    return min(num_envs, cores(), _MOST_WORKERS)


class Failure(NamedTuple):
    """In the place of a result, from a worker that has died or hung and been started again."""

    cause: str


class Workers:
    """Each of `makers` is called once, in a worker, and the object that it returns stays there.

    There is a process for each core, unless `processes` says otherwise. A failure in one, or its
    death, is an error here that names the cause and closes them all. `advice` follows a death's.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], Closable]],
        processes: int | None = None,
        advice: str = "",
    ) -> None:
        if os.environ.get(_IN_WORKER):
            raise UsageError(
                "The module that defines the environment starts training when it is imported. "
                'Put that under `if __name__ == "__main__":`.'
            )
        count = worker_count(len(makers)) if processes is None else integer("workers", processes)
        (packed, specs), count = pack(*makers), min(count, len(makers))
        self._advice, self._workers = advice, list[_Worker]()
        self._stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        try:
            self._workers.extend(_launch() for _ in range(count))
            numbered = list(enumerate(packed))
            self._making = [("make", dict(numbered[i::count]), specs) for i in range(count)]
            for worker in self._workers:
                _greet(worker)
            self._ask(dict(enumerate(self._making)))
        except BaseException:
            self.close()
            raise

    def call(
        self,
        method: str,
        arguments: Mapping[int, tuple[object, ...]],
        meanwhile: Callable[[], None] | None = None,
        timeout: float | None = None,
        revive: bool = False,
    ) -> list[Any]:
        """Call that method of the objects with these indices, and return the results in order.

        `meanwhile` is called while the workers are busy. One that takes over `timeout` seconds is
        killed. With `revive`, one that has died makes its objects anew, and they give a `Failure`.
        """
        shares: dict[int, dict[int, tuple[object, ...]]] = {}
        for index, values in arguments.items():
            shares.setdefault(index % len(self._workers), {})[index] = values
        requests = {i: ("call", method, share) for i, share in shares.items()}
        deaths: dict[int, str] = {}
        results = self._ask(requests, meanwhile, timeout, deaths if revive else None)
        for i, cause in deaths.items():
            self._revive(i, timeout and max(timeout, _SECONDS_TO_START))
            results |= dict.fromkeys(shares[i], Failure(cause))
        return [results[index] for index in arguments]

    def _revive(self, i: int, timeout: float | None) -> None:
        """If its objects cannot be made yet, it is left dead, and the next call tries again."""
        _stop([self._workers[i]], os.getpid())
        worker = self._workers[i] = _launch()
        _greet(worker)
        with contextlib.suppress(OSError):
            _send(worker.requests, pickle.dumps(self._making[i]))
        if not isinstance(_reply_of(worker, timeout), dict):
            _kill(worker)

    def close(self) -> None:
        """End the worker processes."""
        self._stop()

    def _ask(
        self,
        requests: Mapping[int, tuple[object, ...]],
        meanwhile: Callable[[], None] | None = None,
        timeout: float | None = None,
        deaths: dict[int, str] | None = None,
    ) -> dict[int, object]:
        """From requests by worker to results by object. The workers run at the same time.

        A death is an error, unless `deaths` is there to take its cause.
        """
        if not self._stop.alive:
            raise RuntimeError("The worker processes of these environments have been closed.")
        results: dict[int, object] = {}
        try:
            for i, request in requests.items():
                with contextlib.suppress(OSError):  # a death shows when its reply is read
                    _send(self._workers[i].requests, pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
            if meanwhile:
                meanwhile()
            for i in requests:
                reply = _reply_of(self._workers[i], timeout)
                if isinstance(reply, Exception):
                    raise reply
                if not isinstance(reply, Failure):
                    results |= reply
                elif deaths is None:
                    raise RunError(f"{reply.cause} {self._advice}".rstrip())
                else:
                    deaths[i] = reply.cause
        except BaseException:
            self.close()  # replies may be left unread, so no later request could be trusted
            raise
        return results


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    requests: IO[bytes]
    replies: IO[bytes]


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
from agilerl.envs.workers import serve
serve(requests, replies, parent)
"""


def _launch() -> _Worker:
    # In a process group of its own, a worker does not get the terminal's Ctrl-C.
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _BOOTSTRAP],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, _IN_WORKER: "1"},
        start_new_session=os.name == "posix",
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    assert process.stdin and process.stdout
    return _Worker(process, process.stdin, process.stdout)


def _greet(worker: _Worker) -> None:
    # Python's own start-up may have printed something.
    while (line := worker.replies.readline()) and not line.endswith(_READY):
        pass
    with contextlib.suppress(OSError):  # a death shows when a reply is read
        pickle.dump((list(map(str, sys.path)), os.getpid()), worker.requests)


def _reply_of(worker: _Worker, timeout: float | None) -> dict[int, object] | Exception | Failure:
    timer = threading.Timer(timeout, _kill, [worker]) if timeout else None
    try:
        if timer:
            timer.start()
        return _receive(worker.replies)
    except (EOFError, OSError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(_SECONDS_TO_CLOSE)
        code, start = worker.process.returncode or 0, "A worker process that held environments"
        if timer and timer.finished.wait(0.1):
            return Failure(f"{start} gave no answer in {timeout:g} s.")
        _kill(worker)
        cause = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        return Failure(f"{start} {cause}. It may have crashed or run out of memory.")
    finally:
        if timer:
            timer.cancel()


def _kill(worker: _Worker) -> None:
    """With the processes that its environments have started, which are in its group."""
    with contextlib.suppress(OSError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(worker.process.pid, signal.SIGKILL)
        elif worker.process.poll() is None:
            for child in psutil.Process(worker.process.pid).children(recursive=True):
                child.kill()
    worker.process.kill()


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # a forked copy of the pool
        return
    for pipe in [pipe for worker in workers for pipe in (worker.requests, worker.replies)]:
        with contextlib.suppress(OSError):
            pipe.close()
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    for worker in workers:
        try:
            worker.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            worker.process.kill()
            worker.process.wait()


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    size = int.from_bytes(pipe.read(8), "little")
    if not size or len(data := pipe.read(size)) < size:
        raise EOFError
    return pickle.loads(data)


# Sending a task to another process


def pack(*makers: Callable[[], object]) -> tuple[list[bytes], list[bytes]]:
    """The pickled makers, for `unpack`, and Gymnasium's registry, for `register_all`."""
    # An id that cannot be pickled is skipped, unless a maker or its argument is a task with it.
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


def _portable(spec: EnvSpec, local: set[str]) -> EnvSpec:
    spec = copy.copy(spec)
    entry: object = spec.entry_point
    vector = spec.vector_entry_point
    if isinstance(entry, str) and entry.partition(":")[0] in local:
        entry = load_env_creator(entry)
    if callable(entry):
        spec.entry_point = functools.partial(_call_pickled, cloudpickle.dumps(entry))
    if not isinstance(vector, str) or vector.partition(":")[0] in local:
        spec.vector_entry_point = None
    return spec


@contextlib.contextmanager
def _by_value() -> Iterator[set[str]]:
    """While this holds, the code of modules that a worker must not import is itself pickled."""
    already = cloudpickle.list_registry_pickle_by_value()
    local = [
        m for name, m in list(sys.modules.items()) if name not in already and _is_local(name, m)
    ]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield {"__main__", *(module.__name__ for module in local)}
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _is_local(name: str, module: object) -> bool:
    """A module that trains as it is imported, or one that was loaded from outside `sys.path`."""
    if type(module) is not ModuleType or module.__name__ != name or name == "__main__":
        return False
    spec = vars(module).get("__spec__")
    if name == "__mp_main__" or getattr(spec, "_initializing", False):  # a spawned child's script
        return True
    if spec is None or "." in name or not (spec.origin is None or spec.origin.endswith(".py")):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(name, None) for finder in finders)


def _call_pickled(creator: bytes, /, **options: object) -> Env:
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


# Within a worker


class _Server:
    """Each method answers the request of its name, with a result for each object."""

    def __init__(self) -> None:
        self.objects: dict[int, Closable] = {}

    def make(self, makers: dict[int, bytes], specs: list[bytes]) -> dict[int, object]:
        register_all(specs)
        self.objects |= {index: unpack(packed)() for index, packed in makers.items()}
        return {}

    def call(self, method: str, arguments: dict[int, tuple[object, ...]]) -> dict[int, object]:
        return {i: getattr(self.objects[i], method)(*values) for i, values in arguments.items()}


def serve(requests: IO[bytes], replies: IO[bytes], parent: int) -> None:
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    # On Linux, a worker that is woken must not push aside the parent, which has others to wake.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if hasattr(os, "register_at_fork"):
        # An environment's own child must not keep the pipe open after this process has died.
        pipe, nowhere = replies.fileno(), os.open(os.devnull, os.O_WRONLY)
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, pipe))
    server = _Server()
    try:
        while True:
            name, *arguments = _receive(requests)
            try:
                # A reply may hold classes of the user's script, which arrived here by value.
                reply = cloudpickle.dumps(getattr(server, name)(*arguments))
            except UsageError as error:
                reply = pickle.dumps(UsageError(str(error)))
            except BaseException:
                text = f"An environment failed in a worker process:\n{traceback.format_exc()}"
                reply = pickle.dumps(RunError(text.rstrip()))
            _send(replies, reply)
    except (EOFError, OSError):  # the parent has closed the pipes
        with contextlib.suppress(OSError):
            replies.close()
    finally:
        close_all(server.objects.values())


def _exit_with(parent: int) -> None:
    """End with the parent, also from the middle of a step that never returns."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(1)  # a worker that is not stuck closes its environments meanwhile
    os._exit(1)
