"""The workers of a run, each of which can be brought back from the last generation."""

import collections
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agilerl.errors import RunError
from agilerl.training.ray.actor import Actor, Reply, WorkerSpec
from agilerl.training.ray.cluster import Cluster

_log = logging.getLogger("agilerl")
_RESTARTS = 3
"""Of one worker in one generation."""
_NOTICE_AFTER, _GIVE_UP_AFTER, _TO_CLOSE = 30, 600, 10
"""Seconds."""
Call = tuple[Any, ...]


@dataclass
class _Worker:
    size: int
    own: bytes | None
    """Its state after the last generation, without what is shared."""
    actor: Any = None
    calls: list[Call] = field(default_factory=list)
    """Since then. A new actor repeats them, and so gets to where the old one was."""
    deaths: int = 0


class WorkerPool:
    """`whole` gives the state that holds what is shared, as it was after the last generation."""

    def __init__(
        self,
        cluster: Cluster,
        recipe: WorkerSpec,
        sizes: Sequence[int],
        states: Sequence[bytes | None],
        whole: Callable[[], bytes],
    ) -> None:
        self._ray, self._cluster, self._whole = cluster.ray, cluster, whole
        self._recipe, self._kind = self._ray.put(recipe), self._ray.remote(Actor)
        self._workers = list(map(_Worker, sizes, states))
        self.traffic = collections.Counter[str]()
        """Bytes of state that went to and from the workers, by the call that moved them."""

    def ask(self, calls: Mapping[int, Call]) -> dict[int, Reply]:
        """The workers at these places work at the same time."""
        errors = self._ray.exceptions
        deaths = (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError)
        for place, call in calls.items():
            self._workers[place].calls.append(call)
        pending = {
            self._send(place, *call): place
            for place, call in calls.items()
            if self._workers[place].actor
        }
        pending |= self._revive([place for place in calls if not self._workers[place].actor])
        replies: dict[int, Reply] = {}
        while pending:
            (done,), _ = self._ray.wait(list(pending))
            place = pending.pop(done)
            try:
                reply = replies[place] = self._ray.get(done)
            except deaths as error:
                self._bury(place, error)
                pending |= self._revive([place])
                continue
            except errors.RayError as error:
                raise RunError(f"Ray failed: {error}") from error
            for notice in reply.notices:
                _log.warning("%s", notice)
            if reply.failure:
                raise reply.failure
            self.traffic[calls[place][0]] += _bytes_in(reply.result)
        return {place: replies[place] for place in calls}

    def settle(self) -> tuple[list[bytes], list[bytes]]:
        """End a generation. Returns each worker's news, and its own state."""
        replies = self.ask(dict.fromkeys(range(len(self._workers)), ("settle",)))
        news, states = zip(*(reply.result for reply in replies.values()), strict=True)
        for worker, state in zip(self._workers, states, strict=True):
            worker.own, worker.calls, worker.deaths = state, [], 0
        return list(news), list(states)

    def spread(self, news: Sequence[bytes]) -> None:
        """Nobody waits for this. A worker that dies of it comes back with the news merged."""
        stored = self._ray.put(news)
        for place in range(len(self._workers)):
            self._send(place, "merge", stored)
            self.traffic["merge"] += _bytes_in(news)

    def close(self) -> None:
        actors = [worker.actor for worker in self._workers if worker.actor]
        with contextlib.suppress(self._ray.exceptions.RayError):
            closing = [actor.finish.remote() for actor in actors]
            self._ray.wait(closing, num_returns=len(actors), timeout=_TO_CLOSE)
            for actor in actors:
                self._ray.kill(actor)

    def _send(self, place: int, method: str, *arguments: Any) -> Any:
        self.traffic[method] += _bytes_in(arguments)
        return self._workers[place].actor.call.remote(method, *arguments)

    def _bury(self, place: int, error: Exception) -> None:
        worker = self._workers[place]
        self._ray.kill(worker.actor)  # it may only be out of reach
        worker.actor, worker.deaths = None, worker.deaths + 1
        if worker.deaths > _RESTARTS:
            raise RunError(
                f"Worker {place} has died {worker.deaths} times in one generation. Its environment "
                f"may crash, or its memory run out. Ray says: {error}"
            )
        _log.warning("Worker %d has died. It starts again from the last generation.", place)

    def _revive(self, places: Sequence[int]) -> dict[Any, int]:
        """Returns the awaited reply to each one's last call."""
        if not places:
            return {}
        pending, resources = {}, self._cluster.resources
        for place in places:
            self._workers[place].actor = self._kind.options(**resources).remote()
        whole = self._ray.put(self._whole())
        self._await_room([self._workers[place].actor.ready.remote() for place in places])
        for place in places:
            worker = self._workers[place]
            self._send(place, "build", self._recipe, worker.size, resources["num_cpus"])
            self._send(place, "restore", whole, worker.own, place)
            pending[[self._send(place, *call) for call in worker.calls][-1]] = place
        return pending

    def _await_room(self, signs: list[Any]) -> None:
        def missing(seconds: float) -> int:
            return len(self._ray.wait(signs, num_returns=len(signs), timeout=seconds)[1])

        resources: dict[str, Any] = self._cluster.resources
        need = "{num_cpus} CPUs and {num_gpus:g} GPUs each".format(**resources)
        if count := missing(_NOTICE_AFTER):
            _log.warning("Waiting for Ray to start %d workers, with %s.", count, need)
        if count := missing(_GIVE_UP_AFTER - _NOTICE_AFTER):
            raise RunError(f"Ray has found no room for {count} workers with {need}. Ask for fewer.")


def _bytes_in(values: Any) -> int:
    sized = values if isinstance(values, list | tuple) else ()
    return sum(len(value) for value in sized if isinstance(value, bytes))
