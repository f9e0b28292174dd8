"""What runs in a worker: a population of some of the members. States travel as bytes."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from agilerl.envs.checks import naming_the_environment
from agilerl.envs.randomness import seed_globals
from agilerl.envs.workers import register_all, unpack
from agilerl.errors import RunError, UsageError
from agilerl.protocols import (
    Algorithm,
    Capabilities,
    Divisible,
    Metrics,
    Population,
    Purpose,
    Setup,
    State,
)
from agilerl.runs.manifest import Manifest
from agilerl.storage import dumps, loads
from agilerl.training.config import Config
from agilerl.training.parallel import Scores, branch
from agilerl.training.ray.heartbeat import beat_while_moving

_log = logging.getLogger("agilerl")
PopulationFactory = Callable[[Config, int], tuple[Population, Setup]]


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker knows of the run."""

    make_population: PopulationFactory
    manifest: dict[str, object]
    starts_alone: bool
    objects: bytes
    env_specs: list[bytes]
    """The user's own Gymnasium registrations."""
    variables: dict[str, str]
    search_path: list[str]
    folder: str


class Counts(NamedTuple):
    steps: int = 0
    evaluation_steps: int = 0
    updates: int = 0
    faults: int = 0


class Reply(NamedTuple):
    result: Any
    counts: Counts
    """What the call added to the population's."""
    notices: list[str]
    failure: Exception | None


class Worker(logging.Handler):
    """A Ray actor. It collects the warnings that are logged, for the run's process to show."""

    _population: Population

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._built = False
        self._members: list[Algorithm] = []
        self._evaluated: list[Algorithm] = []
        """Both are reused from call to call, since loading a state is cheaper than cloning."""
        self._notices: list[str] = []
        self._failure: Exception | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._notices.append(record.getMessage())

    def ready(self, beat: Callable[[], object], every: float) -> None:
        """Returns once Ray has scheduled the actor. Building may wait long, as for a download."""
        beat_while_moving(beat, every, lambda: not self._built)

    def call(self, method: str, *arguments: object) -> Reply:
        """After one has failed, the calls that were queued behind it fail in the same way."""
        before, result = self._counts(), None
        try:
            with naming_the_environment():
                result = None if self._failure else getattr(self, f"_{method}")(*arguments)
        except (UsageError, RunError) as error:
            self._failure = (UsageError if isinstance(error, UsageError) else RunError)(str(error))
        except Exception:
            self._failure = RunError(f"A worker failed:\n{traceback.format_exc().rstrip()}")
        counts = Counts(*(new - old for new, old in zip(self._counts(), before, strict=True)))
        reply = Reply(result, counts, self._notices, self._failure)
        if method in ("train", "evaluate", "settle"):  # the others' replies are not awaited
            self._notices = []
        return reply

    def _counts(self) -> Counts:
        if not self._built:
            return Counts()
        population = self._population
        faults = Capabilities.of(population).faults
        return Counts(population.steps, population.evaluation_steps, population.updates, faults)

    def _build(self, spec: WorkerSpec, size: int, cpus: int) -> None:
        os.environ.update(spec.variables)
        if os.path.isdir(spec.folder):  # noqa: PTH112
            os.chdir(spec.folder)
        sys.path += [path for path in spec.search_path if path not in sys.path]
        _log.addHandler(self)
        _log.propagate = False
        register_all(spec.env_specs)
        manifest = Manifest.check(spec.manifest, "The settings")
        self._seed = manifest.training.seed or 0
        seed_globals([self._seed, *b"build"])
        config = replace(
            Config.of(manifest, unpack(spec.objects)()), starts_alone=spec.starts_alone
        )
        self._population, _ = spec.make_population(config, size)
        self._built, self._members = True, list(self._population.members)
        torch.set_num_threads(min(manifest.training.threads or 1, cpus))
        self._notices.clear()  # the run's own process has given these

    def _restore(self, merged: bytes, private: bytes | None, index: int) -> None:
        """`merged` is the state of the run's own population, which has applied every delta."""
        state = loads(merged)
        if private is not None:
            shared, state = state, loads(private)
            for path in self._shared():
                section, key = _entry(state, path)
                section[key] = _entry(shared, path)[0][key]
        self._population.load_state_dict(state)
        if private is None:
            branch(self._population, index + 1)

    def _merge(self, deltas: Sequence[bytes]) -> None:
        assert isinstance(self._population, Divisible)
        self._population.merge(list(map(loads, deltas)))

    def _train(self, members: bytes, steps: int) -> tuple[bytes, Sequence[Metrics]]:
        population = self._population
        population.members = self._load(members, self._members)
        first = population.members[0]
        seed_globals([self._seed, first.index, first.steps[-1]])
        metrics = population.train(steps)
        return dumps([member.state_dict() for member in population.members]), metrics

    def _evaluate(self, agents: bytes, episodes: int, purpose: Purpose, key: list[int]) -> Scores:
        seed_globals([self._seed, *purpose.encode(), *key])
        return self._population.evaluate(
            self._load(agents, self._evaluated), episodes, purpose, key
        )

    def _load(self, packed: bytes, agents: list[Algorithm]) -> list[Algorithm]:
        """Load these states into the first of `agents`. The list grows if it is too short."""
        states = loads(packed)
        agents += [self._members[0].clone() for _ in states[len(agents) :]]
        for agent, state in zip(agents, states, strict=False):
            agent.load_state_dict(state)
        return agents[: len(states)]

    def _settle(self) -> tuple[bytes, bytes]:
        """Its delta, and its private state: what is not shared."""
        population = self._population
        delta = population.news() if isinstance(population, Divisible) else {}
        state = population.state_dict()
        for path in self._shared():
            section, key = _entry(state, path)
            del section[key]
        return dumps(delta), dumps(state)

    def finish(self) -> None:
        if self._built:
            self._population.close()

    def _shared(self) -> Sequence[str]:
        return self._population.shared if isinstance(self._population, Divisible) else ()


def _entry(state: State, path: str) -> tuple[State, str]:
    *parents, key = path.split(".")
    for parent in parents:
        state = state[parent]
    return state, key
