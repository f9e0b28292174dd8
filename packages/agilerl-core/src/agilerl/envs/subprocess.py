"""A `VecEnv` whose environments live in worker processes."""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from agilerl.envs.gymnasium_vec import SyncVecEnv
from agilerl.envs.make import Task, close_all, make_envs
from agilerl.envs.randomness import seed_globals
from agilerl.envs.spaces import Array, empty_actions
from agilerl.envs.vec import Outcome, VecEnv
from agilerl.envs.workers import Failure, Workers, worker_count
from agilerl.envs.wrappers import EnvProperties
from agilerl.reopening import is_reopening, reopening


class SubprocVecEnv(VecEnv):
    """Env index i lives in shard `i % shards`, so that even a few active ones are spread out.

    Each shard has a worker. With `share`, this process steps the first one itself, meanwhile.
    """

    def __init__(self, task: Task, num_envs: int, share: bool = False) -> None:
        self._stride = shards = worker_count(num_envs)
        sizes = [len(range(shard, num_envs, shards)) for shard in range(shards)]
        self._handling = task.handling
        self._infos: dict[int, Mapping[str, object]] = {}
        # A worker that hangs is killed from here.
        remote = dataclasses.replace(
            task, handling=dataclasses.replace(task.handling, timeout=None)
        )
        makers = [
            functools.partial(_Shard, remote, size, random.getrandbits(31), is_reopening())
            for size in sizes[share and shards > 1 :]
        ]
        self._own: _Shard | None = None
        self._workers = Workers(
            makers, len(makers), 'The vectorization "sync" runs them in this process.'
        )
        try:
            if len(makers) < shards:
                self._own = _Shard(task, sizes[0], None, is_reopening())
            super().__init__(num_envs, *self._workers.call("properties", {0: ()}))
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, requests: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        """The replies of the shards that have given one. The others' episodes are lost."""
        first, replies = int(self._own is not None), dict[int, Any]()

        def meanwhile() -> None:
            if self._own and 0 in requests:
                replies[0] = getattr(self._own, method)(*requests[0])

        others = {shard - first: request for shard, request in requests.items() if shard >= first}
        timeout, rows = self._handling.timeout, -(-self.num_envs // self._stride)
        theirs = self._workers.call(
            method, others, meanwhile, timeout and timeout * rows, self._handling.fault_rate > 0
        )
        for shard, reply in zip(others, theirs, strict=True):
            if isinstance(reply, Failure):
                held = range(shard + first, self.num_envs, self._stride)
                self.failures.append((list(held), reply.cause))
            else:
                replies[shard + first] = reply
        return replies

    def _note(self, shard: int, notes: "_Notes") -> None:
        failures, infos = notes
        for indices, cause in failures:
            self.failures.append(([shard + i * self._stride for i in indices], cause))
        if infos:
            self._infos |= {shard + i * self._stride: info for i, info in infos.items()}

    def _by_worker(self, indices: list[int]) -> dict[int, tuple[list[int], list[int]]]:
        """For each worker involved: its positions in `indices`, and its local indices for them."""
        shares: dict[int, tuple[list[int], list[int]]] = {}
        for position, index in enumerate(indices):
            local, worker = divmod(index, self._stride)
            positions, local_indices = shares.get(worker) or shares.setdefault(worker, ([], []))
            positions.append(position)
            local_indices.append(local)
        return shares

    def reset_simulator(self, indices: list[int], seeds: list[int]) -> None:
        shares = self._by_worker(indices)
        requests = {i: (local, [seeds[p] for p in at]) for i, (at, local) in shares.items()}
        for shard, (notes, obs, mask) in self._call("reset", requests).items():
            self._note(shard, notes)
            self._read(np.array([indices[position] for position in shares[shard][0]]), obs, mask)

    def step_simulator(self, indices: Array, actions: Array) -> Outcome:
        shares, size = self._by_worker(indices.tolist()), len(indices)
        requests = {
            worker: (local, actions[worker :: self._stride].tobytes())
            for worker, (_, local) in shares.items()
        }
        outcome = np.zeros(size), np.zeros(size, bool), np.zeros(size, bool)
        for shard, (notes, obs, mask, *columns) in self._call("step", requests).items():
            self._note(shard, notes)
            rows = np.array(shares[shard][0])
            self._read(indices[rows], obs, mask)
            for column, data in zip(outcome, columns, strict=True):
                column[rows] = np.frombuffer(data, column.dtype)
        return outcome

    def _read(self, indices: Array, obs: bytes, mask: bytes) -> None:
        self.obs[indices] = _from_bytes(obs, self.obs, len(indices))
        if self.mask.size:
            self.mask[indices] = _from_bytes(mask, self.mask, len(indices))

    def info(self, index: int) -> Mapping[str, object]:
        return self._infos[index]

    def goal_rewards(self, achieved: Array, desired: Array) -> Array | None:
        if self._own:
            return self._own.goal_rewards(achieved, desired)
        return self._workers.call("goal_rewards", {0: (achieved, desired)})[0]

    def close(self) -> None:
        self._workers.close()
        if self._own:
            self._own.close()


_Notes = tuple[list[tuple[list[int], str]], dict[int, Mapping[str, object]]]
"""A shard's failures, and any infos, by its own indices."""


class _Shard:
    """One worker's environments. Arrays travel as bare bytes, which is far quicker than pickle."""

    def __init__(self, task: Task, num_envs: int, seed: int | None, reopened: bool) -> None:
        if seed is not None:
            seed_globals([seed])  # a worker's generators are the environments' alone
        envs = make_envs(task, num_envs)
        with contextlib.ExitStack() as undo, reopening(reopened):
            undo.callback(close_all, envs)
            self._envs = SyncVecEnv(envs, task=task)
            undo.pop_all()
        self._sends_infos, self.goal_rewards = task.handling.sends_infos, self._envs.goal_rewards
        self._like_actions = empty_actions(self._envs.action_space, 0)

    def properties(self) -> EnvProperties:
        return EnvProperties.of(self._envs.envs[0])

    def reset(self, indices: list[int], seeds: list[int]) -> list[_Notes | bytes]:
        self._envs.reset_simulator(indices, seeds)
        return [self._notes([]), *self._observed(np.array(indices))]

    def step(self, indices: list[int], data: bytes) -> list[_Notes | bytes]:
        rows = np.array(indices)
        actions = _from_bytes(data, self._like_actions, self._envs.num_envs)
        outcome = self._envs.step_simulator(rows, actions)
        return [self._notes(indices), *self._observed(rows), *(x.tobytes() for x in outcome)]

    def _notes(self, stepped: list[int]) -> _Notes:
        failures, self._envs.failures = self._envs.failures, []
        return failures, {i: self._envs.info(i) for i in stepped} if self._sends_infos else {}

    def _observed(self, indices: Array) -> list[bytes]:
        return [column.take(indices, 0).tobytes() for column in (self._envs.obs, self._envs.mask)]

    def close(self) -> None:
        self._envs.close()


def _from_bytes(data: bytes, like: Array, rows: int) -> Array:
    return np.ndarray((rows, *like.shape[1:]), like.dtype, data)
