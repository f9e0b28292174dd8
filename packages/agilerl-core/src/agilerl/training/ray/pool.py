"""The workers of a run, each of which can be restarted from the last generation."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from agilerl.errors import RunError
from agilerl.training.ray.cluster import Cluster
from agilerl.training.ray.heartbeat import Heartbeats
from agilerl.training.ray.worker import Reply, Worker, WorkerSpec

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_log = logging.getLogger("agilerl")
_RESTARTS = 3
"""Of one worker in one generation."""
_NOTICE_AFTER, _GIVE_UP_AFTER, _TO_CLOSE = 30, 600, 10
"""Seconds."""
_BEATS = 10
"""Within the time after which a worker counts as hanging."""
Call = tuple[str, *tuple[object, ...]]
"""The name of one of `Worker`'s methods, and its arguments."""
_Pending = dict["ObjectRef[Reply]", int]
"""The worker from which each reply is awaited."""


@dataclass
class _Slot:
    size: int
    state: bytes | None
    """The worker's state after the last generation, without what is shared."""
    actor: Any = None
    calls: list[Call] = field(default_factory=list)
    """The calls since then. A new actor repeats them to catch up."""
    deaths: int = 0


class WorkerPool:
    """`merged` gives the state that holds what is shared, as it was after the last generation."""

    def __init__(
        self,
        cluster: Cluster,
        spec: WorkerSpec,
        sizes: Sequence[int],
        states: Sequence[bytes | None],
        merged: Callable[[], bytes],
    ) -> None:
        self._ray, self._cluster, self._merged = cluster.ray, cluster, merged
        self._spec, self._actor_class = self._ray.put(spec), self._ray.remote(Worker)
        self._workers = list(map(_Slot, sizes, states))
        here = cluster.on_this_node()
        heartbeats = self._ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=here)
        self._heartbeats = heartbeats(Heartbeats).remote()
        self.traffic = collections.Counter[str]()
        """Bytes of state that went to and from the workers, by the call that moved them."""

    def ask(self, calls: Mapping[int, Call]) -> dict[int, Reply]:
        """Make each call on the worker with that index, in parallel."""
        errors = self._ray.exceptions
        deaths = (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError)
        for index, call in calls.items():
            self._workers[index].calls.append(call)
        pending = {
            self._send(index, *call): index
            for index, call in calls.items()
            if self._workers[index].actor
        }
        pending |= self._start([index for index in calls if not self._workers[index].actor])
        replies: dict[int, Reply] = {}
        while pending:
            finished, _ = self._ray.wait(list(pending), timeout=self._cluster.patience / _BEATS)
            if not finished:
                pending = self._without_hanging(pending)
                continue
            index = pending.pop(done := finished[0])
            try:
                reply = replies[index] = self._ray.get(done)
            except deaths as error:
                self._note_loss(
                    index,
                    "has died",
                    f"Its environment may crash, or its memory run out. Ray says: {error}",
                )
                pending |= self._start([index])
                continue
            except errors.RayError as error:
                raise RunError(f"Ray failed: {error}") from error
            for notice in reply.notices:
                _log.warning("%s", notice)
            if reply.failure:
                raise reply.failure
            self.traffic[calls[index][0]] += _bytes_in(reply.result)
        return {index: replies[index] for index in calls}

    def settle(self) -> tuple[list[bytes], list[bytes]]:
        """End a generation. Returns each worker's delta and private state."""
        replies = self.ask(dict.fromkeys(range(len(self._workers)), ("settle",)))
        deltas, states = zip(*(reply.result for reply in replies.values()), strict=True)
        for worker, state in zip(self._workers, states, strict=True):
            worker.state, worker.calls, worker.deaths = state, [], 0
        return list(deltas), list(states)

    def broadcast(self, deltas: Sequence[bytes]) -> None:
        """Nobody waits for this. A worker that dies of it comes back with the deltas merged."""
        stored = self._ray.put(deltas)
        for index in range(len(self._workers)):
            self._send(index, "merge", stored)
            self.traffic["merge"] += _bytes_in(deltas)

    def close(self) -> None:
        actors = [worker.actor for worker in self._workers if worker.actor]
        with contextlib.suppress(self._ray.exceptions.RayError):
            closing = [actor.finish.remote() for actor in actors]
            self._ray.wait(closing, num_returns=len(actors), timeout=_TO_CLOSE)
            for actor in (*actors, self._heartbeats):
                self._ray.kill(actor)

    def _send(self, index: int, method: str, *arguments: object) -> Any:
        self.traffic[method] += _bytes_in(arguments)
        return self._workers[index].actor.call.remote(method, *arguments)

    def _without_hanging(self, pending: _Pending) -> _Pending:
        """Workers that have not moved for too long are replaced."""
        patience, indices = self._cluster.patience, list(pending.values())
        try:
            silences = self._ray.get(self._heartbeats.silences.remote(indices), timeout=patience)
        except self._ray.exceptions.RayError:  # then nothing is known against any of them
            return pending
        hanging = [i for i, seconds in zip(indices, silences, strict=True) if seconds > patience]
        for index in hanging:
            advice = "If one step can take so long, raise training.worker_timeout."
            self._note_loss(index, f"has hung for {patience:g} s", advice)
        return {ref: i for ref, i in pending.items() if i not in hanging} | self._start(hanging)

    def _note_loss(self, index: int, what: str, advice: str) -> None:
        worker = self._workers[index]
        self._ray.kill(worker.actor)  # it may only be out of reach
        worker.actor, worker.deaths = None, worker.deaths + 1
        if worker.deaths > _RESTARTS:
            raise RunError(
                f"Worker {index} {what} {worker.deaths} times in one generation. {advice}"
            )
        _log.warning("Worker %d %s. It starts again from the last generation.", index, what)

    def _start(self, indices: Sequence[int]) -> _Pending:
        """Start actors and repeat their calls. Returns the pending reply to each one's last."""
        if not indices:
            return {}
        pending, resources = {}, self._cluster.resources
        for index in indices:
            self._workers[index].actor = self._actor_class.options(**resources).remote()
        merged = self._ray.put(self._merged())
        every = self._cluster.patience / _BEATS
        beats = {index: functools.partial(_beat, self._heartbeats, index) for index in indices}
        self._await_resources(
            [self._workers[index].actor.ready.remote(beat, every) for index, beat in beats.items()]
        )
        for index, beat in beats.items():
            beat()
            worker = self._workers[index]
            self._send(index, "build", self._spec, worker.size, resources["num_cpus"])
            self._send(index, "restore", merged, worker.state, index)
            pending[[self._send(index, *call) for call in worker.calls][-1]] = index
        return pending

    def _await_resources(self, ready: list[Any]) -> None:
        def missing(seconds: float) -> int:
            return len(self._ray.wait(ready, num_returns=len(ready), timeout=seconds)[1])

        resources = self._cluster.resources
        need = "{num_cpus} CPUs and {num_gpus:g} GPUs each".format(**resources)
        if count := missing(_NOTICE_AFTER):
            _log.warning("Waiting for Ray to start %d workers, with %s.", count, need)
        if count := missing(_GIVE_UP_AFTER - _NOTICE_AFTER):
            raise RunError(f"Ray has found no room for {count} workers with {need}. Ask for fewer.")


def _beat(heartbeats: "ActorHandle[Heartbeats]", worker: int) -> None:
    heartbeats.beat.remote(worker)


def _bytes_in(values: object) -> int:
    sized = values if isinstance(values, list | tuple) else ()
    return sum(len(value) for value in sized if isinstance(value, bytes))
