"""A population whose members train and are scored on Ray's workers."""

import contextlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agilerl.distributed import spans
from agilerl.envs.make import Task
from agilerl.envs.workers import pack
from agilerl.errors import UsageError
from agilerl.limits import LIMIT
from agilerl.protocols import Algorithm, Divisible, Metrics, Purpose, Share, State, Trainable
from agilerl.storage import dumps, loads
from agilerl.training.config import Config
from agilerl.training.parallel import (
    PopulationWrapper,
    branch,
    join_scores,
    split_evaluation,
)
from agilerl.training.ranking import Scores
from agilerl.training.ray.cluster import Cluster
from agilerl.training.ray.pool import Call, WorkerPool
from agilerl.training.ray.worker import PopulationFactory, WorkerSpec

_log = logging.getLogger("agilerl")
WORKERS = "agilerl:workers"
"""The key of the workers' private states. The rest of the state suits a run with no workers."""
_FAULTS = "agilerl:faults"


class RayPopulation(PopulationWrapper):
    """The inner population never trains. It holds the members between generations, and merges the
    workers' deltas, so that a checkpoint or a new worker needs nothing more from them.
    """

    def __init__(self, inner: Trainable, config: Config, factory: PopulationFactory) -> None:
        super().__init__(inner)
        manifest = config.manifest
        objects = {name: value for name, value in config.objects.items() if name != "selection"}
        # With the task's id, so that a registration which cannot be sent is an error now.
        (packed, _), env_specs = pack(objects.copy, Task(manifest.environment.name, {}, []))
        self._cluster = cluster = Cluster(manifest.training, manifest.environment.folder)
        data = manifest.data()
        data["reporters"] = {}
        data["training"] |= {} if cluster.resources["num_gpus"] else {"device": "cpu"}
        data["objects"].pop("selection", None)
        self._spec = WorkerSpec(
            make_population=factory,
            manifest=data,
            starts_alone=config.starts_alone,
            objects=packed,
            env_specs=env_specs,
            variables=cluster.variables | {LIMIT: str(cluster.resources["num_cpus"])},
            search_path=list(map(os.path.abspath, sys.path)),
            folder=str(Path.cwd()),
        )
        parts = spans(len(inner.members), cluster.workers)
        self._sizes = [max(1, span.stop - span.start) for span in parts]
        self._worker_states: Sequence[bytes] = []
        self._faults = 0
        self._pool: WorkerPool | None = None
        self._settled = True
        """Whether the inner population has all that the workers have gained."""
        self._merged_state: State = {}
        """The inner state as the generation began. Its pieces are built only for a new worker."""
        _log.info("%d workers share the members.", cluster.workers)

    @property
    def faults(self) -> int:
        return super().faults + self._faults

    def train(self, steps: int) -> Sequence[Metrics]:
        self._settle()
        members, (quota, extra) = self.members, divmod(steps, len(self.members))
        quotas = [quota + (i < extra) for i in range(len(members))]
        parts = spans(len(members), len(self._sizes))
        calls: dict[int, Call] = {
            worker: ("train", _packed(members[span]), sum(quotas[span]))
            for worker, span in enumerate(parts)
            if any(quotas[span])
        }
        metrics: list[Metrics] = [{} for _ in members]
        for worker, (states, reported) in self._ask(calls).items():
            metrics[span := parts[worker]] = reported
            for member, state in zip(members[span], loads(states), strict=True):
                member.load_state_dict(state)
        return metrics

    def train_shares(self, steps: int, shares: Sequence[Share]) -> Sequence[Metrics]:
        raise UsageError(
            "The strategy gave unequal shares, but updates cannot move from one worker to another. "
            "Give every proposal the same share, or go on with workers=0."
        )

    def evaluate(
        self, agents: Sequence[Algorithm], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> Scores:
        # Evaluating may change what only the inner population keeps.
        if self.drifting_scores or (self.fixed_episodes and self.steps_are_updates):
            return self.inner.evaluate(agents, episodes, purpose, key)
        count, workers = len(agents), len(self._sizes)
        requests = split_evaluation(count, episodes, key, workers, self.fixed_episodes)
        # Workers that divide the episodes all get the same agents, which are packed once.
        parts = {request.agents.indices(count): request.agents for request in requests.values()}
        packed = {bounds: _packed(agents[span]) for bounds, span in parts.items()}
        calls: dict[int, Call] = {
            worker: ("evaluate", packed[r.agents.indices(count)], r.episodes, purpose, r.key)
            for worker, r in requests.items()
        }
        return join_scores(count, requests, self._ask(calls))

    def state_dict(self) -> State:
        self._settle()
        states = [np.frombuffer(state, np.uint8) for state in self._worker_states]
        return super().state_dict() | {WORKERS: states, _FAULTS: self._faults}

    def load_state_dict(self, state: State) -> None:
        self._worker_states = [array.tobytes() for array in state.get(WORKERS, ())]
        self._faults = state.get(_FAULTS, 0)
        super().load_state_dict(without_workers(state))

    def forget_experience(self) -> None:
        """Only before the workers start. They then begin from the inner population's state."""
        self._worker_states = []
        super().forget_experience()

    def close(self) -> None:
        with contextlib.closing(self.inner), contextlib.closing(self._cluster):
            if self._pool:
                self._pool.close()

    def _started_pool(self) -> WorkerPool:
        """Workers start when they are first needed, by when any checkpoint has been loaded."""
        if self._pool is None:
            states: Sequence[bytes | None] = self._worker_states
            if len(states) != len(self._sizes):
                branch(self.inner, 0)
                states = [None] * len(self._sizes)
            self._pool = WorkerPool(
                self._cluster, self._spec, self._sizes, states, lambda: dumps(self._merged_state)
            )
        return self._pool

    def _ask(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        pool = self._started_pool()
        if self._settled:
            self._merged_state = self.inner.state_dict()
        replies, self._settled = pool.ask(calls), False
        for reply in replies.values():
            self.steps += reply.counts.steps
            self.evaluation_steps += reply.counts.evaluation_steps
            self.updates += reply.counts.updates
            self._faults += reply.counts.faults
        return {worker: reply.result for worker, reply in replies.items()}

    def _settle(self) -> None:
        """End a generation: every worker and the inner population apply all the deltas."""
        if self._settled:
            return
        pool = self._started_pool()
        deltas, self._worker_states = pool.settle()
        if isinstance(self.inner, Divisible):
            deltas.insert(0, dumps(self.inner.news()))
            pool.broadcast(deltas)
            self.inner.merge(list(map(loads, deltas)))
        self._settled = True


def without_workers(state: State) -> State:
    return {key: value for key, value in state.items() if key not in (WORKERS, _FAULTS)}


def _packed(agents: Sequence[Algorithm]) -> bytes:
    return dumps([agent.state_dict() for agent in agents])
