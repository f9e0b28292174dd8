"""A population whose members train and are scored on Ray's workers."""

import contextlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agilerl.cores import LIMIT
from agilerl.distributed import spans
from agilerl.envs.make import Task
from agilerl.envs.processes import pack
from agilerl.protocols import Divisible, Population, Purpose, State
from agilerl.runs.manifest import Manifest
from agilerl.storage import dumps, loads
from agilerl.training.population_wrapper import COUNTS, PopulationWrapper, branch, scores_of
from agilerl.training.ray.actor import WorkerSpec
from agilerl.training.ray.cluster import Cluster
from agilerl.training.ray.pool import Call, WorkerPool

_log = logging.getLogger("agilerl")
WORKERS = "agilerl:workers"
"""The key of the workers' own states. The rest of the state suits a run with no workers."""


class OnRay(PopulationWrapper):
    """The inner population never trains. It has the members between generations, and merges all
    that the workers share, so that a checkpoint or a new worker needs nothing from them.
    """

    def __init__(self, inner: Population, manifest: Manifest, objects: Mapping[str, Any]) -> None:
        super().__init__(inner)
        needed = {keyword: value for keyword, value in objects.items() if keyword != "selection"}
        # With the task's id, so that one which cannot travel is an error now.
        (packed, _), specs = pack(needed.copy, Task(manifest.environment.name, {}, []))
        self._cluster = cluster = Cluster(manifest.training, manifest.environment.folder)
        data: dict[str, Any] = manifest.data() | {"reporters": {}}
        data["objects"].pop("selection", None)
        variables = cluster.variables | {LIMIT: str(cluster.resources["num_cpus"])}
        search_path = list(map(os.path.abspath, sys.path))
        self._recipe = WorkerSpec(data, packed, specs, variables, search_path, str(Path.cwd()))
        self._sizes = [
            span.stop - span.start for span in spans(len(inner.members), cluster.workers)
        ]
        self._states: Sequence[bytes] = []
        self._crew: WorkerPool | None = None
        self._settled = True
        self._before: State = {}
        """The inner state as the generation began. Its pieces are made only for a new worker."""
        _log.info("%d workers share the members.", cluster.workers)

    @property
    def crew(self) -> WorkerPool:
        """Workers start when they are first needed, by when any checkpoint has been loaded."""
        if self._crew is None:
            states: Sequence[bytes | None] = self._states
            if len(states) != len(self._sizes):
                branch(self.inner, 0)
                states = [None] * len(self._sizes)
            self._crew = WorkerPool(self._cluster, self._recipe, self._sizes, states, self._whole)
        return self._crew

    def _whole(self) -> bytes:
        return dumps(self._before)

    def _ask(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        crew = self.crew
        if self._settled:
            self._before = self.inner.state_dict()
        replies, self._settled = crew.ask(calls), False
        for i, name in enumerate(COUNTS):
            more = sum(reply.counts[i] for reply in replies.values())
            setattr(self.inner, name, getattr(self.inner, name) + more)
        return {place: reply.result for place, reply in replies.items()}

    def train(self, steps: int) -> list[dict[str, Any]]:
        self._settle()
        members, (each, extra) = self.members, divmod(steps, len(self.members))
        quotas = [each + (place < extra) for place in range(len(members))]
        shares = spans(len(members), len(self._sizes))
        calls = {
            place: ("train", _packed(members[span]), sum(quotas[span]))
            for place, span in enumerate(shares)
            if any(quotas[span])
        }
        metrics: list[dict[str, Any]] = [{} for _ in members]
        for place, (states, own) in self._ask(calls).items():
            metrics[span := shares[place]] = own
            for member, state in zip(members[span], loads(states), strict=True):
                member.load_state_dict(state)
        return metrics

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        if getattr(self.inner, "drifting_scores", False):  # evaluating is part of how they drift
            return self.inner.evaluate(agents, episodes, purpose, key)
        errands = self._errands(len(agents), episodes, key, len(self._sizes))
        parts = {own.agents.indices(len(agents)): own.agents for own in errands.values()}
        packed = {bounds: _packed(agents[span]) for bounds, span in parts.items()}
        calls = {
            i: ("evaluate", packed[own.agents.indices(len(agents))], own.episodes, purpose, own.key)
            for i, own in errands.items()
        }
        return scores_of(len(agents), errands, self._ask(calls))

    def _settle(self) -> None:
        if self._settled:
            return
        news, self._states = self.crew.settle()
        if isinstance(self.inner, Divisible):
            news.insert(0, dumps(self.inner.news()))
            self.crew.spread(news)
            self.inner.merge(list(map(loads, news)))
        self._settled = True

    def state_dict(self) -> State:
        self._settle()
        states = [np.frombuffer(state, np.uint8) for state in self._states]
        return self.inner.state_dict() | {WORKERS: states}

    def load_state_dict(self, state: State) -> None:
        self._states = [own.tobytes() for own in state.get(WORKERS, ())]
        self.inner.load_state_dict(without_workers(state))

    def forget_experience(self) -> None:
        """Before the workers start, which then take what the inner population has."""
        self._states = []
        getattr(self.inner, "forget_experience", lambda: None)()

    def close(self) -> None:
        with contextlib.closing(self.inner), contextlib.closing(self._cluster):
            if self._crew:
                self._crew.close()


def without_workers(state: State) -> State:
    return {key: value for key, value in state.items() if key != WORKERS}


def _packed(agents: Sequence[Any]) -> bytes:
    return dumps([agent.state_dict() for agent in agents])
