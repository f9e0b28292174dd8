"""What runs in a worker: a population of some of the members. States travel as bytes."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from agilerl.envs.checks import naming_the_environment
from agilerl.envs.randomness import seed_globals
from agilerl.envs.worker import register_all, unpack
from agilerl.errors import RunError, UsageError
from agilerl.protocols import Divisible, Purpose, State
from agilerl.runs.manifest import Manifest
from agilerl.storage import dumps, loads
from agilerl.training.population_wrapper import COUNTS, branch
from agilerl.training.setup import make_population

_log = logging.getLogger("agilerl")


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker knows of the run."""

    manifest: dict[str, Any]
    objects: bytes
    specs: list[bytes]
    variables: dict[str, str]
    search_path: list[str]
    folder: str


class Reply(NamedTuple):
    result: Any
    counts: list[int]
    """How far each of `COUNTS` has grown."""
    notices: list[str]
    failure: Exception | None


class Actor(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._population: Any = None
        self._members: list[Any] = []
        self._spares: list[Any] = []
        self._notices: list[str] = []
        self._failure: Exception | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._notices.append(record.getMessage())

    def ready(self) -> None:
        """Ray has found it a place."""

    def call(self, method: str, *arguments: Any) -> Reply:
        """After one has failed, the calls that were queued behind it fail in the same way."""
        before, result = self._counts(), None
        try:
            with naming_the_environment():
                result = None if self._failure else getattr(self, f"_{method}")(*arguments)
        except (UsageError, RunError) as error:
            self._failure = (UsageError if isinstance(error, UsageError) else RunError)(str(error))
        except Exception:
            self._failure = RunError(f"A worker failed:\n{traceback.format_exc().rstrip()}")
        counts = [new - old for new, old in zip(self._counts(), before, strict=True)]
        reply = Reply(result, counts, self._notices, self._failure)
        if method in ("train", "evaluate", "settle"):  # the others' replies are not awaited
            self._notices = []
        return reply

    def _counts(self) -> list[int]:
        return [getattr(self._population, name, 0) for name in COUNTS]

    def _build(self, recipe: WorkerSpec, size: int, cpus: int) -> None:
        os.environ.update(recipe.variables)
        if os.path.isdir(recipe.folder):  # noqa: PTH112
            os.chdir(recipe.folder)
        sys.path += [path for path in recipe.search_path if path not in sys.path]
        _log.addHandler(self)
        _log.propagate = False
        register_all(recipe.specs)
        manifest = Manifest.check(recipe.manifest, "The settings")
        self._seed = manifest.training.seed or 0
        seed_globals([self._seed, *b"build"])
        self._population = make_population(manifest, unpack(recipe.objects)(), size=size)[0]
        self._members = list(self._population.members)
        torch.set_num_threads(min(manifest.training.threads or 1, cpus))
        self._notices.clear()  # the run's own process has given these

    def _restore(self, whole: bytes, own: bytes | None, place: int) -> None:
        """`whole` is the state of the population that has merged all news."""
        state = loads(whole)
        if own is not None:
            common, state = state, loads(own)
            for path in self._shared():
                holder, key = _entry(state, path)
                holder[key] = _entry(common, path)[0][key]
        self._population.load_state_dict(state)
        if own is None:
            branch(self._population, place + 1)

    def _merge(self, news: Sequence[bytes]) -> None:
        self._population.merge(list(map(loads, news)))

    def _train(self, members: bytes, steps: int) -> tuple[bytes, list[dict[str, Any]]]:
        population = self._population
        population.members = self._revive(members, self._members)
        first = population.members[0]
        seed_globals([self._seed, first.index, first.steps[-1]])
        metrics = population.train(steps)
        return dumps([member.state_dict() for member in population.members]), metrics

    def _evaluate(
        self, agents: bytes, episodes: int, purpose: Purpose, key: list[int]
    ) -> list[list[float]]:
        seed_globals([self._seed, *purpose.encode(), *key])
        return self._population.evaluate(self._revive(agents, self._spares), episodes, purpose, key)

    def _revive(self, packed: bytes, agents: list[Any]) -> list[Any]:
        """The first of `agents`, with these states. The list grows if it is too short."""
        states = loads(packed)
        agents += [self._members[0].clone() for _ in states[len(agents) :]]
        for agent, state in zip(agents, states, strict=False):
            agent.load_state_dict(state)
        return agents[: len(states)]

    def _settle(self) -> tuple[bytes, bytes]:
        """Its news, and its state without what is shared."""
        population = self._population
        news = population.news() if isinstance(population, Divisible) else {}
        state = population.state_dict()
        for path in self._shared():
            holder, key = _entry(state, path)
            del holder[key]
        return dumps(news), dumps(state)

    def finish(self) -> None:
        if self._population is not None:
            self._population.close()

    def _shared(self) -> Sequence[str]:
        return self._population.shared if isinstance(self._population, Divisible) else ()


def _entry(state: State, path: str) -> tuple[State, str]:
    *parents, key = path.split(".")
    for parent in parents:
        state = state[parent]
    return state, key
