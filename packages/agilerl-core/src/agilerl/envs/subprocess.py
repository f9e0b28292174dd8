"""VecEnv whose environments live in a few worker processes."""

import functools
import random
from typing import Any

import numpy as np

from agilerl.envs.make import Task
from agilerl.envs.processes import Workers, worker_count
from agilerl.envs.stepper import Hosted, rows_from
from agilerl.envs.vec import Array, IndependentVecEnv
from agilerl.reopening import is_reopening

_ADVICE = 'The vectorization "sync" runs them in this process.'


class SubprocVecEnv(IndependentVecEnv):
    """Lane i is environment `i // workers` of worker `i % workers`, so a few lanes spread out."""

    def __init__(self, task: Task, count: int, workers: int | None = None) -> None:
        self._hosts = workers = workers or worker_count(count)
        shares = [len(range(i, count, workers)) for i in range(workers)]
        seeds, host = [random.getrandbits(31) for _ in shares], functools.partial(Hosted, task)
        makers = [
            functools.partial(host, share, seed, is_reopening())
            for share, seed in zip(shares, seeds, strict=True)
        ]
        self._workers = Workers(makers, workers, _ADVICE)
        try:
            ((*spaces, traits),) = self._workers.call("describe", {0: ()})
            super().__init__(count, *spaces, False, traits)
            blanks = ((self.obs[:n], self.mask[:n], self._no_actions) for n in shares)
            self._workers.call("arrange", dict(enumerate(blanks)))
        except BaseException:
            self.close()
            raise

    def _shares(self, lanes: list[int]) -> dict[int, tuple[list[int], list[int]]]:
        """For each worker involved: its places in `lanes`, and its own numbers for those lanes."""
        shares: dict[int, tuple[list[int], list[int]]] = {}
        for place, lane in enumerate(lanes):
            own, worker = divmod(lane, self._hosts)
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
        requests = {i: (own, [seeds[p] for p in at]) for i, (at, own) in shares.items()}
        answers = self._workers.call("reset", requests)
        for (at, _), answer in zip(shares.values(), answers, strict=True):
            self._show([lanes[place] for place in at], *answer)

    def _advance(self, lanes: Array, actions: Array) -> tuple[Array, Array, Array]:
        shares = {i: (np.array(at), own) for i, (at, own) in self._shares(lanes.tolist()).items()}
        requests = {i: (own, actions[at].tobytes()) for i, (at, own) in shares.items()}
        results = np.zeros(len(lanes)), np.zeros(len(lanes), bool), np.zeros(len(lanes), bool)
        answers = self._workers.call("step", requests)
        for (at, _), (obs, mask, *rest) in zip(shares.values(), answers, strict=True):
            self._show(lanes[at], obs, mask)
            for column, data in zip(results, rest, strict=True):
                column[at] = np.frombuffer(data, column.dtype)
        return results

    def close(self) -> None:
        self._workers.close()
