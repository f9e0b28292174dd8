"""Lanes whose environments live in a few worker processes.

`multiprocessing` would import the user's script again in each worker, so they are started directly.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from agilerl._cores import cores
from agilerl._errors import UsageError
from agilerl.envs._lanes import Array, IndependentLanes
from agilerl.envs._parcel import pack
from agilerl.envs._tasks import Task
from agilerl.envs._worker import INSIDE, receive, rows_from, send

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
from agilerl.envs._worker import serve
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


class SubprocessLanes(IndependentLanes):
    """Lane i is environment `i // workers` of worker `i % workers`, so a few lanes spread out."""

    def __init__(self, task: Task, count: int, workers: int | None = None) -> None:
        if os.environ.get(INSIDE):
            raise UsageError(
                "The module that defines the environment starts training when it is imported. "
                'Put that under `if __name__ == "__main__":`.'
            )
        parcel, workers = pack(task), workers or worker_count(count)
        self._workers: list[Any] = []
        self._stop = weakref.finalize(self, _stop, self._workers, os.getpid())
        shares = {i: len(range(i, count, workers)) for i in range(workers)}
        try:
            self._workers.extend(_launch() for _ in shares)
            for worker in self._workers:
                # Python's own start-up may have printed something.
                while (line := worker.stdout.readline()) and not line.endswith(_READY):
                    pass
                with contextlib.suppress(OSError):  # `_ask` reports a dead worker
                    pickle.dump((list(map(str, sys.path)), os.getpid()), worker.stdin)
            made = self._ask({i: ("make", *parcel, share) for i, share in shares.items()})
            *spaces, limit = pickle.loads(made[0])
            super().__init__(count, *spaces, False, bool(limit))
            blanks = {i: (self.obs[:n], self.mask[:n], self._no_actions) for i, n in shares.items()}
            self._ask({i: ("arrange", *arrays) for i, arrays in blanks.items()})
        except BaseException:
            self.close()
            raise

    def _ask(self, requests: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """The workers' answers, in the order of the requests. They work at the same time."""
        if not self._stop.alive:
            raise RuntimeError("The worker processes of these environments have been closed.")
        try:
            for i, request in requests.items():
                send(self._workers[i].stdin, request)
            answers = []
            for i in requests:
                failure, answer = receive(self._workers[i].stdout)
                if failure:
                    raise failure
                answers.append(answer)
        except BaseException as error:
            # Answers may be left unread, so no later request could be trusted.
            self.close()
            if not isinstance(error, EOFError | OSError):
                raise
            code = self._workers[i].returncode
            cause = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            raise RuntimeError(
                f"A worker process that held environments {cause}. It may have crashed or run "
                'out of memory. The vectorization "sync" runs them in this process.'
            ) from None
        return answers

    def _shares(self, lanes: list[int]) -> dict[int, tuple[list[int], list[int]]]:
        """For each worker involved: its places in `lanes`, and its own numbers for those lanes."""
        shares: dict[int, tuple[list[int], list[int]]] = {}
        for place, lane in enumerate(lanes):
            own, worker = divmod(lane, len(self._workers))
            places, numbers = shares.get(worker) or shares.setdefault(worker, ([], []))
            places.append(place)
            numbers.append(own)
        return shares

    def _show(self, lanes: Any, obs: bytes, mask: bytes) -> None:
        self.obs[lanes] = rows_from(obs, self.obs, len(lanes))
        if self.mask.size:
            self.mask[lanes] = rows_from(mask, self.mask, len(lanes))

    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        shares = self._shares(lanes)
        requests = {i: ("reset", own, [seeds[p] for p in at]) for i, (at, own) in shares.items()}
        for (at, _), answer in zip(shares.values(), self._ask(requests), strict=True):
            self._show([lanes[place] for place in at], *answer)

    def _advance(self, lanes: Array, actions: Array) -> tuple[Array, Array, Array]:
        shares = {i: (np.array(at), own) for i, (at, own) in self._shares(lanes.tolist()).items()}
        requests = {i: ("step", own, actions[at].tobytes()) for i, (at, own) in shares.items()}
        results = np.zeros(len(lanes)), np.zeros(len(lanes), bool), np.zeros(len(lanes), bool)
        for (at, _), (obs, mask, *rest) in zip(shares.values(), self._ask(requests), strict=True):
            self._show(lanes[at], obs, mask)
            for column, data in zip(results, rest, strict=True):
                column[at] = np.frombuffer(data, column.dtype)
        return results

    def close(self) -> None:
        self._stop()
